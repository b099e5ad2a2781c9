"""Rows fade by their dates, and no single wrong date does lasting harm."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.agent.feedback import windows

MEANS = pb.Thompson(pb.models.gaussian)
START = pd.Timestamp("2026-03-01")


def day(number):
    return START + pd.to_timedelta(number, unit="D")


def mean(agent):
    return agent.posterior.moments()[0]["mean"].item()


def exact(days, rewards, now):
    """Return the mean after a prior worth one row of 0, and rows that halve in a day."""
    weights = 0.5 ** np.maximum(now - np.asarray(days, float), 0)
    return pytest.approx(weights @ rewards / (1 + weights.sum()), rel=1e-3)


def log_of(days, rewards):
    return pb.read_log(pd.DataFrame({"arm": "a", "reward": rewards, "at": day(days)}), time="at")


def taught(**options):
    """Return an agent that has had 16 rewards of 1 on day 0."""
    agent = pb.Agent(MEANS, ["a"], half_life="1D", **options)
    agent.observe_many(agent.choose_many(count=16, time=day(0))["id"], np.ones(16))
    return agent


@pytest.fixture(params=["memory", "sqlite", "no log", "pruned", "large", "off"])
def agent(request, tmp_path, monkeypatch):
    options = {
        "sqlite": {"store": tmp_path / "a.db"},
        "no log": {"keep_log": False},
        "off": {"learning": "off"},
    }
    if request.param == "large":
        monkeypatch.setattr(windows, "_QUICKLY_RELEARNT", 10)
    with taught(**options.get(request.param, {})) as agent:
        agent.update()
        if request.param == "pruned":
            agent.prune(keep=2)
        yield agent


STRAYS = {
    "decision": lambda agent: agent.choose(time=day(30)),
    "in the past": lambda agent: agent.choose(time=day(-30)),
    "reward": lambda agent: agent.observe("open", 1, time=day(30)),
    "row": lambda agent: agent.learn(["a"], [1], time=day(30)),
}


@pytest.mark.filterwarnings("ignore:A row given to learn")
@pytest.mark.parametrize("stray", STRAYS)
def test_one_wrong_date_erases_nothing(agent, stray):
    agent.choose(id="open", time=day(0))
    STRAYS[stray](agent)
    agent.update()
    for now in (0, 0.5, 1):
        agent.choose(time=day(now))
        agent.update()
    rows = 16 + (stray in ("reward", "row"))
    assert mean(agent) == exact([0] * rows, [1] * rows, 1)


def test_a_rewarded_decision_far_ahead_counts_as_of_the_present(agent):
    agent.observe(agent.choose(time=day(30)).id, 0, time=day(30))
    agent.update()
    agent.update(time=day(0))
    assert mean(agent) == exact([0] * 17, [1] * 16 + [0], 0)


@pytest.mark.parametrize(("decisions", "ahead"), [(2, 30), (16, 2.5)])
def test_the_clock_overrules_one_row_among_few_or_not_far_ahead(decisions, ahead):
    agent = pb.Agent(MEANS, ["a"], half_life="1D")
    agent.observe_many(agent.choose_many(count=decisions, time=day(0))["id"], np.ones(decisions))
    agent.learn(["a"], [0], time=day(ahead))
    agent.choose(time=day(0))
    assert mean(agent) == exact([0] * (decisions + 1), [1] * decisions + [0], 0)


def test_undated_rows_do_not_keep_a_wrong_date_of_the_clock():
    agent = taught()
    agent.choose(time=day(30))
    agent.learn(["a"] * 8, [0] * 8)
    agent.choose(time=day(0))
    assert mean(agent) == exact([0] * 24, [1] * 16 + [0] * 8, 0)


def test_a_clock_that_moves_during_an_update_erases_nothing(tmp_path, monkeypatch):
    with (
        taught(store=tmp_path / "a.db") as agent,
        pb.Agent(MEANS, [], store=tmp_path / "a.db", learning="off") as other,
    ):
        agent.choose(time=day(-30))
        store = agent._worker.store
        ready = store.ready

        def overtaken(*args):
            monkeypatch.undo()
            other.choose(time=day(1))
            store.refresh()
            return ready(*args)

        monkeypatch.setattr(store, "ready", overtaken)
        agent.update()
        assert mean(agent) == exact([0] * 16, [1] * 16, 1)


@pytest.mark.parametrize("later", [5, 5.01])
def test_a_true_pause_fades_the_old_rows_and_not_the_new(agent, later):
    for now in (5, later):
        agent.observe(agent.choose(time=day(now)).id, 0, time=day(now))
    agent.update()
    assert mean(agent) == exact([0] * 16 + [5, later], [1] * 16 + [0, 0], later)


def test_a_batch_after_a_pause_needs_no_confirmation(agent):
    agent.observe_many(agent.choose_many(count=16, time=day(5))["id"], np.zeros(16))
    agent.update()
    assert mean(agent) == exact([0] * 16 + [5] * 16, [1] * 16 + [0] * 16, 5)


@pytest.mark.parametrize("keep_log", [True, False])
def test_a_wrong_date_is_undone_after_a_restart(keep_log, tmp_path):
    agent = taught(keep_log=keep_log)
    agent.choose(time=day(30))
    agent.save(tmp_path / "a.agent")
    for life in (pb.Agent.load(tmp_path / "a.agent", MEANS), pickle.loads(pickle.dumps(agent))):
        life.choose(time=day(0.5))
        assert mean(life) == exact([0] * 16, [1] * 16, 0.5)


def test_the_wrong_date_of_one_worker_does_not_hold_the_others(tmp_path):
    with (
        taught(store=tmp_path / "a.db") as agent,
        pb.Agent(MEANS, [], store=tmp_path / "a.db") as wrong,
    ):
        wrong.choose(time=day(30))
        agent.choose(time=day(1))
        for worker in (agent, wrong, agent):
            assert mean(worker) == exact([0] * 16, [1] * 16, 1)


def test_a_window_that_a_wrong_date_closed_still_takes_its_reward():
    agent = pb.Agent(MEANS, ["a"], window="1D")
    for id, now in (("open", 0), ("wrong", 30), ("next", 0.1)):
        agent.choose(id=id, time=day(now))
    agent.observe("open", 1)
    assert (mean(agent), agent.dropped) == (pytest.approx(1 / 2), 0)


DAYS = np.repeat([10, 11, 12, 13], 8)
WINS = (DAYS < 12).astype(int)


def test_a_log_that_is_later_than_the_clock_fades_by_its_dates(agent):
    agent.learn(log_of(DAYS, WINS))
    agent.update()
    rows = [0] * 16 + [*DAYS], [1] * 16 + [*WINS]
    assert mean(agent) == exact(*rows, 13)
    agent.update(time=day(15))
    assert mean(agent) == exact(*rows, 15)


def test_undated_rows_count_from_the_end_of_a_later_log(agent):
    agent.learn(log_of(DAYS, WINS))
    agent.update()
    agent.learn(["a"] * 4, [1] * 4)
    agent.update()
    assert mean(agent) == exact([0] * 16 + [*DAYS] + [13] * 4, [1] * 16 + [*WINS] + [1] * 4, 13)


def test_a_later_log_keeps_its_weights_when_the_clock_goes_on():
    agent = taught()
    agent.learn(log_of(DAYS, WINS))
    rows = [0] * 16 + [*DAYS], [1] * 16 + [*WINS]
    agent.choose(time=day(0))
    assert mean(agent) == exact(*rows, 13)
    agent.choose(time=day(14))
    assert mean(agent) == exact(*rows, 14)


@pytest.mark.parametrize("keep_log", [True, False])
@pytest.mark.parametrize("calls", [[slice(None)], [slice(16), slice(16, 17), slice(17, None)]])
def test_one_row_of_a_log_does_not_set_the_present(keep_log, calls):
    agent = pb.Agent(MEANS, ["a"], half_life="1D", keep_log=keep_log)
    days, wins = np.insert(DAYS, 16, 400), np.insert(WINS, 16, 1)
    with pytest.warns(pb.InferenceWarning, match="far ahead of all the others"):  # noqa: PT031
        for rows in calls:
            agent.learn(log_of(days[rows], wins[rows]))
    # Without a log, the row stays at the time that had been reached when it came.
    days[16] = 13 if keep_log or len(calls) == 1 else 11
    assert mean(agent) == exact(days, wins, 13)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 1)), min_size=1, max_size=6))
def test_past_rows_fade_by_their_dates_in_any_order(rows):
    agent = pb.Agent(MEANS, ["a"], half_life="1D")
    for when, reward in rows:
        agent.learn(["a"], [reward], time=day(when))
    days, rewards = zip(*rows, strict=True)
    assert mean(agent) == exact(days, rewards, max(days))


def test_a_dated_log_and_a_clock_of_numbers_do_not_mix():
    agent = pb.Agent(MEANS, ["a"], half_life="1D")
    agent.learn(log_of(DAYS, WINS))
    with pytest.raises(ValueError, match="Keep to one clock"):
        agent.choose(time=5)


@pytest.mark.parametrize(
    ("options", "made", "skewed", "early"),
    [
        ({"window": "1D"}, day(1), day(1) - pd.Timedelta("30s"), day(1) - pd.Timedelta("5min")),
        ({}, day(1), day(1) - pd.Timedelta("30s"), day(0)),
        ({"half_life": "1D"}, 1.7e9, 1.7e9 - 30, 1.7e9 - 3600),
        ({}, 1.7e12, 1.7e12 - 30_000, 1.7e12 - 3_600_000),
        ({"window": 7}, 10, 9.99, 9),
        ({"window": "20s"}, 100, 99, 70),
        ({"window": 604_800}, 10_000, 9990, 9000),
        ({"half_life": 7}, 10, 9.99, 9),
        ({}, 10, 10, 9),
    ],
)
def test_a_reward_from_before_its_decision_is_refused(options, made, skewed, early):
    agent = pb.Agent(MEANS, ["a"], **options)
    agent.choose_many(ids=["x", "y"], time=made)
    for call in (
        lambda: agent.observe("x", 0, time=early),
        lambda: agent.observe_many(["x", "y"], [0, 0], time=early),
        lambda: agent.observe_many(["y", "x"], [0, 0], time=[made, early]),
    ):
        with pytest.raises(ValueError, match=r"'x' was made at .* cannot have led to it"):
            call()
    agent.observe_many(["x", "y"], [1, 1], time=[skewed, made])  # which no 0 contradicts
    assert agent.dropped == 0
