"""Times and spans, as numbers on the caller's own clock or as dates."""

import math
import numbers
import re
from typing import Any

import numpy as np
import pandas as pd


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)


def seconds(time: Any) -> tuple[float, bool]:
    """Return a time as a number, and whether it was a date. A date with no zone counts as UTC."""
    try:
        dated = not _is_number(time)
        number = pd.Timestamp(time).value / 1e9 if dated else float(time)
        if math.isfinite(number) and not pd.isna(time):
            return number, dated
    except (TypeError, ValueError):
        pass
    raise ValueError(f"time must be a number or a date and time, but got {time!r}.")


def span(name: str, length: Any) -> float:
    """Return a positive span as a number: as given, or in seconds if it is like "10min"."""
    try:
        number = float(length) if _is_number(length) else pd.Timedelta(length).total_seconds()
        unitless = isinstance(length, str) and not re.search("[a-z:]", length.lower())
        if 0 < number < math.inf and not unitless:
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{name} must be a positive number or a span such as '10min', but got {length!r}."
    )
