"""Text columns reach the regressions one-hot, and a log stands in for data."""

import functools
import pathlib

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
from checks import final, ridge

import ppl_bandits as pb

TESTS = pathlib.Path(__file__).parents[1]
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
    pb.explain(model, context=context, categories={"city": CITIES})
    assert told[-1] == {"city": 3}
    pb.explain(functools.partial(model, categories="mine"), context=[1.0])
    assert told[-1] == "mine"


def test_a_value_that_no_weight_reaches_is_announced():
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b"])
    agent.learn(pb.read_log(TABLE, context="x"))
    with pytest.warns(pb.InferenceWarning, match="intercept=True"):
        agent.summary({"x": 0.0})


def test_each_of_two_levels_has_a_weight_without_an_intercept():
    log = pb.read_log(TABLE, context="visitor")
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b"])
    agent.learn(log)
    cells = TABLE.groupby(["arm", "visitor"])["reward"]
    expected = (cells.sum() / (cells.count() + 1)).unstack()
    for posterior in (agent.posterior, pb.fit(pb.models.linear_per_arm, log=log)):
        np.testing.assert_allclose(posterior.moments()[0]["weights"], expected)


def test_two_ranked_levels_have_a_weight_each():
    size = pd.Categorical(["small", "large"], ["small", "large"], ordered=True)
    posterior = pb.fit(pb.models.linear, features={"size": size}, reward=[2.0, 6.0])
    assert posterior.moments()[0]["weights"] == pytest.approx([1, 3])


def test_a_lone_level_has_a_weight_and_a_predictor_sees_two():
    alone = pb.fit(pb.models.linear, features={"x": pd.Categorical(["s"] * 3)}, reward=[2.0] * 3)
    assert alone.moments()[0]["weights"] == pytest.approx([1.5])
    ridge_ = pb.predictors.Ridge()._for_levels((("x", 2),))
    assert len(ridge_.init(pb.extend.Rows(0, None, {"x": jnp.array(0)}))[0]) == 2


def own_and_ready_made(arm, context, num_arms, categories, reward=None):
    assert categories == {"visitor": 2}
    pb.models.linear_per_arm(arm, context, num_arms, reward, categories=categories)


@pytest.mark.parametrize("model", [pb.models.linear_per_arm, own_and_ready_made])
def test_a_released_agent_keeps_its_one_weight_for_two_levels(model, tmp_path):
    """The release's agent learnt 3 for "known" and 2 for "new", on four rows each of arm "a"."""
    policy = pb.Thompson(model)
    agent = pb.Agent.load(TESTS / "fixtures" / "format-2" / "two_levels.agent", policy)
    agent.learn(["a"], [7.0], {"visitor": ["new"]})
    agent.save(tmp_path / "again")
    agent = pb.Agent.load(tmp_path / "again", policy)
    assert agent.posterior.moments()[0]["weights"] == pytest.approx(np.array([[15 / 6], [0]]))
    agent.switch(policy)
    assert agent.posterior.moments()[0]["weights"][0] == pytest.approx([12 / 5, 15 / 6])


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
def test_levels_for_no_column_are_refused(entry):
    with pytest.raises(ValueError, match="declares 'Zone', but the column is called 'zone'"):
        entry(ZONES, categories={"Zone": [10, 20, 30]})
    for categories in ({"zones": [10, 20, 30]}, {"zone": [10, 20, 30], "city": CITIES}):
        with pytest.raises(ValueError, match=r"'(zones|city)', which is none of the columns"):
            entry(ZONES, categories=categories)


def test_levels_for_a_column_that_is_not_read_do_no_harm():
    assert read(ZONES.assign(city="Oslo"), categories={"city": CITIES}).categories == {}
    with pytest.raises(ValueError, match="List the arms in arms="):
        explain(ZONES, categories={"arm": ["a"]})


@pytest.mark.parametrize("source", ["pandas", "arrow", "backend", "dict", "parquet"])
def test_a_categorical_of_numbers_holds_levels(source, tmp_path):
    table = ZONES.assign(reward=[6.0, 2.0, 4.0]).astype({"zone": "category"})
    table.to_parquet(tmp_path / "log.parquet")
    given = {"arrow": pa.table(table), "dict": dict(table), "parquet": tmp_path / "log.parquet"}
    if source == "backend":
        table = pa.table(table).to_pandas(types_mapper=pd.ArrowDtype)
    log = read(given.get(source, table))
    assert log.categories == {"zone": [10, 20, 30]}
    context = pa.table(table[["zone"]]) if source == "arrow" else table[["zone"]]
    model = pb.models.linear_per_arm
    agent = pb.Agent(pb.Thompson(model), ["a"])
    agent.learn(table["arm"], table["reward"], context)
    direct = pb.fit(model, arm=[0] * 3, reward=table["reward"], context=context, num_arms=1)
    for posterior in (agent.posterior, direct, pb.fit(model, log=log)):
        assert posterior.moments()[0]["weights"][0] == pytest.approx([1, 2, 3])
    assert "weights[1]" in repr(explain(ZONES.astype({"zone": pd.CategoricalDtype(ordered=True)})))


def test_a_column_that_was_learnt_as_amounts_stays_so():
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a"])
    agent.learn(ZONES["arm"], ZONES["reward"], ZONES[["zone"]])
    table = ZONES.astype({"zone": "category"})
    with pytest.warns(UserWarning, match="has had it as amounts"):
        agent.learn(table["arm"], table["reward"], table[["zone"]])
    with pytest.warns(UserWarning, match="has had it as amounts"):
        agent.learn(read(table))
    assert agent.posterior.moments()[0]["weights"][0] == pytest.approx([180 / 4201])


@pytest.mark.verify
def test_logs_that_lack_some_answers_still_meet_the_agent():
    def log(cells):
        return read(pd.DataFrame({"arm": "a", "reward": 2.0, "zone": cells}))

    with_levels, with_numbers = (
        pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a"]) for _ in "ab"
    )
    with_levels.learn(log(["yes", "no", "maybe"]))
    with_levels.learn(log(["yes", "no", "no"]))
    assert with_levels.posterior.moments()[0]["weights"][0] == pytest.approx([1, 6 / 4, 4 / 3])
    with_numbers.learn(log(["yes", "no", "yes"]))
    with_numbers.learn(log(["no", "no", "no"]))
    assert with_numbers.posterior.moments()[0]["weights"][0] == pytest.approx([4 / 3])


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
    with pytest.raises(ValueError, match="digits as text"):
        read(ZONES.astype({"zone": str}))
    assert read(ZONES.astype(str)).categories == {}  # as in a file, nothing has a type
    assert read(ZONES.assign(zone=["007", "7", "7.5"])).categories == {"zone": ["007", "7", "7.5"]}


def test_a_model_of_one_reward_refuses_a_dict_of_them():
    with pytest.raises(ValueError, match=r"takes one reward, but got a dict of \['reward'\]"):
        pb.fit(pb.models.bernoulli, log=pb.read_log(ZONES, reward=["reward"]))


def test_a_released_agent_keeps_levels_that_it_never_uses():
    """The release saved it before any request, with levels for "visitor" and "spare"."""
    policy = pb.Thompson(pb.models.linear_per_arm)
    agent = pb.Agent.load(TESTS / "fixtures" / "format-2" / "spare_levels.agent", policy)
    agent.learn(["a"], [4.0], {"visitor": ["new"]})
    assert agent.posterior.moments()[0]["weights"][0] == pytest.approx([2])
