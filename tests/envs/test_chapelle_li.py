"""Algorithm 3, hashing, replaced arms and the lower bound."""

import functools
import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import final, matches_reference
from compiling import without_default_checks
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import ppl_bandits as pb
from ppl_bandits.envs.bernoulli import coin_flips

ALGORITHM_3 = pb.Laplace(covariance="diagonal", online=True)


def hashed(features, reward=None, *, size):
    w = numpyro.sample("w", dist.Normal().expand([size]))
    numpyro.sample("reward", dist.Bernoulli(logits=w[features].sum(-1)), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize("size", [3, 2**24])
@pytest.mark.filterwarnings("ignore:Exact moves")  # a diagonal misses the correlation
def test_the_worked_example(size):
    index = np.array([0, size // 2, size - 1])
    rows = index[np.array([[0, 1]] * 2 + [[0, 2]] * 3)]
    model = functools.partial(hashed, size=size)
    mean, sd = pb.fit(model, ALGORITHM_3, features=rows, reward=[1, 0, 0, 0, 1]).moments()
    assert mean["w"][index] == pytest.approx([-0.16329, 0.05439, -0.21768], abs=1e-4)
    assert sd["w"][index] ** -2 == pytest.approx([2.22195, 1.49852, 1.72343], abs=1e-4)
    assert np.count_nonzero(mean["w"]) == np.count_nonzero(sd["w"] != 1) == 3


@pytest.mark.verify
@given(st.integers(0, 2**32))
def test_batches_with_collisions_follow_algorithm_3(seed):
    rng, m, q = np.random.default_rng(seed), np.zeros(6), np.ones(6)
    agent = pb.Agent(pb.Thompson(functools.partial(hashed, size=6), ALGORITHM_3), ["ad"])
    for _ in range(3):
        rows, clicks = rng.integers(6, size=(8, 3)), rng.integers(2, size=8)
        x = np.eye(6)[rows].sum(1)
        m = optimize.fsolve(
            lambda w, m, q, x, y: q * (w - m) + x.T @ (special.expit(x @ w) - y),
            m,
            (m, q, x, clicks),
        )
        q = q + (x**2).T @ (special.expit(x @ m) * special.expit(-x @ m))
        agent.learn(["ad"] * 8, clicks, features=rows)
    mean, sd = agent.posterior.moments()
    np.testing.assert_allclose((mean["w"], sd["w"] ** -2), (m, q), atol=1e-3)


@pytest.mark.verify
@pytest.mark.slow
def test_the_simulator_and_the_agent_take_2_to_the_24_weights():
    model = functools.partial(pb.models.hashed_logistic, prior_sd=0.2, offset=-2.5)
    policies = {"ts": pb.Thompson(model, ALGORITHM_3, scale=0.5), "random": pb.Uniform()}
    result = pb.simulate(pb.envs.Advertising(num_weights=2**24), policies, 30_000, 1, 3000)
    assert final(result, "ts") < final(result, "random") / 2
    agent = pb.Agent(policies["ts"], ["a", "b"], keep_log=False)
    rows = [[5, 2**24 - 1], [5, 7]]
    assert agent.choose(features=rows).propensity == pytest.approx(0.5, abs=0.07)
    agent.learn(["a"] * 99, [1] * 99, features=[rows[0]] * 99)
    assert agent.probabilities(features=rows)["a"] > 0.99


def test_hashes_are_the_documented_ones():
    text = b'[["ad", "7"], ["site", "news"]]'
    expected = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") % 2**24
    table = {"site": "news", "ad": np.array([7, 7.0, "7", 8], object)}
    both, swapped, bias = pb.hash_features(table, [("ad", "site"), ("site", "ad"), ()]).T
    assert (both == expected).tolist() == (swapped == expected).tolist() == [True] * 3 + [False]
    assert len(set(bias)) == 1
    with pytest.raises(ValueError, match="'page'"):
        pb.hash_features(table, ["page"])


def test_the_lower_bound_matches_the_reference():
    # The constant is from benchmarks/regret_references.py.
    assert pb.lai_robbins([0.5] + [0.48] * 99, math.e) == pytest.approx(2474.34, abs=0.01)


def test_an_item_retires_at_the_stated_rate_and_its_successor_is_a_new_draw(float64):
    env = pb.envs.ChangingItems(num_arms=4, retire_probability=0.3)

    def one_step(keys):
        before = env.init(keys[0])
        marked, _ = env.offer(before, 1, keys[1])
        after, replaced = env.renew(marked, keys[2])
        return before.rates, after.rates, replaced

    keys = jax.random.split(jax.random.key(0), (4000, 3))
    before, after, replaced = jax.device_get(jax.jit(jax.vmap(one_step))(keys))
    assert np.array_equal(after != before, replaced)
    assert replaced.sum(1).max() == 1
    assert stats.binomtest(replaced.sum(), len(keys), 0.3).pvalue > 0.001
    assert stats.chisquare(replaced.sum(0)).pvalue > 0.001
    assert stats.kstest(after[replaced], stats.beta(4, 4).cdf).pvalue > 0.001


@pytest.mark.verify
@pytest.mark.slow
def test_changing_items_match_the_reference():
    policies = {"ts": pb.Thompson(pb.models.bernoulli), "ucb": pb.UCB()}
    result = pb.simulate(pb.envs.ChangingItems(), policies, 10**6, 6, 316)
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert matches_reference(final(result, "ts"), 22709.0, 125.2, 792.1)
    assert matches_reference(final(result, "ucb"), 83988.4, 482.2, 3049.7)


class Successor(pb.Environment):
    """Arm 0 never pays. After step 100 it is replaced by one that always does."""

    num_arms: int = 2

    def init(self, key):
        return 0

    def offer(self, world, step, key):
        return step, pb.extend.Candidates(jnp.arange(2), eligible=[True, step > 100])

    def renew(self, world, key):
        return world, (jnp.arange(2) == 0) & (world == 100)

    def value(self, world, rows):
        return jnp.where(rows.arm == 0, world > 100, 0.0)

    def reward(self, world, rows, key):
        return coin_flips(key, self.value(world, rows))


def logits(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal())
    numpyro.sample("reward", dist.Bernoulli(logits=w[arm]), obs=reward)


@pytest.mark.verify(but=["counts", "refit", "regression"])
@pytest.mark.parametrize(
    "policy",
    [
        pb.Thompson(pb.models.bernoulli),
        pb.Thompson(pb.models.gaussian),
        pb.Thompson(logits, ALGORITHM_3),
        pb.Thompson(logits, pb.Laplace(online=True)),
        pb.Thompson(logits, pb.NUTS()),
    ],
    ids=["counts", "regression", "sparse", "online", "refit"],
)
def test_a_replaced_arm_restarts_from_its_prior(policy):
    # Both arms are then at the prior, so half of the next decisions go to each.
    result = pb.simulate(Successor(), policy, 200, 20, update_every=100)
    assert abs(stats.ttest_1samp(final(result, "Thompson"), 50).statistic) < 4


@pytest.mark.verify
def test_an_arm_that_cannot_be_forgotten_is_reported():
    def unplated(arm, num_arms, reward=None):
        mu = numpyro.sample("mu", dist.Normal())
        w = numpyro.sample("w", dist.Normal().expand([num_arms]))
        numpyro.sample("reward", dist.Bernoulli(logits=mu + w[arm]), obs=reward)

    with pytest.warns(pb.InferenceWarning, match="replaced arm kept.*plate"):
        pb.simulate(Successor(), pb.Thompson(unplated, ALGORITHM_3), 200, 2, update_every=100)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda w, f: (0.2 * w)[f], "Index the latent first"),
        (lambda w, f: w.at[f].get(mode="fill", fill_value=0), "Index the latent first"),
        (lambda w, f: jnp.append(w, 0.0)[f], "Index the latent first"),
        (lambda w, f: w.at[0].set(0.0)[f], "Index the latent first"),
        (lambda w, f: w[f] ** 2, "one affine number"),
    ],
)
def test_a_large_model_that_is_not_sparse_is_refused(terms, message):
    def model(features, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([2**18]))
        numpyro.sample("reward", dist.Bernoulli(logits=terms(w, features).sum(-1)), obs=reward)

    with pytest.raises(ValueError, match=message):
        pb.fit(model, ALGORITHM_3, features=[[1, 2]], reward=[1])


