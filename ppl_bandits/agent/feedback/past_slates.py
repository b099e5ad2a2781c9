"""Reads past rows for a model that takes whole slates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_bandits.inputs.containers import is_list_like, listed
from ppl_bandits.inputs.labels import aligned, unequal_lengths
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.inputs.positions import slate_members
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.slates import logged_slates
from ppl_bandits.system.lazy import pd


def member_by_member(
    slates: object, reward: object, others: dict[str, object]
) -> tuple[list[object], object, dict[str, object]]:
    """Turn the arguments for whole slates into those for a row of each member, as in a log."""
    given = aligned(arm=slates, reward=reward, **others)
    arm, size = slate_members("arm", given.pop("arm"))
    count = len(arm) // max(size, 1)

    def repeated(name: str, column: Any) -> object:
        if isinstance(column, Mapping):
            return {key: repeated(name, x) for key, x in column.items()}
        if not is_list_like(column):
            return column
        if len(column) != count:
            raise unequal_lengths({"arm": count, name: len(column)})
        if name == "features":
            return [member for slate in column for member in slate]
        each = np.arange(count).repeat(size)
        if isinstance(column, pd.DataFrame | pd.Series):
            return column.iloc[each].reset_index(drop=True)
        return list(map(listed(name, column, None).__getitem__, each))

    given = {name: repeated(name, column) for name, column in given.items()}
    return arm, given.pop("reward"), given | {"position": np.tile(np.arange(size), count)}


def size_of_slates(rows: Rows, occasions: Occasions) -> int:
    """Return how many rows make a whole slate, or raise unless they all do."""
    shared: Any = {
        "reward": occasions.reward,
        "weight": occasions.weight,
        "trials": occasions.trials,
    }
    _, first = logged_slates(Batch(rows, shared, occasions.weight))
    return len(rows.arm) // len(first)
