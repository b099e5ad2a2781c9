"""Turns contexts, features and rewards, as users hold them, into the arrays that a model takes."""

import warnings
from collections.abc import Hashable, Mapping, Sized
from typing import Any

import numpy as np

from ppl_bandits.inputs.arrays import as_array, as_floats
from ppl_bandits.inputs.containers import (
    Table,
    is_list_like,
    repeated_columns,
    unwrapped,
    with_levels,
)
from ppl_bandits.inputs.labels import (
    aligned,
    in_numbered_order,
    is_default,
    reordering,
    unequal_lengths,
)
from ppl_bandits.inputs.levels import Categories as Categories
from ppl_bandits.inputs.levels import Draft, Levels, is_missing
from ppl_bandits.inputs.levels import Settled as Settled
from ppl_bandits.inputs.levels import level_counts as level_counts
from ppl_bandits.inputs.names import check_columns, loose, plain_name, plain_names
from ppl_bandits.system.lazy import jax, pd, sparse
from ppl_bandits.types import Columns, HostArray, Name, Numbers


def check_declared(categories: Categories, **inputs: object) -> None:
    """Refuse levels that were declared for no column of `inputs`."""
    columns: list[Hashable] = []
    for name, arrays in inputs.items():
        if isinstance(arrays, dict):
            columns.extend(arrays)
        elif arrays is not None:
            columns.append(name)
    alike = {loose(column): column for column in columns}
    # By identity, since `encode` lends a Series the levels of its name.
    used = {id(categories[column]) for column in columns if column in categories}
    for key in (key for key, levels in categories.items() if id(levels) not in used):
        if loose(key) in alike:
            raise ValueError(
                f"categories declares {key!r}, but the column is called "
                f"{alike[loose(key)]!r}. Spell them alike."
            )
        fix = "List the arms in arms=" if key == "arm" else "Correct the name, or leave it out"
        fault = f"which is none of the columns {columns[:20]}"
        if not columns:
            fault = "but there is no context and there are no features"
        raise ValueError(f"categories declares {key!r}, {fault}. {fix}.")


def is_nominal(dtype: object) -> bool:
    """Tell whether a column's type says that it holds names. Ranked numbers are amounts."""
    if not isinstance(dtype, pd.CategoricalDtype):
        return False
    return not dtype.ordered or dtype.categories.dtype.kind not in "biuf"


def _is_plain(data: object) -> bool:
    """Tell whether `data` is an array of numbers, which has nothing to unwrap and no names."""
    return type(data) is np.ndarray and data.dtype.kind in "biuf"


def encode(name: str, data: object, categories: Categories | None) -> Any:
    """Return an array `[rows, ...]` or a dict of them, with text as codes and gaps as NaN.

    A column of levels that is met for the first time is added to `categories`, and so are the new
    levels of an open one. Without `categories`, as for rewards, there are no levels and no gaps.
    """
    if not (categories is None or isinstance(categories, Draft)):
        draft = Draft(categories)
        arrays = encode(name, data, draft)
        categories.update(draft.whole())
        return arrays
    if _is_plain(data) and not categories:
        return _numbers(name, data, categories)
    data = as_columns(name, data)
    if isinstance(data, pd.Series) and categories and data.name in categories:
        categories.setdefault(name, categories[data.name])  # later values come without the name
    if data is None:
        return None
    if not isinstance(data, Mapping | pd.DataFrame):
        return _column(name, name, data, categories)
    check_columns(name, data)
    return {
        plain_name(key, "A column's name"): _column(f"{name}[{key!r}]", key, column, categories)
        for key, column in data.items()
    }


def _numbers(name: str, data: object, categories: Draft | None) -> HostArray:
    array = as_array(name, data, None if categories is None else categories.note_gap)
    if not array.size and len(array):
        raise ValueError(f"The rows of {name} are empty. Give each a number, or leave {name} out.")
    return array


def as_columns(name: str, data: object) -> Any:
    """Unwrap `data`, and turn a list of rows that name their columns into a table."""
    data = unwrapped(name, data)
    if isinstance(data, pd.DataFrame) and not data.columns.is_unique:
        raise repeated_columns(name)
    records = isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object)
    if not (records and np.iterable(data)):
        return data
    first = next(iter(data), None)
    if not isinstance(first, Mapping | pd.Series):
        return data
    rows = [_named(name, row) for row in data]
    if not isinstance(rows[0], Mapping):
        return rows
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise ValueError(
                f"Row {number} of {name} does not have the columns of the first, {list(rows[0])}. "
                "Give every row the same ones."
            )
    return Table({key: [row[key] for row in rows] for key in rows[0]})


def _named(name: str, row: object) -> Any:
    """Return a Series as a dict, or as a vector if its labels are that vector's positions."""
    if not isinstance(row, pd.Series):
        return row
    if not row.index.is_unique:
        raise repeated_columns(name)
    if reordering(row.index, pd.RangeIndex(len(row))) is None:
        return row.to_dict()
    return in_numbered_order(name, row).to_numpy()


