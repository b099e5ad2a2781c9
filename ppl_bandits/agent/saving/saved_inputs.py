"""Reads the levels and the rows that a snapshot was saved with. That takes no model, and no JAX."""

import numpy as np

from ppl_bandits.agent.saving.archive import Saved, as_table, require
from ppl_bandits.inputs.levels import Categories, Levels
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.rounds import Batch, Rows


def check_names(names: list[object], what: str) -> None:
    """Names are compared as saved, since format 1 kept two normal forms of one apart."""
    distinct = {plain_name(name, what) for name in names}
    require(len(distinct) == len(names), f"{what} must be distinct, but one is listed twice")


def categories_in(saved: Saved) -> Categories:
    """Return the levels of a saved setup's columns."""
    categories = {}
    opened = saved.get("open", ())
    for column, levels in saved["categories"]:
        check_names(levels, f"The levels of {column!r}")
        categories[column] = Levels(levels, column in saved["ordered"], open=column in opened)
    return categories


def batch_in(parts: list[object]) -> Batch:
    """Return the rows and rewards that were saved as an example or as probes."""
    *inputs, reward = map(as_table, parts)
    return Batch(Rows(*inputs), reward, np.ones(len(inputs[0])))
