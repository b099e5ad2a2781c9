"""All that there is to an experiment, as it passes between stores, files and copies."""

import dataclasses
from typing import NamedTuple

from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.levels import Categories


@dataclasses.dataclass
class Counters:
    """How much has happened in an experiment."""

    decisions: int = 0
    pending: int = 0
    on_time: int = 0
    late: int = 0
    amended: int = 0
    """The rewards that have changed a decision after it had closed."""

    def add(self, more: "Counters") -> None:
        """Count more."""
        self.pending += more.pending
        self.on_time += more.on_time
        self.late += more.late
        self.amended += more.amended
        self.decisions += more.decisions


class Contents(NamedTuple):
    """Everything in a store, by how far a snapshot has come with it."""

    forgotten: list[Record]
    """Learnt decisions that only the log knows. Their ids may have been used again."""
    learnt: list[Record]
    """The other learnt decisions, in the order of their learning."""
    unlearnt: list[Record]
    """The decisions that are open, or closed but not yet learnt."""
    learnt_past: list[PastRows]
    unlearnt_past: list[PastRows]

    @classmethod
    def empty(cls) -> "Contents":
        """Return new lists, with nothing in them."""
        return cls([], [], [], [], [])

    def decisions(self) -> list[Record]:
        """Return the decisions of every stage, in the order of the stages."""
        return [*self.forgotten, *self.learnt, *self.unlearnt]


class Experiment(NamedTuple):
    """All that a new store starts from."""

    settings: Settings
    snapshot: Snapshot
    counters: Counters
    clock: Clock
    contents: Contents
    levels: Categories
    """Those of the open columns."""
