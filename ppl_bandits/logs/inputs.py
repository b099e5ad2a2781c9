"""Turns contexts and features, as users hold them, into the arrays that a model takes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.modeling.data import as_array

Categories = dict[str, list[Any]]
"""The levels of each categorical column, in the order of their codes."""


def plain_name(name: Any, what: str) -> Any:
    """Return a name as a plain string or number, which any file format can hold."""
    name = name.item() if isinstance(name, np.generic) else name
    if not isinstance(name, str | int | float) or name != name:
        raise ValueError(f"{what} must be a string or a number, but got {name!r}.")
    return name


def plain_names(names: Any, what: str) -> list[Any]:
    """Return a list of distinct plain names."""
    if isinstance(names, str | bytes | set | frozenset) or not hasattr(names, "__iter__"):
        raise ValueError(f"{what} must be a list, in order, but got {names!r}.")
    listed = [plain_name(name, f"Each of {what}") for name in names]
    if len(set(listed)) < len(listed):
        repeated = pd.Index(listed)[pd.Index(listed).duplicated()][0]
        raise ValueError(f"{what} must be distinct, but '{repeated}' is listed twice.")
    return listed


def check_categories(categories: Any) -> Categories:
    """Return a user's declared levels as plain lists."""
    if not isinstance(categories or {}, Mapping):
        raise ValueError(f"categories must map columns to their levels, but got {categories!r}.")
    return {c: plain_names(x, f"the levels of {c!r}") for c, x in (categories or {}).items()}


def encode(name: str, data: Any, categories: Categories) -> Any:
    """Return an array `[rows, ...]` or a dict of them, with text as codes.

    The levels of a pandas categorical that is met for the first time are added to `categories`.
    """
    if data is None:
        return None
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame) and not data.columns.is_unique:
        raise ValueError(f"{name} has columns of the same name. Rename or drop one of them.")
    if not isinstance(data, Mapping | pd.DataFrame):
        return _column(name, name, data, categories)
    return {
        plain_name(key, "A column's name"): _column(f"{name}[{key!r}]", key, column, categories)
        for key, column in data.items()
    }


def _column(label: str, key: Any, column: Any, categories: Categories) -> NDArray[Any]:
    dtype = getattr(column, "dtype", None)
    textual = isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind not in "biuf"
    if key not in categories and textual:
        categories[key] = plain_names(pd.Categorical(column).categories, f"the levels of {key!r}")
    if key not in categories:
        try:
            return as_array(label, column)
        except ValueError as error:
            if any(isinstance(x, str) for x in np.asarray(column, object).flat):
                raise ValueError(
                    f"{label} holds text. Declare its levels with categories={{{key!r}: [...]}}, "
                    "or make it a pandas categorical."
                ) from error
            raise
    values = np.asarray(column, object)
    code_of = {level: code for code, level in enumerate(categories[key])}
    try:
        return np.array([code_of[x] for x in values.flat], np.int64).reshape(values.shape)
    except KeyError as error:
        raise ValueError(
            f"{label} holds {error.args[0]!r}, which is not among its declared categories "
            f"{categories[key][:20]}. Map it to one of them."
        ) from None


def decode(name: str, arrays: Any, categories: Categories) -> Any:
    """Undo `encode`."""

    def labels(key: Any, codes: NDArray[Any]) -> NDArray[Any]:
        return np.array(categories[key], object)[codes.astype(int)] if key in categories else codes

    if isinstance(arrays, dict):
        return {key: labels(key, column) for key, column in arrays.items()}
    return None if arrays is None else labels(name, arrays)


def is_labelled(data: Any) -> bool:
    """Tell whether `data` is a Series whose index is more than its positions."""
    if not isinstance(data, pd.Series):
        return False
    return not (
        isinstance(data.index, pd.RangeIndex) and data.index.equals(pd.RangeIndex(len(data)))
    )


def one_row(data: Any, name: str) -> Any:
    """Give the inputs of a single occasion a first axis of one row."""
    if isinstance(data, pd.DataFrame):
        if len(data) != 1:
            raise ValueError(f"{name} must be one row here, but has {len(data)}.")
        return data
    if isinstance(data, pd.Series) and not pd.api.types.is_integer_dtype(data.index):
        data = data.to_dict()
    if isinstance(data, Mapping):
        return {key: [value] for key, value in data.items()}
    return None if data is None else [data]


def conform(name: str, arrays: Any, example: Any, lead: int = 1) -> Any:
    """Check arrays against an example `[1, ...]`, past their first `lead` axes, and cast to it.

    A column that cannot be cast without loss is returned as it is.
    """
    if isinstance(example, dict) and isinstance(arrays, dict):
        if arrays.keys() != example.keys():
            missing, extra = example.keys() - arrays.keys(), arrays.keys() - example.keys()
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
        raise ValueError(
            f"Each row of {name} must be {_form(example, 1)}, but got {_form(arrays, lead)}."
        )
    if arrays.dtype == example.dtype:
        return arrays
    with np.errstate(invalid="ignore"):
        cast = arrays.astype(example.dtype)
    return cast if example.dtype == float or np.array_equal(cast, arrays) else arrays


def _form(arrays: Any, lead: int) -> str:
    if isinstance(arrays, dict):
        return f"a table with the columns {list(arrays)}"
    if arrays is None:
        return "nothing"
    return f"an array of shape {arrays.shape[lead:]}" if arrays.shape[lead:] else "a number"


def count_rows(name: str, arrays: Any) -> int:
    """Return the length that all the arrays share."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(arrays)}
    if len(lengths) != 1:
        raise ValueError(f"{name} must have the same length throughout, but has {sorted(lengths)}.")
    return lengths.pop()
