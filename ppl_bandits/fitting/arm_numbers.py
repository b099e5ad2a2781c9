"""Turns the arms of a fit's rows into the numbers that a model gets."""

from typing import Any

import numpy as np

from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.columns import (
    encode,
)
from ppl_bandits.inputs.containers import is_list_like, listed
from ppl_bandits.inputs.names import Places
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import HostArray, Integers, Name


def arm_numbers(arm: Any, arms: list[Name] | None) -> HostArray:
    """Return the number of each arm, given as a number or as a name among any `arms`."""
    if arms is not None:
        names = listed("arm", arm, None)
        places = Places.of(arms).find(names)
        if -1 in places:
            raise ValueError(
                f"The arm {names[places.index(-1)]!r} is unknown. The arms are {arms[:20]}."
            )
        return np.array(places, np.int64)
    if isinstance(getattr(arm, "dtype", None), pd.CategoricalDtype):
        numbers: HostArray = encode("arm", pd.Categorical(arm, ordered=True), {})
        return numbers
    if is_list_like(arm) and isinstance(next(iter(arm), None), str):
        raise ValueError("arm must hold numbers, but holds text. List the names in arms=[...].")
    return as_array("arm", arm)


def checked_slates(array: HostArray, num_arms: int | None) -> Integers:
    """Do as `checked_arms` for the members `[rows, size]` of slates."""
    return np.stack([checked_arms(members, num_arms) for members in array.T], -1)


def checked_arms(array: HostArray, num_arms: int | None) -> Integers:
    """Return numbers as integers, or raise unless each is that of an arm."""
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
