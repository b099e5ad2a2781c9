"""The interface that every environment implements."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.types import Key
from ppl_bandits.rounds import Batch, Candidates, Choice, LevelCounts, Offer, Rows


class Environment(eqx.Module):
    """A world to play in: an immutable description with pure functions over its state.

    A subclass gives `num_arms`, `value` and `reward`, and overrides the rest as needed. The
    methods are traced by JAX in float64. `world` is a pytree of arrays of fixed shapes, which
    policies never see.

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

    def init(self, key: Key) -> Any:
        """Draw the hidden state of one run's world."""
        return None

    def offer(self, world: Any, step: Array, key: Key) -> tuple[Any, Offer]:
        """Start round `step` (from 1): return the world and what can be chosen."""
        return world, Candidates(jnp.arange(self.num_arms))

    @abc.abstractmethod
    def value(self, world: Any, rows: Rows) -> Array:
        """Return the true expected reward `[rows]` of rows in the current round."""

    @abc.abstractmethod
    def reward(self, world: Any, rows: Rows, key: Key) -> Any:
        """Draw rewards for the rows played: an array `[rows]`, or a dict of them."""

    def renew(self, world: Any, key: Key) -> tuple[Any, Array | None]:
        """Before each update: return the world, and booleans `[num_arms]` for replaced arms.

        Their pending rewards are dropped, and policies forget them. None means never.
        """
        return world, None

    def respond(self, world: Any, offer: Offer, choice: Choice, key: Key) -> tuple[Any, Batch]:
        """End the round: return the world and what the policy will get to see.

        Override it for a world that reacts to choices, or reveals more or less than was played.
        """
        reward = self.reward(world, choice.rows, key)
        return world, Batch(choice.rows, reward, jnp.ones(len(choice.rows.arm)))


def check_environment(env: object) -> Environment:
    """Return `env`, or raise unless it is an environment."""
    if not isinstance(env, Environment):
        raise ValueError(
            f"env must be an environment such as pb.envs.Bernoulli(rates), but got {env!r}."
        )
    return env
