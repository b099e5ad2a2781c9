"""Reads the None with which a slate's rewards say that a position was not seen."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_bandits.agent.state.packed_rows import Words
from ppl_bandits.agent.state.records import UNSEEN
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans


def without_unseen(rewards: Any) -> tuple[Any, Booleans | None]:
    """Drop the rows that are None, or None in every part. Which rows are left comes second."""
    in_parts = isinstance(rewards, Mapping | pd.DataFrame)
    columns = dict(rewards) if in_parts else {None: rewards}
    if not all(map(_may_hold_none, columns.values())) or len({*map(len, columns.values())}) != 1:
        return rewards, None
    rows = zip(*columns.values(), strict=True)
    seen = np.array([not all(map(_is_none, row)) for row in rows], bool)
    if seen.all():
        return rewards, None
    left = {
        name: [x for x, kept in zip(column, seen, strict=True) if kept]
        for name, column in columns.items()
    }
    return (left if in_parts else left[None]), seen


def _may_hold_none(column: object) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype == object and column.ndim > 0
    if isinstance(column, pd.Series):
        return column.dtype == object or getattr(column.dtype, "na_value", None) is pd.NA
    return isinstance(column, list | tuple)


def _is_none(reward: object) -> bool:
    if isinstance(reward, Mapping):
        return bool(reward) and all(map(_is_none, reward.values()))
    # NaN is not among them, since it more often comes from a fault than on purpose.
    return reward is None or type(reward).__name__ == "NAType"


def with_unseen(words: Words, seen: Booleans | None) -> Words:
    """Put the rows that were dropped back among those that have been read, with their mark."""
    if seen is None:
        return words
    every = np.full((len(seen), words.shape[1]), UNSEEN).view(np.uint64)
    every[seen] = words
    return every
