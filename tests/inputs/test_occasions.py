"""`weight` and `trials` give the posterior of the rows that they stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from checks import follows, ridge
from hypothesis import given, settings
from hypothesis import strategies as st
from matrix import METHODS
from numpyro import handlers
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data

CLICKS = pb.Thompson(pb.models.bernoulli)
NAMES = ["a", "b"]


def means(**data):
    """Return the exact posterior means of two arms under `gaussian`: total / (count + 1)."""
    return pb.fit(pb.models.gaussian, num_arms=2, **data).moments()[0]["mean"]


def on_a_latent(likelihood):
    def model(context, reward=None):
        z = numpyro.sample("z", dist.Normal())
        likelihood(z + 0.1 * context, context, reward)

    return model


def observing(family):
    return on_a_latent(lambda z, x, reward: numpyro.sample("reward", family(z, x), obs=reward))


@pytest.mark.verify(but=["langevin", "lowrank"])
@pytest.mark.parametrize("method", METHODS)
def test_whole_weights_are_repeated_rows_under_every_method(method):
    arm, reward, weight = np.array([0, 0, 1, 1]), np.array([1, 2, -1, 50]), [300, 100, 3, 0]
    x, y = np.eye(2)[arm.repeat(weight)], reward.repeat(weight)
    mean, covariance = ridge(x, y, 1.0, np.eye(2))
    sd = np.sqrt(np.diag(covariance))
    data = {"arm": arm, "reward": reward * 1.0, "weight": weight, "num_arms": 2}
    found = pb.fit(pb.models.gaussian, METHODS[method], **data).moments()
    assert np.abs((found[0]["mean"] - mean) / sd).max() < 0.25
    np.testing.assert_allclose(found[1]["mean"], sd, rtol=0.15)


sigmoid = jax.nn.sigmoid
SUFFICIENT = {
    "bernoulli": lambda z, x: dist.Bernoulli(sigmoid(z)),
    "bernoulli logits": lambda z, x: dist.Bernoulli(logits=z),
    "binomial": lambda z, x: dist.Binomial(x + 3, sigmoid(z)),
    "binomial logits": lambda z, x: dist.Binomial(x + 3, logits=z),
    "multinomial": lambda z, x: dist.Multinomial(5, jax.nn.softmax(z[:, None] * jnp.arange(3))),
    "multinomial logits": lambda z, x: dist.Multinomial(5, logits=z[:, None] * jnp.arange(3)),
    "poisson": lambda z, x: dist.Poisson(5 * jnp.exp(z)),
    "geometric": lambda z, x: dist.Geometric(sigmoid(z)),
    "geometric logits": lambda z, x: dist.Geometric(logits=z),
    "gamma-poisson": lambda z, x: dist.GammaPoisson(2.0, jnp.exp(z)),
    "negative binomial": lambda z, x: dist.NegativeBinomial2(jnp.exp(z), 2.0),
    "negative binomial probs": lambda z, x: dist.NegativeBinomialProbs(2.0, sigmoid(z)),
    "negative binomial logits": lambda z, x: dist.NegativeBinomialLogits(2.0, z),
    "exponential": lambda z, x: dist.Exponential(jnp.exp(z)),
    "gamma": lambda z, x: dist.Gamma(2.0, jnp.exp(z)),
    "normal": lambda z, x: dist.Normal(z**3, 1.0 + x),
    "masked": lambda z, x: dist.Poisson(jnp.exp(z)).mask(x > 0),
    "several coins": lambda z, x: dist.Bernoulli(logits=z[:, None] * jnp.arange(3)).to_event(1),
    "correlated": lambda z, x: dist.MultivariateNormal(z[:, None] * jnp.ones(2), jnp.eye(2) + 1),
}


@pytest.mark.verify(but=["multinomial logits", "poisson"])
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", SUFFICIENT)
def test_totals_have_the_likelihood_of_their_occasions(name):
    family, trials, weight = SUFFICIENT[name], np.array([4, 7, 1]), np.array([1.0, 0.5, 3.0])
    row, points = np.arange(3).repeat(trials), np.array([-1.0, 0.2, 0.9])
    seen = np.asarray(jax.jit(lambda k: family(0.1 * row, row).sample(k))(jax.random.key(0)))
    totals = np.stack([seen[row == r].sum(0) for r in range(3)])
    data = {"context": np.arange(3), "reward": totals, "trials": trials, "weight": weight}
    model, batch = read_data(observing(family), data)[:2]

    def gap(z):
        each = family(z + 0.1 * row, row).log_prob(seen)
        return weight[row] @ each - model.log_likelihood(z[None], batch)

    assert np.ptp(jax.jit(jax.vmap(gap))(points)) < 1e-9


def shop(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        visits = numpyro.sample("visits", dist.Gamma(1, 1))
        speed = numpyro.sample("speed", dist.Gamma(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward["reward"])
    numpyro.sample("pages", dist.Poisson(visits[arm]), obs=reward["pages"])
    numpyro.sample("wait", dist.Exponential(speed[arm]), obs=reward["wait"])


@pytest.mark.verify
def test_each_of_several_rewards_may_be_a_total():
    agent = pb.Agent(pb.Thompson(shop), ["a"])
    agent.learn(["a"], {"reward": [3], "pages": [47], "wait": [2.5]}, trials=10)
    draws = {name: x[:, 0] for name, x in agent.posterior.sample(4000).items()}
    assert follows(draws["rate"], stats.beta(4, 8))
    assert follows(draws["visits"], stats.gamma(48, scale=1 / 11))
    assert follows(draws["speed"], stats.gamma(11, scale=1 / 3.5))


ROWS = st.tuples(st.integers(0, 1), st.integers(0, 10**9), st.floats(0, 1), st.integers(0, 8))


@settings(max_examples=12)
@given(st.lists(ROWS, min_size=1, max_size=8))
def test_clicks_and_views_add_to_a_beta(rows):
    arm, views, share, quarters = map(np.array, zip(*rows, strict=True))
    clicks, weight = np.floor(share * views), quarters / 4
    agent = pb.Agent(CLICKS, [0, 1])
    agent.learn(arm, clicks, trials=views, weight=weight)
    wins, plays = (np.bincount(arm, weight * x, 2) for x in (clicks, views))
    draws = agent.posterior.sample(1000)["rate"]
    assert all(
        follows(draws[:, k], stats.beta(1 + wins[k], 1 + plays[k] - wins[k])) for k in (0, 1)
    )
    np.testing.assert_array_equal(agent.summary()["count"], plays)


def test_many_arms_cost_their_rows_and_not_their_views():
    views = np.random.default_rng(0).integers(10**6, 10**9, 20_000)
    data = {"arm": np.arange(20_000), "reward": views // 50, "trials": views, "num_arms": 20_000}
    np.testing.assert_allclose(pb.fit(pb.models.bernoulli, **data).sample(1)["rate"], 0.02, 0.05)


def scaled(by):
    def likelihood(z, x, reward):
        with handlers.scale(scale=by(z, reward)):
            numpyro.sample("reward", dist.Poisson(jnp.exp(z)), obs=reward)

    return on_a_latent(likelihood)


def written(family, value=lambda reward: reward):
    return on_a_latent(lambda z, x, y: numpyro.sample("reward", family(z, y), obs=value(y)))


def with_a_factor(z, x, reward):
    numpyro.factor("bonus", z * numpyro.sample("reward", dist.Normal(z), obs=reward) ** 2)


INSUFFICIENT = {
    "'reward' is StudentT": written(lambda z, y: dist.StudentT(4, z)),
    "'reward' is LogNormal": written(lambda z, y: dist.LogNormal(z)),
    "scale .* on the latent 'z'": written(lambda z, y: dist.Normal(0, jnp.exp(z))),
    "concentration .* on the latent": written(lambda z, y: dist.Gamma(jnp.exp(z))),
    "distribution .* on the reward": written(lambda z, y: dist.Normal(z * y)),
    "mask .* on the reward": written(lambda z, y: dist.Normal(z).mask(y > 0)),
    "mask .* on the latent": written(lambda z, y: dist.Normal(z).mask(z > 0)),
    "other than the reward": written(lambda z, y: dist.Normal(z), jnp.log),
    "other than the reward itself": written(lambda z, y: dist.Normal(z), lambda y: y.astype(int)),
    "something other": written(lambda z, y: dist.Bernoulli(logits=z), lambda y: y.astype(bool)),
    "handlers.scale .* on the reward": scaled(lambda z, y: 1.0 if y is None else 1 + y),
    "handlers.scale .* on the latent": scaled(lambda z, y: jnp.exp(z)),
    "factor 'bonus'": on_a_latent(with_a_factor),
}


@pytest.mark.parametrize("cause", INSUFFICIENT)
def test_trials_are_refused_where_the_total_is_not_sufficient(cause):
    with pytest.raises(ValueError, match=f"sufficient, but .*{cause}.* Pass a row for each"):
        pb.fit(INSUFFICIENT[cause], context=[0, 1], reward=[3, 4], trials=2)


@pytest.mark.verify
def test_an_agent_proves_totals_of_the_model_as_it_was_read():
    family = {"now": dist.Laplace}

    def model(arm, num_arms, reward=None):
        mean = numpyro.sample("mean", dist.Normal().expand([num_arms]))
        numpyro.sample("reward", family["now"](mean[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(model, pb.SMC()), NAMES)
    family["now"] = dist.Normal
    with pytest.raises(ValueError, match="is Laplace"):
        agent.learn(["a"], [3.0], trials=2)


@pytest.mark.parametrize(
    ("reward", "counting", "message"),
    [
        ([0, 2, 6], {"trials": [0, 5, 5]}, r"(?i)(?=.*row 2).*6.0.* \(the total of 5 trials\)"),
        ([0, 2, -1], {"trials": [0, 5, 5]}, r"(?i)(?=.*row 2).*-1.0.*outside the support"),
        ([0, 2, 0.4], {"trials": [0, 5, 5]}, "0.4 in row 2 must be a whole number"),
        ([0, 2, 1], {"trials": [0, 5, 0]}, "row 2 is the total of 0 trials"),
        ([7, 1, 2], {"weight": [0, 1, 1]}, "(?i)row 2"),
        ([0, 1, 1], {"trials": [1, 2.5, 1]}, "whole number.*row 1 holds 2.5"),
        ([0, 1, 1], {"trials": -1}, "not negative, but is -1"),
        ([0, 1, 1], {"weight": [1, 1, -2]}, "0 or more, but row 2"),
        ([0, 1, 1], {"weight": [1, np.inf, 1]}, "weight must be finite"),
        ([0, 1, 1], {"weight": 1e308}, "more than a float"),
        ([0, 1, 1], {"weight": [1, 1]}, "weight has 2"),
        ([0, 1, 1], {"weight": [[1], [1], [1]]}, "single column"),
        ([0, 1, 1], {"weight": "views"}, "must hold numbers"),
        ([0, 1, 1], {"weight": np.ma.array([1, 1, 1], mask=[0, 1, 0])}, "masked entry"),
        ([0, 1, 1], {"trials": pl.Series([1, None, 1])}, "trials must be finite"),
        ([0, 1, 1], {"trials": 2**53 + 1}, "rounded"),
    ],
)
def test_bad_counts_are_refused_by_the_users_row(reward, counting, message):
    with pytest.raises(ValueError, match=message):
        pb.fit(pb.models.bernoulli, arm=[0, 1, 1], reward=reward, num_arms=2, **counting)
    agent = pb.Agent(CLICKS, [0, 1])
    before = agent.summary()
    with pytest.raises(ValueError, match=message):
        agent.learn([0, 1, 1], reward, **counting, id="day")
    pd.testing.assert_frame_equal(agent.summary(), before)
    agent.learn([0], [1], id="day")


def test_a_models_own_argument_is_not_taken_for_the_option():
    def model(arm, num_arms, reward=None, weight=1.0):
        pb.models.gaussian(arm, num_arms, reward, noise=weight)

    data = {"arm": [0], "reward": [1.0], "weight": 3}
    with pytest.raises(ValueError, match="own argument 'weight'"):
        pb.fit(model, **data, num_arms=2)
    with pytest.raises(ValueError, match="own argument 'weight'"):
        pb.Agent(pb.Thompson(model), [0, 1]).learn(**data)
    posterior = pb.fit(functools.partial(model, weight=1.0), **data, num_arms=2)
    np.testing.assert_allclose(posterior.moments()[0]["mean"], [0.75, 0])


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pl.Series, pa.array, jnp.array])
def test_counts_come_in_any_container(column):
    found = means(arm=[0, 1], reward=[6, 2], trials=column([3, 1]), weight=column([1.0, 0.5]))
    np.testing.assert_allclose(found, [6 / 4, 1 / 1.5])


def test_counts_are_matched_by_label():
    table = pd.DataFrame({"arm": [0, 1], "reward": [6.0, 2.0], "n": [3, 1]}, ["x", "y"])
    log, backwards = pb.read_log(table), table["n"][::-1]
    for data in ({"arm": table["arm"], "reward": table["reward"]}, {"log": log}):
        np.testing.assert_allclose(means(**data, trials=backwards), [6 / 4, 2 / 2])
        np.testing.assert_allclose(means(**data, weight=backwards), [18 / 4, 2 / 2])
        with pytest.raises(ValueError, match="labels"):
            means(**data, weight=backwards.set_axis(["y", "z"]))
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), [0, 1])
    agent.learn(log, weight=backwards)
    agent.learn(table["arm"], table["reward"], trials=backwards)
    np.testing.assert_allclose(agent.posterior.moments()[0]["mean"], [24 / 7, 4 / 3])
    with pytest.raises(ValueError, match="labelled by arm"):
        pb.Agent(CLICKS, NAMES).learn(NAMES, [1, 1], trials=pd.Series({"b": 2, "a": 9}))


def test_rows_that_count_for_nothing_leave_the_prior():
    for counting in ({"weight": 0}, {"trials": [0, 0]}):
        assert not means(arm=[0, 1], reward=[0.0, 0.0], **counting).any()
    agent = pb.Agent(pb.Thompson(shop), ["a"])
    agent.learn(["a"], {"reward": [0], "pages": [0], "wait": [0.0]}, trials=0)
    assert agent.summary()["count"]["a"] == 0


def test_the_count_is_whole_for_as_long_as_it_can_be(tmp_path):
    agent = pb.Agent(CLICKS, NAMES)
    agent.learn(NAMES, [1, 1], trials=[3 * 10**9, 4], weight=2.0)
    assert agent.summary()["count"].dtype == np.int64
    for weight in (0.5, 2.0**63):
        agent = pb.Agent(CLICKS, NAMES)
        agent.learn(["a"], [1], weight=weight)
        agent.save(tmp_path / "agent")
        agent = pb.Agent.load(tmp_path / "agent", CLICKS)
        agent.observe(agent.choose(eligible=["b"]).id, 1)
        assert agent.summary()["count"].tolist() == [weight, 1]


def test_ucb_learns_totals():
    counted, repeated = pb.Agent(pb.UCB(), NAMES), pb.Agent(pb.UCB(), NAMES)
    counted.learn(NAMES, [3, 0.5], trials=[10, 2], weight=[1, 2])
    repeated.learn(["a"] * 10 + ["b"] * 4, [1] * 3 + [0] * 7 + [0.5, 0] * 2)
    for id in range(30):
        for agent in (counted, repeated):
            agent.observe(agent.choose(id=id).id, 0)
    assert counted.log().to_frame().equals(repeated.log().to_frame())
    with pytest.raises(ValueError, match=r"Row 1 .*5 trials.*in \[0, 1\]"):
        counted.learn(NAMES, [1, 6], trials=5)


def test_a_users_policy_gets_weights_and_no_totals():
    class MostPlayed(pb.Policy):
        def init(self, task, key):
            return jnp.zeros(task.num_arms)

        def update(self, state, feedback, key):
            return state.at[feedback.batch.rows.arm].add(feedback.batch.weight), {}

        def choose(self, state, offer, step, key):
            return offer.maximise(lambda rows: state[rows.arm], key)

    agent = pb.Agent(MostPlayed(), NAMES, propensities=False)
    agent.learn(["a", "a", "b"], [1, 1, 1], weight=[1, 1, 2.5])
    assert agent.choose().arm == "b"
    with pytest.raises(ValueError, match="MostPlayed has no model"):
        agent.learn(["a"], [1], trials=2)


@pytest.mark.parametrize(
    ("policy", "features"),
    [
        (pb.Thompson(pb.models.bernoulli, bernoulli_trial=True), None),
        (pb.Thompson(pb.models.linear, predictor=pb.predictors.Ridge()), np.eye(2)),
    ],
)
def test_a_substitute_replaces_the_reward_of_each_occasion(policy, features):
    arms = NAMES if features is None else pd.DataFrame(features, NAMES)
    counted, repeated = (pb.Agent(policy, arms, seed=0) for _ in range(2))
    counted.learn(NAMES, [0.3, 0.6], weight=[40, 20])
    repeated.learn(["a"] * 40 + ["b"] * 20, [0.3] * 40 + [0.6] * 20)
    for counting, message in (
        ({"weight": 0.5}, "cannot count 0.5 times"),
        ({"weight": 10**7}, "past the limit"),
        ({"trials": 2}, "reward of each occasion"),
    ):
        with pytest.raises(ValueError, match=message):
            counted.learn(NAMES, [0.3, 0.6], **counting)
    pd.testing.assert_frame_equal(counted.summary(), repeated.summary())


@pytest.mark.verify
def test_calibrate_draws_a_reward_for_each_occasion():
    run = functools.partial(pb.calibrate, pb.models.gaussian, simulations=20, num_arms=2)
    repeated = run(arm=[0] * 6 + [1] * 2)
    assert run(arm=[0, 1, 1], trials=[3, 0, 1], weight=2).ranks.equals(repeated.ranks)
    with pytest.raises(ValueError, match=r"for each occasion, so a row cannot count 0\.5"):
        run(arm=[0, 1], weight=0.5)


@pytest.mark.verify
def test_explain_and_compare_take_counts():
    for counting in ({"trials": 10}, {"trials": [10, 20], "weight": 0.5}):
        assert pb.explain(pb.models.bernoulli, num_arms=2, **counting).exact
    assert pb.explain(pb.models.linear, features=np.eye(2), weight=[1, 2]).exact
    with pytest.raises(ValueError, match="StudentT"):
        pb.explain(observing(lambda z, x: dist.StudentT(4, z)), context=1, trials=5)
    methods = {"laplace": pb.Laplace()}
    data = {"arm": [0, 1], "reward": [0, 1], "num_arms": 2}
    close = [
        pb.compare_posteriors(pb.models.bernoulli, methods, **data | more).table["close"]["laplace"]
        for more in ({"weight": 1000}, {"reward": [300, 400], "trials": 1000})
    ]
    assert close == [False, True]  # only the second posterior is near a Gaussian


@pytest.mark.both_stacks
def test_arviz_shows_the_weights():
    fit = functools.partial(pb.fit, pb.models.bernoulli, arm=[1], num_arms=2)
    assert "weight" not in fit(reward=[1]).to_arviz()["constant_data"]
    data = fit(reward=[3], trials=10).to_arviz()
    shown = data["observed_data"]["reward"].values, data["constant_data"]["weight"].values
    assert dict(zip(*shown, strict=True)) == {1: 3, 0: 7}
