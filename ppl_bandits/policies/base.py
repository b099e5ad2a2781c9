"""The interface that every policy implements."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.rounds import Batch, Choice, LevelCounts, Offer, Problems
from ppl_bandits.types import Key, StateT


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
    source
        Where the examples came from, for error messages.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> class Counting(pb.Policy):
    ...     def init(self, task, key):
    ...         return [0.0] * task.num_arms
    """

    examples: Batch
    num_arms: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)
    update_every: int = eqx.field(static=True)
    source: str = eqx.field(static=True, default="the environment")
    _level_counts: LevelCounts = eqx.field(static=True, default=())
    _fades: bool = eqx.field(static=True, default=False)
    """Whether rows lose weight by a clock that the caller keeps."""
    _withheld: tuple[str, ...] = eqx.field(static=True, default=())
    """The conjugate pairs that a saved agent's plan was made without."""


class Feedback(NamedTuple):
    """The rewards that arrived since the last update.

    Attributes
    ----------
    batch
        The rows, with their rewards and weights.
    decided
        For each row, the step (from 1) of the decision that it came from.
    now
        The number of decisions made so far.
    replaced
        In a world that replaces arms, booleans `[num_arms]` that mark the arms to forget. The batch
        holds none of their rows. In any other world it is None.

    Examples
    --------
    >>> def update(self, wins, feedback, key):
    ...     rows, reward, weight = feedback.batch
    ...     return wins.at[rows.arm].add(weight * reward), {}
    """

    batch: Batch
    decided: Array
    now: Array
    replaced: Array | None = None


class Policy(eqx.Module, Generic[StateT]):
    """A way to choose arms: an immutable description with pure functions over its state.

    A subclass gives `choose`, and also `init` and `update` if it learns. All the methods but
    `prepare` and `grown` run under `jit` and `vmap`, in float64. For a type checker, a subclass may
    name the type of its state, as in `pb.Policy[jax.Array]`.

    Examples
    --------
    >>> import jax.numpy as jnp, ppl_bandits as pb
    >>> class MostWins(pb.Policy):
    ...     def init(self, task, key):
    ...         return jnp.zeros(task.num_arms)
    ...
    ...     def update(self, state, feedback, key):
    ...         rows, reward, weight = feedback.batch
    ...         return state.at[rows.arm].add(weight * (2 * reward - 1)), {}
    ...
    ...     def choose(self, state, offer, step, key):
    ...         return offer.maximise(lambda rows: state[rows.arm], key)
    >>> policy = MostWins()
    """

    def prepare(self, task: Task) -> "Policy":
        """Return the policy to run on `task`, or raise `ValueError` to refuse it.

        Parameters
        ----------
        task
            What is known in advance about where the policy will play.

        Returns
        -------
        Policy
            This policy, or another that plays in its place.
        """
        return self

    def init(self, task: Task, key: Key) -> StateT:
        """Return the state before any update, a pytree of arrays.

        Parameters
        ----------
        task
            What is known in advance about where the policy will play.
        key
            A JAX random key.

        Returns
        -------
        state
            The first state, whose shapes all later ones keep. By default it is None.
        """
        return cast(StateT, None)  # a policy that learns nothing has no state

    def update(self, state: StateT, feedback: Feedback, key: Key) -> tuple[StateT, Problems]:
        """Learn from `feedback`. An update with only padding comes before the first choice.

        Parameters
        ----------
        state
            What the policy has learnt so far.
        feedback
            The rewards that arrived since the last update.
        key
            A JAX random key.

        Returns
        -------
        state
            The next state.
        problems
            A dict that maps each `Problem` that was looked for to whether it occurred.
        """
        return state, {}

    @abc.abstractmethod
    def choose(self, state: StateT, offer: Offer, step: Array, key: Key) -> Choice:
        """Make decision number `step` (from 1), usually by `offer.maximise(score, key)`.

        Parameters
        ----------
        state
            What the policy has learnt.
        offer
            What this round lets the policy choose from.
        step
            The number of this decision, from 1.
        key
            A JAX random key.

        Returns
        -------
        Choice
            The rows to play.
        """

    def random_share(self, state: StateT) -> Array | float:
        """Return the share of decisions made uniformly at random; `exploit` makes the rest.

        A propensity counts this share exactly, and tallies the rest.

        Parameters
        ----------
        state
            What the policy has learnt.

        Returns
        -------
        float
            A share from 0 to 1. By default it is 0.
        """
        return 0.0

    def exploit(self, state: StateT, offer: Offer, step: Array, key: Key) -> Choice:
        """Make a decision that is not among the `random_share`.

        Parameters
        ----------
        state
            What the policy has learnt.
        offer
            What this round lets the policy choose from.
        step
            The number of this decision, from 1.
        key
            A JAX random key.

        Returns
        -------
        Choice
            The rows to play. By default they come from `choose`.
        """
        return self.choose(state, offer, step, key)

    def grown(self, task: Task, old: "Policy", state: StateT, key: Key) -> tuple[StateT, Problems]:
        """Carry a state over to a task with more arms. This does not run under `jit`.

        By default each old array becomes the first corner of the new one.

        Parameters
        ----------
        task
            The new task, for which this policy was prepared.
        old
            The policy as it was prepared for fewer arms.
        state
            The state of `old`.
        key
            A JAX random key.

        Returns
        -------
        state
            The state for the new task.
        problems
            As for `update`.
        """

        def embed(new: Array, known: Array) -> Array:
            return (
                known
                if jnp.shape(new) == jnp.shape(known)
                else new.at[tuple(map(slice, known.shape))].set(known)
            )

        return jax.tree.map(embed, self.init(task, key), state), {}

    @property
    def _decision_loop(self) -> Callable[..., Any]:
        """The loop to make the decisions between two updates in."""
        return jax.lax.fori_loop

    def input_errors(self, data: Offer | Batch) -> dict[str, Array]:
        """Check that the policy can take an offer or a batch.

        Parameters
        ----------
        data
            The offer or the batch.

        Returns
        -------
        dict
            Each error message, with a boolean that is true if it applies.
        """
        return {}


def check_policy(policy: object) -> None:
    """Raise unless `policy` is a policy."""
    if not isinstance(policy, Policy):
        raise ValueError(
            f"policy must be one such as pb.Thompson(model) or pb.UCB(), but got {policy!r}."
        )


def named_policies(policies: object) -> dict[str, Policy]:
    """Return policies by name, given so or as a single one."""
    named = {type(policies).__name__: policies} if isinstance(policies, Policy) else policies
    if not isinstance(named, Mapping) or not named:
        raise ValueError(
            f"policies must be a dict such as {{'ts': pb.Thompson(model)}}, but got {policies!r}."
        )
    for name, policy in named.items():
        if not isinstance(name, str) or not isinstance(policy, Policy):
            raise ValueError(
                f"policies must map names to policies, but maps {name!r} to {policy!r}. Use a "
                "string, and a policy such as pb.Thompson(model) or pb.UCB()."
            )
    return dict(named)
