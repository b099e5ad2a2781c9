"""Sums of scores by arm, by the range of each input and by time, in memory that stays flat."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.checking.replicates import POOL, Pool
from ppl_bandits.checking.scores import SCORES, SUMS, score
from ppl_bandits.checking.seen import Seen
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Floats, HostArray, Name

ARMS = 4096
GROUPS = 12
"""The first so many arms are tallied, and the first so many within each range of an input."""
COLUMNS = 24
BINS = 12
PERIODS = 32
RANKS = 8
RECENT = 1024


class Tally(NamedTuple):
    """One site's `SUMS`. Where an axis has length 2, it holds the level and the spread."""

    whole: HostArray
    """`[SCORES, SUMS]`"""
    by_arm: HostArray
    """`[arms, 2, SUMS]`"""
    by_column: HostArray
    """`[columns, BINS, GROUPS + 1, 2, SUMS]`, with all later arms in the last group."""
    by_time: HostArray
    """`[PERIODS, GROUPS + 1, 2, SUMS]`"""
    ranks: HostArray
    """`[RANKS]`: how often a reward fell in each equal part of its pool."""
    recent: HostArray
    """`[up to RECENT, 3]`: a reward, one replicate and their weight."""

    @classmethod
    def empty(cls, columns: int) -> "Tally":
        """Return the tally of no rows."""
        cell = (GROUPS + 1, 2, len(SUMS))
        return cls(
            whole=np.zeros((len(SCORES), len(SUMS))),
            by_arm=np.zeros((0, 2, len(SUMS))),
            by_column=np.zeros((columns, BINS, *cell)),
            by_time=np.zeros((PERIODS, *cell)),
            ranks=np.zeros(RANKS),
            recent=np.zeros((0, 3)),
        )

    def coarser(self) -> "Tally":
        """Merge each pair of periods."""
        pairs = self.by_time[::2] + self.by_time[1::2]
        return self._replace(by_time=np.concatenate([pairs, np.zeros_like(pairs)]))

    def plus(self, pool: Pool, seen: Seen, bins: HostArray, period: float, slack: float) -> "Tally":
        """Add the rows of a pool, given the range of each column that they fall in."""
        row, values = pool
        if not len(row):
            return self
        weight = seen.weight[row]
        trials = seen.trials[row]
        arm = np.asarray(seen.rows.arm)[row]
        terms, (first, last) = score(values, weight, trials, slack)
        group = np.minimum(arm, GROUPS)
        pair = terms[:, :2]
        column = (np.arange(bins.shape[1]) * BINS + bins[row]) * (GROUPS + 1) + group[:, None]
        timed = ~np.isnan(seen.place[row])
        known = arm < ARMS
        time = (seen.place[row][timed] // period).astype(int) * (GROUPS + 1) + group[timed]
        by_arm = np.zeros((max(len(self.by_arm), min(arm.max() + 1, ARMS)), *pair.shape[1:]))
        by_arm[: len(self.by_arm)] = self.by_arm
        ends = np.arange(RANKS + 1) * (POOL // RANKS)
        below = ((ends - first[:, None]) / (last + 1 - first)[:, None]).clip(0, 1)
        shown = np.column_stack([values[:, :2] / trials[:, None], weight])
        shown = shown[:: math.ceil(len(shown) / RECENT)]
        return Tally(
            whole=self.whole + terms.sum(0),
            by_arm=_added(by_arm, arm[known, None], pair[known]),
            by_column=_added(self.by_column, column, pair),
            by_time=_added(self.by_time, time[:, None], pair[timed]),
            ranks=self.ranks + terms[:, 0, 0] @ np.diff(below),
            recent=np.concatenate([self.recent, shown])[-RECENT:],
        )


def _added(sums: HostArray, cells: HostArray, terms: HostArray) -> HostArray:
    """Return the sums with each row's terms added to each of its cells `[rows, cells]`."""
    size = 2 * len(SUMS)
    index = cells[..., None] * size + np.arange(size)
    amounts = np.broadcast_to(terms.reshape(len(terms), 1, size), index.shape)
    more = np.bincount(index.ravel(), amounts.ravel(), sums.size)
    return np.asarray(sums + more.reshape(sums.shape))


def columns_of(rows: Rows) -> dict[tuple[str, Name], HostArray]:
    """Return the first columns of the inputs, each under its name and its key in `categories`."""
    found: dict[tuple[str, Name], HostArray] = {}
    for kind in ("context", "features"):
        for path, array in jax.tree.leaves_with_path(getattr(rows, kind)):
            name = kind + jax.tree_util.keystr(path)
            key = path[0].key if path else kind
            flat = array.reshape(len(array), -1)
            for place in range(min(flat.shape[1], COLUMNS - len(found))):
                found[name if array.ndim == 1 else f"{name}[{place}]", key] = flat[:, place]
    return found


def edges_of(columns: list[HostArray]) -> Floats:
    """Return the upper ends `[columns, BINS - 1]` of each column's ranges, padded with infinity."""
    edges = np.full((len(columns), BINS - 1), np.inf)
    for own, column in zip(edges, columns, strict=True):
        present = column[column == column]  # missing cells fall in the last range, past infinity
        values = np.unique(present).astype(float)
        if np.isin(values, np.arange(BINS)).all():  # codes, which may be joined by later ones
            values = np.arange(BINS - 1.0)
        elif len(values) >= BINS:
            values = np.unique(np.quantile(present, np.arange(1, 8) / 8, method="lower"))
        own[: len(values)] = values
    return edges
