"""Gibbs updates of the discrete latents, which come between the transitions of NUTS."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.types import Floats, Integers, Key

_WHOLE = 512  # the most values that are all tried
_WINDOW = 32  # a longer range is tried through a window of so many
_MAX_DOUBLINGS = 10


class Lattice(NamedTuple):
    """The bounds of each coordinate of `z` that is discrete, and NaN for the others."""

    low: Floats
    high: Floats

    @classmethod
    def of(cls, model: Model) -> "Lattice":
        """Return the lattice of a model."""
        bounds = [model.discrete.get(name, (np.nan, np.nan)) for name in model.shapes]
        sizes = [math.prod(shape) for shape in model.free_shapes.values()]
        return cls(*np.repeat(bounds, sizes, 0).T)

    @property
    def continuous(self) -> slice | Integers:
        """The coordinates that NUTS moves."""
        smooth = np.isnan(self.low)
        return slice(None) if smooth.all() else np.flatnonzero(smooth)

    def swept(self, log_density: Callable[[Array], Array], z: Array, key: Key) -> Array:
        """Draw each discrete coordinate in turn, given all the others."""
        sizes = self.high - self.low + 1
        widths = np.where(sizes > _WHOLE, _WINDOW, sizes)
        for width in np.unique(widths[np.isfinite(widths)]).astype(int):
            places = np.flatnonzero(widths == width)
            step = functools.partial(_redrawn, log_density, width, key)
            z, _ = jax.lax.scan(step, z, (places, self.low[places], self.high[places]))
        return z


def _redrawn(
    log_density: Callable[[Array], Array],
    width: int,
    key: Key,
    z: Array,
    coordinate: tuple[Array, Array, Array],
) -> tuple[Array, None]:
    """Draw one coordinate from among all its values, or from an evenly spaced window of them.

    The window's stride and offset are random, so it is equally likely from each of its values.
    """
    place, low, high = coordinate
    key_stride, key_offset, key_pick = random.split(random.fold_in(key, place), 3)
    now = jnp.rint(z[place]).clip(low, high)
    size = high - low + 1
    doublings = jnp.minimum(jnp.ceil(jnp.log2(size / width)), _MAX_DOUBLINGS)
    stride = jnp.rint(2.0 ** jnp.floor(random.uniform(key_stride) ** 2 * (doublings + 1)))
    window = now + stride * (jnp.arange(width) - random.integer(key_offset, width))
    values = jnp.where(size > width, window, low + jnp.arange(width))
    densities = jax.vmap(lambda value: log_density(z.at[place].set(value)))(values)
    possible = (values >= low) & (values <= high) & jnp.isfinite(densities)
    gumbel = -jnp.log(-jnp.log(random.uniform(key_pick, (width,))))
    pick = jnp.where(possible, densities + gumbel, -jnp.inf).argmax()
    return z.at[place].set(jnp.where(possible.any(), values[pick], now)), None
