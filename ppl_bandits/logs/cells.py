"""Reads a column's cells as numbers, labels or times, and names the first that is bad."""

import itertools
import re
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.logs.inputs import plain_name
from ppl_bandits.numerics.threads import WARNING_FILTERS

_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 can be read both ways
_NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d*)(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in (".,", ",.")
}
_DAY_AND_MONTH = r"(?<![\d./:-])(\d{1,2})([./-]) ?(\d{1,2})\2 ?\d{2,4}"
_TIME_OF_DAY = r"(?i)\d{1,2}:[\d:.,]+ ?([ap]\.?m\.?)?"
_WITH_UNIT = re.compile(
    r"[-+]?(([$€£¥]|usd|eur|gbp) ?[\d.,]+|[\d.,]+( ?[$€£¥]| [^\d ]+| ?[ckm][gms]))"
)
_NO_VALUE = re.compile(r"nan|null|#(n/a|.*[!?])")


def refuse(column: pd.Series, bad: Any, fault: str) -> NoReturn:
    """Raise about the first row of `column` that is `bad`."""
    place = int(np.argmax(bad))
    cell = column.iloc[place : place + 1].tolist()[0]
    raise ValueError(f"Column {column.name!r}, row {column.index[place]}, holds {cell!r}: {fault}")


def _distinct(column: pd.Series) -> tuple[NDArray[Any], list[Any]]:
    """Return each row's code and the distinct cells, so that each is read only once."""
    try:
        codes, cells = pd.factorize(column, use_na_sentinel=False)
    except TypeError:
        refuse(column, column.map(pd.api.types.is_list_like), "give each value its own column.")
    return codes, cells.tolist()


def _tidy(cell: Any) -> str:
    text = _GROUPING.sub("", str(cell).strip().lower().replace("\u2212", "-"))
    return _TRUTH.get(text, text)


def _number(cell: Any, decimal: str) -> float:
    if isinstance(cell, int | float):
        return float(cell)
    text = _tidy(cell)
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER[decimal].fullmatch(digits) or not any(
        map(str.isdigit, digits.partition("e")[0])
    ):
        return np.nan
    plain = digits.replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(plain) / (100 if digits != text else 1)


def _typed(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column.dtype)


