"""`pb.Store` tells what an agent would, and steers its workers, without a model or JAX."""

import copy
import dataclasses
import datetime as dt
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from stores import ARMS, COINS, location, play, query

import ppl_bandits as pb
from ppl_bandits.agent.reports import health
from ppl_bandits.agent.reports.status import as_status
from ppl_bandits.agent.store import overview
from ppl_bandits.agent.store.sql import without_model

DOUBT = pb.extend.Problem("A decision was blind.", code="test.doubt")
LASTING = pb.extend.Problem("Rows were lost.", code="test.lasting", lasting=True)
WITHOUT_JAX = """
import sys
import ppl_bandits as pb
with pb.Store(sys.argv[1]) as store:
    (name,) = store.names
    assert store.status(name).pending == 2
    assert store.pause(name, "a") == "a"
    store.resume(name)
    assert [store.export(name, sys.argv[2] + x) for x in (".csv", ".parquet")] == [1, 1]
assert not {"jax", "jaxlib", "numpyro", "equinox", "alembic"} & set(sys.modules)
"""


def status(agent):
    """Return an agent's status, which must be the one that its database gives anyone."""
    store = agent._worker.store
    own = as_status(store.overview())
    if store.shared:
        assert pb.Store(store.address[0]).status(store.address[1]) == own
    return own


def test_no_method_loads_jax(database, tmp_path):
    with pb.Agent(COINS, ARMS, store=database) as agent:
        agent.observe(agent.choose().id, 1)
        agent.choose()
        agent.choose()
    subprocess.run([sys.executable, "-c", WITHOUT_JAX, database, tmp_path / "log"], check=True)


def test_a_status_counts_what_was_played(store):
    began = dt.datetime.now(dt.UTC)
    with pb.Agent(COINS, ARMS, seed=0, store=store, refit_every=4) as agent:
        new = status(agent)
        assert (new.name, new.counts, new.time) == ("default", dict.fromkeys(ARMS, 0), None)
        agent.learn(["a", "b"], [3, 4], trials=10)
        play(agent, "a", [1, 0, 1, 0])
        agent._worker.store.checkpoint()  # in which those are recent rows
        agent.observe(agent.choose_slate(2, eligible=["b", "c"]).id, [1, 0])
        agent.choose(time=7)
        agent.pause("b")
        found = status(agent)
        assert found.counts == agent.summary()["count"].to_dict() == {"a": 14, "b": 11, "c": 1}
        assert (found.decisions, found.pending, found.rewards, found.unlearnt) == (6, 1, 5, 1)
        assert (found.arms, found.paused, found.time, found.ok) == (ARMS, "b", 7.0, True)
        assert began <= found.updated <= dt.datetime.now(dt.UTC)
        with pytest.raises(dataclasses.FrozenInstanceError):
            found.paused = None


def test_a_status_follows_windows_retractions_and_arms(store):
    noon = dt.datetime(2024, 3, 1, 12, tzinfo=dt.UTC)
    later = noon + dt.timedelta(hours=2)
    with pb.Agent(COINS, ARMS, seed=0, store=store, window="1h", learning="off") as agent:
        ids = [agent.choose(eligible=[arm], time=noon).id for arm in "aabc"]
        agent.observe(ids[0], 1, time=noon)
        agent.observe(ids[1], 1, time=later)
        agent.retract(ids=[ids[3]])
        agent.remove_arm("b")
        found = status(agent)
        assert found.counts == agent.summary()["count"].to_dict() == {"a": 2, "c": 0}
        assert (found.arms, found.rewards, found.late, found.time) == (["a", "c"], 2, 1, later)


def test_only_successes_are_noticed_though_no_worker_reads_its_health(store):
    with pb.Agent(COINS, ARMS, seed=0, store=store) as agent:
        ids = [agent.choose().id for _ in range(75)]
        with pytest.warns(pb.InferenceWarning, match="only conversions"):
            [agent.observe(id, 1) for id in ids[::3]]
        problems = status(agent).problems
        assert len(problems) == 1
        assert problems == agent.health.problems
        for id in ids[1::3]:
            agent.observe(id, 0)
        assert status(agent).ok


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_the_problems_of_a_snapshot_are_shown(store):
    with pb.Agent(COINS, ARMS, seed=0, store=store) as agent:
        own = agent._worker.store
        own.publish(own.snapshot, own.snapshot.with_problems([DOUBT, LASTING]), (), ())
        assert status(agent).problems == agent.health.problems == [DOUBT.message, LASTING.message]
        play(agent, "a", [1])
        assert status(agent).problems == [LASTING.message]


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_a_verdict_holds_until_its_worker_is_well_or_it_is_old_and_overtaken(store, monkeypatch):
    with pb.Agent(COINS, ARMS, seed=0, store=store) as agent:
        doubts = agent._worker.doubts.of_decisions
        doubts[DOUBT] = 100
        assert status(agent).ok
        assert agent.health.problems == status(agent).problems == [DOUBT.message]
        doubts.clear()
        assert agent.health.problems == status(agent).problems == []

        doubts[DOUBT] = 100
        assert not agent.health.ok
        with monkeypatch.context() as patch:
            patch.setattr(overview, "_LASTS", -1)
            assert not status(agent).ok  # old, but nothing has been learnt since
            play(agent, "a", [1])
            assert status(agent).ok
        assert not status(agent).ok


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_a_verdict_takes_no_turn_is_seldom_written_and_is_its_workers_own(database, monkeypatch):
    row = "SELECT turn, verdict FROM ppl_bandits_experiments"
    with (
        pb.Agent(COINS, ARMS, store=database) as one,
        copy.deepcopy(one) as other,
    ):
        ((turn, _),) = query(database, row)
        one._worker.doubts.of_decisions[DOUBT] = 100
        other._worker.doubts.of_decisions[LASTING] = 100
        assert not other.health.ok
        assert not one.health.ok
        noted = query(database, row)
        other._worker.doubts.of_decisions.clear()
        assert other.health.ok
        assert not one.health.ok
        assert query(database, row) == noted
        monkeypatch.setattr(health, "_NOTE_AGAIN", 0)
        assert not one.health.ok
        assert query(database, row) != noted
        assert query(database, row)[0][0] == turn


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
@pytest.mark.parametrize("kind", [pb.StoreError, ValueError])
def test_a_failure_to_learn_is_shown_without_the_stores_address(kind, database):
    with pb.Agent(COINS, ARMS, store=database, learning="off") as agent:
        address = str(agent._worker.store.address[0])
        agent._worker.updater.failure = kind(f"The store {address} cannot be used.")
        assert address in agent.health.problems[0]
        (problem,) = status(agent).problems
        assert f"old posterior: {kind.__name__}." in problem


