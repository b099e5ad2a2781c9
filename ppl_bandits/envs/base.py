"""The interface that every environment implements."""

import abc
from typing import Any, Generic, cast

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeVar

from ppl_bandits.rounds import Batch, Candidates, Choice, LevelCounts, Offer, Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.types import Columns, Key

WorldT = TypeVar("WorldT", default=Any)
"""The hidden state of an environment."""


class Environment(eqx.Module, Generic[WorldT]):
    """A world to play in: an immutable description with pure functions over its state.

    A subclass gives `num_arms`, `value` and `reward`, and overrides the rest as needed. The
    methods are traced by JAX in float64. `world` is a pytree of arrays of fixed shapes, which
    policies never see.

    For a type checker, name the type of `world` in the base class, as in `pb.Environment[MyWorld]`.

    Attributes
    ----------
    num_arms
        The number of arms, which a subclass declares as a field.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, ppl_bandits as pb
    >>> class Coins(pb.Environment):
    ...     num_arms: int = 2
    ...     def value(self, world, rows):
    ...         return jnp.array([0.4, 0.6])[rows.arm]
    ...     def reward(self, world, rows, key):
    ...         return jax.random.bernoulli(key, self.value(world, rows))
    """

    num_arms: eqx.AbstractVar[int]

    def _level_counts(self) -> LevelCounts:
        """Return the unordered text columns among the contexts and features."""
        return ()

    def _in_slates(self, size: int | None) -> "Environment[WorldT]":
        """Return the world to wrap in slates of this size, which None leaves to a solver."""
        return self

    def _values_slates(self) -> bool | None:
        """Tell whether a row is a whole slate, or return None if only a trace of `value` shows."""
        return None

    def init(self, key: Key) -> WorldT:
        """Draw the hidden state of one run's world.

        Parameters
        ----------
        key
            A JAX random key.

        Returns
        -------
        WorldT
            A pytree of arrays of fixed shapes. By default it is None.
        """
        return cast(WorldT, None)  # a world that has a state overrides this

    def offer(self, world: WorldT, step: Array, key: Key) -> tuple[WorldT, Offer]:
        """Start a round, and say what can be chosen in it.

        Parameters
        ----------
        world
            The hidden state of this run's world.
        step
            The number of the round, counted from 1.
        key
            A JAX random key.

        Returns
        -------
        world : WorldT
            The hidden state for the rest of the round.
        offer : Offer
            What can be chosen. By default it is every arm, with no context or features.
        """
        return world, Candidates(jnp.arange(self.num_arms))

    @abc.abstractmethod
    def value(self, world: WorldT, rows: Rows) -> Array:
        """Return the true expected reward of rows in the current round.

        Parameters
        ----------
        world
            The hidden state of this run's world.
        rows
            The rows to value, which need not have been played. Their `position` is 0 for a single
            arm. If this method reads their `slate`, `envs.Slates` gives it whole slates.

        Returns
        -------
        jax.Array
            One number for each row.
        """

    @abc.abstractmethod
    def reward(self, world: WorldT, rows: Rows, key: Key) -> Columns:
        """Draw rewards for the rows played.

        Parameters
        ----------
        world
            The hidden state of this run's world.
        rows
            The rows played.
        key
            A JAX random key.

        Returns
        -------
        jax.Array or dict
            An array `[rows]`, or a dict of them.
        """

    def renew(self, world: WorldT, key: Key) -> tuple[WorldT, Array | None]:
        """Replace any arms that are due. This runs before each update.

        Parameters
        ----------
        world
            The hidden state of this run's world.
        key
            A JAX random key.

        Returns
        -------
        world : WorldT
            The new hidden state.
        replaced : jax.Array or None
            Booleans `[num_arms]` for the replaced arms. Their pending rewards are dropped, and
            policies forget them. None, the default, means that no arm is ever replaced.
        """
        return world, None

    def respond(
        self, world: WorldT, offer: Offer, choice: Choice, key: Key
    ) -> tuple[WorldT, Batch]:
        """End the round: return the world and what the policy will get to see.

        Override it for a world that reacts to choices, or reveals more or less than was played.

        Parameters
        ----------
        world
            The hidden state of this run's world.
        offer
            What could be chosen in this round.
        choice
            What the policy chose.
        key
            A JAX random key.

        Returns
        -------
        world : WorldT
            The new hidden state.
        batch : Batch
            What the policy will learn from. By default it is the rows played, with their
            rewards.
        """
        reward = self.reward(world, with_positions(choice.rows), key)
        return world, Batch(choice.rows, reward, jnp.ones(len(choice.rows.arm)))


def with_positions(rows: Rows) -> Rows:
    """Return rows as an environment gets them, with the position of a single arm spelt out."""
    return rows._replace(position=positions_of(rows))


def check_environment(env: object) -> Environment:
    """Return `env`, or raise unless it is an environment."""
    if not isinstance(env, Environment):
        raise ValueError(
            f"env must be an environment such as pb.envs.Bernoulli(rates), but got {env!r}."
        )
    return env
