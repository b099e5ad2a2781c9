"""The one reader of lengths of time, and of the unit that plain numbers have beside them."""

import datetime as dt
import math
import numbers
import re
import time
from typing import Any

import numpy as np

from ppl_bandits.inputs.containers import unwrapped
from ppl_bandits.system.lazy import pd

_DAY = 86_400
_SPELLINGS = {
    7 * _DAY: "w wk wks week weeks",
    _DAY: "d day days",
    3600: "h hr hrs hour hours",
    60: "m t min mins minute minutes",
    1: "s sec secs second seconds",
    1e-3: "ms l milli millis millisecond milliseconds",
    1e-6: "us \u00b5s \u03bcs u micro micros microsecond microseconds",
    1e-9: "ns n nano nanos nanosecond nanoseconds",
}
_SECONDS = {word: length for length, words in _SPELLINGS.items() for word in words.split()}
# In pandas, M and MS are months.
_CALENDAR = re.compile(r"M[SE]?|(?i:mos?|mons?|mths?|months?|q|quarters?|y|yrs?|years?)")
_NUMBER = r"(?:\d+(?:[.,]\d+)?|\.\d+)"
_ISO = re.compile(
    rf"""(?ix) P (?:(?P<years>{_NUMBER})Y)? (?:(?P<months>{_NUMBER})M)?
    (?:(?P<weeks>{_NUMBER})W)? (?:(?P<days>{_NUMBER})D)?
    (?:T (?:(?P<hours>{_NUMBER})H)? (?:(?P<minutes>{_NUMBER})M)? (?:(?P<seconds>{_NUMBER})S)? )?"""
)
# A comma between digits is a decimal mark, and any other parts two terms.
_TERM = re.compile(rf"({_NUMBER}(?:[eE][-+]?\d+)?)\s*([^\W\d_]+)(?:,?\s+and\s+|,?\s*)")
_CLOCK = re.compile(rf"\+?(\d+):([0-5]?\d):({_NUMBER})")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_UNREAD = "Give each number its unit, such as s, min, h, D or W."
_UNEVEN = (
    "Months and years have no fixed length. Give days, such as '30D', or for minutes write 'min'."
)

_FINER = (("nanoseconds", "ns", 1e17), ("microseconds", "us", 1e14), ("milliseconds", "ms", 1e11))
"""The least count of each since 1973. As seconds, any of them lies past the year 5000."""
_DAY_NUMBERS = 36_526, 54_789  # of a spreadsheet, from 2000 to 2050
_DATES_IN_DIGITS = "%Y%m", "%y%m%d", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"
_NEAR = 600  # seconds, between a time and the clock of this machine that it was read from


class _SpanError(ValueError):
    """Says what is wrong with a span, and how to mend it."""


def is_plain(value: object) -> bool:
    """Tell whether a value is a number without a unit."""
    return isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)


def are_spans(column: pd.Series) -> bool:
    """Tell whether a column of times holds the spans since some start."""
    return isinstance(column.iloc[0], dt.timedelta | np.timedelta64)


def span(name: str, length: Any, *, zero: bool = False, long: bool = False) -> float:
    """Return a positive span as a number: as given, or in seconds if it has a unit.

    A `long` one is as likely to be months as minutes, so "3m" will not do for it.
    """
    advice = ""
    try:
        if is_plain(length):
            number = math.nan if isinstance(length, bool) else float(length)
        elif isinstance(length, str):
            number = _of_text(length.strip(), long)
        else:
            number = of_object(unwrapped(name, length))
        if 0 < number < math.inf or (zero and number == 0):
            return number
    except _SpanError as error:
        advice = f" {error}"
    kind = "a number that is not negative" if zero else "a positive number"
    raise ValueError(
        f"{name} must be {kind} or a span such as '10min', but got {length!r}.{advice}"
    )


