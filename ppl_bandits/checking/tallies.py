"""Sums of scores by arm, position, time and the range of each input, in memory that stays flat."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.checking import positions
from ppl_bandits.checking.replicates import POOL, Pool
from ppl_bandits.checking.scores import LEVEL, SCORES, SUMS, score
from ppl_bandits.checking.seen import Seen
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.types import Floats, HostArray, Integers, Name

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
    """`[arms, 2, SUMS]`. Of whole slates, an arm has several cells, as `_cells_by_arm` says."""
    by_column: HostArray
    """`[columns, BINS, GROUPS + 1, 2, SUMS]`, with all later arms in the last group."""
    by_time: HostArray
    """`[PERIODS, GROUPS + 1, 2, SUMS]`"""
    ranks: HostArray
    """`[RANKS]`: how often a reward fell in each equal part of its pool."""
    recent: HostArray
    """`[up to RECENT, 3]`: a reward, one replicate and their weight."""
    by_position: HostArray = np.zeros((0, GROUPS + 1, 2, len(SUMS)))
    """`[ranges, GROUPS + 1, 2, SUMS]`, with no ranges before a row has a position other than 0."""
    shown: HostArray = np.zeros((0, len(positions.STARTS)))
    matched: HostArray = np.zeros((0, 2, len(SUMS)))
    """Both as in `positions.matched`."""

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
        slate = None if seen.rows.slate is None else np.asarray(seen.rows.slate)[row]
        terms, (first, last) = score(values, weight, trials, slack)
        # A whole slate's reward is no more its first arm's than any other's.
        group = np.minimum(arm, GROUPS) if slate is None else np.full(len(row), GROUPS)
        pair = terms[:, :2]
        column = (np.arange(bins.shape[1]) * BINS + bins[row]) * (GROUPS + 1) + group[:, None]
        timed = ~np.isnan(seen.place[row])
        time = (seen.place[row][timed] // period).astype(int) * (GROUPS + 1) + group[timed]
        owner, cell = _cells_by_arm(arm, slate)
        by_arm = np.zeros((max(len(self.by_arm), cell.max(initial=-1) + 1), *pair.shape[1:]))
        by_arm[: len(self.by_arm)] = self.by_arm
        ends = np.arange(RANKS + 1) * (POOL // RANKS)
        below = ((ends - first[:, None]) / (last + 1 - first)[:, None]).clip(0, 1)
        shown = np.column_stack([values[:, :2] / trials[:, None], weight])
        shown = shown[:: math.ceil(len(shown) / RECENT)]
        tally = self._replace(
            whole=self.whole + terms.sum(0),
            by_arm=_added(by_arm, cell[:, None], pair[owner]),
            by_column=_added(self.by_column, column, pair),
            by_time=_added(self.by_time, time[:, None], pair[timed]),
            ranks=self.ranks + terms[:, 0, 0] @ np.diff(below),
            recent=np.concatenate([self.recent, shown])[-RECENT:],
        )
        position = np.asarray(positions_of(seen.rows))[row]
        if len(self.by_position) or position.any():
            return tally._plus_positions(arm, positions.range_of(position), pair)
        return tally

    def _plus_positions(self, arm: Integers, ranges: Integers, pair: HostArray) -> "Tally":
        shown, matched = positions.matched(
            self.shown, np.minimum(arm, ARMS), ranges, pair[:, LEVEL]
        )
        by_position = np.zeros((len(positions.STARTS), *self.by_position.shape[1:]))
        if len(self.by_position):
            by_position = self.by_position
            matched += self.matched
        cell = ranges * (GROUPS + 1) + np.minimum(arm, GROUPS)
        by_position = _added(by_position, cell[:, None], pair)
        return self._replace(by_position=by_position, shown=shown, matched=matched)


def _cells_by_arm(arm: Integers, slate: Integers | None) -> tuple[Integers, Integers]:
    """Return pairs of a row and a cell of `by_arm` that it counts in.

    An arm of whole slates has a cell for each position, and then one for any position. The first
    kind shows an arm that a model of duels misses, whose errors on the two sides would cancel.
    """
    if slate is None:
        known = np.flatnonzero(arm < ARMS)
        return known, arm[known]
    count, size = slate.shape
    members = np.sort(slate)
    anywhere = members * (size + 1) + size
    anywhere[:, 1:][np.diff(members) == 0] = ARMS  # an arm that is there twice counts once
    cell = np.hstack([slate * (size + 1) + np.arange(size), anywhere]).ravel()
    owner = np.arange(count).repeat(2 * size)
    return owner[cell < ARMS], cell[cell < ARMS]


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
