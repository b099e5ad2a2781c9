"""Follows the times that callers give, and keeps a stray one from closing every window."""

import datetime as dt
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.inputs import times
from ppl_bandits.rounds import Problem

STRAY = Problem(
    "A time was so far ahead of the last that it was not trusted to close any window. Check the "
    "callers' clocks and units. If that much time has really passed, the next such time confirms "
    "it, and so does update(time=).",
    code="clock.stray",
)
_HALF_A_YEAR = 183 * 86_400

Span = float | np.number | str | dt.timedelta | np.timedelta64
"""A length of time: a number on the caller's clock, or a span such as "2h"."""
Time = Span | dt.date | np.datetime64
"""A moment: a number on the caller's clock, the span since its start, or a date."""


class Moment(NamedTuple):
    """A caller's time as a number, and whether it is a date."""

    time: float
    dated: bool


class Stamps(NamedTuple):
    """The times at which some rewards happened, and whether they are dates."""

    times: list[float]
    dated: bool
    each: bool = True
    """Whether each reward has its own, or else one serves them all."""


class Clock(NamedTuple):
    """The last time that was trusted, whether times are dates, and any leap since."""

    now: float | None = None
    dated: bool | None = None
    leap: float | None = None

    def read(self, time: object) -> Moment:
        """Read a caller's time, or raise if it is of another clock."""
        number, dated = times.seconds(time)
        if self.dated is not None and self.dated != dated:
            kind = "dates" if self.dated else "numbers"
            raise ValueError(
                f"This agent's times have been {kind}, but got {time!r}. Keep to one clock."
            )
        return Moment(number, dated)

    def read_one(self, time: object) -> Stamps:
        """Read a time that serves all of some rewards."""
        number, dated = self.read(time)
        return Stamps([number], dated, each=False)

    def read_each(self, given: Sequence[object]) -> Stamps:
        """Read a column of times together, so that dates are spelt in one order."""
        if given and all(isinstance(x, str) for x in given):
            try:
                dates = times.read_dates(
                    given, None, "Write them as 2024-03-31, or pass datetimes."
                )
            except times.TimeError as error:
                raise ValueError(
                    f"time must hold numbers or dates, but holds {given[error.place]!r}: {error}"
                ) from None
            return Stamps(dates, self.read("1970-01-01").dated)
        clock = self._replace(dated=self.read(given[0]).dated) if given else self
        return Stamps([clock.read(x).time for x in given], bool(clock.dated))

    def at(self, time: float, dated: bool, window: float | None) -> "Clock":
        """Return the clock after a call at `time`, which may confirm a leap.

        The clock follows a time that goes back, so nothing that it was told harms it for good.
        """
        if window is None or self.now is None:
            return Clock(time, dated)
        # Numbers may be seconds since 1970, of which a hundredth is about half a year too.
        reach = max(3 * window, _HALF_A_YEAR) if dated else max(1000 * window, abs(self.now) / 100)
        if time <= self.now + reach:
            return Clock(time, dated)
        if self.leap is None or time == self.leap or time < self.leap - reach:
            return Clock(self.now, dated, time)
        return Clock(self.leap, dated).at(time, dated, window)
