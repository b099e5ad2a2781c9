"""A posterior as the prior of a new experiment."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import paired_z, ridge
from numpyro.infer import Predictive
from scipy import stats

import ppl_bandits as pb


def headlines(arm, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Beta(1, 1))
    strength = numpyro.sample("strength", dist.LogNormal(2, 2))
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(mean * strength, (1 - mean) * strength))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


@pytest.fixture(scope="module")
def old():
    rng = np.random.default_rng(0)
    clicks = rng.binomial(500, rng.beta(4, 76, 40))
    return pb.fit(headlines, arm=np.arange(40), reward=clicks, trials=500, num_arms=40)


def test_the_prior_is_the_posterior_and_keeps_its_plan(old):
    prior, wanted = old.as_prior(), old.sample(4000)
    drawn = Predictive(prior, num_samples=4000)(jax.random.key(0), arm=jnp.arange(2), num_arms=2)
    for name in ("mean", "strength"):
        assert stats.ks_2samp(drawn[name], wanted[name]).statistic < 0.05
    assert np.corrcoef(drawn["mean"], drawn["strength"])[0, 1] == pytest.approx(
        np.corrcoef(wanted["mean"], wanted["strength"])[0, 1], abs=0.07
    )
    plans = [str(pb.explain(model, arm=[0], num_arms=20)) for model in (prior, headlines)]
    steps = [plan[plan.index("Auto") :].splitlines() for plan in plans]
    assert "collapse" in plans[0].lower()
    assert steps[0] == steps[1]


@pytest.mark.verify
@pytest.mark.slow
def test_a_learnt_prior_has_less_regret_than_a_flat_one(old):
    rates = np.random.default_rng(1).beta(4, 76, 20)
    policies = {"learnt": pb.Thompson(old.as_prior()), "flat": pb.Thompson(pb.models.bernoulli)}
    result = pb.simulate(pb.envs.Bernoulli(rates), policies, 2000, 100, 50)
    assert paired_z(result, "flat", "learnt") > 4


def line(features, reward=None):
    level = numpyro.sample("level", dist.Normal(0, 2))
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([2]))
    numpyro.sample("reward", dist.Normal(level + features @ slopes, 0.5), obs=reward)


def test_two_exact_fits_in_turn_equal_one_and_an_agent_keeps_the_prior(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, size=(16, 2)), rng.normal(size=16)
    prior = pickle.loads(pickle.dumps(pb.fit(line, features=x[:8], reward=y[:8]).as_prior()))
    agent = pb.Agent(pb.Thompson(prior), ["a"])
    agent.learn(["a"] * 8, y[8:], features=x[8:])
    agent.save(tmp_path / "a.agent")
    with pytest.raises(ValueError, match="saved_prior=True"):
        pb.Agent.load(tmp_path / "a.agent", pb.Thompson(line))
    posterior = pb.Agent.load(tmp_path / "a.agent", pb.Thompson(line), saved_prior=True).posterior
    mean, covariance = ridge(np.c_[np.ones(16), x], y, 0.5, 4 * np.eye(3))
    assert posterior.method == "Conjugate"
    for found, wanted in zip(posterior.moments(), (mean, np.diag(covariance) ** 0.5), strict=True):
        assert np.hstack([found["level"], found["slopes"]]) == pytest.approx(wanted)


def till(arm, num_arms, reward=None):
    refund = numpyro.sample("refund", dist.Beta(1, 1))
    variance = numpyro.sample("variance", dist.InverseGamma(2, 1))
    level = numpyro.sample("level", dist.Normal(0, 3 * jnp.sqrt(variance)))
    with numpyro.plate("arm", num_arms):
        effect = numpyro.sample("effect", dist.Normal(0, jnp.sqrt(variance)))
    spend = dist.Normal(level + effect[arm], jnp.sqrt(variance))
    numpyro.sample("reward", spend, obs=reward["reward"])
    numpyro.sample("refunded", dist.Bernoulli(refund), obs=reward["refunded"])


def test_conjugate_parts_stay_exact_and_another_model_takes_what_it_shares():
    rng, arm = np.random.default_rng(0), np.arange(48) % 4
    reward = {"reward": rng.normal(5, 2, 48), "refunded": arm == 0}
    first = pb.fit(till, arm=arm, reward=reward, num_arms=4)
    again = pb.fit(first.as_prior(), arm=arm, reward=reward, weight=0, num_arms=4)
    assert again.method == "Conjugate"
    for name in ("refund", "variance", "level"):
        assert stats.ks_2samp(*(x.sample(4000)[name] for x in (first, again))).statistic < 0.05

    def refunds(reward=None, shape=(), prior=dist.Beta, name="refund"):
        rate = numpyro.sample(name, prior(1.0, 1.0).expand(shape))
        numpyro.sample("reward", dist.Bernoulli(rate.mean() if shape else rate), obs=reward)

    found = pb.fit(first.as_prior(refunds), reward=[1] * 10).moments()[0]
    assert found == {"refund": pytest.approx(23 / 60, abs=0.006)}
    for change, message in (
        ({"shape": (2,)}, "learnt with shape"),
        ({"prior": dist.Normal}, "same support"),
        ({"name": "rate"}, "none of the learnt latents"),
    ):
        with pytest.raises(ValueError, match=message):
            pb.fit(first.as_prior(functools.partial(refunds, **change)), reward=[1])


def test_arms_that_share_nothing_hand_nothing_on():
    with pytest.raises(ValueError, match="nothing to inherit"):
        pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2).as_prior()


def test_a_parameter_is_handed_on_twice():
    def shifted(arm, num_arms, reward=None):
        level = numpyro.sample("level", dist.Normal(0, 0.1)) + numpyro.param("shift", 0.0)
        numpyro.sample("reward", dist.Normal(level + 0 * arm, 1), obs=reward)

    model, data = shifted, {"arm": [0, 0], "reward": [6.0, 8.0], "num_arms": 1}
    for _ in range(2):
        model = pb.fit(model, **data).as_prior()
    drawn = Predictive(model, num_samples=400)(jax.random.key(0), arm=jnp.zeros(1), num_arms=1)
    assert drawn["reward"].mean() == pytest.approx(7, abs=0.2)


def test_weights_are_not_handed_to_other_levels_columns_or_arms_in_silence():
    def tabled(arm, context, num_arms, reward=None):
        weight = numpyro.sample("weight", dist.Normal().expand([num_arms, 2]))
        numpyro.sample("reward", dist.Normal(weight[arm, *context.values()], 1), obs=reward)

    data = {"arm": [0], "context": {"device": ["phone"]}, "reward": [5.0], "num_arms": 3}
    old = pb.fit(tabled, categories={"device": ["phone", "desk"]}, **data)
    with pytest.warns(pb.InferenceWarning, match="belong to single arms"):
        prior = old.as_prior()
    with pytest.raises(ValueError, match="another order"):
        pb.fit(prior, categories={"device": ["desk", "phone"]}, **data)
    with pytest.warns(pb.InferenceWarning, match="go by position"):
        pb.Agent(pb.Thompson(prior), range(3)).choose({"tier": 0})
