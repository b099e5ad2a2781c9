"""A model knows arms and levels by their places, so a log keeps their order."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb

ARMS = ["small", "large", "unsold", "bundle"]
PRICES = np.array([4.0, 21.0, 9.0, 40.0])


def priced(arm, num_arms, reward=None):
    share = numpyro.sample("share", dist.Normal(0.0, 1.0).expand((num_arms,)))
    numpyro.sample("reward", dist.Normal(share[arm] * jnp.asarray(PRICES)[arm], 1.0), obs=reward)


def serve(agent, arms, count=20):
    for arm in arms:
        made = agent.choose_many(count=count, eligible=[arm])
        agent.observe_many(made["id"], np.resize([1.0, 3.0], count))


def through(medium, log, folder, **options):
    frame = log.to_frame()
    if medium == "csv":
        frame.to_csv(folder / "log.csv", index=False)
    if medium == "parquet":
        frame.to_parquet(folder / "log.parquet")
    sources = {"frame": frame, "polars": medium == "polars" and pl.from_pandas(frame)}
    source = sources.get(medium, folder / f"log.{medium}")
    return log if medium == "itself" else pb.read_log(source, **options)


@pytest.mark.parametrize("medium", ["itself", "frame", "polars", "csv", "parquet"])
def test_a_fit_to_an_agents_log_is_its_posterior(medium, tmp_path):
    agent = pb.Agent(pb.Thompson(priced), ARMS[:3])
    serve(agent, ["small", "large"])
    agent.add_arm("bundle")
    agent.remove_arm("small")
    serve(agent, ["bundle"])
    log = through(medium, agent.log(), tmp_path, eligible="eligible")
    assert log.arms == ARMS
    exact = np.array([1, 1, 0, 1]) * 40 * PRICES / (1 + 20 * PRICES**2)
    heir = pb.Agent(pb.Thompson(priced), ARMS)
    heir.learn(log)
    for posterior in (agent.posterior, heir.posterior, pb.fit(priced, log=log)):
        assert posterior.moments()[0]["share"] == pytest.approx(exact)


@pytest.mark.parametrize("medium", ["itself", "csv"])
def test_an_arm_that_returns_does_not_shift_later_ones(medium, tmp_path):
    agent = pb.Agent(pb.Uniform(), ["b", "a"])
    agent.remove_arm("b")
    agent.add_arm("b")
    agent.add_arm("c")
    serve(agent, ["a", "b", "c"])
    log = through(medium, agent.log(), tmp_path)
    assert log.arms == ["b", "a", "c"]
    exact = np.array([0, 1, 1, 1]) * 40 * PRICES / (1 + 20 * PRICES**2)
    assert pb.fit(priced, log=log).moments()[0]["share"] == pytest.approx(exact)


@pytest.mark.verify
def test_evaluate_and_replay_number_the_arms_as_the_agent_did():
    def known(arm, reward=None):
        scale = numpyro.sample("scale", dist.Normal(1.0, 0.01))
        numpyro.sample("reward", dist.Normal(scale * jnp.asarray(PRICES)[arm], 1.0), obs=reward)

    agent = pb.Agent(pb.Uniform(), ARMS)
    made = agent.choose_many(count=600)
    price = made["arm"].map(dict(zip(ARMS, PRICES, strict=True)))
    agent.observe_many(made["id"], price + np.random.default_rng(0).normal(size=600))
    log = agent.log()
    assert pb.evaluate([0, 1, 0, 0], log, known)["value"]["dm"] == pytest.approx(21, abs=0.2)
    assert pb.replay(pb.Thompson(known), log).summary()["mean"].item() == pytest.approx(40, abs=0.4)
    assert pb.fit(known, log=log).check().ok


TABLE = pd.DataFrame({"arm": ["small", "large", "bundle"] * 20, "reward": [1.0, 3.0] * 30})


def test_arms_sets_the_order_of_any_log():
    exact = np.array([1, 1, 0, 1]) * 40 * PRICES / (1 + 20 * PRICES**2)
    assert pb.read_log(TABLE).arms == ["bundle", "large", "small"]
    for data in ({"log": pb.read_log(TABLE, arms=ARMS)}, {"log": pb.read_log(TABLE), "arms": ARMS}):
        assert pb.fit(priced, **data).moments()[0]["share"] == pytest.approx(exact)
        assert "share[4]" in repr(pb.explain(priced, **data))
    features = pd.DataFrame({"price": PRICES}, ARMS)
    assert "weights[1]" in repr(pb.explain(pb.models.linear, log=pb.read_log(TABLE), arms=features))


def test_arms_that_do_not_fit_are_refused():
    gap = pb.read_log({"arm": [0, 2], "reward": [1, 0]})
    pools = TABLE.assign(pool="small|large|bundle|other")
    for call, message in [
        (lambda: pb.read_log(TABLE, arms=ARMS[:2]), r"row 2, holds 'bundle'.*arms="),
        (lambda: pb.read_log(pools, arms=ARMS, eligible="pool"), "'other' is not among the arms"),
        (lambda: pb.read_log(TABLE, arms=ARMS * 2), "listed twice"),
        (lambda: pb.read_log(TABLE, arms=set(ARMS)), "in order"),
        (lambda: pb.read_log(TABLE, arms=ARMS, categories={"arm": ARMS}), "both list the arms"),
        (lambda: pb.fit(priced, log=pb.read_log(TABLE), arms=ARMS[:2]), "plays 'bundle'"),
        (lambda: pb.fit(priced, log=gap, num_arms=4), r"arms=range\(4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_order_outlives_a_filter_and_a_join():
    frame = pb.read_log(TABLE, arms=ARMS).to_frame()
    assert pb.read_log(frame[frame["arm"] == "large"].sample(3, random_state=0)).arms == ARMS
    later = pb.read_log(TABLE, arms=[*ARMS, "new"]).to_frame()
    assert pb.read_log(pd.concat([frame, later])).arms == [*ARMS, "new"]
    mixed = pd.concat([frame, pb.read_log(TABLE, arms=ARMS[::-1]).to_frame()])
    with pytest.raises(ValueError, match="another order of arms"):
        pb.read_log(mixed)
    assert pb.read_log(mixed, arms=ARMS).arms == ARMS
    assert list(pb.read_log(TABLE).to_frame()) == ["arm", "reward"]


def test_many_arms_do_not_swell_a_file(tmp_path):
    arms = [*(f"a long name for item {number}" for number in range(9000)), *ARMS]
    log = pb.read_log(TABLE, arms=arms)
    assert through("csv", log, tmp_path).arms == arms
    assert (tmp_path / "log.csv").stat().st_size < 2 * len(repr(arms))
    with pytest.raises(ValueError, match="are gone"):
        pb.read_log(log.to_frame()[1:])


NAMES = st.sampled_from(["b", "a", "NO", "yes", "10", "None", "a.", 30, 10, 2.5])


@given(st.lists(NAMES, min_size=1, unique=True), st.booleans(), st.data())
def test_any_arms_and_levels_come_back_from_csv(tmp_path_factory, names, ranked, data):
    if {"10", 10} <= set(names):  # a file cannot tell such levels apart
        names.remove(10)
    cells = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=4))
    table = pd.DataFrame({"arm": pd.Series(cells, dtype=object), "reward": 0})
    levels = pd.CategoricalDtype(pd.Index(names, dtype=object), ranked)
    log = pb.read_log(
        table.assign(x=table["arm"]), context="x", arms=names, categories={"x": levels}
    )
    back = through("csv", log, tmp_path_factory.mktemp("log"), context="x")
    assert (back.arms, back.categories, back.categories["x"].ordered) == (
        names,
        {"x": names},
        ranked,
    )
    assert back.to_frame()["x"].tolist() == back.to_frame()["arm"].tolist() == cells


def test_a_file_keeps_the_share_of_open_decisions(tmp_path):
    agent = pb.Agent(pb.Uniform(), ARMS)
    made = agent.choose_many(count=600)
    agent.observe_many(made["id"][:400], np.resize([0.0, 1.0], 400))
    tables = []
    for medium in ("itself", "csv"):
        log = through(medium, agent.log(), tmp_path, propensity="propensity")
        with pytest.warns(pb.InferenceWarning, match="reward"):
            tables.append(pb.evaluate([0.25] * 4, log))
    pd.testing.assert_frame_equal(*tables)


def test_a_replay_allows_for_open_decisions():
    agent = pb.Agent(pb.Uniform(), ["a", "b"])
    made = agent.choose_many(count=2000)
    reward = np.resize([1.0, 0.0, 0.0, 0.0], 2000)
    closed = (reward > 0) | (np.arange(2000) < 400)  # zeros come late
    with pytest.warns(pb.InferenceWarning, match="Most decisions have had no reward"):
        agent.observe_many(made["id"][closed], reward[closed])
    with pytest.warns(pb.InferenceWarning, match="lacks 60%"):
        found = pb.replay(pb.Uniform(), agent.log()).summary().iloc[0]
    assert found["low"] < reward.mean() < found["mean"] < found["high"]


@pytest.mark.parametrize("levels", [2, 1000])
def test_a_replay_refuses_even_counts_that_follow_the_context(levels):
    rng = np.random.default_rng(0)
    x = rng.integers(levels, size=2000)
    arm = (rng.random(2000) < np.where(x < levels / 2, 0.2, 0.8)).astype(int)
    log = pb.read_log({"arm": arm, "reward": arm * 0, "x": x}, context="x")
    with pytest.raises(ValueError, match="in some contexts"):
        pb.replay(pb.Uniform(), log)
