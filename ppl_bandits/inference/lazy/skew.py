"""Corrects a Gaussian at the mode for the posterior's skew.

A slight skew mostly moves the mean, which a few gradients show. A strong one, as with a handful
of clicks, needs the whole shape, and gets a pool of exact draws in the Gaussian's own units.
For a block of one latent, the pool holds its quantiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.usage import Plan
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, in_batches, rarely, select
from ppl_bandits.numerics.hamiltonian import walk
from ppl_bandits.numerics.newton import transform
from ppl_bandits.types import Key

_MAX_SKEW = 0.08
_MAX_STRETCH = 0.2
_MAX_SHIFT = 0.4
_REACH = 1.5  # in sd, along each latent's own direction
_BURN_IN = 40
_GRID = np.sinh(np.linspace(-4.8, 4.8, 129)) / 2  # in sd: dense near the mode, and out to 30
_FRESH = 0.24  # the sd of the noise in a pooled draw, so that no two are equal
_FEWEST = 128
_SUMMARISES = 250  # draws between updates: an agent's, whose pool also carries its summaries


class Shape(NamedTuple):
    """Standardised draws `[draws, blocks, size]`, and which blocks are to use them."""

    pool: Array
    used: Array

    @classmethod
    def gaussian(cls, plan: Plan, blocks: int, size: int) -> "Shape":
        """Return the shape of a posterior that needs no correction."""
        numbers = 2**22
        fewest = _FEWEST
        most = 4096
        if plan.sequential:  # each update may copy the pool
            numbers = 2**14 if plan.draws >= _SUMMARISES else 0
            fewest = 512 if numbers and blocks * size <= 2**13 else fewest
        count = int(np.clip(numbers // (blocks * size), fewest, most))
        return cls(jnp.zeros((count, blocks, size)), jnp.zeros(blocks, bool))

    def draw(self, gaussian: BlockGaussian, key: Key, scale: Array | float = 1.0) -> Array:
        """Return one vector. Each block picks its own member of the pool."""
        noise = random.normal(key, gaussian.mean.shape)
        count, blocks, size = self.pool.shape
        index = (random.uniform(random.fold_in(key, 1), (blocks,)) * count).astype(int)
        # Many quantiles leave small gaps, and more noise would blur a sharp edge.
        fresh = _FRESH * (_FEWEST / count if size == 1 else 1) ** 0.5
        pooled = (1 - fresh**2) ** 0.5 * self.pool[index, jnp.arange(blocks)] + fresh * noise
        u = jnp.where(self.used[:, None], pooled, noise)
        return gaussian.blocks.join(gaussian.mean + scale * transform(gaussian.root, u))


def corrected(
    log_posterior: Callable[[Array], Array], mode: BlockGaussian, shape: Shape, key: Key
) -> tuple[BlockGaussian, Shape, Array]:
    """Return a Gaussian at the posterior's mean, its shape, and whether sampling that failed."""
    count, size = mode.mean.shape

    def log_density(u: Array) -> Array:
        return log_posterior(
            mode.blocks.join(mode.mean + transform(mode.root, u.reshape(-1, size)))
        )

    def slope(points: Array) -> Array:
        found: Array = in_batches(jax.grad(log_density), points, 128 * count * size)
        return found

    # Blocks do not interact, so each probe serves all of them. The axes have a covariance of I,
    # so their mean gradient is the shift of the mean, to first order.
    own = jnp.moveaxis(mode.root / jnp.linalg.norm(mode.root, axis=-1, keepdims=True), 1, 0)
    axes = jnp.broadcast_to(jnp.eye(size)[:, None], own.shape)
    probes = jnp.concatenate([axes, -axes, _REACH * own, -_REACH * own])
    slopes = slope(probes).reshape(4, *own.shape)
    shift = (slopes[0] + slopes[1]).sum(0) / 2
    ahead, behind = (slopes[2:] * own).sum(-1)
    # A small pool of random draws has errors of its own.
    skew = _MAX_SKEW if size == 1 else max(_MAX_SKEW, 1.5 / len(shape.pool) ** 0.5)
    slight = (
        (jnp.abs(ahead + behind) < 2 * _REACH**2 * skew)
        & (jnp.abs((behind - ahead) / (2 * _REACH) - 1) < _MAX_STRETCH)
        & (jnp.abs((own * shift).sum(-1)) < _MAX_SHIFT)
    ).all(0)

    def sampled() -> tuple[Array, Array, Array, Array]:
        if size == 1:
            u = _quantiles(slope, *shape.pool.shape[:2])
            acceptance = jnp.ones(())
        else:
            start = 0.3 * random.normal(random.fold_in(key, -1), (count * size,))
            u, acceptance = walk(log_density, start, _BURN_IN, len(shape.pool), key)
        u = u.reshape(shape.pool.shape)
        pool = (u - u.mean(0)) / u.std(0)
        return u.mean(0), u.std(0), pool, all_finite(pool) & (acceptance > 0.3)

    unchanged = shift, jnp.ones_like(shift), shape.pool, jnp.array(True)
    mean, sd, pool, good = rarely(~slight.all(), sampled, unchanged)
    used = ~slight & good
    mean = jnp.where(slight[:, None], shift, jnp.where(used[:, None], mean, 0.0))
    root = mode.root * jnp.where(used[:, None], sd, 1.0)[:, None]
    moved = BlockGaussian(mode.mean + transform(mode.root, mean), root, mode.blocks)
    return moved, Shape(select(good, pool, shape.pool), used), ~good


def _quantiles(slope: Callable[[Array], Array], count: int, blocks: int) -> Array:
    """Return evenly spaced quantiles `[count, blocks]` of independent, log-concave latents.

    The density is that of all of them, so each one's own is found by integrating its gradient.
    """
    widths = jnp.diff(_GRID)[:, None]
    middle = len(_GRID) // 2
    slopes = slope(jnp.broadcast_to(_GRID[:, None], (len(_GRID), blocks)))
    rises = widths * (slopes[1:] + slopes[:-1]) / 2
    # Sums run outwards from the mode, since the far ends may overflow.
    below = -jax.lax.cumsum(rises[:middle], reverse=True)
    above = jnp.cumsum(rises[middle:], 0)
    density = jnp.nan_to_num(jnp.exp(jnp.concatenate([below, jnp.zeros((1, blocks)), above])))
    mass = jnp.pad(jnp.cumsum(widths * (density[1:] + density[:-1]), 0), ((1, 0), (0, 0)))
    levels = (np.arange(count) + 0.5) / count
    return jax.vmap(lambda own: jnp.interp(levels, own / own[-1], _GRID), 1, 1)(mass)
