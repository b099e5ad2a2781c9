"""Reads a column's cells as numbers or times, and names the first that is bad."""

import decimal as decimals
import re
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from ppl_bandits.inputs.arrays import as_array, as_floats
from ppl_bandits.inputs.containers import is_list_like
from ppl_bandits.inputs.levels import is_missing
from ppl_bandits.inputs.times import TimeError, read_dates
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, HostArray

_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_ALSO_NAMES = {"no"}  # Norway, and its language
_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # full-width
_REMEDY = "Correct it or drop the row."
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "<na>", "none")
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 can be read both ways
_NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d*)(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in (".,", ",.")
}
_WHOLE = re.compile(r"([+-]?\d{1,300})(\.0*)?")
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.0*[1-9][0-9]*")  # most cells, which need no tidying
_MAY_BE_PADDED = re.compile(r"[\s+\u2212-]*0[\s'\u2019]?\d")
_ZERO_PADDED = re.compile(r"[+-]?0\d+")


def refuse(column: pd.Series, bad: npt.ArrayLike, fault: str) -> NoReturn:
    """Raise about the first row of `column` that is `bad`."""
    place = int(np.argmax(bad))
    cell = column.iloc[place : place + 1].tolist()[0]
    raise ValueError(f"Column {column.name!r}, row {column.index[place]}, holds {cell!r}: {fault}")


def distinct(column: pd.Series) -> tuple[HostArray, list[Any]]:
    """Return each row's code and the distinct cells, so that each is read only once."""
    if column.dtype == object and pd.api.types.infer_dtype(column, skipna=False) == "string":
        # Given nothing but text in such a column, pandas compares it only up to a NUL character.
        codes, texts = pd.factorize(np.append(column.to_numpy(), 0))
        return codes[:-1], texts[:-1].tolist()
    try:
        codes, cells = pd.factorize(column, use_na_sentinel=False)
    except TypeError:
        refuse(column, column.map(is_list_like), "give each value its own column.")
    return codes, cells.tolist()


def _in_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_ASCII)


def tidy(cell: object) -> str:
    """Return a cell in lower case, without spaces between its thousands, and a truth as 1 or 0."""
    text = _GROUPING.sub("", _in_ascii(str(cell)).strip().lower())
    return _TRUTH.get(text, text)


def as_number(cell: object, decimal: str) -> int | float:
    """Return a cell's number, as an int if it is written as a whole one; else NaN."""
    if isinstance(cell, int | float):
        return cell
    if isinstance(cell, decimals.Decimal):
        cell = format(cell, "f")
        decimal = "."
    if decimal == "." and isinstance(cell, str) and _PLAIN_FRACTION.fullmatch(cell):
        return float(cell)
    text = tidy(cell)
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER[decimal].fullmatch(digits):
        return np.nan
    mantissa = digits.partition("e")[0]
    if not any(map(str.isdigit, mantissa)):
        return np.nan
    grouping = "," if decimal == "." else "."
    plain = digits.replace(grouping, "").replace(",", ".")
    if digits != text:  # a percentage
        return float(plain) / 100
    if whole := _WHOLE.fullmatch(plain):
        return int(whole[1])
    return float(plain)


def is_number(cell: object, decimal: str) -> bool:
    """Tell whether a cell can be read as a number."""
    number = as_number(cell, decimal)
    return number == number  # only NaN differs from itself, and a huge int fits no float


def is_typed(column: pd.Series) -> bool:
    """Tell whether a column has a type of numbers."""
    return pd.api.types.is_numeric_dtype(column.dtype)


