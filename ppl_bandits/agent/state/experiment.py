"""All that there is to an experiment, as it passes between stores, files and copies."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.types import Floats, Name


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


class LatestSurvey(NamedTuple):
    """What recent decisions under a budget would have cost at each price."""

    step: int
    """How many decisions had been made by then."""
    since: int
    arms: int
    """These two tell the policy and the arms that it was made for."""
    out_of_reach: bool
    limit: float
    opening: float
    """The limit of its period, and the surprises that had been settled when that began."""
    demand: Floats

    def packed(self) -> Floats:
        """Return it as one vector, for a file or a database."""
        return np.hstack(self, dtype=float)

    @classmethod
    def unpacked(cls, vector: Floats) -> "LatestSurvey":
        """Undo `packed`."""
        step, since, arms, out_of_reach = map(int, vector[:4])
        return cls(step, since, arms, bool(out_of_reach), vector[4], vector[5], vector[6:])


class Books(NamedTuple):
    """What decisions under a budget were charged when they were made."""

    period: int = 0
    """How many limits there have been. Each has its own balance."""
    overspent: float = 0.0
    """The sum over the period's decisions of their expected cost less the limit."""
    survey: LatestSurvey | None = None

    def joined(self, other: "Books") -> "Books":
        """Return the books of these decisions and some others, for the latest period of either."""
        if other.period != self.period:
            return other if other.period > self.period else self
        surveys = [survey for survey in (other.survey, self.survey) if survey is not None]
        latest = max(surveys, key=lambda survey: survey.step, default=None)
        return Books(self.period, self.overspent + other.overspent, latest)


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
    books: Books = Books()
    paused: Name | None = None
