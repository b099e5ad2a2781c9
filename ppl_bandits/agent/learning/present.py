"""Finds the time to which rows fade, so that one wrong date does not erase all the others."""

from collections.abc import Sequence

import numpy as np

from ppl_bandits.agent.state.records import PastRows, Record, times_of
from ppl_bandits.rounds import Problem
from ppl_bandits.types import Floats

STRAY_ROW = Problem(
    "A row given to learn was dated so far ahead of all the others that it was counted as of the "
    "latest of them. Check its date. If that much time has really passed, say so with "
    "update(time=) before learn.",
    code="clock.stray_row",
)
_HALF_LIVES = 3  # a stray row lies further than so many beyond the others,
_GAPS = 5  # and than so many of the longest gap between them
_FEW = 10  # it holds at most one part in so many of the occasions
_ROWS_FOR_EACH_STRAY = 500


def dated_rows(past: Sequence[PastRows], records: Sequence[Record] = ()) -> tuple[Floats, Floats]:
    """Return the time of each row, or NaN, and how many occasions it stands for."""
    times = [times_of(records)]
    counts = [np.ones(len(times[0]))]
    for rows in past:
        if rows.data is not None:
            _, occasions = rows.data
            unknown = np.full(len(occasions.row), np.nan)
            times.append(unknown if rows.time is None else rows.time[occasions.row])
            counts.append(occasions.counts)
    return np.concatenate(times), np.concatenate(counts)


def latest_trusted(times: Floats, counts: Floats, now: float, half_life: float) -> float:
    """Return the latest of some rows' times and `now`, but for a few rows that lie far beyond."""
    times = np.append(times, now)
    known = ~np.isnan(times)
    if not known.any():
        return now
    order = np.argsort(times[known], kind="stable")
    times = times[known][order]
    total = counts.sum()
    counts = np.append(counts, 0)[known][order]
    gaps = np.diff(times)
    most = max(1, len(times) // _ROWS_FOR_EACH_STRAY)
    for first in range(max(1, len(times) - most), len(times)):
        gap = gaps[first - 1]
        if gap <= _HALF_LIVES * half_life or times[first] <= now:
            continue
        beyond = counts[first:].sum()
        # Among a handful of totals, a small one is no sign of a mistake.
        few = _FEW * beyond <= total and (len(times) >= _FEW or beyond <= 1)
        if few and gap > _GAPS * gaps[: first - 1].max(initial=0):
            return float(times[first - 1])
    return float(times[-1])


def pulled_back(past: list[PastRows], now: float) -> list[PastRows]:
    """Date as of `now` the later rows that took their time from the clock, and any lone one."""
    times, _ = dated_rows([rows for rows in past if rows.logging.time is not None])
    lone = (times > now).sum() == 1
    return [
        rows._replace(time=np.where(rows.time > now, now, rows.time))
        if rows.time is not None and (lone or rows.logging.time is None)
        else rows
        for rows in past
    ]
