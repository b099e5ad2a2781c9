"""Tells an agent the server's time, in the form that its experiment has always had."""

import datetime as dt

import ppl_bandits as pb

_SKEW = dt.timedelta(seconds=60)  # by which a client's clock may be ahead
_EARLIEST = 1e9  # seconds since 1970, in 2001
_DAY = 86_400

Told = dt.datetime | float | None
"""A time as an agent takes it."""


def now() -> dt.datetime:
    """Return the server's time."""
    return dt.datetime.now(dt.UTC)


def not_after(happened: dt.datetime | None, arrived: dt.datetime) -> dt.datetime:
    """Return when a reward happened. A time in the future would close everyone's windows."""
    if happened is None:
        return arrived
    if happened.tzinfo is None:
        happened = happened.replace(tzinfo=dt.UTC)
    if happened > arrived + _SKEW:
        raise ValueError(
            f"time is {happened.isoformat()}, but the server's is only {arrived:%Y-%m-%dT%H:%M:%S}"
            "Z. Correct its clock or its zone, or leave it out."
        )
    if happened < dt.datetime.fromtimestamp(_EARLIEST, dt.UTC):
        raise ValueError(
            f"time is {happened.isoformat()}. Give a date, or the seconds or milliseconds since "
            "1970, or leave it out."
        )
    return min(happened, arrived)


class Clock:
    """An experiment's times are dates or seconds since 1970, or else the server can give none."""

    def __init__(self, agent: "pb.Agent") -> None:
        options = agent.options
        latest = agent.status.time
        spans = [options[name] for name in ("window", "half_life") if options[name] is not None]
        self._in_seconds = isinstance(latest, float)
        if latest is None:
            self._in_seconds = any(isinstance(span, float) for span in spans)
        self.is_foreign = isinstance(latest, float) and not (
            _EARLIEST < latest < now().timestamp() + _DAY
        )
        if self.is_foreign and spans:
            raise ValueError(
                f"The experiment {options['name']!r} has had the time {latest:g}, which is not in "
                "seconds since 1970, so the server's clock cannot close its windows or fade its "
                "rows. Start another with a new name=."
            )

    def told(self, moment: dt.datetime) -> Told:
        """Return a moment as the agent takes it."""
        if self.is_foreign:
            return None
        return moment.timestamp() if self._in_seconds else moment