def _column(label: str, key: Hashable, column: object, categories: Draft | None) -> HostArray:
    known: Categories = {} if categories is None else categories
    if key not in known and type(column) not in (list, np.ndarray):
        column = with_levels(column)
    dtype = getattr(column, "dtype", None)
    if key not in known and is_nominal(dtype):
        assert isinstance(dtype, pd.CategoricalDtype)
        numeric = dtype.categories.dtype.kind in "biuf"
        settled = isinstance(categories, Settled)
        if not (numeric and (settled or categories is None)):
            known[key] = Levels.of(key, dtype)
        elif settled and len(dtype.categories) > 2:  # two levels are an indicator either way
            warnings.warn(
                f"The column {key!r} is categorical, but the model has had it as amounts, and "
                f"still does. If it holds names, start again with categories={{{key!r}: [...]}}. "
                "If not, give it a numeric type.",
                stacklevel=2,
            )
    if categories is None:
        return _codes(label, column, known[key]) if known else _numbers(label, column, None)
    if key not in known:
        typed_as_text = type(column) not in (list, np.ndarray) and _is_text_type(dtype)
        try:
            if not (typed_as_text and type(categories) is Draft):
                return _numbers(label, column, categories)
        except ValueError as error:
            _check_is_text(label, key, column, error)
        known[key] = Levels(open=True)
    if not known[key].open:
        return _codes(label, column, known[key])
    values = _cells(label, column)
    codes = categories.coded(label, key, values.ravel().tolist())
    return np.array(codes, np.int64).reshape(values.shape)


def _is_text_type(dtype: object) -> bool:
    return getattr(dtype, "type", None) is str  # as pandas' own is, and Arrow's within pandas


def _cells(label: str, column: object) -> HostArray:
    values = np.asarray(column, object)
    if not values.ndim:
        raise ValueError(f"{label} must have one entry for each row, but got {column!r}.")
    return values


def _codes(label: str, column: object, levels: Levels) -> HostArray:
    values = _cells(label, column)
    found = np.array(levels.codes.find(values.flat), np.int64)
    if found.size and found.min() < 0:
        cell = values.flat[found.argmin()]
        held = "NaN" if pd.isna(cell) is True else repr(cell)
        raise ValueError(
            f"{label} holds {held}, which is not among its declared categories {levels[:20]}. Map "
            "it to one of them. To let new and missing levels come, declare the column 'open'."
        )
    return found.reshape(values.shape)


def _check_is_text(label: str, key: Hashable, column: object, not_numbers: ValueError) -> None:
    """Raise unless a column holds text and gaps alone. A stray word among amounts is a mistake."""
    if isinstance(column, str) or not _holds_text(column):
        raise not_numbers
    cells = _cells(label, column)
    others = [cell for cell in cells.flat if not (isinstance(cell, str) or is_missing(cell))]
    if any(map(is_list_like, others)):
        raise not_numbers
    if others:
        word = next(cell for cell in cells.flat if isinstance(cell, str))
        raise ValueError(
            f"{label} must hold numbers, but holds text such as {str(word)!r} beside {others[0]}. "
            "Give a missing number as None or NaN. If the column holds names, declare "
            f"categories={{{key!r}: 'open'}}."
        ) from not_numbers


def _holds_text(column: object) -> bool:
    return np.iterable(column) and any(isinstance(x, str) or _holds_text(x) for x in column)


def now_text(column: Hashable) -> ValueError:
    """Return the error for text in a column that has been numbers."""
    return ValueError(
        f"The column {column!r} holds text, but the model has had it as numbers. Give each input "
        "the columns and the types that it first had, and a missing number as None or NaN. If it "
        f"holds names, start again with categories={{{column!r}: 'open'}}."
    )


def decode(name: str, arrays: Columns | None, categories: Categories) -> Any:
    """Undo `encode`."""

    def labels(key: Hashable, codes: Numbers) -> Numbers:
        if key not in categories:
            return codes
        names: HostArray = np.array(categories[key], object)[codes.astype(int)]
        return names

    if isinstance(arrays, dict):
        return {key: labels(key, column) for key, column in arrays.items()}
    return None if arrays is None else labels(name, arrays)


def _height(table: Table | Sized) -> int:
    """Return the number of rows in a table or a matrix."""
    if isinstance(table, Table):
        return len(next(iter(table.values()), ()))
    return len(table)


def one_row(name: str, data: Any, example: object = None) -> Any:
    """Give the inputs of a single occasion a first axis of one row, to match any `example`."""
    if _is_plain(data):
        return data[None]
    matrix_row = sparse.issparse(data) and getattr(data, "ndim", 0) == 2
    data = unwrapped(name, data)
    if matrix_row or isinstance(data, Table | pd.DataFrame):
        count = _height(data)
        if count != 1:
            raise ValueError(f"{name} must be one row here, but has {count}.")
        return data
    if isinstance(data, pd.Series):
        data = _named(name, data)
        if isinstance(example, dict) and not isinstance(data, dict):
            data = dict(enumerate(data))
    if isinstance(data, Mapping):
        return {key: [value] for key, value in data.items()}
    return None if data is None else [data]


