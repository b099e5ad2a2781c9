"""The Metropolis proposal for effects that are log-concave, but not Gaussian."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.types import Key


class NewtonMove(NamedTuple):
    """A share of a Newton step with noise, which leaves a standard normal exactly as it is."""

    start: Array
    end: Array
    share: Array
    noise: Array
    lot: Array

    @classmethod
    def proposed(cls, start: Array, gradient: Array, key: Key) -> "NewtonMove":
        """Take whole steps half the time. Short ones get on where the curvature is far off."""
        key_share, key_noise, key_lot = random.split(key, 3)
        share = ((2 * random.uniform(key_share, (*start.shape[:-1], 1))) ** 3).clip(1e-9, 1.0)
        noise = random.normal(key_noise, start.shape)
        end = start + share * gradient + jnp.sqrt(share * (2 - share)) * noise
        return cls(start, end, share, noise, random.uniform(key_lot, start.shape[:-1]))

    def accepted(self, gain: Array, gradient: Array) -> Array:
        """Decide by the gain in log density, and the gradient at the end."""
        back = (self.start - self.end - self.share * gradient) ** 2 / (
            self.share * (2 - self.share)
        )
        return jnp.log(self.lot) < gain + (self.noise**2 - back).sum(-1) / 2
