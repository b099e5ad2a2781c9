"""A length of time is read as it is meant, or refused, and so are the numbers beside it."""

import copy
import datetime as dt
import pickle
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.inputs.spans import span

COINS = pb.Thompson(pb.models.bernoulli)
HOUR, DAY = 3600, 86_400


@pytest.mark.parametrize(
    ("length", "seconds"),
    [
        ("PT0.5H", HOUR / 2),
        ("PT0,5H", HOUR / 2),
        ("P1.5D", 36 * HOUR),
        ("PT1M", 60),
        ("P0Y0M2W", 14 * DAY),
        ("P1DT2H3M4.5S", DAY + 2 * HOUR + 184.5),
        ("1,5 days", 36 * HOUR),
        ("0,125 days", 3 * HOUR),
        (".5h", HOUR / 2),
        ("1h30m", 1.5 * HOUR),
        ("30m", HOUR / 2),
        ("1 day, 2 hours and 30 Minutes", 26.5 * HOUR),
        ("2 weeks", 14 * DAY),
        ("1e3s", 1000),
        ("250ms", 0.25),
        (np.timedelta64(2, "W"), 14 * DAY),
        (np.timedelta64(90, "m"), 1.5 * HOUR),
        (pd.DateOffset(days=1, hours=2) * 2, 52 * HOUR),
        (pd.offsets.Day(3), 3 * DAY),
        (pd.offsets.Week(2), 14 * DAY),
        (pd.offsets.Minute(5), 300),
    ],
    ids=str,
)
def test_a_window_is_as_long_as_it_says(length, seconds):
    agent = pb.Agent(COINS, ["a"], window=length)
    agent.choose(time=0)
    for now, closed in ((0.999 * seconds, 0), (seconds, 1)):
        agent.update(time=now)
        assert len(agent.log()) == closed


@given(st.timedeltas(dt.timedelta(microseconds=1), dt.timedelta(days=5000)))
def test_what_python_and_pandas_write_is_read_back(length):
    typed = pd.Timedelta(length)
    for spelling in (str(length), str(typed), typed.isoformat(), typed, typed.to_timedelta64()):
        assert span("window", spelling) == pytest.approx(length.total_seconds(), rel=1e-12)


def log_at(times):
    arms = ["a", "b"] * (len(times) // 2)
    return pb.read_log(pd.DataFrame({"arm": arms, "reward": 1, "at": times}), time="at")


@pytest.mark.parametrize(
    ("length", "message"),
    [
        *((x, "Months and years") for x in ("P1M", "P1Y", "1M", "1 month", "2mo", "1y", "1MS")),
        (np.timedelta64(1, "M"), "Months and years"),
        (pd.DateOffset(months=1), "months, years"),
        (pd.DateOffset(day=3), "calendar"),
        (pd.offsets.BDay(2), "calendar"),
        ("1,500 s", "thousands or a fraction"),
        ("2 fortnights", "unit 'fortnights'"),
        ("1h 2h", "twice"),
        *((x, "its unit") for x in ("7", "1h30", "1/2 day", "1 5 days", "1-2h", "1:30", "P", "")),
        (True, "but got True"),
    ],
    ids=str,
)
def test_a_doubtful_span_is_refused_everywhere(length, message):
    calls = (
        lambda: pb.Agent(COINS, ["a"], window=length),
        lambda: pb.Agent(COINS, ["a"], half_life=length),
        lambda: pb.Agent(COINS, ["a"], window="90D", delay=["1D", length]),
        lambda: pb.replay(pb.Uniform(), log_at([0, 10**7]), update_every=length),
    )
    for call in calls[:3] if length is True else calls:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_half_life_in_m_could_be_months():
    with pytest.raises(ValueError, match="minutes or months"):
        pb.Agent(COINS, ["a"], half_life="3m")


def lives(folder, **options):
    """Yield an agent as it is made, copied, pickled, loaded, and joined in a store."""
    agent = pb.Agent(COINS, ["a", "b"], **options)
    agent.save(folder / "a.agent")
    yield from (agent, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)))
    yield pb.Agent.load(folder / "a.agent", COINS)
    pb.Agent.load(folder / "a.agent", COINS, store=folder / "a.db").close()
    with pb.Agent(COINS, ["a", "b"], store=folder / "a.db") as joined:
        yield joined


def calls_at(agent, now):
    yield lambda: agent.choose(time=now)
    yield lambda: agent.choose_many(count=2, time=now)
    yield lambda: agent.update(time=now)
    yield lambda: agent.prune(before=now)
    yield lambda: agent.learn(["a"], [1], time=now)
    yield lambda: agent.learn(["a"], [1], time=[now])