def of_object(length: object) -> float:
    """Return the seconds in a timedelta or an offset of pandas, or NaN for anything else."""
    if isinstance(length, dt.timedelta):
        return length.total_seconds()
    if isinstance(length, np.timedelta64):
        unit, _ = np.datetime_data(length.dtype)
        if unit in ("Y", "M"):
            raise _SpanError(_UNEVEN)
        if unit == "generic" and not np.isnat(length):
            raise _SpanError("This timedelta64 has no unit. Give it one, such as 'D'.")
        return float(length / np.timedelta64(1, "s"))
    if not isinstance(length, pd.offsets.BaseOffset):
        return math.nan
    if isinstance(length, pd.offsets.Tick | pd.offsets.Day):
        return length.nanos / 1e9
    if isinstance(length, pd.offsets.Week) and length.kwds.get("weekday") is None:
        return length.n * _SECONDS["week"]
    # In an offset, days=3 is a length, while day=3 is the third of a month.
    parts = length.kwds or {"days": 1}
    if type(length) is pd.DateOffset and all(x.endswith("s") and x in _SECONDS for x in parts):
        return float(length.n * sum(count * _SECONDS[unit] for unit, count in parts.items()))
    raise _SpanError(
        "An offset by months, years or the calendar has no fixed length. Give days, such as '30D'."
    )


def _of_text(text: str, long: bool) -> float:
    if iso := _ISO.fullmatch(text):
        terms = [(count, unit) for unit, count in iso.groupdict().items() if count]
        return _total(terms)
    terms = []
    rest = text.removeprefix("+")
    while term := _TERM.match(rest):
        terms.append((term[1], term[2]))
        rest = rest[term.end() :]
    if long and not rest and [unit for _, unit in terms] == ["m"]:
        raise _SpanError("m could be minutes or months. Write 'min', or give days, such as '30D'.")
    if clock := _CLOCK.fullmatch(rest):
        terms += zip(clock.groups(), ("hours", "minutes", "seconds"), strict=True)
    elif rest:
        raise _SpanError(_UNREAD)
    return _total(terms)


def _total(terms: list[tuple[str, str]]) -> float:
    """Add up pairs of a count and its unit."""
    parts: dict[float, float] = {}
    for count, unit in terms:
        if _THOUSANDS.fullmatch(count):
            raise _SpanError(
                f"The comma in {count} {unit} could mark thousands or a fraction. Leave it out, "
                "or write a point."
            )
        number = float(count.replace(",", "."))
        if _CALENDAR.fullmatch(unit):
            if number:
                raise _SpanError(_UNEVEN)
            continue
        length = _SECONDS.get(unit.lower())
        if length is None:
            raise _SpanError(f"The unit {unit!r} is not known. {_UNREAD}")
        if length in parts:
            raise _SpanError(f"It counts in {unit!r} twice. Give each unit once.")
        parts[length] = number * length
    if not terms:
        raise _SpanError(_UNREAD)
    return math.fsum(parts.values())


def check_are_seconds(times: list[float], beside: str, *, on_track: bool = False) -> None:
    """Raise if times that are plain numbers are plainly in another unit than seconds.

    `beside` names the span that needs seconds. A count of seconds passes numbers that look like
    dates, so those are let through if they are `on_track` with earlier times.
    """
    if not times:
        return
    shown = max(times, key=abs)
    finer = [(word, unit) for word, unit, least in _FINER if abs(shown) >= least]
    if not finer and (on_track or _is_this_machines(shown)):
        return
    if layout := _layout(set(times)):
        look = "a date in digits"
        fix = f"pd.to_datetime(times, format={layout!r})"
    elif finer:
        word, unit = finer[0]
        look = f"{word} since 1970"
        fix = f"pd.to_datetime(times, unit={unit!r})"
    elif _DAY_NUMBERS[0] <= min(times) and shown < _DAY_NUMBERS[1]:
        look = "a spreadsheet's serial date, in days"
        fix = "pd.to_datetime(times, unit='D', origin='1899-12-30')"
    else:
        return
    raise ValueError(
        f"Beside {beside}, times that are plain numbers count as seconds, but {shown:.15g} looks "
        f"like {look}. Pass dates, as from {fix}. If they are seconds, use unit='s' instead."
    )


def _is_this_machines(number: float) -> bool:
    return any(abs(number - now()) < _NEAR for now in (time.time, time.monotonic))


def _layout(times: set[float]) -> str | None:
    """Return a layout in which all these numbers are dates, if there is one."""
    return next((x for x in _DATES_IN_DIGITS if all(_is_date(time, x) for time in times)), None)


def _is_date(number: float, layout: str) -> bool:
    digits = f"{number:.0f}"
    if number % 1 or len(digits) != len(layout) + 2 * layout.count("Y"):
        return False
    try:
        date = dt.datetime.strptime(digits, layout)
    except ValueError:
        return False
    return 1990 <= date.year < 2050 and date.strftime(layout) == digits
