"""Corrects a Gaussian at the mode for the posterior's skew.

A slight skew mostly moves the mean, which a few gradients show. A strong one, as with a handful
of clicks, needs the whole shape, and gets a pool of exact draws in the Gaussian's own units.
For a block of one latent, the pool holds its quantiles.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.usage import AGENT_DRAWS, Plan
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, in_batches, rarely, select, unchunked
from ppl_bandits.numerics.hamiltonian import walk
from ppl_bandits.numerics.newton import project, transform
from ppl_bandits.types import Key, Numbers

_MAX_SKEW = 0.08
_MAX_STRETCH = 0.2
_MAX_SHIFT = 0.4
_REACH = 1.5  # in sd, along each latent's own direction
_BURN_IN = 40
_GRID = np.sinh(np.linspace(-4.8, 4.8, 129)) / 2  # in sd: dense near the mode, and out to 30
_FRESH = 0.24  # the sd of the noise in a pooled draw, so that no two are equal
_FEWEST = 128
_SHORTEST_CHAIN = 64
_MOST_CHAINS = 8
_HUGE = 1000  # latents in a block
_ROW_DRAWS = 2**26  # rows times draws
_LOOKUP = 8  # members in a product of matrices that take as long as one that is looked up


class Shape(NamedTuple):
    """Standardised draws `[draws, blocks, size]`, and which blocks are to use them."""

    pool: Array
    used: Array

    @classmethod
    def gaussian(cls, plan: Plan, blocks: int, size: int, *, keeps_rows: bool) -> "Shape":
        """Return the shape of a posterior that needs no correction."""
        numbers = 2**22
        fewest = _FEWEST
        most = 4096
        if plan.sequential:  # each update may copy the pool
            numbers = 2**14 if plan.draws >= AGENT_DRAWS else 0
            fewest = 512 if numbers and blocks * size <= 2**13 else fewest
        elif size > _HUGE:  # each draw takes a dozen passes over the root
            most = 512
        elif size > 1 and keeps_rows:  # and a few over the rows
            most = int(np.clip(_ROW_DRAWS // plan.capacity, 512, most))
        count = int(np.clip(numbers // (blocks * size), fewest, most))
        return cls(jnp.zeros((count, blocks, size)), jnp.zeros(blocks, bool))

    def on(self, gaussian: BlockGaussian) -> "Shaped":
        """Return the posterior with this shape, and with a Gaussian's place and spread."""
        return Shaped(gaussian.mean, gaussian.root, gaussian.blocks, self)


class Shaped(BlockGaussian):
    """Blocks whose noise is mostly a member of the pool. Each block picks its own."""

    shape: Shape

    def _mixed(
        self, key: Key, block: Numbers | int, noise: Array, of_member: Callable[[Array], Array]
    ) -> Array:
        """Mix fresh noise with what `of_member` reads of the member that each block picks."""
        count, _, size = self.shape.pool.shape

        def pooled() -> Array:
            uniform = random.as_uniform(random.bits_at(random.fold_in(key, 1), block))
            return of_member((uniform * count).astype(int))

        # The branch also keeps the lookup from fusing with the rest, which then vectorises.
        member = jax.lax.cond(self.shape.used.any(), pooled, lambda: jnp.zeros_like(noise))
        # Many quantiles leave small gaps, and more noise would blur a sharp edge.
        fresh = _FRESH * (_FEWEST / count if size == 1 else 1) ** 0.5
        mixed = (1 - fresh**2) ** 0.5 * member + fresh * noise
        return jnp.where(self.shape.used[block], mixed.T, noise.T).T

    def _noise(self, key: Key) -> Array:
        blocks = jnp.arange(self.blocks.count)
        return self._mixed(key, blocks, super()._noise(key), lambda i: self.shape.pool[i, blocks])

    def _noise_of(self, key: Key, block: Numbers | int) -> Array:
        noise = super()._noise_of(key, block)
        return self._mixed(key, block, noise, lambda i: self.shape.pool[i, block])

    def _noise_along(self, key: Key, block: Numbers, direction: Array) -> Array:
        along = functools.partial(_members_along, self.shape.pool, block, direction)
        return self._mixed(key, block, super()._noise_along(key, block, direction), along)


