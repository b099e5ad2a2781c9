"""The contract of a reward model, bad data, and living beside the user's own JAX code."""

import functools
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import follows
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.modeling.read import read_model

GOOD = {"arm": [0, 1, 1], "reward": [1, 0, 1], "num_arms": 2}
PRICES = [1.0, 2.0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, np.nan, 0]}, "row 1 holds NaN"),
        ({"reward": pd.Series([1, None, 0], dtype="Int64")}, "row 1 holds NaN"),
        ({"reward": [1, 2, 0]}, "row 1 is outside the support.*0 or 1"),
        ({"reward": [1, 0.5, 0]}, "outside the support"),
        ({"reward": ["a", "b", "c"]}, "must hold numbers"),
        ({"reward": [1, 0]}, "arm has 3, reward has 2"),
        ({"reward": [[1], [0], [1]]}, "column"),
        ({"arm": [0, 2, 1]}, "row 1 holds 2.*out of range"),
        ({"arm": [0, -1, 1]}, "out of range"),
        ({"num_arms": None}, "needs 'num_arms'"),
        ({"context": [1, 2, 3]}, "got 'context'"),
        ({"inference": pb.NUTS}, "parentheses"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_data_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pb.fit(pb.models.bernoulli, **GOOD | change)


def weight():
    return numpyro.sample("w", dist.Normal())


def observing(mean):
    def model(arm, context, reward=None):
        numpyro.sample("reward", dist.Normal(mean(arm, context)), obs=reward)

    return model


def never_observes(arm, context, reward=None):
    numpyro.sample("reward", dist.Normal(weight() * context))


BROKEN = {
    "couples its rows": observing(lambda a, x: weight() * (x - x.mean())),
    r"len\(x\)": observing(lambda a, x: weight() * x / len(x)),
    "that its rows share": observing(lambda a, x: numpyro.sample("z", dist.Normal(x))),
    "no latent": observing(lambda a, x: x),
    "'p' grows with the rows": observing(lambda a, x: weight() + numpyro.param("p", 0 * x)),
    "depends on the rows": observing(lambda a, x: numpyro.sample("w", dist.Normal(x[0])) * x),
    "column met a flat array": observing(lambda a, x: weight() * x[:, None]),
    r"jnp.asarray\(prices\)\[arm\]": observing(lambda a, x: weight() * PRICES[a]),
    "jnp.where": observing(lambda a, x: weight() if x[0] > 0 else 0.0),
    "out of range": observing(lambda a, x: weight() * jnp.ones(2)[a + 1]),
    "never observed": never_observes,
    "no argument 'reward'": lambda arm, context: None,
    "requires the argument 'price'": lambda arm, context, price, reward: None,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_model_that_breaks_the_contract_is_refused(message):
    with pytest.raises(ValueError, match=message):
        pb.fit(BROKEN[message], arm=[0, 1, 1], context=[0.5, 1.0, 3.0], reward=[1.0, 0.0, 2.0])


def test_a_value_that_depends_on_an_observation_cannot_be_played():
    def model(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
        numpyro.deterministic(
            "value", 2.0 * numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
        )

    with pytest.raises(ValueError, match="depends on an observed site"):
        pb.simulate(pb.envs.Bernoulli([0.1, 0.2]), pb.Thompson(model))


def test_no_rows_give_the_prior():
    draws = pb.fit(pb.models.poisson, arm=[], reward=[], num_arms=2).sample(5000)
    assert follows(draws["rate"][:, 0], stats.expon())


def test_table_columns_are_matched_by_name():
    table = pd.DataFrame({"b": [1.0, 2, 3], "a": [0.0, 1, -1]})
    first, second = (
        pb.fit(pb.models.linear, features=table[order], reward=pd.Series([1.0, 2, 2])).sample(5)
        for order in (["a", "b"], ["b", "a"])
    )
    np.testing.assert_array_equal(first["weights"], second["weights"])


def test_a_changed_closure_is_not_mistaken_for_the_old_one():
    alpha = np.array([1.0, 1.0])

    def model(arm, reward=None):
        numpyro.sample(
            "reward", dist.Bernoulli(numpyro.sample("p", dist.Beta(alpha, 1))[arm]), obs=reward
        )

    pb.fit(model, arm=[0], reward=[1])
    alpha[0] = 9
    assert follows(pb.fit(model, arm=[0], reward=[1]).sample(5000)["p"][:, 0], stats.beta(10, 1))


@pytest.mark.both_stacks
@pytest.mark.verify(but=["SimpleNamespace"])
@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_a_closed_over_array_works_under_numpyro_before_and_after(holder):
    held = holder(array=np.array([0.1, 1e9 + 0.5]))

    def offsets():
        return held["array"] if holder is dict else held.array

    def model(reward=None):
        w = numpyro.sample("w", dist.Normal(0.0, 1.0))
        numpyro.sample("reward", dist.Normal(w + (jnp.ones(2) * offsets())[1] % 1, 1.0), obs=reward)

    def by_numpyro():
        mcmc = MCMC(NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)
        mcmc.run(jax.random.key(0), reward=jnp.array([1.0]))
        return mcmc.get_samples()["w"]

    before = by_numpyro()
    # In float32 the offset of 0.5 would be lost, and the mean would be 0.5.
    assert follows(pb.fit(model, reward=[1.0]).sample(5000)["w"], stats.norm(0.25, 0.5**0.5))
    after = by_numpyro()
    assert after.dtype == jnp.float32
    np.testing.assert_array_equal(before, after)


def test_threads_do_not_disturb_each_other():
    def mean(wins):
        data = {"arm": [0] * wins, "reward": [1] * wins, "num_arms": 2}
        return pb.fit(pb.models.bernoulli, **data).sample(5000)["rate"][:, 0]

    with ThreadPoolExecutor(4) as threads:
        for wins, draws in enumerate(threads.map(mean, range(1, 9)), 1):
            assert follows(draws, stats.beta(1 + wins, 1))


@pytest.mark.both_stacks
def test_importing_has_no_side_effects():
    code = (
        "import sys, jax; from ppl_bandits import *; "
        "print(jax.config.jax_enable_x64, len(jax.live_arrays()), "
        "'matplotlib' in sys.modules, 'arviz' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert printed.stdout.split() == [b"False", b"0", b"False", b"False"]


def test_coupling_through_rewards_or_integers_is_found_on_a_single_row():
    def centres_rewards(reward=None):
        centred = None if reward is None else reward - reward.mean()
        numpyro.sample("reward", dist.Normal(weight()), obs=centred)

    with pytest.raises(ValueError, match="couples its rows"):
        pb.explain(centres_rewards)
    with pytest.raises(ValueError, match="couples its rows"):
        pb.fit(BROKEN["couples its rows"], arm=[0], context=[10], reward=[1.0])


def test_a_negative_noise_level_is_refused():
    def model(context, reward=None):
        numpyro.sample("reward", dist.Normal(weight(), context), obs=reward)

    with pytest.raises(ValueError, match="row 1 is not positive"):
        pb.fit(model, context=[1.0, -1.0], reward=[0.0, 0.0])


def test_a_world_is_not_drawn_from_a_transformed_reward():
    def model(reward=None):
        numpyro.sample("reward", dist.Normal(weight()), obs=None if reward is None else reward / 9)

    with pytest.raises(ValueError, match="other than the reward itself"):
        pb.envs.FromModel(model, 2)


@pytest.mark.usefixtures("float64")
def test_a_poisson_prior_has_its_shape_and_rate_and_the_jacobian_of_its_logarithm():
    function = functools.partial(pb.models.poisson, prior_shape=3.0, prior_rate=2.0)
    model = read_model(function, pb.extend.Rows(np.zeros(1, int)), np.zeros(1), 2, "the test")
    z = np.array([-1.0, 0.5])
    wanted = stats.gamma(3, scale=1 / 2).logpdf(np.exp(z)).sum() + z.sum()
    assert jax.jit(model.log_prior)(z) == pytest.approx(wanted)
