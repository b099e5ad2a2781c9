"""Unwraps other libraries' containers into NumPy, pandas and plain Python."""

import datetime
import decimal
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from ppl_bandits.system.lazy import nw, pd, sparse, xr
from ppl_bandits.types import HostArray, Name

MAX_LISTED = 2**25
"""The most arms, ids or levels in one list."""
_MAX_DENSE = 2**27  # numbers in a sparse matrix once it is filled in
_PLAIN = frozenset({type(None), bool, int, float, str, datetime.datetime})
_MAY_HAVE_GAPS = ("context", "features", "arms[", "The table[")  # how the names of those start


class Frame(Protocol):
    """A table of any library, such as pandas, Polars or Arrow."""

    @property
    def columns(self) -> object:
        """The columns, or their names."""


DataLike = npt.ArrayLike | Frame | Iterable[object] | decimal.Decimal
"""A user's data: a number, a list, an array, a dict, or a pandas, Polars or Arrow object."""
NameLike = Name | np.generic
"""A name or an id as a user holds it, which may be a NumPy scalar."""


class Table(dict[Hashable, Any]):
    """The columns of a table whose rows have no labels, as in Polars and Arrow."""


def unwrapped(name: str, data: Any) -> Any:
    """Return `data` with all that `np.asarray` would drop: names, labels, levels and gaps.

    A pandas object stays as it is, and any other table becomes a `Table`.
    """
    kind = type(data)
    if kind in _PLAIN or kind is Table or (kind is np.ndarray and not data.dtype.names):
        return data
    if isinstance(data, Mapping):
        return {key: unwrapped(f"{name}[{key!r}]", part) for key, part in data.items()}
    if isinstance(data, list | tuple):
        if _PLAIN.issuperset(map(type, data)):
            return data
        return [unwrapped(name, part) for part in data]
    if isinstance(data, range):
        return listed(name, data)
    if isinstance(data, np.ndarray):
        return _from_numpy(name, data)
    if isinstance(data, xr.DataArray) and data.ndim == 1 and data.indexes:
        return data.to_series()
    if sparse.issparse(data):
        return _from_sparse(name, data)
    if isinstance(data, str | int | np.generic | pd.Series | pd.DataFrame | pd.Index):
        return data
    return _from_frame_library(name, data)


def is_list_like(item: object, allow_sets: bool = True) -> bool:
    """Answer as pandas does, without loading it for the built-in types."""
    if type(item) in _PLAIN:
        return False
    if type(item) in (list, tuple, range, dict):
        return True
    if type(item) is np.ndarray:
        return item.ndim > 0
    return pd.api.types.is_list_like(item, allow_sets)


def listed(name: str, items: Any, limit: int | None = MAX_LISTED) -> list[Any]:
    """Return an ordered collection as a list, and refuse one that is too long before making it.

    With no `limit`, only a range or an iterator has one, since the rest is in memory already.
    """
    if not isinstance(items, range):
        items = unwrapped(name, items)
    if isinstance(items, Table | pd.DataFrame):
        raise ValueError(f"{name} must be a list, but is a table. Pass one of its columns.")
    if not is_list_like(items, allow_sets=False):
        raise ValueError(f"{name} must be a list, in order, but got {items!r}.")
    if limit is None:
        in_memory = isinstance(items, Sized) and not isinstance(items, range)
        limit = len(items) if in_memory else MAX_LISTED
    if not isinstance(items, Sized):
        items = list(itertools.islice(items, limit + 1))
    elif isinstance(items, range):
        items = items[: limit + 1]  # a whole range may be too long even for `len`
    if len(items) > limit:
        raise ValueError(f"{name} has more entries than the limit of {limit:,}. Pass fewer.")
    dates = isinstance(items, np.ndarray) and items.dtype.kind in "mM"  # tolist makes them numbers
    if hasattr(items, "tolist") and not dates:
        return list(items.tolist())
    return list(items)


def _from_numpy(name: str, array: HostArray) -> Table | HostArray | None:
    if array.dtype.names:
        return Table({key: unwrapped(f"{name}[{key!r}]", array[key]) for key in array.dtype.names})
    if np.ma.is_masked(array):
        if name.startswith(_MAY_HAVE_GAPS):
            cells = np.where(np.ma.getmask(array), np.array(None), np.asarray(array, object))
            return cells if cells.ndim else None
        row = np.argwhere(np.atleast_1d(np.ma.getmask(array)))[0, 0]
        raise ValueError(
            f"{name} has a masked entry at position {row}, which holds no value. Drop that row or "
            "fill the value in."
        )
    return np.asarray(array)


def _from_sparse(name: str, matrix: Any) -> HostArray:
    if math.prod(matrix.shape) > _MAX_DENSE:
        raise ValueError(
            f"{name} is a sparse matrix of shape {matrix.shape}, past the limit of {_MAX_DENSE:,} "
            "numbers when dense. Pass the column indices of each row's non-zeros instead, padded "
            "with -1, to a model such as pb.models.hashed_logistic."
        )
    dense: HostArray = matrix.toarray()
    return dense


def _from_frame_library(name: str, data: Any) -> object:
    if arrow := nw.dependencies.get_pyarrow():  # Narwhals knows only Arrow's chunked forms
        if isinstance(data, arrow.Scalar):
            return data.as_py()
        if isinstance(data, arrow.Array):
            data = arrow.chunked_array([data])
        if isinstance(data, arrow.RecordBatch):
            data = arrow.table(data)
        if isinstance(data, arrow.Table):
            if len(set(data.column_names)) < data.num_columns:
                raise repeated_columns(name)
            if _has_pandas_labels(data):
                return data.to_pandas(integer_object_nulls=True)
    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy table. Pass the result of its .collect().")
    if isinstance(frame, nw.DataFrame):
        return Table({column.name: _column(column) for column in frame.iter_columns()})
    return _column(frame) if isinstance(frame, nw.Series) else data


def _has_pandas_labels(table: Any) -> bool:
    """Tell whether an Arrow table was made from a DataFrame whose index is not just positions."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, str):  # the name of a column; anything else describes a range
            if index in table.column_names:
                return True
        elif index["start"] != 0 or index["step"] != 1:
            return True
    return False


def _column(column: Any) -> object:
    dtype = column.dtype
    polars = column.implementation.is_polars()
    if dtype in (nw.Categorical, nw.Enum):
        # A Polars Categorical has no list of its own, and an Enum's order is no ranking.
        own = dtype == nw.Enum or not polars
        levels = column.cat.get_categories().drop_nulls().to_list() if own else None
        ordered = not polars and nw.is_ordered_categorical(column)
        return pd.Categorical(column.to_list(), levels, ordered)
    if (dtype.is_float() or dtype.is_integer() or dtype == nw.Boolean) and not column.null_count():
        return column.to_numpy()
    if dtype == nw.String and 0 < column.null_count() == len(column):
        return pd.array(column.to_list(), "string")  # only its type says that it holds text
    return np.fromiter(column.to_list(), object, len(column))


def with_levels(column: Any) -> Any:
    """Return a pandas column that Arrow holds as a dictionary as a categorical one."""
    kind = getattr(getattr(column, "dtype", None), "pyarrow_dtype", None)
    if not hasattr(kind, "ordered") or not isinstance(column, pd.Series):
        return column
    levels = unwrapped("A column", nw.dependencies.get_pyarrow().array(column))
    return pd.Series(levels, column.index, name=column.name)


def repeated_columns(name: str) -> ValueError:
    """Return the error for a table in which two columns have one name."""
    return ValueError(f"{name} has columns of the same name. Rename or drop one of them.")
