"""The log and the open decisions are read in pages, beside other calls, with the same result."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import whole_log
from stores import ARMS, COINS, location, query

import ppl_bandits as pb
from ppl_bandits.agent.learning import open_decisions
from ppl_bandits.agent.reports.log_parts import Reading
from ppl_bandits.agent.state.packed_rows import as_words
from ppl_bandits.agent.state.records import batch_of, times_of
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store import pages

_PATIENCE = 60  # seconds, which only a failing test waits


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "SIZE", 3)


def checked_log(agent, reward=None):
    log = agent.log(reward)
    whole_log.assert_same(log, whole_log.log_of(agent._worker.store, reward))
    return log


def two_rewards(arm, context, features, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms]))
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0).expand([num_arms]))
    numpyro.deterministic("value", rate[arm] * mean[arm])
    numpyro.sample("click", dist.Bernoulli(rate[arm]), obs=reward and reward["click"])
    numpyro.sample("spend", dist.Normal(mean[arm], 1.0), obs=reward and reward["spend"])


def shop(store):
    """Return an agent whose rows differ in all they can. It never learns, which would compile."""
    options = {"window": 10, "default_reward": {"click": 0, "spend": 0.5}, "learning": "off"}
    agent = pb.Agent(pb.Thompson(two_rewards), ARMS, seed=0, store=store, **options)
    for n in range(14):
        context = {"town": "xyz"[n % 3], "age": n if n < 5 else n + 0.5}
        features = np.array([[n // 4], [1], [2]]) * (1 if n < 5 else 0.5)
        agent.choose(context, features, id=f"visit {n}" if n % 2 else n, time=n / 3)
    agent.observe("visit 7", {"click": 1, "spend": 2.0}, time=5)
    agent.observe(2, {"click": 1}, add=True, time=5)
    agent.observe("visit 13", {"click": 1, "spend": 3.0}, time=5)
    agent.observe("visit 1", {"click": 1, "spend": 4.0}, time=13.5)  # too late
    return agent


def test_a_log_of_coins_is_the_same_in_pages(store):
    with pb.Agent(COINS, ARMS, seed=0, store=store, max_remembered=4) as agent:
        assert len(checked_log(agent)) == 0
        ids = [agent.choose(eligible=ARMS[n % 2 :]).id for n in range(12)]
        for n in (9, 3, 0, 1, 8, 7, 2, 10, 5, 6):
            agent.observe(ids[n], n % 2)
            agent.observe(agent.choose().id, n % 2)
        agent.retract(ids=[ids[3]])
        log = checked_log(agent)
        assert len(log) == 19
        assert log.to_frame()["id"].dtype == np.int64
        assert log._unanswered == 2 / 21
        assert len(np.unique(log._chances, axis=0)) > 10


def test_a_log_of_returning_arms_and_visitors_is_the_same_in_pages(store):
    with pb.Agent(COINS, ARMS, seed=0, store=store, sticky=True, learning="off") as agent:
        visitors = [1, "two", 3.5, "line\nbreak"]
        for arm in "bc":
            for id in visitors:
                agent.observe(agent.choose(eligible=[arm], id=id).id, 1)
        agent.remove_arm("b")
        agent.add_arm("b")
        agent.observe(agent.choose(id=5).id, 0)
        log = checked_log(agent)
        assert log._ids.tolist() == [*visitors, *visitors, 5]
        assert log._roster == [*ARMS, "b"]
        assert log._chances is not None


def test_a_log_of_contexts_features_and_windows_is_the_same_in_pages(store):
    with shop(store) as agent:
        assert checked_log(agent, "spend")._batch.reward.tolist() == [0.5] * 7 + [2] + [0.5] * 3
        assert len(checked_log(agent)._offers.arm) == 4


@pytest.mark.parametrize("propensities", [True, False])
def test_a_log_of_slates_is_the_same_in_pages(propensities, store):
    options = {"propensities": propensities, "learning": "off"}
    with pb.Agent(COINS, ARMS, seed=0, store=store, **options) as agent:
        for rewards in [[1, 0], [None, 1], [None, None], [0, None], [1, 1]] * 2:
            agent.observe(agent.choose_slate(2).id, rewards)
            agent.observe(agent.choose().id, 0)
        log = checked_log(agent)
        assert log._slates.number[-1] == 17
        assert not log._slates.solved


@pytest.mark.parametrize("fewest", [0, 1])
def test_a_log_of_a_solver_is_the_same_in_pages(fewest, store):
    def solve(values):
        return [0, 1] if values[0] > 0.4 else [2][:fewest]

    with pb.Agent(COINS, ARMS, seed=0, store=store, propensities=20, learning="off") as agent:
        for _ in range(10):
            slate = agent.choose_slate(solve=solve)
            if slate.arms:
                agent.observe(slate.id, [1] * len(slate.arms))
        assert checked_log(agent)._slates.solved


def test_decisions_of_one_step_stay_in_the_order_of_their_closing(database, tmp_path):
    with pb.Agent(COINS, ARMS, store=database) as agent:
        for id in range(8):
            agent.choose(id=id)
    query(database, "UPDATE ppl_bandits_decisions SET step = 1")  # as if workers had raced
    query(database, "DROP INDEX ppl_bandits_decisions_by_stage")  # which would keep them in order
    with pb.Agent(COINS, store=database) as agent:
        for id in (5, 2, 7, 0):
            agent.observe(id, 1)
        assert checked_log(agent)._ids.tolist() == [5, 2, 7, 0]
        agent.save(tmp_path / "agent.zip")
    loaded = pb.Agent.load(tmp_path / "agent.zip", COINS)
    for id in (6, 1):
        loaded.observe(id, 1)
    assert checked_log(loaded)._ids.tolist() == [5, 2, 7, 0, 6, 1]


@contextlib.contextmanager
def held_at_a_page(agent, monkeypatch):
    """Start `log` on a thread, and keep it after its first page until the block ends."""
    reached = threading.Event()
    released = threading.Event()
    read = Reading.read

    def held(reading, page):
        read(reading, page)
        reached.set()
        assert released.wait(_PATIENCE)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(Reading, "read", held)
        future = thread.submit(agent.log)
        try:
            assert reached.wait(_PATIENCE)
            yield future
        finally:
            released.set()


def with_ten_closed(store, **options):
    agent = pb.Agent(COINS, ARMS, store=store, **options)
    for id in range(12):
        agent.choose(id=id, eligible=["b"])
    for id in range(10):
        agent.observe(id, id % 2)
    return agent


@pytest.mark.parametrize("sticky", [True, False])
def test_calls_go_on_beside_a_log_which_shows_one_moment(sticky, store, monkeypatch):
    visitor = 8 if sticky else 12
    with with_ten_closed(store, sticky=sticky, max_remembered=2) as agent:
        before = agent.log()
        with held_at_a_page(agent, monkeypatch) as log:
            agent.observe(11, 1)
            agent.observe(agent.choose(id=visitor, eligible=["c"]).id, 1)
            agent.retract(ids=[9])
            agent.prune(keep=5)
        whole_log.assert_same(log.result(), before)
        assert checked_log(agent)._ids.tolist() == [7, 8, 11, visitor]


def test_a_log_knows_the_arms_that_another_worker_adds_as_it_begins(database, monkeypatch):
    with with_ten_closed(database) as agent, pb.Agent(COINS, store=database) as other:
        store = agent._worker.store
        read_all = store.read_all

        def overtaken(reader):
            other.add_arm("d")
            other.observe(other.choose(eligible=["d"]).id, 1)
            read_all(reader)

        monkeypatch.setattr(store, "read_all", overtaken)
        assert agent.log().to_frame()["arm"].tolist() == ["b"] * 10 + ["d"]


def test_a_log_that_is_interrupted_leaves_no_transaction_open(database, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with with_ten_closed(database) as agent:
        with monkeypatch.context() as patch:
            patch.setattr(Reading, "read", interrupt)
            with pytest.raises(KeyboardInterrupt):
                agent.log()
        agent.observe(10, 1)
        assert len(agent.log()) == 11


@pytest.mark.verify
def test_a_server_that_goes_down_during_a_log_gives_a_clear_error(server, request, monkeypatch):
    with with_ten_closed(location("postgresql", request)) as agent:
        with held_at_a_page(agent, monkeypatch) as log:
            server.crash()
            server.start()
        with pytest.raises(pb.StoreError, match="make the call again"):
            log.result()
        assert len(agent.log()) == 10


def test_a_server_that_falls_silent_during_a_log_gives_a_clear_error(request, monkeypatch):
    url = location("postgresql", request)
    with with_ten_closed(url) as agent:
        monkeypatch.setattr("ppl_bandits.agent.store.database.postgres._SILENCE", 1)
        with contextlib.ExitStack() as afterwards, held_at_a_page(agent, monkeypatch) as log:
            ((reader,),) = query(url, "SELECT pid FROM pg_stat_activity WHERE query LIKE 'FETCH%'")
            os.kill(reader, signal.SIGSTOP)
            afterwards.callback(os.kill, reader, signal.SIGCONT)
        with pytest.raises(pb.StoreError, match="silent for 1 seconds"):
            log.result()
        assert len(agent.log()) == 10


def assert_open_rows_are_the_records(agent, count):
    store = agent._worker.store
    snapshot = store.snapshot
    records = store.ahead_of(snapshot)
    default = default_reward(snapshot.bound, store.settings)
    rows = open_decisions.rows_ahead_of(snapshot, store)
    assert rows.packed() == batch_of(records, snapshot.bound.layout, default)
    assert rows.time.tolist() == times_of(records).tolist()
    assert rows.closed.tolist() == [x.closed for x in records for _ in x.counted()]
    assert len(rows.time) == count


def test_open_decisions_are_the_same_in_pages(store):
    with shop(store) as agent:
        assert_open_rows_are_the_records(agent, 14)


def test_open_slates_are_the_same_in_pages(store):
    with pb.Agent(COINS, ARMS, store=store, window=10, learning="off") as agent:
        ids = [agent.choose_slate(2, time=n).id for n in range(8)]
        agent.observe(ids[4], [None, 1], time=8)
        agent.observe(ids[1], [None, None], time=8)
        assert_open_rows_are_the_records(agent, 13)


def found_in(batches):
    """Return the arm and the context of each row."""
    return as_words(*(batch.rows for batch in batches)).reshape(-1, 3)[:, ::2]


@pytest.mark.parametrize(
    ("together", "expected"),
    [(1, [0, 1, 0, 1, 2, 3, 4, 5, 0, 5]), (2, [0, 1, 0, 1, 2, 3, 4, 5, 6, 7])],
)
def test_only_open_rows_that_the_model_cannot_tell_apart_share_a_chance(together, expected):
    arm = [0, 1, 0, 1, 1, 0, 0, 1, 0, 1]
    context = [7, 7, 7, 7, 7, 7, 8, 8, 7, 8]
    propensity = range(10)
    words = np.array([arm, propensity, context], np.uint64).T
    position = np.tile([0, 1], 5)
    zeros = np.zeros(10)
    rows = open_decisions.OpenRows(words, zeros, np.arange(10), position, zeros, zeros > 0)
    distinct, place = open_decisions._distinct(rows, together)
    assert place.tolist() == expected
    assert found_in(distinct)[place].tolist() == words[:, ::2].tolist()


def test_many_open_rows_that_differ_keep_their_places_in_several_batches(monkeypatch):
    monkeypatch.setattr(open_decisions, "_AT_ONCE", 64)
    words = np.arange(450, dtype=np.uint64).reshape(150, 3)
    zeros = np.zeros(150, np.int64)
    rows = open_decisions.OpenRows(words, zeros, zeros, zeros, zeros, zeros > 0)
    distinct, place = open_decisions._distinct(rows, 1)
    assert len(distinct) == 3
    assert found_in(distinct)[place].tolist() == words[:, ::2].tolist()
