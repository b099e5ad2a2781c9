"""Reads where past rows were shown, and which arms their slates held."""

from typing import Any

import numpy as np

from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.containers import Table, is_list_like, listed
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Integers

MOST_POSITIONS = 10**6


def read_positions(position: object, count: int) -> Integers | None:
    """Return the position of each of `count` rows, given one for each or one for all."""
    if position is None:
        return None
    column = is_list_like(position)
    given = as_array("position", position if column else [position])
    if given.ndim != 1 or (column and len(given) != count):
        raise ValueError(
            f"position must be one number, or one for each of the {count} rows, but has shape "
            f"{given.shape}."
        )
    bad = (given < 0) | (given % 1 != 0) | (given >= MOST_POSITIONS)
    if bad.any():
        where = f"row {bad.argmax()} holds" if column else "is"
        raise ValueError(
            f"position must be a whole number from 0 to {MOST_POSITIONS - 1:,}, but {where} "
            f"{given[bad.argmax()]}. Count the positions of a slate from 0."
        )
    return np.resize(given, count).astype(np.int64)


def slate_members(name: str, slates: Any) -> tuple[list[Any], int]:
    """Return the arms of some slates end to end, and how many each slate has."""
    if isinstance(slates, Table):
        slates = pd.DataFrame(dict(slates))
    if isinstance(slates, pd.DataFrame):
        slates = slates.to_numpy(object)
    each = listed(name, slates, None)
    if not all(map(is_list_like, each)):
        raise ValueError(
            f"The model takes whole slates, so {name} must list each row's arms, as in "
            "[[0, 2], [1, 0]]."
        )
    each = [listed("A slate", slate) for slate in each]
    sizes = sorted({len(slate) for slate in each})
    if len(sizes) > 1 or sizes == [0]:
        raise ValueError(
            f"A model takes slates of one size, at least 1, but {name} has the sizes {sizes}. "
            "Leave the others out."
        )
    size = sizes[0] if sizes else np.shape(slates)[-1]
    return [arm for slate in each for arm in slate], size
