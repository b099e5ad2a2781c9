"""Rewards as they were seen, and which of them a check reads."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from scipy.special import stdtr

from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.types import Columns, HostArray, Integers, Numbers

_T = TypeVar("_T")
_WithRows = TypeVar("_WithRows", "Seen", Batch)
MAX_ROWS = 8192
"""The most rows of one data set that are read. More are sampled."""
_BY_CHANCE = 1e-4
_PARTS = 8
_MANY_STEPS = 30
_LOPSIDED = 4
_ROUNDING = 1e-9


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
        weight = occasions.weight
        whole = weight.round()  # shares that were multiplied by their total are a hair off
        weight = np.where(np.abs(weight - whole) < _ROUNDING * whole, whole, weight)
        seen = cls(rows, occasions.reward, weight, trials, place, np.full(count, step))
        some = take(seen, _some(count, MAX_ROWS))
        by_value = _weights_follow_rewards(some)
        if _are_counts(seen) and (by_value or _lists_each_reward_once(seen)):
            total = int(seen.weight.sum())
            ends = seen.weight.cumsum()
            seen = take(seen, np.searchsorted(ends, _some(total, MAX_ROWS), "right"))
            ones = np.ones(len(seen.weight))
            return seen._replace(weight=ones, place=ones * np.nan)
        return some._replace(place=some.place * np.nan) if by_value or _is_sorted(some) else some


def joined(parts: Sequence[_T]) -> _T:
    """Put pytrees of rows end to end."""
    columns = zip(*map(jax.tree.leaves, parts), strict=True)
    whole: _T = jax.tree.unflatten(jax.tree.structure(parts[0]), map(np.concatenate, columns))
    return whole


def joined_rows(parts: Sequence[_WithRows]) -> _WithRows:
    """Put rows end to end, of which only some may have been given positions."""
    if len({part.rows.position is None for part in parts}) > 1:
        parts = [at_positions(part, positions_of(part.rows)) for part in parts]
    return joined(parts)


def at_positions(part: _WithRows, position: Numbers | None) -> _WithRows:
    """Return the same rows in these positions."""
    return part._replace(rows=part.rows._replace(position=position))


def _some(count: int, most: int) -> Integers:
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(count).choice(count, most, replace=False))


def _flat(tree: object) -> HostArray:
    return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(tree)])


def _are_counts(seen: Seen) -> bool:
    weight = seen.weight
    return bool(1 < weight.max() < 2**40 and not (weight % 1).any() and (seen.trials == 1).all())


def _lists_each_reward_once(seen: Seen) -> bool:
    """Tell whether whole-number rewards are listed by value, where rows would repeat some.

    Other weights may be those of independent rows, which are not worth one observation apiece.
    """
    if len(seen.weight) > MAX_ROWS or (_flat(seen.reward) % 1).any():
        return False
    distinct_inputs = len(np.unique(_flat(seen.rows), axis=0))
    distinct_rows = len(np.unique(_flat((seen.rows, seen.reward)), axis=0))
    return distinct_rows == len(seen.weight) and distinct_rows >= 1.5 * distinct_inputs


def _weights_follow_rewards(seen: Seen) -> bool:
    """Tell whether, among rows with equal inputs, the unusual rewards clearly weigh less.

    Frequencies do that, also those of fractions or of each day apart. The weights of independent
    rows say nothing of their rewards.
    """
    weight = seen.weight
    if weight.min() == weight.max() or (seen.trials != 1).any():
        return False
    group = np.unique(_flat(seen.rows), axis=0, return_inverse=True)[1].ravel()
    freedom = len(weight) - group.max() - 2

    def centred(x: HostArray) -> HostArray:
        result: HostArray = x - (np.bincount(group, x) / np.bincount(group))[group]
        return result

    heavy = centred(np.log(weight))
    if freedom < 1 or np.abs(heavy).max() < _ROUNDING:
        return False
    for reward in _flat(seen.reward).T[:_PARTS]:
        usual = np.bincount(group, weight * reward) / np.bincount(group, weight)
        distance = np.abs(reward - usual[group])
        unusual = centred(distance)
        if np.abs(unusual).max() <= _ROUNDING * distance.max():
            continue
        correlation = np.corrcoef(heavy, unusual)[0, 1]
        t = correlation * np.sqrt(freedom / max(1 - correlation**2, _ROUNDING))
        if stdtr(freedom, t) < _BY_CHANCE:
            return True
    return False


def _is_sorted(seen: Seen) -> bool:
    """Tell whether rows are written out by value or by frequency, and so not as they came.

    Rows that are sorted only within each day, or among equal counts, still step mostly one way.
    """
    order = np.argsort(seen.rows.arm, kind="stable")
    arm = seen.rows.arm[order]
    reward = _flat(seen.reward)[order, 0] / seen.trials[order]
    same_arm = np.diff(arm) == 0
    change = np.diff(reward) * same_arm
    rises = arm[1:][change > 0]
    falls = arm[1:][change < 0]
    if change.any() and not len(np.intersect1d(rises, falls)):
        return True
    fewer, more = sorted([len(rises), len(falls)])
    if more >= _MANY_STEPS and more >= _LOPSIDED * fewer:
        return True
    heavier = np.diff(seen.weight[order]) * same_arm
    return bool(heavier.any() and (heavier <= 0).all())