@pytest.mark.parametrize(
    "options",
    [{"window": 7}, {"half_life": 30}, {"window": "7D", "half_life": 30}],
    ids=str,
)
@pytest.mark.parametrize("now", ["2026-03-01", dt.timedelta(days=2)], ids=str)
def test_a_bare_number_beside_dates_is_refused(options, now, tmp_path):
    for agent in lives(tmp_path, **options):
        for call in calls_at(agent, now):
            with pytest.raises(ValueError, match=f"{list(options)[-1]} was given in plain.*unit"):
                call()
        agent.choose(time=5)  # and nothing has made its clock one of dates


def test_a_log_of_timedeltas_is_known_to_be_in_seconds():
    log = log_at(pd.to_timedelta([11, 12], unit="h"))  # as plain seconds, they look like dates
    with pytest.raises(ValueError, match="half_life was given in plain"):
        pb.Agent(COINS, ["a", "b"], half_life=7).learn(log)
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), ["a", "b"], half_life="1h")
    agent.learn(log)
    assert agent.posterior.moments()[0]["mean"] == pytest.approx([0.5 / 1.5, 1 / 2])
    with pytest.warns(pb.InferenceWarning, match="too few"):
        assert len(pb.replay(pb.Uniform(), log, update_every="1D", runs=2).runs) == 2


@pytest.mark.parametrize("options", [{"half_life": "1h"}, {"window": "1h"}], ids=str)
def test_past_rows_in_seconds_may_pass_through_a_spreadsheets_dates(options):
    agent = pb.Agent(COINS, ["a"], **options)
    for hour in range(9, 14):
        agent.learn(["a"], [1], time=hour * HOUR)
    assert agent.summary()["count"].item() == 5


def test_a_date_of_six_digits_is_refused():
    with pytest.raises(ValueError, match="with its whole date"):
        pb.Agent(COINS, ["a"]).choose(time="240313")


def test_delays_and_their_window_agree_on_a_unit():
    with pytest.raises(ValueError, match="Give the window its unit"):
        pb.Agent(COINS, ["a"], window=7, delay=pd.to_timedelta([0, 1, 3], unit="D"))
    in_minutes = pb.Agent(COINS, ["a"], window="2h", delay=[1, 30, 110])
    with pytest.raises(ValueError, match="delay was given in plain"):
        in_minutes.choose(time="2026-03-01")
    pb.Agent(COINS, ["a"], window="2h", delay=[60, 1800, 6600]).choose(time="2026-03-01")


@pytest.mark.parametrize(
    ("now", "unit"),
    [
        (1_710_288_000_000, "milliseconds"),
        (1_710_288_000_000_000, "microseconds"),
        (1_710_288_000_000_000_000, "nanoseconds"),
        (240313, "date in digits"),
        (20240313, "date in digits"),
        (20240313101500, "date in digits"),
        (45364.5, "spreadsheet"),
    ],
)
def test_numbers_that_are_plainly_not_seconds_are_refused(now, unit, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    log = log_at([now, now + max(1, now // 10**10)])
    with pytest.raises(ValueError, match=unit):
        pb.replay(pb.Uniform(), log, update_every="1s")
    for agent in lives(tmp_path, window="1h", half_life="7D"):
        for call in (*calls_at(agent, now), lambda agent=agent: agent.learn(log)):
            with pytest.raises(ValueError, match=unit):
                call()
        decision = agent.choose(time=1_710_288_000)
        with pytest.raises(ValueError, match=unit):
            agent.observe(decision.id, 1, time=now)
        with pytest.raises(ValueError, match=unit):
            agent.observe_many([decision.id], [1], time=[now])


def test_seconds_and_a_clock_of_ones_own_still_serve(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 45_000.0)
    for window, times in (
        ("1h", [0, 45_364]),
        ("1h", [20_000_000, 20_240_313]),
        ("1h", [time.monotonic(), time.monotonic() + HOUR]),
        ("1h", [dt.timedelta(hours=11), dt.timedelta(hours=12)]),
        (60_000, [1_710_288_000_000, 1_710_288_060_000]),
        (7, [45_364, 45_371]),
    ):
        agent = pb.Agent(COINS, ["a"], window=window)
        for now in times:
            agent.choose(time=now)
        assert len(agent.log()) == 1


def test_a_categorical_column_of_times_is_read_by_its_values():
    assert log_at(pd.Categorical([30, 10])).to_frame()["time"].tolist() == [30, 10]
