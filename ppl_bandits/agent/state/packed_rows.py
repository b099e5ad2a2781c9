"""Rows as 64-bit words: the one encoding in which they pass between an agent's parts.

Requests, records, files, the database and compiled code all hold rows in this form. So a row is
converted once, and crosses into compiled code as one array however many columns it has.
"""

import itertools
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_bandits.inputs.arrays import as_floats
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.rounds.slates import first_members, joined, members
from ppl_bandits.system import trees
from ppl_bandits.system.lazy import jax
from ppl_bandits.types import AnyArray, Floats, HostArray, Integers, Numbers

Words = NDArray[np.uint64]
WORD = 8
ARM_AND_PROPENSITY = struct.Struct("qd")
"""The first two words of a row."""

_WIDE = {"b": np.dtype(np.int64), "i": np.dtype(np.int64), "f": np.dtype(np.float64)}
_ONE = struct.pack("d", 1.0)
_FEW_ONES = tuple(_ONE * count for count in range(1, 9))
_INTEGER = struct.Struct("q")
_FIRST = _INTEGER.pack(0)


class Packing:
    """Puts side by side the arrays of pytrees like `example`, which has a first axis of one."""

    def __init__(self, example: object) -> None:
        leaves = trees.leaves(example)
        self._structure = trees.mapped(lambda _: 0, example)
        self.kinds = "".join(x.dtype.kind for x in leaves)
        """For each array, whether it holds booleans, integers or floats: "b", "i" or "f"."""
        self.shapes = [x.shape[1:] for x in leaves]
        self._ends = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        self.width = self._ends[-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packing) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.kinds, self.width))

    def kind_of_words(self) -> HostArray:
        """Return the kind of each word."""
        return np.array(list(self.kinds), "U1").repeat(np.diff(self._ends))

    def pack(self, tree: object, lead: int = 1) -> Any:
        """Return words `[..., width]`, keeping `lead` axes; None if there are no arrays."""
        leaves = jax.tree.leaves(tree)
        if not leaves:
            return None
        parts = [
            x.astype(_WIDE[kind]).reshape(*x.shape[:lead], math.prod(shape)).view(np.uint64)
            for x, kind, shape in zip(leaves, self.kinds, self.shapes, strict=True)
        ]
        join = np.concatenate if isinstance(parts[0], np.ndarray) else jax.numpy.concatenate
        return parts[0] if len(parts) == 1 else join(parts, -1)

    def unpack(self, words: Numbers | None, kinds: str | None = None) -> Any:
        """Undo `pack`, in NumPy or under a trace. Words of earlier `kinds` are widened."""
        leaves = []
        spans = itertools.pairwise(self._ends)
        for kind, was, shape, (start, stop) in zip(
            self.kinds, kinds or self.kinds, self.shapes, spans, strict=True
        ):
            assert words is not None  # which `pack` gives only for no arrays
            x = words[..., start:stop].view(_WIDE[was]).reshape((*words.shape[:-1], *shape))
            if kind == "f" and was == "i":
                x = as_floats("A column that meets its first fraction", np.asarray(x))
            if kind == "i" and was == "f":  # text has followed missing cells, the first level
                x = np.zeros(x.shape, int)
            leaves.append(x.astype(bool if kind == "b" else _WIDE[kind]))
        return trees.unflattened(self._structure, leaves)