def decimal_mark(columns: Iterable[pd.Series], separator: str | None) -> str:
    """Tell from the numbers in `columns` which decimal mark they use, or refuse to guess."""
    unsure = None
    for column in columns:
        codes, cells = ((), []) if _typed(column) else _distinct(column)
        for code, cell in enumerate(cells):
            text = _tidy(cell).removesuffix("%").rstrip() if isinstance(cell, str) else ""
            marks = [mark for mark in ".," if _NUMBER[mark].fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
            # A point is the decimal mark by default, except in a file split by semicolons.
            if unsure is None and _EITHER.fullmatch(text) and ("," in text or separator == ";"):
                unsure = column, np.equal(codes, code)
    if unsure:
        refuse(*unsure, "that can be read in two ways. Pass decimal='.' or decimal=','.")
    return "."


def numbers(column: pd.Series, decimal: str) -> NDArray[np.float64]:
    """Return finite numbers; true and false, or yes and no, are 1 and 0."""
    if _typed(column):
        values = column.to_numpy(float, na_value=np.nan)
    else:
        codes, cells = _distinct(column)
        values = np.array([_number(cell, decimal) for cell in cells])[codes]
    if not np.isfinite(values).all():
        refuse(
            column,
            ~np.isfinite(values),
            f"it must be a number, with the decimal mark {decimal!r}. Correct it or drop the row.",
        )
    return values


def is_numeric(column: pd.Series) -> bool:
    """Tell whether most of a column's first cells are numbers, so that any others are faults."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.categories.dtype.kind in "biuf"
    cells = [cell for cell in column.iloc[:1000].tolist() if _tidy(cell) not in _MISSING]
    numeric = [x for x in cells if any(_number(x, mark) == _number(x, mark) for mark in ".,")]
    mostly = len(numeric) >= len(cells) / 2 or len(set(numeric)) > len({*map(str, cells)}) / 2
    return _typed(column) or mostly


def check_no_units(column: pd.Series) -> None:
    """Refuse amounts such as $9.99 or 5 kg, which would otherwise become the codes of levels."""
    codes, cells = _distinct(column)
    amounts = np.array([bool(_WITH_UNIT.fullmatch(_tidy(cell))) for cell in cells])
    if amounts.mean() > 0.5:
        refuse(
            column,
            amounts[codes],
            "it looks like a number with a unit. Remove the units, or list the levels in "
            f"categories={{{column.name!r}: [...]}}.",
        )


def names(cells: list[Any], decimal: str) -> list[Any]:
    """Return cells as names: numbers if all are plainly numbers, and else trimmed text."""
    trimmed: list[Any] = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    plain = re.compile(rf"-?(0|[1-9]\d*)(\{decimal}\d+)?")
    if all(isinstance(cell, str) and plain.fullmatch(cell) for cell in trimmed):
        read = [float(x.replace(",", ".")) if decimal in x else int(x) for x in trimmed]
        fractions = {text: x for text, x in zip(trimmed, read, strict=True) if x % 1}
        # Versions such as 1.1 and 1.10 are different names.
        trimmed = read if len(set(fractions.values())) == len(fractions) else trimmed
    return [
        int(x) if isinstance(x, float) and x.is_integer() else plain_name(x, "A label")
        for x in trimmed
    ]


def labels(
    column: pd.Series, decimal: str, levels: list[Any] | None
) -> tuple[NDArray[Any], list[Any]]:
    """Return each row's code and its label. Declared `levels` match in any letter case."""
    codes, cells = _distinct(column)
    blank = np.array([pd.isna(cell) or not str(cell).strip() for cell in cells], bool)
    if blank.any():
        refuse(column, blank[codes], "it must not be empty. Fill it in or drop the row.")
    found = names(cells, decimal)
    spelling: dict[Any, Any] = {str(level).casefold(): level for level in levels or ()}
    declared = set(levels or ())
    for code, label in enumerate(found):
        folded = str(label).casefold()
        if levels is None and _NO_VALUE.fullmatch(folded):
            fault = "it looks like a missing value. Fill it in, or list the true names"
        elif levels is None and spelling.setdefault(folded, label) != label:
            fault = f"it differs from {spelling[folded]!r} only in spelling. List the true names"
        elif levels is not None and label not in declared and folded not in spelling:
            fault = "it is not among the declared levels. Correct it, or add it"
        else:
            found[code] = label if label in declared else spelling[folded]
            continue
        refuse(column, codes == code, f"{fault} in categories={{{column.name!r}: [...]}}.")
    return codes, found


def times(column: pd.Series, decimal: str, dayfirst: bool | None) -> tuple[NDArray[Any], bool]:
    """Return times as numbers, and whether they were dates; those become seconds, in UTC."""
    if column.dtype.kind == "m":
        return numbers(column.dt.total_seconds(), decimal), False
    if not pd.api.types.is_datetime64_any_dtype(column.dtype) and is_numeric(column):
        return numbers(column, decimal), False
    dates = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if (odd := dates.isna().to_numpy()).any():
        text = column.astype(str).str.strip().where(odd, "")
        parts = text.str.extract(_DAY_AND_MONTH)
        order, dates = _day_comes_first(text, parts, dayfirst), dates.dt.as_unit("us")
        numbered, whole = parts[0].notna().to_numpy(), ~text.str.fullmatch(_TIME_OF_DAY, na=False)
        # One format for all the rows is much the faster, so the others wait their turn.
        for spelling, has_order in itertools.product((None, "mixed"), (True, False)):
            if (odd := (dates.isna() & whole).to_numpy() & (numbered == has_order)).any():
                options: dict[str, Any] = {"dayfirst": has_order and order, "format": spelling}
                with (
                    WARNING_FILTERS,
                    warnings.catch_warnings(action="ignore", category=UserWarning),
                ):
                    read = pd.to_datetime(text[odd], utc=True, errors="coerce", **options)
                dates[odd] = read.dt.as_unit("us").array
    if dates.isna().any():
        refuse(column, dates.isna(), "it must be a time, such as 2024-03-31 14:05:00.")
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(), True


def _day_comes_first(text: pd.Series, parts: pd.DataFrame, dayfirst: bool | None) -> bool:
    first, second = parts[0].astype(float), parts[2].astype(float)
    if dayfirst is not None:
        if (bad := (second if dayfirst else first) > 12).any():
            refuse(text, bad, f"that is no date with dayfirst={dayfirst}. Correct one of them.")
        return dayfirst
    if (first > 12).any() and (second > 12).any():
        refuse(text, second > 12, "other rows put the day first. Write every date in one order.")
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).any())
    if (unsure := first.notna() & (first != second) & (parts[1] != ".")).any():
        refuse(text, unsure, "the day and month could be either way. Pass dayfirst=True or False.")
    return bool(first.notna().any())
