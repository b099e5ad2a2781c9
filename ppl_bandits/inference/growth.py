"""Carries a posterior that keeps no rows over to more arms, or to replaced ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.nesting import carried
from ppl_bandits.modeling.proofs.blocks import Blocks
from ppl_bandits.numerics import newton, random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.numerics.square_root import compress
from ppl_bandits.types import HostArray, Integers


def sources(old: Blocks, new: Blocks) -> Integers:
    """Return, for each cell of the new blocks, its cell among the old ones laid flat, or -1."""
    numbers: Integers = np.arange(old.count * old.size)
    source: Integers = np.full(new.count * new.size, -1)
    source[carried(old.shapes, new.shapes)] = old.join(numbers)
    return np.asarray(new.split(source))


def moved(matrices: Array, source: HostArray) -> Array:
    """Rearrange a matrix for each block by `sources`; new rows and columns are 0."""
    block, place = np.divmod(source, matrices.shape[-1])
    kept = (source[..., None] >= 0) & (block[..., None] == block[..., None, :])
    return jnp.where(kept, matrices[block[..., None], place[..., None], place[..., None, :]], 0.0)


def widened_gaussian(
    old: BlockGaussian,
    guess: BlockGaussian,
    old_prior: Callable[[Array], Array],
    new_prior: Callable[[Array], Array],
) -> tuple[BlockGaussian, Array]:
    """Swap the old log prior for the new in a posterior, and tell whether that succeeded.

    `guess` is roughly the new prior. The result is exact for Gaussian priors, so a new arm
    inherits whatever its prior ties it to.
    """
    blocks = guess.blocks
    source = sources(old.blocks, blocks)
    kept = carried(old.blocks.shapes, blocks.shapes)
    mean = jnp.where(source < 0, guess.mean, old.mean.ravel()[source])
    spread = jnp.linalg.norm(guess.root, axis=-1) * (source < 0)
    root = moved(old.root, source) + jax.vmap(jnp.diag)(spread)

    def loss(u: Array) -> Array:
        z = blocks.join(mean + newton.transform(root, u))
        return (u**2 * (source >= 0)).sum() / 2 - new_prior(z) + old_prior(z[kept])

    def refitted() -> tuple[Array, Array, Array]:
        unit = jnp.broadcast_to(jnp.eye(blocks.size), root.shape)
        found = newton.minimise(lambda u, r: newton.expand(loss, u, r), 0 * mean, unit, 100, 1e-6)
        good = found.converged & found.definite
        shift = jnp.where(good, found.point, 0.0)
        stretch = jnp.where(good, found.root, unit)
        return mean + newton.transform(root, shift), root @ stretch, good

    # Where the new latents are independent of the old, the loss is already that of white noise.
    probes = random.normal(random.key_from_seed(0), (2, *mean.shape))
    white = (jnp.abs(jax.vmap(jax.grad(loss))(probes) - probes) < 1e-9).all()
    new_mean, new_root, good = rarely(~white, refitted, (mean, root, jnp.array(True)))
    return BlockGaussian(new_mean, new_root, blocks), good


def renewed(posterior: BlockGaussian, prior: BlockGaussian, marks: Array) -> BlockGaussian:
    """Replace the marked elements by the prior's distribution of them given the others."""
    own = posterior.blocks.split(marks)[..., None]
    unit = jnp.eye(posterior.blocks.size)
    whitening = jnp.linalg.inv(prior.root)
    precision = whitening.mT @ whitening
    among_own = jnp.where(own & own.mT, precision, unit)
    follow = unit * ~own - jnp.linalg.solve(among_own, jnp.where(own & ~own.mT, precision, 0.0))
    noise = jnp.linalg.inv(jnp.linalg.cholesky(among_own)) * own.mT
    root = compress(jnp.concatenate([(follow @ posterior.root).mT, noise], axis=-2)).mT
    mean = prior.mean + newton.transform(follow, posterior.mean - prior.mean)
    return BlockGaussian(mean, root, posterior.blocks)
