"""Missing numbers: where they reach a model, and how they are refused elsewhere."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ppl_bandits as pb

WITH_GAPS = functools.partial(pb.models.linear_per_arm, missing=True)
X = np.where(np.arange(60) % 4 == 1, np.nan, np.linspace(-2, 2, 60))
FILLED = np.column_stack([np.nan_to_num(X), np.isnan(X)])
REWARD = FILLED @ [1.0, -2.0] + np.random.default_rng(0).normal(size=60)


def least_squares(design, reward):
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design)
    return covariance @ design.T @ reward, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize(
    "context",
    [
        {"x": [1, None]},
        {"x": [1.0, np.nan]},
        {"x": np.ma.masked_equal([1, -999], -999)},
        {"x": list(np.ma.masked_equal([1, -999], -999))},
        [{"x": 1}, {"x": pd.NA}],
        pd.DataFrame({"x": pd.array([1, None], "Int64")}),
        pd.DataFrame({"x": pd.array([True, None], "boolean")}),
        pl.DataFrame({"x": [1, None]}),
        pa.table({"x": [1, None]}),
    ],
)
def test_every_kind_of_gap_is_nan(context):
    agent = pb.Agent(pb.Uniform(), ["a"])
    agent.observe_many(agent.choose_many(context)["id"], [0, 0])
    np.testing.assert_array_equal(agent.log().to_frame()["x"], [1, np.nan])


def test_a_ready_made_regression_gives_the_gaps_a_weight(tmp_path):
    policy = pb.Thompson(WITH_GAPS)
    agent = pb.Agent(policy, ["a"])
    for x, reward in zip(X, REWARD, strict=True):
        agent.observe(agent.choose({"x": -2 if x == -2 else x}).id, reward)  # first a whole number
    agent.save(tmp_path / "agent")
    agent.log().to_frame().to_csv(tmp_path / "log.csv", index=False)
    log = pb.read_log(tmp_path / "log.csv", context=["x"])
    loaded = pb.Agent.load(tmp_path / "agent", policy)
    for posterior in (agent.posterior, loaded.posterior, pb.fit(WITH_GAPS, log=log)):
        found = [moment["weights"][0] for moment in posterior.moments()]
        np.testing.assert_allclose(found, least_squares(FILLED, REWARD))
    assert agent.check().ok
    with pytest.raises(ValueError, match=r"context\['x'\] is missing"):
        agent.switch(pb.Thompson(pb.models.linear_per_arm))


def masking(context, reward=None):
    """Its slope in `weights[0]` is 0 times NaN for a missing cell."""
    weights = numpyro.sample("weights", dist.Normal().expand((2,)))
    mean = jnp.where(jnp.isnan(context), weights[1], weights[0] * context)
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def summing(context, reward=None):
    weights = numpyro.sample("weights", dist.Normal().expand((2,)))
    mean = jnp.nan_to_num(weights[0] * context) + weights[1] * jnp.isnan(context)
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def comparing(context, reward=None):
    """It has a summary, since its noise is learnt, though that is all but known."""
    weights = numpyro.sample("weights", dist.Normal().expand((2,)))
    mean = jnp.where(context > -10, weights[0] * context, weights[1])
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 0.01))
    numpyro.sample("reward", dist.Normal(mean, noise), obs=reward)


@pytest.mark.verify(but=["masking-Laplace"])
@pytest.mark.parametrize(
    ("model", "method"),
    [
        pytest.param(model, method, id=f"{model.__name__}-{method.name}")
        for model in (masking, summing, comparing)
        for method in (pb.Auto(), pb.Laplace(), pb.NUTS())
    ],
)
def test_a_gap_behind_a_choice_spoils_no_gradient(model, method):
    mean, sd = pb.fit(model, method, context=X, reward=REWARD).moments()
    expected_mean, expected_sd = least_squares(FILLED, REWARD)
    np.testing.assert_array_less(np.abs(mean["weights"] - expected_mean), 0.15 * expected_sd)
    np.testing.assert_allclose(sd["weights"], expected_sd, rtol=0.1)


def minding_one(arm, context, num_arms, reward=None):
    """It allows for a missing age, and for a missing income under the first arm alone."""
    weights = numpyro.sample("weights", dist.Normal().expand((num_arms,)))
    income = jnp.where(arm == 0, 0.0, context["income"])
    mean = weights[arm] * (jnp.nan_to_num(context["age"]) + income)
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def test_a_refusal_names_the_column_that_the_model_cannot_do_without():
    rows = {"age": [1.0, None, None], "income": [1.0, 1.0, None]}
    neither = {"age": None, "income": None}
    agent = pb.Agent(pb.Thompson(minding_one), ["a", "b"])
    agent.learn(["b", "b", "a"], [1, 1, 1], rows)
    agent.choose(neither, eligible=["a"])
    table = pd.DataFrame(rows | {"arm": ["b", "b", "a"], "reward": 1.0})
    log = pb.read_log(table, propensity=0.5, context=["age", "income"])
    for call in (
        lambda: agent.choose(neither),
        lambda: agent.choose_many(rows),
        lambda: agent.summary(neither),
        lambda: agent.learn(["b"] * 3, [1, 1, 1], rows),
        lambda: agent.posterior.predict(arm=["b"] * 3, context=rows),
        lambda: pb.fit(minding_one, arm=[1] * 3, reward=[1] * 3, context=rows, num_arms=2),
        lambda: pb.evaluate(agent, log),
        lambda: pb.replay(pb.Thompson(minding_one), log),
    ):
        with pytest.raises(ValueError, match=r"context\['income'\] is missing.*missing=True"):
            call()
    summary = agent.summary({"age": None, "income": 1.0})
    assert summary[["count", "pending"]].sum().tolist() == [3, 1]


def by_city(context, categories, reward=None):
    effect = numpyro.sample("effect", dist.Normal().expand((categories["city"],)))
    numpyro.sample("reward", dist.Normal(effect[context["city"]]), obs=reward)


@pytest.mark.verify(but=["own"])
@pytest.mark.parametrize("model", [by_city, WITH_GAPS], ids=["own", "ready-made"])
def test_a_column_that_starts_with_gaps_may_turn_out_to_be_text(model):
    agent = pb.Agent(pb.Thompson(model), ["a"])
    agent.observe(agent.choose({"city": np.nan}).id, 3.0)
    agent.learn(["a"], [3.0], {"city": [None]})
    waiting = agent.choose({"city": None})
    agent.observe(agent.choose({"city": "Lima"}).id, -4.0)
    agent.observe(waiting.id, 2.0)
    assert agent.log().categories == {"city": [None, "Lima"]}
    (mean,) = agent.posterior.moments()[0].values()
    np.testing.assert_allclose(mean.ravel(), [2, -2], atol=1e-9)


def test_a_log_reads_empty_cells_as_missing(tmp_path):
    lines = ["arm,reward,age,city,user", "a,1,30,Lima,7", "b,0,,,", "a,0,NA,NA,10", "b,1,4.5, ,7"]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    context = ["age", "city", "user"]
    log = pb.read_log(tmp_path / "log.csv", context=context, categories={"user": "open"})
    assert log.categories == {"city": ["Lima", "NA", None], "user": [7, 10, None]}
    np.testing.assert_array_equal(log.to_frame()["age"], [30, np.nan, np.nan, 4.5])
    log.to_frame().to_csv(tmp_path / "again.csv", index=False)
    again = pb.read_log(tmp_path / "again.csv", context=context)
    assert again.categories == log.categories
    pd.testing.assert_frame_equal(again.to_frame()[context], log.to_frame()[context])
    with pytest.raises(ValueError, match="must not be empty"):
        pb.read_log(tmp_path / "log.csv", context=context, categories={"city": ["Lima", "NA"]})
