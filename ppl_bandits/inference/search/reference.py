"""A wide distribution over the prior's range, from which a search starts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.nuts.gibbs import Lattice

_WIDER = 1.5  # than the prior
_REACH = 12.0  # in its own scales. Further out, many densities are only rounding


class Reference(NamedTuple):
    """Independent Student t with 2 degrees of freedom, drawn only between `low` and `high`.

    Its heavy tails reach a mode that the data have pulled far from the prior. It needs no draws of
    the prior, so it also serves one that is improper or has a `factor`.
    """

    centre: Array
    scale: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, centre: Array, spread: Array, lattice: Lattice) -> "Reference":
        """Return the reference for a prior with this rough centre and spread."""
        scale = _WIDER * spread
        low = jnp.maximum(centre - _REACH * scale, np.nan_to_num(lattice.low - 0.5, nan=-np.inf))
        high = jnp.minimum(centre + _REACH * scale, np.nan_to_num(lattice.high + 0.5, nan=np.inf))
        return cls(centre, scale, low, high)

    def _share_below(self, x: Array) -> Array:
        t = (x - self.centre) / self.scale
        return 0.5 + t / (2 * jnp.sqrt(2 + t**2))

    def drawn(self, uniforms: Array) -> Array:
        """Turn uniforms `[..., dim]` into a draw."""
        lowest = self._share_below(self.low)
        share = lowest + uniforms * (self._share_below(self.high) - lowest)
        return self.centre + self.scale * (2 * share - 1) / jnp.sqrt(2 * share * (1 - share))

    def density_of_draws(self, x: Array) -> Array:
        """Return the density of `drawn`, for each coordinate."""
        mass = self._share_below(self.high) - self._share_below(self.low)
        squares = 2 + ((x - self.centre) / self.scale) ** 2
        inside = (x >= self.low) & (x <= self.high)
        return inside / (squares * jnp.sqrt(squares) * self.scale * mass)

    def log_density(self, x: Array) -> Array:
        """Return the log density without the bounds, up to a constant, so particles can leave."""
        return -1.5 * jnp.log(2 + ((x - self.centre) / self.scale) ** 2).sum(-1)

    def gradient(self, x: Array) -> Array:
        """Return the gradient of `log_density`."""
        t = (x - self.centre) / self.scale
        return -3 * t / (2 + t**2) / self.scale
