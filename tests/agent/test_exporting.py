"""An exported file holds an agent's log, `read_log` gets it back, and no cell is a formula."""

import csv
import datetime as dt
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import whole_log
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from stores import ARMS, COINS, by_city, play

import ppl_bandits as pb
from ppl_bandits.agent.operating import reaching
from ppl_bandits.agent.operating.stored_log import stored_log
from ppl_bandits.logs import writing

NOON = dt.datetime(2024, 3, 1, 12, 0, 0, 123456, tzinfo=dt.UTC)


def empty(store):
    return pb.Agent(pb.Uniform(), ARMS, store=store)


def operated(store):
    agent = pb.Agent(COINS, ARMS, seed=0, store=store, sticky=True, learning="off")
    for arm in "bc":
        for id in [1, "=two", 3.5, "line\nbreak"]:
            agent.observe(agent.choose(eligible=[arm], id=id).id, 1)
    agent.retract(ids=[3.5])
    agent.remove_arm("b")
    agent.pause("a")
    agent.observe(agent.choose(id=5).id, 0)
    agent.choose(id="open")
    return agent


def slates(store):
    agent = pb.Agent(COINS, ARMS, seed=0, store=store, learning="off")
    for rewards in [[1, 0], [None, 1], [None, None], [0, None]]:
        agent.observe(agent.choose_slate(2).id, rewards)
        agent.observe(agent.choose().id, 0)
    return agent


def windows(store):
    agent = pb.Agent(COINS, ARMS, seed=0, store=store, window="1h", learning="off")
    for n in range(6):
        agent.choose(id=n, time=NOON + dt.timedelta(minutes=25 * n))
    agent.observe(5, 1)
    return agent


def contexts(store):
    arms = pd.DataFrame({"size": [1, 2.5, -3], "kind": ["x", "-y", "x"]}, [1, "1", "@c"])
    options = {"categories": {"plan": ["pro", "+free"]}, "holdout": {1: 0.3}, "learning": "off"}
    agent = pb.Agent(pb.Uniform(), arms, seed=0, store=store, **options)
    for n, town in enumerate(["Lima", None, "=Oslo", "'tis", 7, "Lima"]):
        context = {"town": town, "-age": [1, 2, None, -0.5][n % 4], "plan": ["pro", "+free"][n % 2]}
        agent.observe(agent.choose(context, eligible=[1, "1", "@c"][: 2 + n % 2]).id, n % 2)
    return agent


def arrays(store):
    agent = pb.Agent(pb.Uniform(), ARMS, seed=0, store=store, learning="off")
    for n in range(4):
        features = np.arange(6).reshape(3, 2) * (1 if n < 2 else 0.5)
        agent.observe(agent.choose(np.array([n, -n]), features, time=n).id, -n / 3)
    return agent


def click_and_spend(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms]))
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0).expand([num_arms]))
    numpyro.deterministic("value", rate[arm] * mean[arm])
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward and reward["reward"])
    numpyro.sample("spend", dist.Normal(mean[arm], 1.0), obs=reward and reward["spend"])


def rewards(store):
    options = {"window": 2, "default_reward": {"spend": 0.5, "reward": 0}, "learning": "off"}
    agent = pb.Agent(pb.Thompson(click_and_spend), ARMS, seed=0, store=store, **options)
    for n in range(5):
        agent.choose(id=n, time=n)
        if n == 1:
            agent.observe(1, {"reward": 1, "spend": 2.0})
    return agent


def duel(slate, num_arms, reward=None):
    logit = numpyro.sample("logit", dist.Normal(0, 2).expand([num_arms]))[slate].sum(-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def whole_slates(store):
    agent = pb.Agent(pb.Thompson(duel), ARMS, seed=0, store=store, learning="off")
    for n in range(3):
        agent.observe(agent.choose_slate(2).id, n % 2)
    return agent


def open_column(store):
    agent = pb.Agent(pb.Thompson(by_city), ARMS, seed=0, store=store, learning="off")
    for n in range(20):
        agent.observe(agent.choose({"city": f"town {19 - n}"}).id, n % 2)
    return agent


KINDS = {
    empty: None,
    operated: {"eligible": "eligible"},
    slates: {},
    windows: {"time": "time"},
    contexts: {
        "context": ["town", "-age", "plan"],
        "features": ["size", "kind"],
        "eligible": "eligible",
    },
    arrays: {
        "context": ["context_0", "context_1"],
        "features": ["features_0", "features_1"],
        "time": "time",
    },
    rewards: {"time": "time"},
    whole_slates: {},
    open_column: {"context": ["city"]},
}
"""Each experiment, with what `read_log` has to be told of it."""
QUICK = [f"{x}-{y}" for x in ("sqlite", "postgresql") for y in ("operated", "slates", "windows")]


@pytest.mark.verify(but=QUICK)
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_holds_the_agents_log(database, kind, tmp_path):
    with kind(database) as agent:
        log = agent.log()
        with reaching.linked(database, "default") as link:
            stored = stored_log(link)
        if len(log):
            whole_log.assert_same(stored, whole_log.log_of(agent._worker.store, None))
    table = log.to_frame()
    pd.testing.assert_frame_equal(stored.to_frame(), table)
    for path in (tmp_path / "log.csv", tmp_path / "log.parquet"):
        assert pb.Store(database).export("default", path) == len(table)
        if (options := KINDS[kind]) is not None:
            found = pb.read_log(path, propensity="propensity", **options)
            expected = pb.read_log(table, propensity="propensity", **options)
            pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())
            assert (found.arms, found.categories) == (log.arms, log.categories)
    written = pd.read_parquet(tmp_path / "log.parquet")
    assert list(written) == list(table) + ["spend"] * (kind is rewards)
    if kind is rewards:
        assert written["spend"].tolist() == [0.5, 2.0, 0.5]


