"""What a store can tell of an experiment without its model, and without loading JAX."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.records import Record
from ppl_bandits.inputs.occasions import tallied
from ppl_bandits.types import HostArray, Name

DOUBT_LASTS = 1000
"""The decisions for which one that was made at random, for want of a value, is a problem."""
_LASTS = 120.0  # seconds for which a verdict outlives the posterior that it was about


class Verdict(NamedTuple):
    """What a worker has found wrong, beyond what the snapshot itself shows."""

    problems: list[str]
    time: float
    about: list[float | None]
    """Numbers that change as the experiment goes on."""

    def problems_at(self, about: list[float | None]) -> list[str]:
        """Return the problems, unless they have lapsed, as those of a worker that has gone do."""
        has_lapsed = about != self.about and time.time() > self.time + _LASTS
        return [] if has_lapsed else self.problems


class Overview(NamedTuple):
    """An experiment at one moment. Times are in seconds, or on the callers' own clock."""

    name: str
    counts: dict[Name, float]
    """For each active arm."""
    paused: Name | None
    decisions: int
    pending: int
    on_time: int
    late: int
    unlearnt: int
    now: float | None
    dated: bool
    updated: float | None
    problems: list[str]
    """Those of the snapshot, and of any verdict that holds."""
    window: float | None
    latest: Callable[[int], list[Record]]
    """Reads so many of the decisions that were learnt last."""


def counts_by_arm(
    slot_of: Mapping[Any, int],
    totals: HostArray,
    recent: PackedBatch,
    closed: Iterable[tuple[list[int], int]],
) -> dict[Name, float]:
    """Count the rows in a snapshot's `totals`, its `recent` ones, and those that wait for it.

    Those are the slots of `closed` decisions, each with how many decisions played them.
    """
    if recent.size:
        played = np.frombuffer(recent.rows, np.int64).reshape(recent.size, -1)[:, 0]
        totals = tallied(totals, played, np.frombuffer(recent.weights))
    counts = totals.tolist()
    for slots, times in closed:
        for slot in slots:
            counts[slot] += times
    return {name: counts[slot] for name, slot in slot_of.items()}