def _one_by_one(pool: Array, block: Array, direction: Array, member: Array) -> Array:
    """Return, for each row, a member of its block's pool along its direction."""
    return (pool[member, block] * direction).sum(-1)


_members_along = jax.custom_batching.custom_vmap(_one_by_one)


@_members_along.def_vmap
def _(count: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    pool, block, direction, member = arguments
    if any(batched[:-1]) or count * _LOOKUP < len(pool):
        axes = [0 if mapped else None for mapped in batched]
        return jax.vmap(_one_by_one, axes)(*arguments), True
    # Many draws for one round, as for a propensity, share the product of the whole pool.
    table = jnp.einsum("mrs,rs->rm", pool[:, block], direction)
    return table[jnp.arange(len(block)), member], True


def corrected(
    log_posterior: Callable[[Array], Array],
    mode: BlockGaussian,
    shape: Shape,
    key: Key,
    *,
    numbers: int,
    heavy: bool,
) -> tuple[BlockGaussian, Shape, Array]:
    """Return a Gaussian at the posterior's mean, its shape, and whether sampling that failed.

    One gradient computes about so many `numbers`. Where it is `heavy`, several chains share each
    pass over the rows and the roots.
    """
    count, size = mode.mean.shape

    def of_offset(offset: Array) -> Array:
        return log_posterior(mode.blocks.join(mode.mean + offset))

    def log_density(u: Array) -> Array:
        return of_offset(transform(mode.root, u.reshape(-1, size)))

    # Blocks do not interact, so each probe serves all of them. The axes have a covariance of I,
    # so their mean gradient is the shift of the mean, to first order. The probes are offsets of
    # the latents themselves, which spares each of them two products with the root.
    own = mode.root / jnp.linalg.norm(mode.root, axis=-1, keepdims=True)
    reaches = jnp.moveaxis(own @ mode.root.mT, 1, 0)

    def probed(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        axis, reach = pair
        probes = jnp.stack([axis, -axis, _REACH * reach, -_REACH * reach])
        slopes = jax.vmap(jax.grad(of_offset))(probes)
        return slopes[0] + slopes[1], (slopes[2:] * reach).sum(-1)

    pulls, steepness = in_batches(probed, (jnp.moveaxis(mode.root, 2, 0), reaches), numbers)
    shift = project(pulls.sum(0) / 2, mode.root)
    ahead = steepness[:, 0]
    behind = steepness[:, 1]
    # A small pool of random draws has errors of its own.
    skew = _MAX_SKEW if size == 1 else max(_MAX_SKEW, 1.5 / len(shape.pool) ** 0.5)
    slight = (
        (jnp.abs(ahead + behind) < 2 * _REACH**2 * skew)
        & (jnp.abs((behind - ahead) / (2 * _REACH) - 1) < _MAX_STRETCH)
        & (jnp.abs(transform(own, shift).T) < _MAX_SHIFT)
    ).all(0)

    def slope(points: Array) -> Array:
        found: Array = in_batches(jax.grad(log_density), points, numbers)
        return found

    def chain(key: Key, moves: int) -> tuple[Array, Array]:
        start = 0.3 * random.normal(random.fold_in(key, -1), (count * size,))
        return walk(log_density, start, _BURN_IN, moves, key)

    def sampled() -> tuple[Array, Array, Array, Array]:
        if size == 1:
            u = _quantiles(slope, *shape.pool.shape[:2])
            acceptance = jnp.ones(())
        elif heavy:
            chains = min(len(shape.pool) // _SHORTEST_CHAIN, _MOST_CHAINS)
            moves = -(-len(shape.pool) // chains)
            u, each = jax.vmap(lambda key: chain(key, moves))(random.key_array(key, chains))
            u = unchunked(u)[: len(shape.pool)]
            acceptance = each.min()
        else:
            u, acceptance = chain(key, len(shape.pool))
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
