"""The interface that every policy implements."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
from jax import Array

from ppl_bandits.rounds import Batch, Choice, Offer, Problems


class Task(eqx.Module):
    """What a policy may know in advance about where it will play.

    Attributes
    ----------
    examples
        Rows with rewards, like those that will be met. They come from an unrelated world, and
        serve to fix shapes and to check the policy's assumptions.
    num_arms
        Arms are numbered from 0 to `num_arms - 1`.
    capacity
        The most rows that will ever be learnt.
    update_every
        Decisions between two updates.
    """

    examples: Batch
    num_arms: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)
    update_every: int = eqx.field(static=True)


class Feedback(NamedTuple):
    """The rewards that arrived since the last update.

    `decided` holds, for each row, the step (from 1) of the decision that it came from, and
    `now` the number of decisions made so far.
    """

    batch: Batch
    decided: Array
    now: Array


class Policy(eqx.Module):
    """A way to choose arms: an immutable description with pure functions over its state.

    All but `prepare` run under `jit` and `vmap`, in float64.
    """

    def prepare(self, task: Task) -> "Policy":
        """Return the policy to run on `task`, or raise `ValueError` to refuse it."""
        return self

    def init(self, task: Task, key: Array) -> Any:
        """Return the state before any update, a pytree of arrays."""
        return None

    def update(self, state: Any, feedback: Feedback, key: Array) -> tuple[Any, Problems]:
        """Learn from `feedback`. An update with only padding comes before the first choice."""
        return state, {}

    @abc.abstractmethod
    def choose(self, state: Any, offer: Offer, step: Array, key: Array) -> Choice:
        """Make decision number `step` (from 1), usually by `offer.maximise(score, key)`."""

    def objections(self, data: Offer | Batch) -> dict[str, Array]:
        """Check an offer or a batch: each error message maps to whether it applies."""
        return {}
