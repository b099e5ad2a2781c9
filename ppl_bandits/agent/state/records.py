"""What a store keeps of decisions, and of the past rows that `learn` was given."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD, Layout, PackedBatch
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Floats, HostArray, Integers, Name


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
    closed: bool = False
    """Whether it is settled what will be learnt from it."""
    reward: bytes | None = None
    """What was reported, as floats. A part that was not is NaN."""
    late: bool = False
    """Whether that came after its window, so that the default counts in its place."""

    def answered(self, reward: bytes, late: bool, closed: bool) -> "Record":
        """Return the record with its reward. `_replace` would slow a batch by a twentieth."""
        return tuple.__new__(Record, (*self[:-3], closed, reward, late))

    def slots(self) -> list[int]:
        """Return the arms that it played."""
        slots: list[int] = np.frombuffer(self.rows, np.int64).reshape(self.size, -1)[:, 0].tolist()
        return slots


by_step = operator.attrgetter("step")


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
    """Join the records' rows, in the types that the agent has now."""
    if len(records) == 1:
        return layout.widened(records[0].rows, records[0].kinds)
    runs = itertools.groupby(records, operator.attrgetter("kinds"))
    return b"".join([layout.widened(b"".join([r.rows for r in run]), kinds) for kinds, run in runs])


def batch_of(records: Sequence[Record], layout: Layout, default: bytes | None) -> PackedBatch:
    """Return decisions' rows with the rewards that were reported.

    Any `default` is the reward of a row that had none in time, and fills the parts that one lacks.
    """
    if default:
        rewards = [default * r.size if r.reward is None or r.late else r.reward for r in records]
    else:
        rewards = [record.reward or b"" for record in records]
    steps = [record.step for record in records]
    rows = rows_of(records, layout)
    if len(rows) > WORD * layout.row.width * len(records):  # some are slates
        steps = [record.step for record in records for _ in range(record.size)]
    joined = filled(b"".join(rewards), default) if default else b"".join(rewards)
    return PackedBatch.of_ones(rows, joined, steps)


def filled(rewards: bytes, default: bytes) -> bytes:
    """Give the parts of rewards that were never reported their values in one `default`."""
    numbers = np.frombuffer(rewards).reshape(-1, len(default) // WORD)
    return np.where(np.isnan(numbers), np.frombuffer(default), numbers).tobytes()


def times_of(records: Sequence[Record]) -> Floats:
    """Return the time of each row's decision, or NaN."""
    return np.array([record.time for record in records], float)[owners(records)]


def owners(records: Sequence[Record]) -> Integers:
    """Return, for each row, the position of its record."""
    return np.arange(len(records)).repeat([record.size for record in records])
