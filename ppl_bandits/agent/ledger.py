"""The decisions that wait for their rewards, and those kept for the log."""

import collections
import heapq
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppl_bandits.rounds import Batch, Rows

WAITING, HELD, READY, LEARNT = range(4)
"""A row has no reward; has one but its window is open; awaits a refit; or has been learnt."""

Reward = tuple[float, ...]
"""A decision's rewards, flattened over its positions and sites."""

_HEAD = [
    ("step", "i8"),
    ("position", "i8"),
    ("size", "i8"),
    ("arm", "i8"),
    ("propensity", "f8"),
    ("time", "f8"),
    ("offer", "i8"),
    ("status", "i1"),
]


def row_type(example: Batch) -> np.dtype[Any]:
    """Return the record of one played arm, with a field for each array of its inputs."""
    width = sum(x.size for x in jax.tree.leaves(example.reward))
    inputs = [
        (f"input{i}", x.dtype, x.shape[1:]) for i, x in enumerate(jax.tree.leaves(example.rows[1:]))
    ]
    return np.dtype([*_HEAD, ("reward", "f8", (width,)), *inputs])


def field_names(count: int) -> list[str]:
    """Return the names in a record of so many fields."""
    head = [*(name for name, _ in _HEAD), "reward"]
    return head + [f"input{i}" for i in range(count - len(head))]


def unflatten_rewards(flat: NDArray[Any], example: Batch) -> Any:
    """Split rewards `[rows, numbers]` into the form that the model takes."""
    leaves, structure = jax.tree.flatten(example.reward)
    parts, start = [], 0
    for leaf in leaves:
        parts.append(flat[:, start : start + leaf.size].reshape(-1, *leaf.shape[1:]))
        start += leaf.size
    return jax.tree.unflatten(structure, parts)


class Ledger:
    """A table with a row for each arm played, in order. A slate's rows are adjacent.

    Without a log, rows that are no longer `needed` are dropped whenever the table fills.
    """

    def __init__(self, keep_log: bool, max_remembered: int) -> None:
        self.keep_log, self.max_remembered = keep_log, max_remembered
        self.table: NDArray[Any] = np.zeros(0, [*_HEAD, ("reward", "f8", (1,))])
        self.ids: list[Any] = []
        self.open: dict[Any, int] = {}
        """The first row of each decision that is waiting or held."""
        self.ready: list[int] = []
        self.deadlines: list[tuple[float, int]] = []
        """With a window, a heap of each open decision's time and first row."""
        self.settled: collections.OrderedDict[Any, Reward | None] = collections.OrderedDict()
        """The latest closed decisions' rewards; None if none has come."""
        self.unanswered: dict[Any, int] = {}
        """The first row of each of those that has none, against which a late one is checked."""
        self.offers: list[tuple[NDArray[Any], Any]] = []
        """With a log, the eligible arms and any features of theirs that were not fixed."""
        self._offer_of: dict[bytes, int] = {}

    @property
    def rows(self) -> NDArray[Any]:
        """The part of the table that is in use."""
        return self.table[: len(self.ids)]

    def retype(self, example: Batch) -> None:
        """Make room for inputs like `example`, which are the first or of wider types."""
        kind = row_type(example)
        self.table = self.table.astype(kind) if self.ids else np.zeros(0, kind)

    def add(self, ids: list[Any], size: int, columns: dict[str, Any], timed: bool) -> None:
        """Open a decision of `size` rows for each id."""
        if len(self.ids) + len(ids) * size > len(self.table):
            self._make_room(len(ids) * size)
        start, stop = len(self.ids), len(self.ids) + len(ids) * size
        new = self.table[start:stop]
        for name, values in columns.items():
            new[name] = values
        self.ids += ids if size == 1 else [id for id in ids for _ in range(size)]
        self.open.update(zip(ids, range(start, stop, size), strict=True))
        for row in range(start, stop, size) if timed else ():
            heapq.heappush(self.deadlines, (columns["time"], row))

    def add_one(self, id: Any, record: tuple[Any, ...]) -> None:
        """Open a decision of one row, with no deadline."""
        if len(self.ids) == len(self.table):
            self._make_room(1)
        self.table[len(self.ids)], self.open[id] = record, len(self.ids)
        self.ids.append(id)

    def needed(self) -> NDArray[np.bool_]:
        """Mark the rows that must be kept."""
        kept: NDArray[np.bool_] = self.keep_log | (self.rows["status"] != LEARNT)
        kept[[row for first in self.unanswered.values() for row in self.span(first)]] = True
        return kept

    def first_row(self, id: Any) -> int | None:
        """Return the first row of a decision that is open, or closed without a reward."""
        return self.open.get(id, self.unanswered.get(id))

    def find(self, id: Any) -> int | None:
        """Return the first row of any known decision, if it is kept. A closed one is searched."""
        first = self.first_row(id)
        if first is None:
            rows = (row for row in reversed(range(len(self.ids))) if self.ids[row] == id)
            first = next((row for row in rows if not self.table["position"][row]), None)
        return first

    def _make_room(self, more: int) -> None:
        rows = self.rows
        if not self.keep_log:
            kept = self.needed()
            moved_to = (kept.cumsum() - 1).tolist()
            rows, self.ids = rows[kept], [self.ids[row] for row in np.flatnonzero(kept)]
            self.open = {id: moved_to[row] for id, row in self.open.items()}
            self.unanswered = {id: moved_to[row] for id, row in self.unanswered.items()}
            self.ready = [moved_to[row] for row in self.ready]
            self.deadlines = [(time, moved_to[row]) for time, row in self.deadlines]
        self.table = np.zeros(max(2 * len(rows) + more, 1024), self.table.dtype)
        self.table[: len(rows)].view(np.uint8)[:] = rows.view(np.uint8)  # not field by field

    def offer(self, arms: NDArray[Any], features: Any) -> int:
        """Return the number under which the log knows these candidates."""
        number = len(self.offers)
        if features is None:
            number = self._offer_of.setdefault(arms.tobytes(), number)
        if number == len(self.offers):
            self.offers.append((arms, features))
        return number

    def span(self, first: int) -> range:
        """Return the rows of the decision that starts at `first`."""
        return range(first, first + int(self.table["size"][first]))

    def reward(self, first: Any) -> Reward:
        """Return the reward of the held decision that starts at `first`."""
        return tuple(self.table["reward"][self.span(first)].ravel().tolist())

    def due(self, now: float, window: float) -> list[int]:
        """Return, oldest first, the open decisions whose window has ended, without closing them."""
        found, places = [], [0]
        while places:  # a walk down the heap visits only the entries that are due
            place = places.pop()
            if place < len(self.deadlines) and self.deadlines[place][0] + window <= now:
                found.append(self.deadlines[place])
                places += (2 * place + 1, 2 * place + 2)
        return [row for _, row in sorted(found)]

    def settle(self, id: Any, reward: Reward | None) -> None:
        """Close a decision, and forget the oldest closed one if too many are remembered."""
        first = self.open.pop(id, None)
        if reward is None and first is not None:
            self.unanswered[id] = first
        else:
            self.unanswered.pop(id, None)
        self.settled[id] = reward
        if len(self.settled) > self.max_remembered:
            self.unanswered.pop(self.settled.popitem(last=False)[0], None)

    def inputs(self, rows: NDArray[Any], example: Batch) -> Rows:
        """Return what a model sees of some records."""
        structure = jax.tree.structure(example.rows[1:])
        leaves = [rows[name] for name in (rows.dtype.names or ())[len(_HEAD) + 1 :]]
        return Rows(rows["arm"], *jax.tree.unflatten(structure, leaves))