def decimal_mark(columns: Iterable[pd.Series], separator: str | None) -> str:
    """Tell from the numbers in `columns` which decimal mark they use, or refuse to guess."""
    unsure = None
    for column in columns:
        if is_typed(column):
            continue
        codes, cells = distinct(column)
        for code, cell in enumerate(cells):
            if not isinstance(cell, str):
                continue
            text = tidy(cell).removesuffix("%").rstrip()
            marks = [mark for mark in ".," if _NUMBER[mark].fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
            # A point is the decimal mark by default, except in a file split by semicolons.
            if unsure is None and _EITHER.fullmatch(text) and ("," in text or separator == ";"):
                unsure = column, np.equal(codes, code)
    if unsure:
        column, rows = unsure
        refuse(column, rows, "that can be read in two ways. Pass decimal='.' or decimal=','.")
    return "."


def whole_numbers(column: pd.Series, decimal: str, what: str) -> Floats:
    """Return a column of counts, each of which is `what`."""
    values = as_floats(f"Column {column.name!r}", numbers(column, decimal))
    bad = (values < 0) | (values % 1 != 0) | (values >= 2**53)
    if bad.any():
        refuse(column, bad, f"{what} must be a whole number, 0 or more. Correct it.")
    return values


def _read_numbers(column: pd.Series, decimal: str, remedy: str = _REMEDY) -> HostArray:
    """Return finite numbers, of which whole ones are exact."""
    if is_typed(column):
        values = np.asarray(column)
        finite = np.isfinite(column.to_numpy(float, na_value=np.nan))
    else:
        codes, cells = distinct(column)
        read = np.array([as_number(cell, decimal) for cell in cells], object)
        values = read[codes]
        finite = np.isfinite(read.astype(float))[codes]
    if not finite.all():
        refuse(
            column,
            ~finite,
            f"it must be a number with no unit or brackets, and with the decimal mark {decimal!r}. "
            + remedy,
        )
    return values


def gaps(column: pd.Series) -> HostArray:
    """Mark the cells of a column of numbers that say that one is missing. "none" may mean 0."""
    if is_typed(column):
        return np.asarray(column.isna())
    codes, cells = distinct(column)
    words = set(_MISSING) - {"none"}
    marks: HostArray = np.array([is_missing(x) or tidy(x) in words for x in cells])[codes]
    return marks


def numbers_or_nan(column: pd.Series, decimal: str) -> HostArray:
    """Return floats, with NaN for any cell that holds no number."""
    if is_typed(column):
        return column.to_numpy(float, na_value=np.nan)
    codes, cells = distinct(column)
    read: HostArray = np.array([as_number(cell, decimal) for cell in cells], float)[codes]
    return read


def numbers(column: pd.Series, decimal: str, remedy: str = _REMEDY) -> HostArray:
    """Return finite numbers, as integers if all are whole; true and yes are 1."""
    values = as_array(f"Column {column.name!r}", _read_numbers(column, decimal, remedy))
    # Whole numbers become integers, so that a model can index by them.
    whole = values.dtype != float or ((values % 1 == 0).all() and np.abs(values).max() < 2**53)
    return values.astype(np.int64) if whole else values


def are_identifiers(column: pd.Series, decimal: str) -> bool:
    """Tell whether numbers must be names: too long for an integer, or like 007 beside 7."""
    if is_typed(column) and column.dtype.kind != "u":
        return False
    _, cells = distinct(column)
    whole = all(isinstance(as_number(cell, decimal), int) for cell in cells)
    if not (whole or any(map(_MAY_BE_PADDED.match, map(str, cells)))):
        return False
    read = [as_number(cell, decimal) for cell in cells]
    if any(number != number for number in read):
        return False
    padded = {tidy(cell) for cell in cells if _ZERO_PADDED.fullmatch(tidy(cell))}
    plain = {x for x, cell in zip(read, cells, strict=True) if tidy(cell) not in padded}
    merged = len(plain.union(map(int, padded))) < len(plain) + len(padded)
    return merged or (whole and max(map(abs, read)) >= 2**63)


def check_are_amounts(column: pd.Series, decimal: str, from_text: bool) -> None:
    """Object to text that is read as numbers and may be names, as "1.10" beside "1.1" may.

    A file of text has no other way to write a number, so it gets the benefit of the doubt.
    """
    if is_typed(column):
        return
    codes, cells = distinct(column)
    fraction = re.compile(rf"\d+\{decimal}\d+")
    spelling: dict[float, str] = {}
    for code, cell in enumerate(cells):
        if not isinstance(cell, str):
            continue
        text = cell.strip()
        if not fraction.fullmatch(text):
            continue
        other = spelling.setdefault(as_number(text, decimal), text)
        if other == text:
            continue
        fault = (
            f"as a number it equals {other!r}. If they are names, declare categories="
            f"{{{column.name!r}: [...]}}. If not, write them alike or pass them as numbers."
        )
        if not from_text:
            refuse(column, codes == code, fault)
        warnings.warn(f"Column {column.name!r} holds {text!r}: {fault}", stacklevel=2)
        return


def check_are_not_digits(column: pd.Series) -> None:
    """Refuse digits that are held as text, as postcodes are. Two values serve either way."""
    if is_typed(column):
        return
    codes, cells = distinct(column)
    if len(cells) > 2 and all(isinstance(cell, str) and cell.isdigit() for cell in cells):
        fault = (
            "digits as text may be names or amounts. Make the column categorical or numeric, or "
            f"declare categories={{{column.name!r}: [...]}}."
        )
        refuse(column, codes >= 0, fault)


def _is_truth(cell: object) -> bool:
    return str(cell).strip().lower() in _TRUTH


def _are_words(column: pd.Series) -> bool:
    """Tell whether a column holds names, of which some may look like truths, as NO beside SE."""
    _, cells = distinct(column)
    present = [cell for cell in cells if tidy(cell) not in _MISSING]
    others = [cell for cell in present if not _is_truth(cell)]
    if others:
        numeric = sum(is_number(cell, ".") or is_number(cell, ",") for cell in others)
        return numeric < len(others) / 2
    return bool(present) and {str(cell).strip().lower() for cell in present} <= _ALSO_NAMES


def is_numeric(column: pd.Series) -> bool:
    """Tell whether most of a column's first cells are numbers, so that any others are faults."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.categories.dtype.kind in "biuf"
    if is_typed(column):
        return True
    cells = [cell for cell in column.iloc[:1000].tolist() if tidy(cell) not in _MISSING]
    if not cells:
        return not _are_words(column)
    if any(map(_is_truth, cells)) and _are_words(column):
        return False
    numeric = [cell for cell in cells if is_number(cell, ".") or is_number(cell, ",")]
    most_rows = len(numeric) >= len(cells) / 2
    most_values = len(set(numeric)) > len(set(map(str, cells))) / 2
    return most_rows or most_values


def times(column: pd.Series, decimal: str, dayfirst: bool | None) -> tuple[HostArray, bool]:
    """Return times as numbers, and whether they were dates; those become seconds, in UTC."""
    if isinstance(column.dtype, pd.CategoricalDtype):  # times are never levels
        column = column.astype(object)
    column = column.infer_objects()
    dated = column.dtype.kind == "M"
    if dated:
        if column.isna().any():
            refuse(column, column.isna(), "it must be a time. Fill it in or drop the row.")
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if is_numeric(column):
        exact = _read_numbers(column, decimal)
        clock = exact.astype(float)
        if exact.dtype != float and np.abs(clock).max() >= 2**53:
            merged = pd.Series(clock).duplicated() & ~pd.Series(exact).duplicated()
            if merged.any():
                fault = "a float cannot tell it from another row's time. Subtract the first time."
                refuse(column, merged, fault)
        return clock, dated
    codes, cells = distinct(column)
    remedy = "Pass dayfirst=True or False, or write it as 2024-03-31."
    try:
        return np.array(read_dates(cells, dayfirst, remedy))[codes], True
    except TimeError as error:
        refuse(column, codes == error.place, str(error))
