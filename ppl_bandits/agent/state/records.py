"""What a store keeps of decisions, and of the past rows that `learn` was given."""

import itertools
import math
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD, Layout, PackedBatch
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Floats, HostArray, Integers, Name

UNSEEN = -math.inf
"""Stands for the reward of a position that was not seen. No reward that is reported is infinite."""
_UNSEEN_WORD = struct.pack("d", UNSEEN)


class Offered(NamedTuple):
    """The eligible arms of a request, and any features of theirs that were not fixed, as words."""

    arms: bytes
    features: bytes


class Record(NamedTuple):
    """One decision."""

    id: Name
    step: int
    """How many decisions had been made, with this one."""
    time: float | None
    size: int
    """How many arms it played. Each has a row."""
    rows: bytes
    """Empty once they are not needed."""
    kinds: str
    """Those of the `Layout` that wrote the rows."""
    offered: Offered | None
    tally: bytes = b""
    """The chances that the arms had, as in `evidence.plays`, for each position in turn."""
    held_out: bool = False
    """Whether the holdout made it, in place of the policy."""
    charged: bytes | None = None
    """Under a budget, each row's expected cost as a float, if its reward will correct that."""
    events: str = ""
    """The named events that have been reported for it, as `feedback.events` writes them."""
    retracted: bool = False
    """Whether an operator has withdrawn it. All its rows are then `UNSEEN` for good."""
    closed: bool = False
    """Whether it is settled what will be learnt from it."""
    reward: bytes | None = None
    """What was reported, as floats. A part that was not is NaN, and a whole row may be `UNSEEN`."""
    late: bool = False
    """Whether that came after its window, so that the default counts in its place."""

    def answered(self, reward: bytes, late: bool, closed: bool) -> "Record":
        """Return the record with its reward. `_replace` would slow a batch by a twentieth."""
        return tuple.__new__(Record, (*self[:-3], closed, reward, late))

    def withdrawn(self, width: int) -> "Record":
        """Return the record as retracted, given the number of words in a row's reward."""
        nothing = _UNSEEN_WORD * width * self.size
        return self._replace(retracted=True, closed=True, reward=nothing, late=False)

    def slots(self) -> list[int]:
        """Return the arms that it played."""
        words = np.frombuffer(self.rows, np.int64)
        slots: list[int] = words[:: len(words) // self.size].tolist() if self.rows else []
        return slots

    @property
    def is_empty(self) -> bool:
        """Whether a solver chose no arm. A file of format 1 may lack a size, and then its step."""
        return self.size == 0 and self.step > 0

    def counted(self) -> Sequence[int]:
        """Return the positions whose rows count: all, but for those reported as not seen."""
        if self.late or not self.reward or _UNSEEN_WORD not in self.reward:
            return range(self.size)
        first = np.frombuffer(self.reward).reshape(self.size, -1)[:, 0]
        positions: list[int] = np.flatnonzero(first != UNSEEN).tolist()
        return positions

    def counted_slots(self) -> list[int]:
        """Return the arms of the rows that count."""
        slots = self.slots()
        return [slots[position] for position in self.counted()] if slots else []


by_step = operator.attrgetter("step")
_size = operator.attrgetter("size")
_reward = operator.attrgetter("reward")


class Logging(NamedTuple):
    """What is known of how past rows came to be played. Each array follows the user's rows."""

    time: Floats | None = None
    dated: bool = False
    group: Integers | None = None
    """Rows are compared only if they had the same position and the same eligible arms."""
    propensity: Floats | None = None
    tally: HostArray | None = None
    """`[rows, entries]`, as words."""
    in_slates: bool = False


class PastRows(NamedTuple):
    """The rows of one call of `learn`, as the user gave them.

    They are not packed as words, since what their weights and trials teach depends on the policy,
    which a switch may replace.
    """

    id: Name | None
    digest: str
    """With an id, a hash of the rows."""
    step: int
    """How many decisions had been made by then."""
    data: tuple[Rows, Occasions] | None
    """None if there are no rows, or they were not kept."""
    time: Floats | None = None
    """The time of each of the user's rows on the agent's clock, where that is known."""
    logging: Logging = Logging()
    number: int = 0
    """Its place in a database."""


def rows_of(records: Sequence[Record], layout: Layout) -> bytes:
    """Join all the records' rows, in the types that the agent has now."""
    if len(records) == 1:
        return layout.widened(records[0].rows, records[0].kinds)
    runs = itertools.groupby(records, operator.attrgetter("kinds"))
    return b"".join([layout.widened(b"".join([r.rows for r in run]), kinds) for kinds, run in runs])


def batch_of(records: Sequence[Record], layout: Layout, default: bytes | None) -> PackedBatch:
    """Return the rows that count, with the rewards that were reported.

    Any `default` is the reward of a row that had none in time, and fills the parts that one lacks.
    """
    if len(records) == 1 and not default:
        (only,) = records
        plain = only.size == 1 and only.kinds == layout.kinds
        if plain and only.reward and _UNSEEN_WORD not in only.reward:  # as in a plain round
            return PackedBatch.of_row(only.rows, only.reward, only.step)
    if default:
        rewards = [default * r.size if r.reward is None or r.late else r.reward for r in records]
    else:
        rewards = [record.reward or b"" for record in records]
    steps = [record.step for record in records]
    rows = rows_of(records, layout)
    joined = filled(b"".join(rewards), default) if default else b"".join(rewards)
    if are_single(records) and _UNSEEN_WORD not in joined:
        return PackedBatch.of_ones(rows, joined, steps)
    if len(records) == 1 and _UNSEEN_WORD not in joined:  # a round of slates, which is quicker so
        batch = PackedBatch.of_ones(rows, joined, steps * records[0].size)
        return batch._replace(positions=np.arange(batch.size).tobytes())
    owner, position = places_of(records)
    sizes = np.array([record.size for record in records])
    kept = (sizes.cumsum() - sizes)[owner] + position
    batch = PackedBatch.of_ones(
        layout.words(rows)[kept].tobytes(),
        np.frombuffer(joined).reshape(-1, layout.reward.width)[kept].tobytes(),
        np.array(steps)[owner].tolist(),
    )
    return batch._replace(positions=position.tobytes())


def are_single(records: Sequence[Record]) -> bool:
    """Tell whether each decision played one arm."""
    if len(records) == 1:
        return records[0].size == 1
    return set(map(_size, records)) <= {1}


def filled(rewards: bytes, default: bytes) -> bytes:
    """Give the parts of rewards that were never reported their values in one `default`."""
    numbers = np.frombuffer(rewards).reshape(-1, len(default) // WORD)
    return np.where(np.isnan(numbers), np.frombuffer(default), numbers).tobytes()


def times_of(records: Sequence[Record]) -> Floats:
    """Return the time of each row's decision, or NaN."""
    return np.array([record.time for record in records], float)[owners(records)]


def owners(records: Sequence[Record]) -> Integers:
    """Return, for each row that counts, the place of its record."""
    return places_of(records)[0]


def places_of(records: Sequence[Record]) -> tuple[Integers, Integers]:
    """Return, for each row that counts, the place of its record and its position in the slate."""
    each = np.arange(len(records))
    if are_single(records) and _UNSEEN_WORD not in b"".join(filter(None, map(_reward, records))):
        return each, np.zeros(len(records), np.int64)
    counted = [record.counted() for record in records]
    positions = np.fromiter(itertools.chain.from_iterable(counted), np.int64)
    return each.repeat(list(map(len, counted))), positions
