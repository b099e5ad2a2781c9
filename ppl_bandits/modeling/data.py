"""Converts and checks the data that users pass, before any work is done on it."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.modeling.batches import check_batch
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading import read_model
from ppl_bandits.modeling.signature import ARGUMENTS, parameters
from ppl_bandits.numerics.arguments import check_integer
from ppl_bandits.rounds import Batch, Rows


def as_arrays(name: str, data: Any) -> Any:
    """Return `data` as a finite 64-bit array with a leading axis, or as a dict of them."""
    if data is None:
        return None
    if isinstance(data, pd.DataFrame) and not data.columns.is_unique:
        raise ValueError(f"{name} has columns of the same name. Rename or drop one of them.")
    if isinstance(data, Mapping | pd.DataFrame):
        return {key: as_array(f"{name}[{key!r}]", column) for key, column in data.items()}
    return as_array(name, data)


def as_array(name: str, data: Any) -> NDArray[Any]:
    """Return `data` as a finite 64-bit array with a leading axis."""
    if isinstance(getattr(data, "dtype", None), pd.CategoricalDtype):
        categories = pd.Categorical(data)
        if categories.categories.dtype.kind not in "biuf":
            data = (
                np.where(categories.codes < 0, np.nan, categories.codes)
                if categories.isna().any()
                else categories.codes
            )
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one shape.") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row, but got {data!r}. Pass a list.")
    if array.dtype == object:
        known = np.where(pd.isna(array), np.nan, array)
        array = np.array(known.ravel().tolist()).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold numbers, but holds {array.ravel()[:1].tolist()} and the like. "
            "Encode it as numbers; a pandas categorical column arrives as its integer codes."
        )
    if not np.isfinite(array).all():
        where = tuple(np.argwhere(~np.isfinite(array))[0])
        held = "NaN" if np.isnan(array[where]) else array[where]
        raise ValueError(
            f"{name} must be finite, but row {where[0]} holds {held}. "
            "Drop that row or fill the value in."
        )
    return array.astype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64), copy=False)


def _arms(arm: Any, num_arms: int | None) -> NDArray[np.int64]:
    array = as_array("arm", arm)
    if array.ndim != 1:
        raise ValueError(f"arm must have shape [rows], but has {array.shape}. Flatten it.")
    bad = (array < 0) | (array % 1 != 0) | (array >= (np.inf if num_arms is None else num_arms))
    if bad.any():
        top = "" if num_arms is None else f" to {num_arms - 1}, as num_arms is {num_arms}"
        raise ValueError(
            f"arm must be a whole number from 0{top}, but row {bad.argmax()} holds "
            f"{array[bad.argmax()]}, which is out of range. Number the arms from 0."
        )
    return array.astype(np.int64)


def _count_rows(given: dict[str, Any]) -> int:
    lengths = {
        path[0].key + jax.tree_util.keystr(path[1:]): len(leaf)
        for path, leaf in jax.tree.leaves_with_path(given)
    }
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"Every input needs the same length, one entry a row, but {listed}.")
    return next(iter(lengths.values()), 0)


def read_data(function: Any, data: dict[str, Any], *, complete: bool = True) -> tuple[Model, Batch]:
    """Read a model together with keyword data. The batch has at least one row, maybe padding.

    Unless `complete`, the arms and the rewards may be missing.
    """
    named = parameters(function)
    data = {name: value for name, value in data.items() if value is not None}
    for name in data.keys() - {*named, "arm", "num_arms"}:
        fix = (
            "Add it to the model"
            if name in ARGUMENTS
            else "Bind other values with functools.partial"
        )
        raise ValueError(
            f"The model's data is {', '.join(named)}, but got {name!r}. {fix}, or leave it out."
        )
    if "num_arms" in named and named["num_arms"].default not in (inspect.Parameter.empty, None):
        data.setdefault("num_arms", named["num_arms"].default)
    for name in ("arm", "reward", "num_arms") if complete else ("num_arms",):
        if name in named and name not in data:
            raise ValueError(f"The model needs {name!r}, which the call lacks. Pass {name}=...")
    num_arms = check_integer("num_arms", data["num_arms"]) if "num_arms" in data else None
    given = {name: as_arrays(name, data.get(name)) for name in ("context", "features", "reward")}
    if isinstance(data.get("reward"), pd.DataFrame) and len(given["reward"]) == 1:
        raise ValueError("reward is a table of one column. Pass the column itself, or a dict.")
    given["arm"] = _arms(data["arm"], num_arms) if "arm" in data else None
    count = _count_rows(given)
    if given["arm"] is None:
        given["arm"] = np.zeros(count, np.int64)
    if count == 0:  # NumPyro cannot run a plate over no rows
        # An empty list has no type, and whole numbers can serve as indices too.
        given = jax.tree.map(lambda x: np.ones((1, *x.shape[1:]), int), given)
        given["arm"] = np.zeros(1, np.int64)
    reward = given.pop("reward")
    for leaf in jax.tree.leaves(reward):
        if leaf.shape[1:] == (1,):
            raise ValueError(
                f"reward is a column of shape {leaf.shape}, which would broadcast against the "
                "rows. Pass shape [rows], for example with reward.ravel()."
            )
    rows = Rows(**given)
    model = read_model(function, rows, reward, num_arms, "the call")
    batch = Batch(rows, reward, np.full(len(rows.arm), float(count > 0)))
    if reward is not None:
        check_batch(model, batch, "")
    return model, batch
