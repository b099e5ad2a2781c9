"""Files and `time=` read a time alike, or refuse it alike."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb


def from_file(time, **options):
    table = pd.DataFrame({"arm": "a", "reward": 1, "time": [time]})
    return pb.read_log(table, time="time", **options).to_frame()["time"][0]


def from_agent(time):
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    agent.observe(agent.choose(time=time).id, 1)
    return agent.log().to_frame()["time"][0]


READERS = pytest.mark.parametrize("read", [from_file, from_agent])


@READERS
@pytest.mark.parametrize(
    "time",
    [
        "2024-03-13 12:00 GMT+2",
        "2024-03-13T12:00:00 UTC+02:00",
        "13 Mar 2024 15:30 GMT+5:30",
        "13.03.2024 07:00 utc-3",
        "Wed Mar 13 2024 12:00:00 GMT+0200 (Eastern European Standard Time)",
        "Wed, 13 Mar 2024 05:00:00 -0500",
        "Wed Mar 13 10:00:00 UTC 2024",
        "March 13th, 2024 at 10 AM",
        "13/Mar/2024:10:00:00 +0000",
        "3/13/24 10:00 a.m.",
        "13.03.24 10:00",
        "13-Mar-2024 10:00",
        "13 Mar 2024 1200 +0200",
        "13 Mar 2024 120000 +02:00",
        "2024-03-13 1000",
        "2024-03-13T12+02",
        "2024/3/13 10:00Z",
        "20240313T100000Z",
        np.datetime64("2024-03-13T10:00"),
        dt.datetime(2024, 3, 13, 12, tzinfo=dt.timezone(dt.timedelta(hours=2))),
    ],
    ids=str,
)
def test_spellings_of_one_moment(read, time):
    assert read(time) == pd.Timestamp("2024-03-13 10:00", tz="UTC")


@READERS
@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("01/02/2024", "day and month could be either way"),
        ("24-03-13", "year could be first or last"),
        ("24/03/13 10:00", "year could be first or last"),
        ("24-Mar-13", "year could be first or last"),
        ("2024-03-13 12.30", "time of day is not clear"),
        ("2024-03-13T12.5", "time of day is not clear"),
        ("13.03.2024 12.30.15", "time of day is not clear"),
        ("2024-03-13+02:00", "whole date"),
        ("2024-03-13-05:00", "whole date"),
        ("13 Mar 2024 -0500", "whole date"),
        ("13 Mar", "whole date"),
        ("13 Mar 10:00", "whole date"),
        ("12:00 GMT+2", "whole date"),
        ("2024-02-30", "whole date"),
        ("2024-03-13 25:00", "whole date"),
        ("2024-03-13 10:00 EST", "zone is not clear"),
        ("13 Mar 2024 10 AM GMT+2", "zone is not clear"),
    ],
)
def test_a_doubtful_time_is_refused(read, time, message):
    with pytest.raises(ValueError, match=message):
        read(time)


def test_dayfirst_settles_a_short_year():
    assert from_file("24-03-13", dayfirst=True) == pd.Timestamp("2013-03-24", tz="UTC")
    assert from_file("2024/03/04", dayfirst=True) == pd.Timestamp("2024-03-04", tz="UTC")


def times_of(cells):
    table = pd.DataFrame({"arm": "a", "reward": 1, "time": cells})
    return pb.read_log(table, time="time").to_frame()["time"]


def test_other_rows_settle_a_short_year_beside_a_named_month():
    assert times_of(["13-Mar-24", "14-Mar-24"]).dt.day.tolist() == [13, 14]
    assert from_file("13-Mar-24", dayfirst=True) == pd.Timestamp("2024-03-13", tz="UTC")
    with pytest.raises(ValueError, match="year could be first or last"):
        times_of(["24-Mar-13", "24-Mar-14"])


def test_times_that_a_float_would_merge_are_refused():
    start = 1_700_000_000_000_000_001
    assert times_of([start, start, start + 10**6]).nunique() == 2
    with pytest.raises(ValueError, match=r"row 1.*Subtract the first time"):
        times_of([start, start + 1])


@given(
    st.datetimes(dt.datetime(1975, 1, 1), dt.datetime(2060, 1, 1)),
    st.integers(-48, 56),
    st.sampled_from(["%d.%m.%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p", "%Y/%m/%d %H:%M:%S"]),
    st.sampled_from(["%z", " %z", " GMT%z", " UTC%z"]),
)
def test_what_python_writes_is_read_back(moment, quarters, layout, zone):
    moment = moment.replace(microsecond=0, tzinfo=dt.timezone(dt.timedelta(minutes=15 * quarters)))
    assert from_file(moment.strftime(layout + zone)) == moment


@pytest.mark.parametrize(
    "layout", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%d %b %Y %H:%M CET", "%m/%d/%y %I:%M %p", None]
)
def test_a_timestamp_never_becomes_one_level_a_row(layout):
    stamps = pd.date_range("2024-03-01", periods=50, freq="25h")
    table = pd.DataFrame(
        {"arm": "a", "reward": 1, "x": stamps.strftime(layout) if layout else stamps}
    )
    with pytest.raises(ValueError, match=r"Column 'x', row 0.*looks like a time"):
        pb.read_log(table, context="x")


def test_months_and_versions_are_levels():
    table = pd.DataFrame(
        {"arm": "a", "reward": 1, "m": ["May", "Mar 24"], "v": ["1.2.3", "2.10.1"]}
    )
    assert list(pb.read_log(table, context=["m", "v"]).categories) == ["m", "v"]