def is_formula(cell):
    return isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))


TEXT = st.text("=+-@'\"\t ,;1aé", min_size=1, max_size=4).filter(str.strip)
NAMES = st.lists(TEXT | st.integers(-3, 3), min_size=1, max_size=4, unique=True)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(arms=NAMES, levels=st.lists(TEXT, min_size=1, max_size=4, unique=True), column=TEXT)
@example(arms=["=1+1", "'=1+1", "''=1+1", -1], levels=["'a", "\ra", "\n=a", "'-"], column="@x")
@example(arms=["'a", "a'"], levels=["-1", "+1"], column="'=")
def test_text_survives_a_csv_file_and_is_no_formula_there(arms, levels, column, tmp_path):
    rows = range(max(len(arms), len(levels)))
    table = {
        "arm": pd.Series([arms[n % len(arms)] for n in rows], dtype=object),
        "reward": [-0.1 * n for n in rows],
        column: [levels[n % len(levels)] for n in rows],
    }
    log = pb.read_log(table, context=[column], arms=arms, categories={column: levels})
    writing.writer_for(tmp_path / "log.csv")(log)
    with open(tmp_path / "log.csv", encoding="utf-8", newline="") as file:
        cells = [x for row in csv.reader(file) for x in row]
    numbers = {str(x) for x in (*arms, *table["reward"]) if not isinstance(x, str)}
    assert not [x for x in cells if is_formula(x) and x not in numbers]
    found = pb.read_log(tmp_path / "log.csv", context=[column])
    assert found.arms == arms
    assert found.to_frame()["arm"].tolist() == table["arm"].tolist()
    assert found.to_frame()[column].tolist() == table[column]
    assert found.to_frame()["reward"].tolist() == table["reward"]


@pytest.mark.parametrize("text", ["x\x1fy", "x\n,,,,,,,,,,,,", 'x",\n"', "x\r\ny"])
def test_no_visitors_text_makes_a_file_unreadable(text, tmp_path):
    table = {"arm": ["=a", "b"], "reward": [1, 0], "apostrophes_added": [text, "y"]}
    writing.writer_for(tmp_path / "log.csv")(pb.read_log(table, context=["apostrophes_added"]))
    found = pb.read_log(tmp_path / "log.csv", context=["context_apostrophes_added"]).to_frame()
    assert found["context_apostrophes_added"].tolist() == [text, "y"]


def test_only_a_table_that_says_so_loses_its_apostrophes(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("arm,reward\n'=a,1\n")
    assert pb.read_log(path).arms == ["'=a"]
    writing.writer_for(path)(pb.read_log(path))
    assert pd.read_csv(path)["arm"].tolist() == ["''=a"]
    assert pb.read_log(path).arms == pb.read_log(pd.read_csv(path)).arms == ["'=a"]
    path.write_text("Arm,Reward,Apostrophes Added\n'=a,1,TRUE\n")
    assert pb.read_log(path).arms == ["=a"]


def test_a_refused_export_changes_no_file(tmp_path, monkeypatch):
    path = tmp_path / "store.csv"
    with pb.Agent(COINS, ARMS, store=path) as agent:
        play(agent, "a", [1])
        agent.observe(agent.choose(id="\ud800").id, 1)
    pb.Agent(COINS, ARMS, store=path, name="brief", keep_log=False).close()
    (tmp_path / "old.csv").write_text("old")
    (tmp_path / "folder.csv").mkdir()
    store = pb.Store(path)
    before = sorted(tmp_path.iterdir())
    refused = [
        ("default", "log.json", r"must end in \.csv or \.parquet"),
        ("default", "store.csv", "would destroy"),
        ("default", "folder.csv", "is a folder"),
        ("default", "old.csv", "no character"),
        ("default", "log.parquet", "no character"),
        ("brief", "old.csv", "keeps no log"),
        ("other", "old.csv", "no experiment"),
    ]
    for name, file, message in refused:
        with pytest.raises(ValueError, match=message):
            store.export(name, tmp_path / file)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="Install the extra 'parquet'"):
        store.export("default", tmp_path / "log.parquet")
    assert sorted(tmp_path.iterdir()) == before
    assert (tmp_path / "old.csv").read_text() == "old"