def has_many_rows(data: object, example: object, lead: int = 0) -> bool:
    """Tell whether inputs are those of several occasions, and not of one with `lead` axes.

    A table says so itself. Any other input is judged by an `example` `[1, ...]`, if there is one.
    """
    matrix = sparse.issparse(data)
    data = as_columns("context", data)
    if matrix or isinstance(data, Table | pd.DataFrame):
        return not lead and _height(data) != 1
    if isinstance(data, Mapping) and isinstance(example, dict):
        return any(has_many_rows(x, example.get(key), lead) for key, x in data.items())
    if data is None or not isinstance(example, np.ndarray):
        return False
    array = data if isinstance(data, np.ndarray) else np.asarray(data, object)
    return bool(array.ndim == example.ndim + lead)


def conform(name: str, arrays: Any, example: Any, lead: int = 1) -> Any:
    """Check arrays against an example `[1, ...]`, past their first `lead` axes, and cast to it.

    A column that holds more than the example's type can is returned as it is.
    """
    if isinstance(example, dict) and isinstance(arrays, dict):
        if arrays.keys() != example.keys():
            missing = example.keys() - arrays.keys()
            extra = arrays.keys() - example.keys()
            fault = "lacks the" if missing else "has the unknown"
            raise ValueError(
                f"{name} {fault} column {min(missing or extra, key=str)!r}. Give exactly the "
                f"columns {list(example)}."
            )
        return {k: conform(f"{name}[{k!r}]", arrays[k], x, lead) for k, x in example.items()}
    if arrays is None and example is None:
        return None
    both = isinstance(arrays, np.ndarray) and isinstance(example, np.ndarray)
    if not both or arrays.shape[lead:] != example.shape[1:]:
        message = f"Each row of {name} must be {_form(example, 1)}, but got {_form(arrays, lead)}."
        if isinstance(arrays, dict) and getattr(example, "ndim", 0) == 1:
            message += " Pass one column by itself."
        raise ValueError(message)
    if arrays.dtype == example.dtype:
        return arrays
    if example.dtype == float:
        return as_floats(name, arrays)
    with np.errstate(invalid="ignore"):
        cast = arrays.astype(example.dtype)
    return cast if np.array_equal(cast, arrays) else arrays


def _form(arrays: Columns | None, lead: int) -> str:
    if isinstance(arrays, dict):
        return f"a table with the columns {list(arrays)}"
    if arrays is None:
        return "nothing"
    return f"an array of shape {arrays.shape[lead:]}" if arrays.shape[lead:] else "a number"


def count_rows(**given: object) -> int:
    """Return the length that all the encoded inputs share; 0 if there are none."""
    lengths = {
        name + jax.tree_util.keystr(path): len(leaf)
        for name, arrays in given.items()
        for path, leaf in jax.tree.leaves_with_path(arrays)
    }
    if len(set(lengths.values())) > 1:
        raise unequal_lengths(lengths)
    return next(iter(lengths.values()), 0)


def split_names(table: Table | pd.DataFrame, column: Hashable = "arm") -> tuple[Any, Any]:
    """Split a table with a row for each arm into the arms' names and the other columns.

    A table without an index of its own gives the names in `column`, if it has that.
    """
    if isinstance(table, pd.DataFrame) and not (is_default(table.index) and column in table):
        return table.index, table
    return table.get(column), Table({key: x for key, x in table.items() if key != column})


def _arms_as_given(arms: Any) -> Any:
    """Return a table of arms, or else what lists their names: a dict's keys, a Series' values."""
    arms = as_columns("arms", arms)
    if type(arms) is dict and arms and all(map(is_list_like, arms.values())):
        if "arm" in arms:
            return Table(aligned(arms=arms)["arms"])
        if not any(isinstance(x, Mapping) for x in arms.values()):
            warnings.warn(
                f"The arms are the dict's keys, {list(arms)[:20]}, and its values are not read. "
                "If it holds columns, add a column 'arm' of names. If not, pass list(arms).",
                stacklevel=2,
            )
    numbers = isinstance(arms, pd.Series) and pd.api.types.is_numeric_dtype(arms.dtype)
    if numbers and (arms.index.name == "arm" or any(isinstance(x, str) for x in arms.index)):
        raise ValueError(
            "arms is a Series of numbers labelled by names, so either could be the arms. Pass "
            "arms.index for the labels, arms.to_frame() to keep the numbers as a feature, or "
            "arms.tolist() for the numbers."
        )
    return arms


def read_arms(arms: object, categories: Categories) -> tuple[list[Name], Columns | None]:
    """Return the names in a list or a table of arms, and the table's encoded features."""
    if not isinstance(arms, range):
        arms = _arms_as_given(arms)
    features: Columns | None = None
    if isinstance(arms, Table | pd.DataFrame):
        arms, table = split_names(arms)
        columns = encode("features", table, categories)
        features = {name: np.array(x) for name, x in columns.items()} or None
        if arms is None:
            arms = range(count_rows(features=features))
        else:
            count_rows(arms=np.empty(len(arms)), features=features)  # refuses unequal lengths
    names = plain_names(arms, "arms")
    if not names:
        raise ValueError("arms must name at least one arm.")
    return names, features
