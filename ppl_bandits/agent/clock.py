"""Follows the times that callers give, and keeps a stray one from closing every window."""

from typing import Any, NamedTuple

from ppl_bandits.inputs import times

LEAP = 30
"""A time that is so many windows ahead of the last closes none until it is confirmed."""

STRAY = (
    f"A time was over {LEAP} windows ahead of the times before and after it, so it was not trusted "
    "to close any window. Check the callers' clocks and units. A decision that was given that time "
    "stays open until then."
)


class Clock(NamedTuple):
    """The last time that was trusted, whether times are dates, and any leap since."""

    now: float | None = None
    dated: bool | None = None
    leap: float | None = None

    def read(self, time: Any) -> tuple[float, bool]:
        """Return a caller's time as a number, and whether it is a date."""
        number, dated = times.seconds(time)
        if self.dated is not None and self.dated != dated:
            kind = "dates" if self.dated else "numbers"
            raise ValueError(
                f"This agent's times have been {kind}, but got {time!r}. Keep to one clock."
            )
        return number, dated

    def at(self, time: float, dated: bool, window: float | None) -> "Clock":
        """Return the clock after a call at `time`, which may confirm a leap.

        The clock follows a time that goes back, so nothing that it was told harms it for good.
        """
        if window is None or self.now is None or time <= self.now + LEAP * window:
            return Clock(time, dated)
        if self.leap is None or time == self.leap or time < self.leap - LEAP * window:
            return Clock(self.now, dated, time)
        return Clock(self.leap, dated).at(time, dated, window)

    def is_back_from(self, old: "Clock", window: float | None) -> bool:
        """Tell whether the leap that `old` was waiting on has turned out to be a stray time."""
        if window is None or old.leap is None or self.leap is not None or self.now is None:
            return False
        return self.now < old.leap - LEAP * window / 2
