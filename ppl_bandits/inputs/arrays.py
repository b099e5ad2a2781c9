"""Turns numbers, as users hold them, into 64-bit arrays."""

import decimal
import numbers
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ppl_bandits.inputs.containers import Table, unwrapped
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, HostArray

_EXACT = 2**53  # up to here, a float64 holds every whole number
_WIDE = {"b": bool, "f": np.float64, "i": np.int64, "u": np.int64}


def as_array(name: str, data: object, on_gap: Callable[[], object] | None = None) -> HostArray:
    """Return `data` as finite booleans, int64 or float64, with a leading axis.

    Given `on_gap`, which is called if there is one, a missing number becomes NaN.
    """
    data = unwrapped(name, data)
    if isinstance(data, Table | pd.DataFrame):
        return side_by_side(name, [as_array(f"{name}[{k!r}]", x, on_gap) for k, x in data.items()])
    try:
        array = np.asarray(data)
        if array.dtype == object and array.size and np.ndim(array.flat[0]):  # a column of lists
            data = array.tolist()
            array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one shape.") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row, but got {data!r}. Pass a list.")
    kind = array.dtype.kind
    # NumPy rounds long whole numbers that it finds in a list beside fractions.
    may_be_rounded = kind == "f" and isinstance(data, list | tuple) and _is_large(array)
    if kind == "O" or may_be_rounded:
        array = _from_objects(name, np.asarray(data, object))
    elif kind == "u" and array.size and array.max() >= 2**63:
        raise _too_long(name, array.max())
    elif kind not in _WIDE:
        raise _not_numbers(name, array.ravel()[:1])
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        _refuse(name, array, ~np.isfinite(array) if on_gap is None else np.isinf(array))
        assert on_gap is not None
        on_gap()
        array = np.where(np.isnan(array), np.nan, array)  # equal rows then have equal bits
    return array.astype(_WIDE[array.dtype.kind], copy=False)


def _refuse(name: str, array: HostArray, bad: HostArray) -> None:
    if bad.any():
        where = tuple(np.argwhere(bad)[0])
        held = "NaN" if np.isnan(array[where]) else array[where]
        raise ValueError(
            f"{name} must be finite, but row {where[0]} holds {held}. "
            "Drop that row or fill the value in."
        )


def as_floats(name: str, array: HostArray) -> Floats:
    """Return an array as float64, unless that would round a whole number."""
    floats = array.astype(np.float64, copy=False)
    if array.dtype.kind == "i" and _is_large(floats):
        with np.errstate(invalid="ignore"):
            rounded = (floats.astype(np.int64) != array) | (floats >= 2.0**63)
        if rounded.any():
            raise _too_long(name, array[rounded][0])
    return floats


def side_by_side(name: str, columns: list[HostArray]) -> HostArray:
    """Join columns into one array `[rows, columns]`."""
    if not columns:
        raise ValueError(f"{name} has no columns. Give it one, or leave it out.")
    return np.stack(_of_one_type(name, columns), 1)


def joined_rows(name: str, parts: Sequence[HostArray]) -> HostArray:
    """Join arrays along their first axis."""
    return np.concatenate(_of_one_type(name, parts))


def _of_one_type(name: str, arrays: Sequence[HostArray]) -> list[HostArray]:
    if any(array.dtype == float for array in arrays):
        return [as_floats(name, array) for array in arrays]
    return list(arrays)


def _is_large(floats: HostArray) -> bool:
    return bool(floats.size) and float(np.fmax.reduce(np.abs(floats), None)) >= _EXACT


def _from_objects(name: str, objects: HostArray) -> HostArray:
    cells = [x if type(x) in (int, float) else _number(name, x) for x in objects.flat]
    whole = all(isinstance(cell, int) for cell in cells)
    for cell in cells:
        if not isinstance(cell, int) or abs(cell) <= _EXACT:
            continue
        if whole and not -(2**63) <= cell < 2**63:
            raise _too_long(name, cell)
        if not whole and not (abs(cell) < 1e308 and float(cell) == cell):
            raise _too_long(name, cell)
    return np.array(cells, None if whole else float).reshape(objects.shape)


def _number(name: str, cell: object) -> int | float:
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, numbers.Integral) and not isinstance(cell, np.timedelta64):
        return int(cell)
    if isinstance(cell, decimal.Decimal) and cell.is_finite() and cell == int(cell):
        return int(cell)
    if isinstance(cell, numbers.Real | decimal.Decimal):
        return float(cell)
    if cell is None or cell is pd.NA:
        return np.nan
    raise _not_numbers(name, [cell])


def _not_numbers(name: str, first: Iterable[object]) -> ValueError:
    held = ", ".join(repr(str(x)) for x in first)
    return ValueError(
        f"{name} must hold numbers, but holds {held} and the like. Turn it into numbers, such as "
        "the hour of a time."
    )


def _too_long(name: str, number: object) -> ValueError:
    return ValueError(
        f"{name} holds {number}, which would be rounded here. If it is an id, declare the "
        "column in categories=, as 'open' or by its levels. If it is an amount, subtract an offset "
        "or pass floats."
    )
