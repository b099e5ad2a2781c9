"""Rewards as they were seen, and which of them a check reads."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.types import Columns, HostArray, Integers

_T = TypeVar("_T")
MAX_ROWS = 8192
"""The most rows of one data set that are read. More are sampled."""


class Seen(NamedTuple):
    """Rows as a user or a world gave them. Every array starts `[rows]`."""

    rows: Rows
    reward: Columns
    """The total over the row's `trials`."""
    weight: HostArray
    trials: HostArray
    place: HostArray
    """How many occasions came before the row, or NaN where the order says nothing of time."""
    step: HostArray
    """The decision that the row came from."""

    @classmethod
    def of_batch(cls, batch: Batch, step: HostArray, first: float) -> "Seen":
        """Return the rows of decisions, which follow `first` occasions."""
        count = len(step)
        return cls(
            rows=batch.rows,
            reward=batch.reward,
            weight=np.asarray(batch.weight),
            trials=np.ones(count),
            place=first + np.arange(count),
            step=step,
        )

    @classmethod
    def of_occasions(
        cls, rows: Rows, occasions: Occasions, step: int = 0, first: float = 0.0
    ) -> "Seen":
        """Copy a user's rows, or a sample of very many. A table of frequencies is spelt out."""
        count = len(rows.arm)
        counts = occasions.counts
        trials = np.ones(count) if occasions.trials is None else occasions.trials
        place = first + counts.cumsum() - counts
        seen = cls(rows, occasions.reward, occasions.weight, trials, place, np.full(count, step))
        if _is_frequency_table(seen):
            total = int(seen.weight.sum())
            ends = seen.weight.cumsum()
            seen = take(seen, np.searchsorted(ends, _some(total, MAX_ROWS), "right"))
            ones = np.ones(len(seen.weight))
            return seen._replace(weight=ones, place=ones * np.nan)
        seen = take(seen, _some(count, MAX_ROWS))
        return seen._replace(place=seen.place * np.nan) if _is_sorted(seen) else seen


def joined(parts: Sequence[_T]) -> _T:
    """Put pytrees of rows end to end."""
    columns = zip(*map(jax.tree.leaves, parts), strict=True)
    whole: _T = jax.tree.unflatten(jax.tree.structure(parts[0]), map(np.concatenate, columns))
    return whole


def _some(count: int, most: int) -> Integers:
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(count).choice(count, most, replace=False))


def _flat(tree: object) -> HostArray:
    return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(tree)])


def _is_frequency_table(seen: Seen) -> bool:
    """Tell whether each weight counts the occasions that gave one whole-number reward.

    Other weights may be those of independent rows, which are not worth one observation apiece.
    """
    weight = seen.weight
    counts = 1 < weight.max() < 2**40 and len(weight) <= MAX_ROWS and not (weight % 1).any()
    if not counts or (seen.trials != 1).any() or (_flat(seen.reward) % 1).any():
        return False
    distinct_inputs = len(np.unique(_flat(seen.rows), axis=0))
    distinct_rows = len(np.unique(_flat((seen.rows, seen.reward)), axis=0))
    return distinct_rows == len(weight) and distinct_rows >= 1.5 * distinct_inputs


def _is_sorted(seen: Seen) -> bool:
    """Tell whether every arm's rewards only rise or only fall, as in data written out by value."""
    order = np.argsort(seen.rows.arm, kind="stable")
    arm = seen.rows.arm[order]
    reward = _flat(seen.reward)[order, 0] / seen.trials[order]
    change = np.diff(reward) * (np.diff(arm) == 0)
    mixed = np.intersect1d(arm[1:][change > 0], arm[1:][change < 0])
    return bool(change.any()) and not len(mixed)
