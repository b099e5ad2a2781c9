"""An update in two steps: a cheap one for every batch, and a refit when one is due."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import parts_of_type
from ppl_bandits.rounds import Batch, Problem, Problems, joined
from ppl_bandits.tracing.arrays import is_traced
from ppl_bandits.types import Key, StateT

_RETRY = 0.05  # the growth after which a failed refit is tried again


class Schedule(NamedTuple):
    """When to refit, and what the last refit found."""

    due: Array
    fitted: Array
    """The weight of the rows at the last refit."""
    held: Array
    """Their weight now."""
    changed: Array
    """The weight that has arrived or faded since."""
    found: Array
    """Whether each of the method's problems occurred."""

    @classmethod
    def first(cls, problems: Sequence[Problem]) -> "Schedule":
        """Return the schedule of a method that has not fitted yet."""
        zero = jnp.zeros(())
        return cls(jnp.array(True), zero, zero, zero, jnp.zeros(len(problems), bool))

    def advanced(
        self, batch: Batch, fade: Array | None, growth: float, problems: Sequence[Problem]
    ) -> "Schedule":
        """Count a batch. A refit is due once the rows have changed by the share `growth`."""
        new = batch.weight.sum()
        lost = 0.0 if fade is None else (1 - fade) * self.held
        failed = (self.found & jnp.array([problem.failed for problem in problems])).any()
        changed = self.changed + new + lost
        due = self.due | (changed > jnp.where(failed, _RETRY, growth) * self.fitted)
        return Schedule(due, self.fitted, self.held + new - lost, changed, self.found)

    def refitted(self, report: Problems, problems: Sequence[Problem]) -> "Schedule":
        """Start again from a refit's report."""
        found = jnp.array([report.get(problem, False) for problem in problems])
        return Schedule(jnp.array(False), self.held, self.held, jnp.zeros(()), found)

    def report(self, problems: Sequence[Problem]) -> Problems:
        """Return what the last refit found, unless another is about to replace it."""
        return dict(zip(problems, self.found & ~self.due, strict=True))


def refit_due(state: object) -> Array | bool:
    """Tell whether any part of a state is waiting for a refit."""
    flags = [schedule.due for schedule in parts_of_type(state, Schedule)]
    if any(is_traced(flag) for flag in flags):
        return jnp.array(flags).any()
    return any(map(bool, flags))  # which compiles nothing


def refits(state: object) -> bool:
    """Tell whether a state belongs to a method that runs long loops now and then."""
    return bool(histories(state) or parts_of_type(state, Schedule))


class LazyInference(Inference[StateT]):
    """A method whose state holds a `Schedule`.

    One that `defers` leaves each refit to its caller, who then compiles it only once for all
    sizes of batch.
    """

    defers: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def absorb(
        self, model: Model, state: StateT, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[StateT, Problems]:
        """Follow `batch` cheaply, and note whether a refit is due."""

    @abc.abstractmethod
    def refit_if_due(self, model: Model, state: StateT, key: Key) -> tuple[StateT, Problems]:
        """Fit all that has been absorbed, or skip the work."""

    @abc.abstractmethod
    def carried(
        self, model: Model, plan: Plan, old: Model, state: StateT, key: Key
    ) -> tuple[StateT, Problems]:
        """Do the work of `grown`, up to the refit."""

    def update(
        self, model: Model, state: StateT, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[StateT, Problems]:
        """Absorb `batch`, and refit if that is due."""
        key_absorb, key_refit = random.split(key)
        return self._finished(model, *self.absorb(model, state, batch, fade, key_absorb), key_refit)

    def grown(
        self, model: Model, plan: Plan, old: Model, state: StateT, key: Key
    ) -> tuple[StateT, Problems]:
        """Carry what is kept of the rows over to more arms, and refit."""
        key_carry, key_refit = random.split(key)
        return self._finished(model, *self.carried(model, plan, old, state, key_carry), key_refit)

    def _finished(
        self, model: Model, state: StateT, report: Problems, key: Key
    ) -> tuple[StateT, Problems]:
        if self.defers or not parts_of_type(state, Schedule):
            return state, report
        state, more = self.refit_if_due(model, state, key)
        return state, joined(report, more)


def deferring(inference: Inference[StateT]) -> Inference[StateT]:
    """Return a method that leaves its refits to the caller, if it can."""
    if isinstance(inference, LazyInference):
        return dataclasses.replace(inference, defers=True)
    return inference
