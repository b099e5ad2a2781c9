"""The one reader of times, as numbers on the caller's own clock or as dates."""

import contextlib
import datetime as dt
import functools
import math
import re
from collections.abc import Sequence

import numpy as np
from dateutil import parser

from ppl_bandits.inputs import spans
from ppl_bandits.inputs.containers import unwrapped
from ppl_bandits.system.lazy import pd

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_NO_TIME = "it must be a time with its whole date, such as 2024-03-31 14:05:00."
_ZONE = "its zone is not clear. Write it after the minutes as an offset, such as 14:05+01:00."
# The zone is read here, since dateutil gives GMT+2 the opposite sign and EST a local meaning.
_CLOCK = re.compile(
    r"""(?ix) (?: (?<=\d)T | (?<=\d{4}): | (?<![\d:+]) )
    (\d{1,2}) : (\d\d?) (?: : (\d\d?(?:[.,]\d+)?) )?
    \s* (?:([ap])\.?m\b\.?)?
    \s* (?: (?:Z|UTC?|GMT) (?![a-z]) )?
    \s* (?: ([-+\u2212]) (\d{1,2}) (?: :?([0-5]\d) )? (?!\d) (?:\s*\(.*\)|\s*UTC\b)? )?"""
)
_CLOCK_WITHOUT_COLONS = re.compile(
    r"(?i)^([^:]*\d{4}[^:]*\s)(\d\d)(\d\d)(\d\d)?(?=\s*(?:[-+\u2212]\d|Z$|UT|GMT|$))"
)
# Python takes any character for the T, and reads the point in 12.30 as that of the seconds.
_ISO = re.compile(
    r"(?i)\d{4}-?(\d\d-?\d\d|W\d\d(-?\d)?)"
    r"([T _]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)? ?(Z|[-+][\d:]+)?)?"
)
_FIGURES = re.compile(r"\d{1,4}([./-]) ?\d{1,2}\1 ?\d{1,4}")
_NO_CLOCK = re.compile(r"\d\.\d\d?(?!\d)|\s\d{1,2},\d\d?$")
_BARE_OFFSET = re.compile(r"[^:]*[-+\u2212]\d\d?:\d\d|[^:]*(\+|\s-)\d{2,4}")
_NAMED_MONTH = re.compile(r"(?i)(?<!\d)(?P<first>\d\d?)([-/])[a-z]{3,9}\2(?P<last>\d\d)(?!\d)")
_NUMBERED = re.compile(
    r"(?<![\d./-])(?P<first>\d{1,2})(?P<mark>[./-]) ?(?P<second>\d{1,2})(?P=mark) ?"
    r"(?P<last>\d{4}|\d\d)(?![\d/-]|\.\d)"
)
_YEAR_FIRST = re.compile(r"(?<!\d)\d{4}[./-] ?\d{1,2}[./-] ?\d|(?<!\d)\d{8}(?!\d)")
_SIX_DIGITS = re.compile(r"\d{6}")  # which could start with the year, the month or the day
_ZONE_LEFT = re.compile(r"(?i)(GMT|UTC?|[ap]m)\s*[-+\u2212]\s*\d")
_DEFAULTS = dt.datetime(2000, 1, 1), dt.datetime(2004, 3, 1)


class TimeError(ValueError):
    """Says what is wrong with the time at `place`."""

    def __init__(self, place: int, fault: str) -> None:
        super().__init__(fault)
        self.place = place


def read_dates(cells: Sequence[object], dayfirst: bool | None, remedy: str) -> list[float]:
    """Return dates, typed or in any spelling, as seconds since 1970. One with no zone is in UTC.

    Raises `TimeError` rather than guess. `remedy` says how to settle the order of day and month.
    """
    found = []
    written: dict[int, tuple[str, float]] = {}
    dates: dict[str, int] = {}  # the first place of each text
    for place, cell in enumerate(cells):
        moment = _typed(cell)
        if moment is None:
            date, clock = _split(cell)
            written[place] = date, clock
            dates.setdefault(date, place)
            moment = math.nan
        found.append(moment)
    if not written:
        return found
    if not dayfirst:
        _check_year_is_last(dates, remedy)
    dayfirst = _day_comes_first(dates, dayfirst, remedy)
    for place, (date, clock) in written.items():
        found[place] = _date(date, dayfirst) + clock
        if _NO_CLOCK.search(_FIGURES.sub("", date, count=1)):
            raise TimeError(place, "its time of day is not clear. Write it as 14:05.")
        if math.isnan(found[place]):
            raise TimeError(place, _ZONE if _names_a_zone(date) else _NO_TIME)
    return found


def _names_a_zone(date: str) -> bool:
    info = parser.parserinfo()
    words = re.findall(r"\b[A-Z]{2,5}\b", date)
    known = [w for w in words if info.month(w) or info.weekday(w) is not None or w in ("AM", "PM")]
    return bool(_ZONE_LEFT.search(date)) or len(known) < len(words)


def _since_1970(moment: dt.datetime) -> float:
    zoned = moment if moment.tzinfo else moment.replace(tzinfo=dt.UTC)
    return (zoned - _EPOCH).total_seconds()


def _typed(cell: object) -> float | None:
    """Read a date object or ISO 8601, which leave no doubt."""
    if isinstance(cell, str) and _ISO.fullmatch(cell.strip()):
        with contextlib.suppress(ValueError):
            return _since_1970(dt.datetime.fromisoformat(cell.strip()))
    elif isinstance(cell, dt.date | np.datetime64) and not pd.isna(cell):
        return _since_1970(cell if isinstance(cell, dt.datetime) else pd.Timestamp(cell))
    return None


