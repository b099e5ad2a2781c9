"""A reward in several parts: as predictions, and in ArviZ."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb

ROWS = 600


def revenue(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        log_basket = numpyro.sample("log_basket", dist.Normal(3, 1))
    numpyro.deterministic("value", rate[arm] * jnp.exp(log_basket[arm] + 0.5**2 / 2))
    bought = numpyro.sample("bought", dist.Bernoulli(rate[arm]), obs=reward["bought"])
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("spend", dist.LogNormal(log_basket[arm], 0.5), obs=reward["spend"])


@pytest.fixture(scope="module")
def agent():
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(revenue, floor=1.0), ["plain", "bundle"], seed=0)
    made = agent.choose_many(count=ROWS)
    bundle = (made["arm"] == "bundle").to_numpy()
    bought = rng.random(ROWS) < 0.6 - 0.2 * bundle
    spend = bought * rng.lognormal(2.5 + bundle, 0.5)
    agent.observe_many(made["id"], {"bought": bought, "spend": spend})
    return agent


def test_a_hurdle_serves_as_predictions(agent):
    table = agent.log().to_frame()
    own = table[table["arm"] == "bundle"]
    sales = np.log(own["spend"][own["spend"] > 0])
    by_hand = own["bought"].mean() * np.exp(sales.mean() + 0.5**2 / 2)
    ips = pb.evaluate("bundle", agent.log(reward="spend"))["value"]["ips"]
    table["reward"] = table["spend"]
    for log in (
        agent.log(),
        agent.log(reward="spend"),
        pb.read_log(table, reward=["spend", "bought"], propensity=0.5),
        pb.read_log(table, reward=["reward", "spend", "bought"], propensity=0.5),
    ):
        found = pb.evaluate("bundle", log, revenue)["value"]
        assert found["ips"] == pytest.approx(ips)
        assert found["dm"] == pytest.approx(by_hand, rel=0.01)


def test_a_hurdle_is_refused_for_any_other_reward(agent):
    table = agent.log().to_frame()
    padded = table.assign(spend=table["spend"].replace(0, 1))
    for log, message in [
        (agent.log(reward="bought"), "not the mean of the reward"),
        (pb.read_log(table, reward="spend", propensity=0.5), r"reward=\['bought', 'spend'\]"),
        (pb.read_log(padded, reward=["bought", "spend"], propensity=0.5), "judged by one number"),
    ]:
        with pytest.raises(ValueError, match=message):
            pb.evaluate("bundle", log, revenue)


def two_sites(arm, reward=None):
    mean = numpyro.sample("mean", dist.Normal().expand((2,)))
    numpyro.deterministic("value", mean[0] + 0 * arm)
    numpyro.sample("first", dist.Normal(mean[0] + 0 * arm), obs=reward["a"])
    numpyro.sample("second", dist.Normal(mean[1] + 0 * arm), obs=reward["b"])


@pytest.mark.both_stacks
@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")  # within ArviZ
def test_loo_and_loo_pit_take_two_observed_sites():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz as az
    reward = pd.DataFrame(np.random.default_rng(0).normal([0, 2], size=(60, 2)), columns=["a", "b"])
    data = pb.fit(two_sites, arm=[0] * 60, reward=reward).to_arviz(
        log_likelihood=True, predictive=True
    )
    left_out = stats.norm((reward.sum() - reward) / 60, np.sqrt(1 + 1 / 60))
    loo = az.loo(data)
    elpd = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    assert elpd == pytest.approx(left_out.logpdf(reward).sum(), abs=0.3)
    for name, exact in zip(reward, left_out.cdf(reward).T, strict=True):
        if az.__version__.startswith("0."):
            found = az.loo_pit(data, y=name)
        else:
            found = az.loo_pit(data)[name]
            np.testing.assert_allclose(az.loo_pit(data, var_names=name)[name], exact, atol=0.04)
        np.testing.assert_allclose(found, exact, atol=0.04)  # 5 standard errors of 4,000 draws


def test_a_log_that_is_judged_by_one_part_still_teaches_all(agent):
    table = agent.log().to_frame()
    table["reward"] = table["spend"]
    parts = ["reward", "bought", "spend"]
    logs = agent.log(reward="spend"), pb.read_log(table, reward=parts, arms=["plain", "bundle"])
    for log in logs:
        heir = pb.Agent(pb.Thompson(revenue), log.arms)
        heir.learn(log)
        for name, mean in agent.posterior.moments()[0].items():
            assert heir.posterior.moments()[0][name] == pytest.approx(mean)
    one, other = (pb.replay(pb.Thompson(revenue), log).runs for log in logs)
    pd.testing.assert_frame_equal(one, other)


def by_margin(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand((num_arms,)))
    numpyro.deterministic("value", 5 * rate[arm])
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def of_logarithms(arm, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal().expand((num_arms,)))
    numpyro.sample("reward", dist.Normal(mean[arm]), obs=jnp.log1p(reward))


def test_a_value_on_another_scale_is_no_prediction(agent):
    table = agent.log().to_frame()
    table["reward"] = table["bought"]
    for model, reward in [
        (by_margin, "bought"),
        (of_logarithms, "spend"),
        (revenue, ["reward", "bought", "spend"]),
    ]:
        with pytest.raises(ValueError, match="not the mean of the reward"):
            pb.evaluate("bundle", pb.read_log(table, reward=reward, propensity=0.5), model)