def test_a_pause_reaches_every_worker(database):
    with (
        pb.Agent(COINS, ARMS, store=database, name="banner") as one,
        copy.deepcopy(one) as other,
    ):
        store = pb.Store(database)
        one.choose()
        assert store.pause("banner", "c") == "c"
        assert [x.choose()[1:] for x in (one, other)] == [("c", 1.0)] * 2
        store.resume("banner")
        assert [x.choose().propensity < 1 for x in (one, other)] == [True, True]
        assert one.paused is None


def test_an_arm_is_found_by_its_text_unless_another_has_that_name(database):
    pb.Agent(COINS, [1, 2, "2"], store=database).close()
    store = pb.Store(database)
    assert [store.pause("default", arm) for arm in ("1", 2, "2")] == [1, 2, "2"]
    with pytest.raises(ValueError, match=r"'3' is unknown. The arms are \[1, 2, '2'\]"):
        store.pause("default", "3")
    with pytest.raises(ValueError, match="must be a string or a number"):
        store.pause("default", None)
    assert store.status("default").paused == "2"


def test_an_arm_is_never_both_paused_and_removed(database, monkeypatch):
    has_read = threading.Event()
    read = without_model.described

    def slowly(*arguments):
        found = read(*arguments)
        has_read.set()
        time.sleep(0.2)
        return found

    with pb.Agent(COINS, ARMS, store=database) as agent, ThreadPoolExecutor(1) as thread:
        store = pb.Store(database)
        agent.remove_arm("a")
        with pytest.raises(ValueError, match="'a' was removed"):
            store.pause("default", "a")
        monkeypatch.setattr(without_model, "described", slowly)
        pausing = thread.submit(store.pause, "default", "b")
        assert has_read.wait(60)
        with pytest.raises(ValueError, match="paused"):
            agent.remove_arm("b")
        assert pausing.result() == agent.choose().arm == "b"


def test_names_and_wrong_names(database):
    with pytest.raises(ValueError, match=r"does not exist|is not a store"):
        pb.Store(database)
    if database.startswith("postgresql"):
        assert not query(database, "SELECT 1 FROM pg_tables WHERE tablename LIKE 'ppl%'")
    for name in ("price", "banner"):
        pb.Agent(COINS, ARMS, store=database, name=name).close()
    with pb.Store(database) as store:
        assert store.names == ["price", "banner"]
        for name in ("Banner", "\0", None):
            with pytest.raises(ValueError, match=r"no experiment .* \['price', 'banner'\]"):
                store.resume(name)
    with pytest.raises(ValueError, match="has been closed"):
        store.status("price")


def test_what_is_no_store_is_left_as_it_was(tmp_path):
    (tmp_path / "empty.db").touch()
    (tmp_path / "text.db").write_text("arm,reward\n" * 100)
    other = sqlite3.connect(tmp_path / "other #1.db")
    other.execute("CREATE TABLE orders (id)")
    other.close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(ValueError, match="is not a store"):
            pb.Store(path)
    with pytest.raises(ValueError, match="does not exist"):
        pb.Store(tmp_path / "missing.db")
    for wrong in (tmp_path, f"sqlite:///file:{tmp_path}/missing.db?uri=true"):
        with pytest.raises(pb.StoreError, match="cannot be opened"):
            pb.Store(wrong)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_password_is_shown(request):
    url = sa.make_url(location("postgresql", request))
    url = url.set(password=url.password or "hunter2")
    pb.Agent(COINS, ARMS, store=url).close()
    store = pb.Store(url)
    with pytest.raises(ValueError, match="no experiment") as unknown:
        store.status("banner")
    with pytest.raises(pb.StoreError) as missing:
        pb.Store(url.set(database="missing"))
    assert f":{url.password}@" not in f"{store!r} {unknown.value} {missing.value}"
    assert pickle.loads(pickle.dumps(store)).names == ["default"]