class PackedBatch(NamedTuple):
    """A row for each arm played, with its reward, weight, decision's step and position."""

    rows: bytes
    rewards: bytes
    weights: bytes
    steps: bytes
    positions: bytes

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.weights) // WORD

    @property
    def is_few_whole_rows(self) -> bool:
        """Whether it has from one row to a handful, each with the weight 1."""
        return self.weights in _FEW_ONES

    @classmethod
    def joined(cls, parts: "list[PackedBatch] | tuple[PackedBatch, ...]") -> "PackedBatch":
        """Put batches end to end."""
        return cls(*(b"".join([part[field] for part in parts]) for field in range(5)))

    @classmethod
    def of_ones(cls, rows: bytes, rewards: bytes, steps: list[int]) -> "PackedBatch":
        """Return a batch in which each row counts once, and is in the first position."""
        count = len(steps)
        return cls(
            rows, rewards, _ONE * count, struct.pack(f"{count}q", *steps), bytes(WORD * count)
        )

    @classmethod
    def of_row(cls, row: bytes, reward: bytes, step: int) -> "PackedBatch":
        """Do as `of_ones` for a single row."""
        return tuple.__new__(cls, (row, reward, _ONE, _INTEGER.pack(step), _FIRST))

    def each(self) -> tuple["PackedBatch", ...]:
        """Return a batch for each row."""
        count = self.size
        return tuple(
            PackedBatch(*(x[len(x) * row // count : len(x) * (row + 1) // count] for x in self))
            for row in range(count)
        )

    def weighted(self, factor: Floats) -> "PackedBatch":
        """Multiply the weights of the first rows, and give any others the weight 0."""
        weights = np.frombuffer(self.weights) * np.pad(factor, (0, self.size - len(factor)))
        return self._replace(weights=weights.tobytes())

    def padded(self, size: int, together: int = 1) -> "PackedBatch":
        """Fill up to `size` runs of `together` rows with copies of the first, of weight 0."""
        count = self.size // together
        longer = PackedBatch(*(x + x[: len(x) // count] * (size - count) for x in self))
        return longer._replace(weights=self.weights.ljust(len(longer.weights), b"\0"))


class Layout:
    """The words of a played arm's row: the arm, the propensity, the context and the features.

    It also knows how such rows become those that the policy learns from, which are like `example`.
    """

    def __init__(self, example: Batch) -> None:
        arm, context, features, *_ = first_members(example.rows)
        slate = example.rows.slate
        self.by_position = example.rows.position is not None
        self.slate_size = None if slate is None else int(slate.shape[1])
        """How many rows make one of the policy's, if it learns from whole slates."""
        self.context = Packing(context)
        self.features = Packing(features)
        self.row = Packing((arm, np.zeros(1), context, features))
        self.reward = Packing(trees.mapped(lambda x: x.astype(float), example.reward))
        self.kinds = self.row.kinds
        inputs = self.context.width + self.features.width
        self.is_bare = not (inputs or self.slate_size or self.by_position)
        """Whether the policy learns from nothing but arms and their rewards."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.row, self.reward))

    def words(self, rows: bytes) -> Words:
        """Return rows as an array `[rows, words]`."""
        return np.frombuffer(rows, np.uint64).reshape(-1, self.row.width)

    def slots(self, rows: bytes) -> Integers:
        """Return the arm of each row."""
        return self.words(rows)[:, 0].view(np.int64)

    def propensities(self, rows: bytes) -> Floats:
        """Return the propensity of each row, or NaN."""
        return self.words(rows)[:, 1].view(np.float64).copy()

    def widened(self, rows: bytes, kinds: str) -> bytes:
        """Bring rows that were written before a column met its first fraction up to date."""
        if kinds == self.kinds:
            return rows
        return bytes(self.row.pack(self.row.unpack(self.words(rows), kinds)).tobytes())

    def packed(self, batch: Batch, step: int) -> PackedBatch:
        """Pack rows that all count as decided at `step`."""
        if batch.rows.slate is not None:
            batch = members(batch)
        arm, context, features, *_ = batch.rows
        count = len(batch.weight)
        return PackedBatch(
            rows=self.row.pack((arm, np.zeros(count), context, features)).tobytes(),
            rewards=self.reward.pack(batch.reward).tobytes(),
            weights=(batch.weight * 1.0).tobytes(),
            steps=np.full(count, step).tobytes(),
            positions=positions_of(batch.rows).tobytes(),
        )

    def unpacked(self, words: AnyArray) -> tuple[Batch, AnyArray]:
        """Return the batch and the steps that a `PackedBatch` holds, given its words in order."""
        count: int = len(words) // (self.row.width + self.reward.width + 3)
        rewards_at = count * self.row.width
        weights_at = rewards_at + count * self.reward.width
        steps_at = weights_at + count
        rows = words[0:rewards_at]
        rewards = words[rewards_at:weights_at]
        weights = words[weights_at:steps_at]
        steps = words[steps_at : steps_at + count]
        position = words[steps_at + count :].view(np.int64)
        arm, _, context, features = self.row.unpack(rows.reshape(count, self.row.width))
        reward = self.reward.unpack(rewards.reshape(count, self.reward.width))
        batch = Batch(Rows(arm, context, features, position), reward, weights.view(np.float64))
        return batch, steps.view(np.int64)

    def taught(self, words: AnyArray) -> tuple[Batch, AnyArray]:
        """Do as `unpacked`, but return the rows as the policy takes them."""
        return self.as_taught(*self.unpacked(words))

    def as_taught(self, batch: Batch, steps: AnyArray) -> tuple[Batch, AnyArray]:
        """Return unpacked rows, and their steps, as the policy takes them."""
        if self.slate_size:
            return joined(batch, self.slate_size), steps[:: self.slate_size]
        if not self.by_position:
            batch = batch._replace(rows=batch.rows._replace(position=None))
        return batch, steps

    def for_members(self, each: Numbers) -> Numbers:
        """Repeat a result for each of the policy's rows, so that each arm played has one."""
        return each.repeat(self.slate_size) if self.slate_size else each


def as_words(*parts: bytes) -> Words:
    """Join bytes into one array."""
    return np.frombuffer(b"".join(parts), np.uint64)


def as_numbers(rewards: bytes) -> list[float]:
    """Return packed rewards as a flat list."""
    return list(struct.unpack(f"{len(rewards) // WORD}d", rewards))


def split_rows(array: HostArray) -> list[bytes]:
    """Return the bytes of each row of a matrix."""
    whole = np.ascontiguousarray(array)
    rows: list[bytes] = whole.view(f"V{whole.shape[1] * WORD}").ravel().tolist()
    return rows
