"""A pool of items that retire and are replaced."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.envs.bernoulli import Clicks
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.numerics.gamma import beta_at
from ppl_bandits.rounds import Candidates, Offer, Rows
from ppl_bandits.system.arguments import integer_field, number_field
from ppl_bandits.types import Key


class World(NamedTuple):
    """Each slot's rate, and whether its item has retired since the last update."""

    rates: Array
    retired: Array


class ChangingItems(Clicks[World]):
    """Items with click rates from Beta(4, 4), as in Chapelle and Li's Table 1.

    At each step, with probability `retire_probability`, one item chosen at random retires. Its
    successor takes the slot at the next update. The old item's undelivered rewards are dropped,
    and policies restart the slot from their prior.

    Parameters
    ----------
    num_arms
        The number of items on offer at any time.
    retire_probability
        The chance, at each step, that one of the items retires.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.ChangingItems(retire_probability=0.01).num_arms
    10
    """

    num_arms: int = integer_field("num_arms", 10)
    retire_probability: float = number_field("retire_probability", 1e-3, high=1.0)

    def _rates(self, key: Key) -> Array:
        shape = jnp.full(self.num_arms, 4.0)
        return beta_at(key, jnp.arange(self.num_arms), shape, shape)

    def init(self, key: Key) -> World:
        """Draw the first items."""
        return World(self._rates(key), jnp.zeros(self.num_arms, bool))

    def offer(self, world: World, step: Array, key: Key) -> tuple[World, Offer]:
        """Offer every item, and perhaps mark one as retired."""
        retires, which = random.uniform(key, (2,))
        arms = jnp.arange(self.num_arms)
        marked = (retires < self.retire_probability) & (arms == (which * self.num_arms).astype(int))
        return World(world.rates, world.retired | marked), Candidates(arms)

    def renew(self, world: World, key: Key) -> tuple[World, Array]:
        """Replace the retired items."""
        rates = rarely(
            world.retired.any(),
            lambda: jnp.where(world.retired, self._rates(key), world.rates),
            world.rates,
        )
        return World(rates, jnp.zeros_like(world.retired)), world.retired

    def value(self, world: World, rows: Rows) -> Array:
        """Return each row's rate."""
        return world.rates[rows.arm]
