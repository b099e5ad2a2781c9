"""Text columns reach the regressions one-hot, and a log stands in for data."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import final, ridge

import ppl_bandits as pb

RNG = np.random.default_rng(0)
ROWS, CITIES = 3000, ["Lima", "Oslo", "Pune"]
CITY, ARM, NEW = RNG.integers(3, size=ROWS), RNG.integers(2, size=ROWS), RNG.integers(2, size=ROWS)
RATES = np.array([[0.1, 0.6, 0.2], [0.3, 0.2, 0.7]])
TABLE = pd.DataFrame(
    {
        "arm": np.array(["a", "b"])[ARM],
        "reward": RNG.random(ROWS) < RATES[ARM, CITY],
        "city": np.take(CITIES, CITY),
        "visitor": np.array(["known", "new"])[NEW],
        "x": RNG.normal(size=ROWS),
    }
)
LOG = pb.read_log(TABLE, propensity=0.5, context="city")


@pytest.mark.verify
def test_every_level_gets_its_own_rate():
    agent = pb.Agent(pb.Thompson(pb.models.logistic_per_arm), ["b", "a"])
    agent.learn(LOG)
    means = TABLE.groupby(["city", "arm"])["reward"].mean()
    for city in CITIES:
        found = agent.summary({"city": city})["mean"]
        assert found.to_dict() == pytest.approx(means[city].to_dict(), abs=0.01)
    assert agent.health.ok


def test_the_weights_are_the_intercept_and_then_the_columns_by_name():
    model = functools.partial(pb.models.linear, intercept=True, prior_sd=np.array([3.0, 2, 1, 1]))
    features = TABLE[["x", "visitor", "city"]].astype({"city": "category", "visitor": "category"})
    mean, _ = pb.fit(model, features=features, reward=TABLE["reward"]).moments()
    x = np.column_stack([np.ones(ROWS), np.eye(3)[CITY], NEW, TABLE["x"]])
    expected, _ = ridge(x, TABLE["reward"].to_numpy(float), 1, np.diag([9.0, 4, 4, 4, 1, 1]))
    np.testing.assert_allclose(mean["weights"], expected, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "options", "latents"),
    [
        ("logistic", {"intercept": True}, "weights[5]"),
        ("linear_per_arm", {}, "weights[2, 4]"),
        ("hierarchical_logistic", {"intercept": True}, "offset[2, 5]"),
        ("horseshoe", {"intercept": True}, "local[4], unit[5]"),
        ("hilbert_gp", {}, "weights[36]"),
        ("linear", {"categories": {}}, "weights[2]"),
    ],
)
def test_explain_takes_what_an_agent_takes(name, options, latents):
    model, data = functools.partial(getattr(pb.models, name), **options), {"arms": ["a", "b"]}
    if "arm" in name or "hier" in name:
        data["context"] = {"city": "Oslo", "x": 0.5}
    else:
        data["arms"] = pd.DataFrame({"city": ["Oslo", "Pune"], "x": 0.5}, ["a", "b"])
    assert latents in repr(pb.explain(model, categories={"city": CITIES}, **data))


def test_a_model_is_told_of_its_unordered_columns_only():
    told = []

    def model(context, categories, reward=None):
        told.append(categories)
        numpyro.sample("reward", dist.Normal(numpyro.sample("w", dist.Normal())), obs=reward)

    size = pd.Categorical(["s"], ["s", "m", "l"], ordered=True)
    context = pd.DataFrame({"size": size, "city": "Oslo", "x": 1.0})
    pb.explain(model, context=context, categories={"city": CITIES, "absent": ["a"]})
    assert told[-1] == {"city": 3}
    pb.explain(functools.partial(model, categories="mine"), context=[1.0])
    assert told[-1] == "mine"


def test_a_value_that_no_weight_reaches_is_announced():
    log = pb.read_log(TABLE, context="visitor")
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b"])
    agent.learn(log)
    with pytest.warns(pb.InferenceWarning, match="intercept=True"):
        agent.summary({"visitor": "known"})


@pytest.mark.verify
def test_replay_evaluate_and_simulate_see_the_levels():
    best, policy = RATES.max(0).mean(), pb.Thompson(pb.models.linear_per_arm)
    row = pb.replay(policy, LOG).summary().iloc[0]
    assert row["low"] < best < row["high"] + 0.03  # less what it costs to learn
    target = np.eye(2)[RATES.argmax(0)[CITY]]
    found = pb.evaluate(target, LOG, pb.models.linear_per_arm)["value"]
    assert found["dm"] == pytest.approx(best, abs=4 * 0.5 / (ROWS / 2) ** 0.5)
    world = pb.envs.Classification(TABLE[["city"]].astype("category"), CITY == 1)
    assert final(pb.simulate(world, policy, 300, 4), "Thompson").max() < 40  # a code gives over 100


def test_a_predictor_sees_the_levels():
    arms = pd.DataFrame({"city": pd.Categorical(CITIES)}, list("abc"))
    agent = pb.Agent(pb.Thompson(pb.models.linear, predictor=pb.predictors.Ridge()), arms)
    agent.learn(list("abc") * 500, [1.0, 0.0, 1.0] * 500)
    assert agent.summary()["mean"].tolist() == pytest.approx([1, 0, 1], abs=0.03)


def hurdle(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        buys = numpyro.sample("buys", dist.Beta(1, 1))
        rate = numpyro.sample("rate", dist.Gamma(1, 1))
    numpyro.deterministic("value", buys[arm] * rate[arm])
    numpyro.sample("bought", dist.Bernoulli(buys[arm]), obs=reward["bought"])
    numpyro.sample("items", dist.Poisson(rate[arm]), obs=reward["items"])


def test_a_log_with_several_rewards_stands_in_for_data():
    table = pd.DataFrame({"arm": list("bba"), "bought": ["yes", "yes", "no"], "items": [3, 5, 0]})
    log = pb.read_log(table, reward=["bought", "items"], propensity=0.5)
    assert list(log.to_frame()) == ["arm", "propensity", "bought", "items"]
    agent = pb.Agent(pb.Thompson(hurdle), ["a", "b"])
    agent.learn(log)
    for posterior in (pb.fit(hurdle, log=log), agent.posterior):
        mean, _ = posterior.moments()
        assert mean["buys"] == pytest.approx([1 / 3, 3 / 4], abs=0.02)
        assert mean["rate"] == pytest.approx([1 / 2, 3], abs=0.07)
    agent.observe(agent.choose().id, pd.Series({"items": 2, "bought": 1}))
    assert agent.log().to_frame().loc[0, ["bought", "items"]].tolist() == [1, 2]
    for call, message in [
        (lambda: pb.evaluate([0.5, 0.5], log), "judged by one number"),
        (lambda: pb.fit(hurdle, log=log, arm=[0]), "leave arm out"),
        (lambda: agent.learn(log, [1]), "pass it alone"),
        (lambda: pb.Agent(pb.Thompson(hurdle), ["a"]).learn(log), "plays 'b'"),
        (lambda: pb.read_log(table, reward="items", propensity=1.5), "at most 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.verify
@pytest.mark.parametrize("keep_log", [True, False])
def test_a_reward_after_its_window_is_checked_like_the_rest(keep_log, tmp_path):
    def sales(arm, context, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(jnp.ones(num_arms), 1))
        numpyro.sample("reward", dist.Binomial(context, rate[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(sales), ["a"], 0, False, window=1, keep_log=keep_log)
    agent.choose(2, id="few", time=0)
    agent.choose(9, id="many", time=0)
    agent.update(5)
    agent.choose_many(np.full(1024, 2), time=5)  # without a log, learnt rows make way
    agent.save(tmp_path / "agent")
    for one in (agent, pb.Agent.load(tmp_path / "agent", pb.Thompson(sales))):
        with pytest.raises(ValueError, match=r"'few' got the reward \[5.0\].*support"):
            one.observe("few", 5)
        with pytest.raises(ValueError, match=r"played 1 arm"):
            one.observe("few", [1, 1])
        one.observe("few", 2)
        one.observe("many", 5)


ZONES = pd.DataFrame({"arm": "a", "reward": 1.0, "zone": [30, 10, 20]})


def read(table, **options):
    return pb.read_log(table, context="zone", **options)


def decide(table, **options):
    return pb.Agent(pb.Uniform(), ["a"], 0, False, **options).choose_many(table[["zone"]])


def explain(table, **options):
    return pb.explain(pb.models.linear, features=table[["zone"]], **options)


@pytest.mark.parametrize("entry", [read, decide, explain])
def test_levels_that_go_unused_are_announced(entry):
    with pytest.raises(ValueError, match="declares 'Zone', but the column is called 'zone'"):
        entry(ZONES, categories={"Zone": [10, 20, 30]})
    with pytest.warns(UserWarning, match="'zones', which is none of the columns"):
        entry(ZONES, categories={"zones": [10, 20, 30]})
    with pytest.warns(UserWarning, match="read as amounts"):
        entry(ZONES.astype({"zone": "category"}))
    entry(ZONES, categories={"city": CITIES})
    entry(ZONES.astype({"zone": "category"}), categories={"zone": [10, 20, 30]})
    entry(ZONES.astype({"zone": pd.CategoricalDtype(ordered=True)}))


@pytest.mark.verify
def test_a_series_gets_the_levels_of_its_name():
    model, levels = pb.models.linear_per_arm, {"zone": [10, 20, 30]}
    agent = pb.Agent(pb.Thompson(model), ["a"], categories=levels)
    agent.learn(ZONES["arm"], [6.0, 2.0, 4.0], ZONES["zone"])
    assert agent.posterior.moments()[0]["weights"][0] == pytest.approx([1, 2, 3])
    agent.observe(agent.choose(20).id, 0.0)
    assert agent.log().to_frame()["context"].tolist() == [20]


def test_text_that_may_be_names_is_never_merged_in_silence(tmp_path):
    versions = ZONES.assign(zone=["1.1", "1.10", "1.2"])
    with pytest.raises(ValueError, match=r"'1\.10': as a number it equals '1\.1'"):
        read(versions)
    log = read(versions, categories={"zone": versions["zone"]})
    assert log.to_frame()["zone"].tolist() == ["1.1", "1.10", "1.2"]
    versions.to_csv(tmp_path / "log.csv")
    with pytest.warns(UserWarning, match="as a number it equals"):
        read(tmp_path / "log.csv")
    with pytest.warns(UserWarning, match="digits as text"):
        read(ZONES.astype({"zone": str}))
    assert read(ZONES.assign(zone=["007", "7", "7.5"])).categories == {"zone": ["007", "7", "7.5"]}


def test_a_model_of_one_reward_refuses_a_dict_of_them():
    with pytest.raises(ValueError, match=r"takes one reward, but got a dict of \['reward'\]"):
        pb.fit(pb.models.bernoulli, log=pb.read_log(ZONES, reward=["reward"]))
