"""How an experiment stands, from what its store knows. That takes no model, and no JAX."""

import dataclasses
import datetime as dt

from ppl_bandits.agent.reports import successes
from ppl_bandits.agent.store.overview import Overview
from ppl_bandits.types import Name

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


@dataclasses.dataclass(frozen=True)
class Status:
    """How an experiment stands, as from `Store.status`.

    Attributes
    ----------
    name
        The experiment's name.
    arms
        The arms that can be chosen.
    counts
        For each of them, the column `count` of `Agent.summary`.
    paused
        The arm on which the experiment is paused, or None while it runs.
    decisions, pending
        How many decisions have been made, and how many of them are open.
    rewards, late
        How many decisions have had a reward, and how many of those only after their window.
    unlearnt
        The closed decisions that the shared posterior has not learnt. In a database, about 500 are
        usual where updates are quick, since each worker then makes them for itself.
    time
        The latest `time` that a call gave: a date in UTC or a number. None if there has been none.
    updated
        When the posterior was last shared, or in memory updated, in UTC. None if that is not known.
    problems
        The sentences of `Agent.health`. Those that take the model to find are there only if a
        worker has read its `health` lately. None of them names the store.

    Examples
    --------
    >>> import tempfile, ppl_bandits as pb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pb.Agent(pb.Uniform(), ["red", "green"], store=f"{folder}/shop.db").close()
    ...     status = pb.Store(f"{folder}/shop.db").status("default")
    >>> status.counts, status.ok
    ({'red': 0, 'green': 0}, True)
    """

    name: str
    arms: list[Name]
    counts: dict[Name, float]
    paused: Name | None
    decisions: int
    pending: int
    rewards: int
    late: int
    unlearnt: int
    time: dt.datetime | float | None
    updated: dt.datetime | None
    problems: list[str]

    @property
    def ok(self) -> bool:
        """True if no problem is known."""
        return not self.problems


def as_status(overview: Overview) -> Status:
    """Return what a user is told of an overview."""
    problems = list(overview.problems)
    if successes.are_all_that_come(
        overview.latest, window=overview.window, pending=overview.pending, on_time=overview.on_time
    ):
        problems.append(successes.SENTENCE)
    return Status(
        name=overview.name,
        arms=list(overview.counts),
        counts=overview.counts,
        paused=overview.paused,
        decisions=overview.decisions,
        pending=overview.pending,
        rewards=overview.on_time + overview.late,
        late=overview.late,
        unlearnt=overview.unlearnt,
        time=_as_date(overview.now) if overview.dated else overview.now,
        updated=_as_date(overview.updated),
        problems=list(dict.fromkeys(problems)),
    )


def _as_date(seconds: float | None) -> dt.datetime | None:
    # On Windows, `fromtimestamp` refuses a date before 1970.
    return None if seconds is None else _EPOCH + dt.timedelta(seconds=seconds)