@without_default_checks()
def test_padding_adds_nothing():
    model = functools.partial(pb.models.hashed_logistic, num_weights=2**13)
    plain, padded = (
        pb.fit(model, ALGORITHM_3, features=rows, reward=[1, 1]).moments()[0]["weights"]
        for rows in ([[3], [4]], [[3, -1], [-1, 4]])
    )
    np.testing.assert_allclose(padded, plain, atol=1e-12)
    assert np.count_nonzero(padded) == 2


@given(st.lists(st.sampled_from([2**60 + 1, 2**60 + 2, None, True, 1, 0.5, "a"]), min_size=1))
def test_a_hash_does_not_depend_on_the_other_rows(cells):
    alone = [pb.hash_features({0: cell}, [0])[0, 0] for cell in cells]
    assert pb.hash_features({0: cells}, [0])[:, 0].tolist() == alone


def test_equal_values_hash_alike_and_lists_are_refused():
    ones = True, np.True_, 1, np.float32(1), "1"
    assert len({pb.hash_features({"x": [one]}, ["x"]).item() for one in ones}) == 1
    with pytest.raises(ValueError, match="'x' holds lists"):
        pb.hash_features({"x": [[1], [2, 3]]}, ["x"])


def test_rates_that_differ_by_rounding_tie_in_the_lower_bound():
    assert pb.lai_robbins([0.3, 0.1 + 0.2], 100) == 0
