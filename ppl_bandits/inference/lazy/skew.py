"""Corrects a Gaussian at the mode for the posterior's skew.

A slight skew mostly moves the mean, which a few gradients show. A strong one, as with a handful
of clicks, needs the whole shape, and gets a pool of exact draws in the Gaussian's own units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.plan import Plan
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, in_batches, rarely, select
from ppl_bandits.numerics.hamiltonian import walk
from ppl_bandits.numerics.newton import transform

_MAX_SKEW, _MAX_STRETCH, _MAX_SHIFT = 0.08, 0.2, 0.4
_REACH = 1.5  # in sd, along each latent's own direction
_BURN_IN = 40
_KEPT = 0.97  # of a pooled draw; the rest is fresh noise, so that no two draws are equal
_SUMMARISES = 250  # draws between updates: an agent's, whose pool also carries its summaries


class Shape(NamedTuple):
    """Standardised draws `[draws, blocks, size]`, and which blocks are to use them."""

    pool: Array
    used: Array

    @classmethod
    def gaussian(cls, plan: Plan, blocks: int, size: int) -> "Shape":
        """Return the shape of a posterior that needs no correction."""
        numbers, fewest, most = 2**22, 128, 4096
        if plan.sequential:  # each update may copy the pool
            numbers = 2**14 if plan.draws >= _SUMMARISES else 0
            fewest = 512 if numbers and blocks * size <= 2**13 else fewest
        count = int(np.clip(numbers // (blocks * size), fewest, most))
        return cls(jnp.zeros((count, blocks, size)), jnp.zeros(blocks, bool))

    def draw(self, gaussian: BlockGaussian, key: Array, scale: Array | float = 1.0) -> Array:
        """Return one vector. Each block picks its own member of the pool."""
        noise, (count, blocks, _) = random.normal(key, gaussian.mean.shape), self.pool.shape
        index = (random.uniform(random.fold_in(key, 1), (blocks,)) * count).astype(int)
        pooled = _KEPT * self.pool[index, jnp.arange(blocks)] + (1 - _KEPT**2) ** 0.5 * noise
        u = jnp.where(self.used[:, None], pooled, noise)
        return gaussian.blocks.join(gaussian.mean + scale * transform(gaussian.root, u))


def corrected(
    log_posterior: Callable[[Array], Array], mode: BlockGaussian, shape: Shape, key: Array
) -> tuple[BlockGaussian, Shape, Array]:
    """Return a Gaussian at the posterior's mean, its shape, and whether sampling that failed."""
    count, size = mode.mean.shape

    def log_density(u: Array) -> Array:
        return log_posterior(
            mode.blocks.join(mode.mean + transform(mode.root, u.reshape(-1, size)))
        )

    # Blocks do not interact, so each probe serves all of them. The axes have a covariance of I,
    # so their mean gradient is the shift of the mean, to first order.
    own = jnp.moveaxis(mode.root / jnp.linalg.norm(mode.root, axis=-1, keepdims=True), 1, 0)
    axes = jnp.broadcast_to(jnp.eye(size)[:, None], own.shape)
    probes = jnp.concatenate([axes, -axes, _REACH * own, -_REACH * own])
    slopes = in_batches(jax.grad(log_density), probes, 128 * count * size).reshape(4, *own.shape)
    shift = (slopes[0] + slopes[1]).sum(0) / 2
    ahead, behind = (slopes[2:] * own).sum(-1)
    skew = max(_MAX_SKEW, 1.5 / len(shape.pool) ** 0.5)  # a small pool has errors of its own
    slight = (
        (jnp.abs(ahead + behind) < 2 * _REACH**2 * skew)
        & (jnp.abs((behind - ahead) / (2 * _REACH) - 1) < _MAX_STRETCH)
        & (jnp.abs((own * shift).sum(-1)) < _MAX_SHIFT)
    ).all(0)

    def sampled() -> tuple[Array, Array, Array, Array]:
        start = 0.3 * random.normal(random.fold_in(key, -1), (count * size,))
        points, acceptance = walk(log_density, start, _BURN_IN, len(shape.pool), key)
        u = points.reshape(shape.pool.shape)
        pool = (u - u.mean(0)) / u.std(0)
        return u.mean(0), u.std(0), pool, all_finite(pool) & (acceptance > 0.3)

    unchanged = shift, jnp.ones_like(shift), shape.pool, jnp.array(True)
    mean, sd, pool, good = rarely(~slight.all(), sampled, unchanged)
    used = ~slight & good
    mean = jnp.where(slight[:, None], shift, jnp.where(used[:, None], mean, 0.0))
    root = mode.root * jnp.where(used[:, None], sd, 1.0)[:, None]
    moved = BlockGaussian(mode.mean + transform(mode.root, mean), root, mode.blocks)
    return moved, Shape(select(good, pool, shape.pool), used), ~good
