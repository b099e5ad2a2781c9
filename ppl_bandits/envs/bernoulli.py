"""Arms with fixed chances of success."""

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.envs.base import Environment, WorldT
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.labels import in_numbered_order
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Key, Numbers


def coin_flips(key: Key, chance: Array) -> Array:
    """Return 1 with each `chance`, and else 0."""
    return (random.uniform(key, chance.shape) < chance).astype(int)


class Clicks(Environment[WorldT]):
    """A world whose rewards are 0 or 1, with a row's value as its chance of a 1."""

    def reward(self, world: WorldT, rows: Rows, key: Key) -> Array:
        """Flip a coin for each row."""
        return coin_flips(key, self.value(world, rows))


class Bernoulli(Clicks[None]):
    """Arm k pays 1 with probability `rates[k]`, and else 0.

    Parameters
    ----------
    rates
        The probability of success of each arm, from 0 to 1.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Bernoulli([0.04, 0.05, 0.07]).num_arms
    3
    """

    rates: Numbers
    num_arms: int

    def __init__(self, rates: npt.ArrayLike) -> None:
        self.rates = as_array("rates", in_numbered_order("rates", rates)).astype(float)
        if (
            self.rates.ndim != 1
            or not self.rates.size
            or np.any((self.rates < 0) | (self.rates > 1))
        ):
            raise ValueError(
                f"rates must list a probability from 0 to 1 for each arm, but got {rates!r}."
            )
        self.num_arms = len(self.rates)

    def value(self, world: None, rows: Rows) -> Array:
        """Return each row's rate."""
        return jnp.asarray(self.rates[rows.arm])
