"""Reads the rows for which a posterior is to predict."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl_bandits.fitting.arm_numbers import arm_numbers, checked_arms
from ppl_bandits.inputs.columns import (
    conform,
    count_rows,
    encode,
)
from ppl_bandits.inputs.labels import aligned, check_not_by_arm
from ppl_bandits.inputs.levels import Categories, Draft, Settled
from ppl_bandits.inputs.positions import read_positions, slate_members
from ppl_bandits.modeling.guards.missing import blaming_gaps, check_missing
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import as_read, for_inputs
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Columns, Integers, Name


def read_new_rows(
    model: Model,
    given: Mapping[str, object],
    arms: list[Name] | None,
    known: Categories,
    fixed: Columns | None,
) -> tuple[Model, Rows, Draft]:
    """Read inputs as those of a fit were read, and return the model that takes their types.

    The levels come last, with any that the fit never saw.
    """
    caller, like, reward = as_read(model)
    taken = [name for name in caller.inputs if name != "num_arms"]
    given = aligned(**{name: x for name, x in given.items() if x is not None})
    for name in given.keys() - {*taken, "slate" if model.slate_size else "arm"}:
        raise ValueError(f"The model's inputs are {', '.join(taken)}, so leave {name} out.")
    arm = given.pop("arm", None)
    position = given.pop("position", None)
    slate = given.pop("slate", None)
    categories = Settled(known)
    arrays = {name: encode(name, x, categories) for name, x in given.items()}
    for column in categories.keys() - known.keys():
        if categories[column].open or column not in given:
            raise ValueError(f"The column {column!r} holds text, but was fitted as numbers.")
    if arm is not None:
        check_not_by_arm(arm, given)
        arrays["arm"] = _known_arms(arm, arms, model)
    if slate is not None:
        played, size = slate_members("slate", slate)
        if size != model.slate_size:
            raise ValueError(f"The model was fitted to slates of {model.slate_size}, not {size}.")
        arrays["slate"] = _known_arms(played, arms, model).reshape(-1, size)
    played_arms = arrays.get("slate", arrays.get("arm"))
    if fixed is not None and "features" in taken and played_arms is not None:
        arrays.setdefault("features", take(fixed, played_arms))
    for name in (name for name in taken or ["arm"] if name not in (*arrays, "position")):
        raise ValueError(f"The model needs {name!r}, which the call lacks. Pass {name}=...")
    if not (count := count_rows(**arrays)):
        raise ValueError("There are no rows to predict. Pass at least one.")
    rows = Rows(
        arrays.get("arm", np.zeros(count, int)),
        conform("context", arrays.get("context"), like.context),
        conform("features", arrays.get("features"), like.features),
        read_positions(position, count),
        arrays.get("slate"),
    )
    rows = model.taken(rows)
    with blaming_gaps(rows):
        model = for_inputs(model, rows)
    check_missing(model, rows, jax.tree.map(np.ones_like, reward), lambda row: f"in row {row}")
    return model, rows, categories


def _known_arms(arm: Any, arms: list[Name] | None, model: Model) -> Integers:
    names = arms or []
    # Among arms that are all named by text, a number can only be a place.
    by_place = all(isinstance(x, str) for x in names) and np.asarray(arm).dtype.kind in "iu"
    numbers = arm_numbers(arm, None if by_place else arms)
    return checked_arms(numbers, model.num_arms or len(names) or None)
