"""What the lazy methods for a reduced part share: evidence, and a refit to all of it."""

import abc
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeVar

from ppl_bandits.inference.lazy.evidence import Evidence, check_carried
from ppl_bandits.inference.refits import LazyInference, Schedule
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.rounds import Batch, Problem, Problems
from ppl_bandits.types import Key


class _HoldsEvidence(Protocol):
    """A named tuple with the evidence and its schedule."""

    @property
    def evidence(self) -> Evidence: ...

    @property
    def schedule(self) -> Schedule: ...

    @property
    def _replace(self) -> Callable[..., Self]: ...


_Scheduled = TypeVar("_Scheduled", bound=_HoldsEvidence, default=Any)


class Refitting(LazyInference[_Scheduled]):
    """A lazy method for one reduced part. Its state has the fields `evidence` and `schedule`."""

    @property
    @abc.abstractmethod
    def problems(self) -> tuple[Problem, ...]:
        """All that a refit can report."""

    @abc.abstractmethod
    def refit(self, model: Model, state: _Scheduled, key: Key) -> tuple[_Scheduled, Problems]:
        """Fit the evidence. The caller sees to the schedule."""

    def refit_if_due(
        self, model: Model, state: _Scheduled, key: Key
    ) -> tuple[_Scheduled, Problems]:
        """Fit all that has been absorbed, or skip the work."""

        def refit() -> _Scheduled:
            new, report = self.refit(model, state, key)
            return new._replace(
                evidence=None, schedule=state.schedule.refitted(report, self.problems)
            )

        # The evidence stays out of the branches, which would copy it.
        new = rarely(state.schedule.due, refit, state._replace(evidence=None))
        return new._replace(evidence=state.evidence), new.schedule.report(self.problems)

    def carried(
        self, model: Model, plan: Plan, old: Model, state: _Scheduled, key: Key
    ) -> tuple[_Scheduled, Problems]:
        """Start afresh from the old evidence."""
        fresh = self.init(model, plan, key)
        evidence = state.evidence.carried(old, model, fresh.evidence)
        return fresh._replace(
            evidence=evidence, schedule=fresh.schedule._replace(held=state.schedule.held)
        ), {}

    def forget(
        self, model: Model, plan: Plan, state: _Scheduled, arms: Array, key: Key
    ) -> _Scheduled:
        """Drop the arms' rows, and call for a refit."""
        schedule = state.schedule._replace(due=jnp.array(True), fitted=jnp.zeros(()))
        return state._replace(evidence=state.evidence.without(model, arms), schedule=schedule)

    def _check_growth(self, model: Model, old: Model, state: _Scheduled, example: Batch) -> None:
        check_carried(old, model, example)
