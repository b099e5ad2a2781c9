"""Follows the times that callers give, and keeps a stray one from closing every window."""

import datetime as dt
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.inputs import spans, times
from ppl_bandits.rounds import Problem

STRAY = Problem(
    "A time was so far ahead of the last that it was not trusted to close any window. Check the "
    "callers' clocks and units. If that much time has really passed, the next such time confirms "
    "it, and so does update(time=).",
    code="clock.stray",
)
_HALF_A_YEAR = 183 * 86_400
_SKEW = 60.0  # seconds by which two machines' clocks may differ
_SINCE_1970 = 1e9  # a number from here on may count seconds since then, or a finer unit

Span = float | np.number | str | dt.timedelta | np.timedelta64
"""A length of time: a number on the caller's clock, or a span such as "2h"."""
Time = Span | dt.date | np.datetime64
"""A moment: a number on the caller's clock, the span since its start, or a date."""


def _is_span(time: object) -> bool:
    return isinstance(time, dt.timedelta | np.timedelta64)


def shown(time: float, dated: bool) -> str:
    """Write a time for a message."""
    if not dated:
        return f"{time:.15g}"
    return f"{np.datetime64(round(time), 's')} UTC".replace("T", " ", 1)


def skew(time: float, dated: bool, settings: Settings) -> float:
    """Return how far behind the clock that gave this time another machine's may run."""
    if dated or any(settings.units.values()):
        most = _SKEW
    elif time >= _SINCE_1970:  # about as long, in whatever unit
        most = _SKEW * time / _SINCE_1970
    else:
        most = min(_SKEW, (settings.span or 0) / 100)
    return most if settings.window is None else min(most, settings.window / 4)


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

    def read(self, time: object, settings: Settings) -> Moment:
        """Read a caller's time, or raise if it is of another clock or unit."""
        moment = self._read(time)
        if settings.units:
            self.check_unit([moment.time], settings, plain=not (moment.dated or _is_span(time)))
        return moment

    def _read(self, time: object) -> Moment:
        number, dated = times.seconds(time)
        if self.dated is not None and self.dated != dated:
            kind = "dates" if self.dated else "numbers"
            raise ValueError(
                f"This agent's times have been {kind}, but got {time!r}. Keep to one clock."
            )
        return Moment(number, dated)

    def read_one(self, time: object, settings: Settings) -> Stamps:
        """Read a time that serves all of some rewards."""
        number, dated = self.read(time, settings)
        return Stamps([number], dated, each=False)

    def read_each(self, given: Sequence[object], settings: Settings) -> Stamps:
        """Read a column of times together, so that dates are spelt in one order."""
        if not given:
            return Stamps([], bool(self.dated))
        if all(isinstance(x, str) for x in given):
            try:
                dates = times.read_dates(
                    given, None, "Write them as 2024-03-31, or pass datetimes."
                )
            except times.TimeError as error:
                raise ValueError(
                    f"time must hold numbers or dates, but holds {given[error.place]!r}: {error}"
                ) from None
            stamps = Stamps(dates, self._read("1970-01-01").dated)
        else:
            clock = self._replace(dated=self._read(given[0]).dated)
            stamps = Stamps([clock._read(x).time for x in given], bool(clock.dated))
        plain = not (stamps.dated or all(map(_is_span, given)))
        self.check_unit(stamps.times, settings, plain=plain)
        return stamps

    def check_unit(self, numbers: list[float], settings: Settings, *, plain: bool) -> None:
        """Raise unless the agent's lengths of time can be measured on these times.

        They were given as `plain` numbers, or else as dates or timedeltas.
        """
        for option, has_unit in settings.units.items():
            if not (plain or has_unit):
                raise ValueError(
                    f"{option} was given in plain numbers, which beside dates or timedeltas could "
                    "be seconds, hours or days. Give it a unit, as in '7D' or "
                    "pd.to_timedelta(7, unit='D')."
                )
            if plain and has_unit:
                on_track = self.now is not None and min(numbers) > self.now - _HALF_A_YEAR
                spans.check_are_seconds(numbers, f"a {option} with a unit", on_track=on_track)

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
        return Clock(max(self.leap, self.now), dated).at(time, dated, window)

    def warily_at(self, time: float, dated: bool, reach: float) -> "Clock":
        """Return the clock after a call at `time`. Beyond `reach`, either way, it takes two."""
        if self.now is None or abs(time - self.now) <= reach:
            return Clock(time, dated)
        if self.leap is None or (time > self.now) != (self.leap > self.now):
            return Clock(self.now, dated, time)
        # The two agree that the clock has moved at least as far as the nearer of them.
        if abs(time - self.now) <= abs(self.leap - self.now) + reach:
            return Clock(time, dated)
        return Clock(self.leap, dated, time)