def _split(cell: object) -> tuple[str, float]:
    """Return the text of the date, and the seconds from its start in UTC; NaN if there are none."""
    text = cell.strip() if isinstance(cell, str) else ""
    text = _CLOCK_WITHOUT_COLONS.sub(lambda m: f"{m[1]}{m[2]}:{m[3]}:{m[4] or '00'}", text)
    if _BARE_OFFSET.fullmatch(text):  # a zone, with no time of day for it to follow
        return text, math.nan
    if not (clock := _CLOCK.search(text)):
        return text, 0.0
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups("")
    hour = int(hours)
    minute = int(minutes)
    second = float(seconds.replace(",", ".") or 0)
    valid = hour <= (12 if half else 23) and minute < 60 and second < 60
    if half:
        hour = hour % 12 + 12 * (half.lower() == "p")
    ahead = 60 * int(zone_hours or 0) + int(zone_minutes or 0)  # minutes, of UTC
    if sign != "+":
        ahead = -ahead
    date = f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,-")
    if not valid or abs(ahead) >= 24 * 60:
        return date, math.nan
    return date, 60 * (60 * hour + minute - ahead) + second


@functools.lru_cache(maxsize=4096)
def _date(text: str, dayfirst: bool) -> float:
    """Return the start of a date in seconds, or NaN unless the text gives its year and month."""
    if ":" in text or _ZONE_LEFT.search(text) or _SIX_DIGITS.fullmatch(text):
        return math.nan
    order = dayfirst and not _YEAR_FIRST.search(text)
    try:
        # A year or month that the text lacks comes from the default, so the two then differ.
        one, other = (
            parser.parse(text, default=default, dayfirst=order, tzinfos=_only_utc)
            for default in _DEFAULTS
        )
    except (ValueError, OverflowError):
        return math.nan
    return _since_1970(one) if one == other else math.nan


def _only_utc(name: str | None, offset: int | None) -> dt.tzinfo:
    if offset or name not in (None, "UTC", "GMT", "Z"):
        raise ValueError(name)
    return dt.UTC


def _day_comes_first(dates: dict[str, int], dayfirst: bool | None, remedy: str) -> bool:
    """Settle the order of dates in figures. `dates` gives the first place of each text."""
    matches = {place: m for date, place in dates.items() if (m := _NUMBERED.search(date))}
    day_first = [place for place, m in matches.items() if int(m["first"]) > 12]
    month_first = [place for place, m in matches.items() if int(m["second"]) > 12]
    if dayfirst is not None:
        wrong = month_first if dayfirst else day_first
        if wrong:
            raise TimeError(
                min(wrong), f"that is no date with dayfirst={dayfirst}. Correct one of them."
            )
        return dayfirst
    # With points, as in 13.03.24, the day comes first wherever they are used.
    loose = {place: m for place, m in matches.items() if m["mark"] != "."}
    if loose and not month_first and all(_year_may_lead(m) for m in loose.values()):
        raise TimeError(min(loose), f"the year could be first or last. {remedy}")
    if day_first and month_first:
        raise TimeError(
            min(month_first), "other rows put the day first. Write every date in one order."
        )
    if day_first or month_first:
        return bool(day_first)
    unsure = [place for place, m in loose.items() if int(m["first"]) != int(m["second"])]
    if unsure:
        raise TimeError(min(unsure), f"the day and month could be either way. {remedy}")
    return bool(matches)


def _check_year_is_last(dates: dict[str, int], remedy: str) -> None:
    """Refuse dates like 24-Mar-13, unless they show that the day leads, as by varying more."""
    matches = {place: m for date, place in dates.items() if (m := _NAMED_MONTH.search(date))}
    first = {m["first"] for m in matches.values()}
    last = {m["last"] for m in matches.values()}
    unsure = [
        place for place, m in matches.items() if m["first"] != m["last"] and int(m["first"]) <= 31
    ]
    if unsure and len(first) <= len(last) and all(map(_year_may_lead, matches.values())):
        remedy = remedy.replace(" or False", "")  # the month cannot lead
        raise TimeError(min(unsure), f"the year could be first or last. {remedy}")


def _year_may_lead(match: re.Match[str]) -> bool:
    first = match["first"]
    last = match["last"]
    return len(first) == len(last) == 2 and 1 <= int(last) <= 31


def is_date(cell: object) -> bool:
    """Tell whether a cell is a date with a day, in whatever order and zone."""
    if not isinstance(cell, str):
        return isinstance(cell, dt.date | np.datetime64)
    date, _ = _split(cell)
    figures = len(re.findall(r"\d+", date)) + bool(re.search("[A-Za-z]{3}", date))
    if figures < 3:
        return False
    if date != cell.strip():  # it has a time of day, perhaps with the name of a zone
        date = re.sub(r"\b[A-Z]{2,5}$", "", date)
    elif not re.search(r"\d{4}|\d\d[./-]\d\d[./-]\d\d|\d/\d+/\d\d|[A-Za-z]{3}", date):
        return False  # a version such as 1.2.3
    return not math.isnan(_date(date, False))


def seconds(time: object) -> tuple[float, bool]:
    """Return one time as a number, and whether it was a date."""
    if type(time) is dt.datetime and time.tzinfo is dt.UTC:  # a server gives one for each reward
        return time.timestamp(), True
    time = unwrapped("time", time)
    if isinstance(time, dt.timedelta | np.timedelta64):
        time = spans.of_object(time)
    if spans.is_plain(time) and math.isfinite(time):
        return float(time), False
    moment = time
    if isinstance(time, str) and time in ("now", "today"):
        moment = dt.datetime.now(dt.UTC)
    try:
        (since,) = read_dates([moment], None, "Write it as 2024-03-31, or pass a datetime.")
        return since, True
    except TimeError as error:
        raise ValueError(f"time must be a number or a date, but got {time!r}: {error}") from None
