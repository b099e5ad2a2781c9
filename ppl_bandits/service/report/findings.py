"""Asks an agent for all that the report says, and goes without what it cannot tell."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any

import pandas as pd

import ppl_bandits as pb


@dataclasses.dataclass
class Findings:
    """An agent's answers. Any that it could not give are left empty."""

    arms: list[Hashable] = dataclasses.field(default_factory=list)
    baseline: Hashable = None
    paused: Hashable = None
    dropped: int = 0
    history: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    summary: dict[Hashable, dict[Hashable, float]] = dataclasses.field(default_factory=dict)
    """Each arm's row, with the lift if there is one."""
    refusal: str = ""
    """Why there is no summary."""
    has_model: bool = True
    whole_slates: bool = False
    settled: bool = False
    unhealthy: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The code and the sentence of each problem of the agent's health."""
    misfits: list[str] = dataclasses.field(default_factory=list)
    warned: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The code and the sentence of each warning."""

    def total(self, column: str) -> float:
        """Return the sum of a column of the summary."""
        return sum(row[column] for row in self.summary.values())

    @property
    def has_several_rewards(self) -> bool:
        """Whether a decision's reward holds several numbers."""
        return sum(column.startswith("mean_") for column in self.history.columns) > 1

    @property
    def has_untried(self) -> bool:
        """Whether some arm has had no reward."""
        return any(not row["count"] for row in self.summary.values())

    @property
    def decisions(self) -> float:
        """All the decisions, with open ones, past rows and those of removed arms."""
        return 0 if self.history.empty else float(self.history["decisions"].sum())


def findings_of(agent: pb.Agent, context: object, baseline: object) -> Findings:
    """Read an agent. The only errors are a wrong baseline, and a store that cannot be used."""
    # Some doubts about a comparison are told only as warnings.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pb.InferenceWarning)
        warnings.simplefilter("always", pb.ModelWarning)
        found = _read(agent, context, baseline)
    found.warned = [(getattr(x.message, "code", ""), str(x.message)) for x in caught]
    return found


def _read(agent: pb.Agent, context: object, baseline: object) -> Findings:
    arms: list[Hashable] = list(agent.arms)
    found = Findings(arms=arms, baseline=_baseline_among(arms, baseline))
    found.paused = agent.paused
    found.dropped = agent.dropped
    found.history = agent.history()
    try:
        found.misfits = agent.check().problems
    except ValueError as error:
        _raise_if_unavailable(error)
        found.has_model = False
    _compare(agent, found, context, found.baseline)
    found.unhealthy = [(problem.code, problem.message) for problem in agent.health.found]
    # Other workers may have found more than this process can.
    known = {message for _, message in found.unhealthy}
    found.unhealthy += [("", message) for message in agent.status.problems if message not in known]
    return found


def _baseline_among(arms: list[Hashable], baseline: object) -> Hashable:
    if baseline is None:
        return arms[0]
    for arm in arms:
        if arm == baseline:
            return arm
    raise ValueError(
        f"The baseline {baseline!r} is not an arm of this experiment. Name one such as {arms[0]!r}."
    )


def _compare(agent: pb.Agent, found: Findings, context: Any, baseline: Any) -> None:
    """Add as much as the agent can tell of its arms' values, their lifts and a winner."""
    try:
        table = agent.summary(context, baseline=baseline)
        found.settled = agent.should_stop(context=context)
    except ValueError as error:
        _raise_if_unavailable(error)
        try:
            table = agent.summary(context)
        except ValueError as refusal:
            _raise_if_unavailable(refusal)
            found.refusal = str(refusal)
            return
        # No other model gives values and yet refuses a lift.
        found.whole_slates = found.has_model
    found.summary = dict(zip(table.index, table.to_dict("records"), strict=True))


def _raise_if_unavailable(error: ValueError) -> None:
    """Pass on a refusal that comes from the store, and so says nothing about the model."""
    if isinstance(error, pb.UnavailableError):
        raise error
