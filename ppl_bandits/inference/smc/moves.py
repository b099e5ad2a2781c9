"""Hamiltonian moves of a whole population of particles, tuned by the population itself."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.numerics import random
from ppl_bandits.numerics.hamiltonian import Point, evaluator, proposal
from ppl_bandits.numerics.square_root import compress
from ppl_bandits.types import Key

_PATH = 1.5  # in standard deviations: about the quarter turn that decorrelates a Gaussian
_MAX_LEAPFROGS = 16
_ACCEPTANCE = 0.75
_FORGOTTEN = 0.3  # the correlation with the start at which moves end
_LEAP = 1.5


class Moved(NamedTuple):
    """The new particles and step size, and how well the particles mixed."""

    z: Array
    log_density: Array
    step_size: Array
    unmoved: Array
    """The share that never left their start."""
    memory: Array
    """How much they recall of their start, from 0 to 1: in log density, or in most directions."""


def _correlation(a: Array, b: Array) -> Array:
    a = a - a.mean(0)
    b = b - b.mean(0)
    return jnp.nan_to_num((a * b).sum(0) / jnp.sqrt((a**2).sum(0) * (b**2).sum(0)))


def _root(z: Array) -> Array:
    """Return a root of the covariance: a matrix where the particles suffice, else a vector."""
    count, dim = z.shape
    centred = (z - z.mean(0)) / count**0.5
    sd = jnp.linalg.norm(centred, axis=0)
    sd = jnp.where(sd > 0, sd, 1.0)
    return compress(jnp.concatenate([centred, 1e-9 * jnp.diag(sd)])) if 4 * dim <= count else sd


def move(
    log_density: Callable[[Array], Array], z: Array, step_size: Array, max_moves: int, key: Key
) -> Moved:
    """Move each particle by steps that leave `log_density` invariant."""
    root = _root(z)

    def times(x: Array, matrix: Array) -> Array:
        return x @ matrix if matrix.ndim == 2 else x * matrix

    def at(z: Array) -> Point[Array]:
        points = jax.vmap(evaluator(log_density))(z)
        return points._replace(gradient=times(points.gradient, root.T))

    def once(carry: tuple[Point[Array], Array, Array]) -> tuple[Point[Array], Array, Array]:
        here, step_size, number = carry
        key_momentum, key_size, key_accept = random.split(random.fold_in(key, number), 3)
        momentum = random.normal(key_momentum, z.shape)
        # Sizes vary by particle, so that those in a narrow region still move.
        size = step_size * (0.3 + random.uniform(key_size, (len(z), 1)))
        steps = jnp.minimum(jnp.ceil(_PATH / (0.8 * step_size)), _MAX_LEAPFROGS).astype(int)
        there, gain = proposal(at, here, momentum, size, steps, lambda move: times(move, root))
        accepted = jnp.log(random.uniform(key_accept, gain.shape)) < gain
        here = jax.tree.map(lambda new, old: jnp.where(accepted, new.T, old.T).T, there, here)
        step_size *= jnp.exp(2 * (accepted.mean(dtype=float) - _ACCEPTANCE))
        return here, step_size.clip(1e-9, 0.9), number + 1

    start = at(z)

    def unfinished(carry: tuple[Point[Array], Array, Array]) -> Array:
        here, _, number = carry
        memory = jnp.abs(_correlation(z, here.position)).max()
        return (number == 0) | ((number < max_moves) & (memory > _FORGOTTEN))

    end, step_size, _ = jax.lax.while_loop(unfinished, once, (start, step_size, jnp.array(0)))
    unmoved = (end.position == z).all(-1).mean(dtype=float)
    jump = (
        (end.position - z) / root
        if root.ndim == 1
        else solve_triangular(root, (end.position - z).T, "T").T
    )
    stuck_directions = z.shape[1] - (jump**2).sum(-1).mean() / 2
    # The few directions that separate modes never mix, and need not.
    memory = jnp.maximum(
        _correlation(start.log_density, end.log_density),
        stuck_directions / max(0.9 * z.shape[1], 3),
    )
    return Moved(end.position, end.log_density, step_size, unmoved, memory)


def leapt(log_density: Callable[[Array], Array], moved: Moved, spread: Array, key: Key) -> Array:
    """Try a step of the prior's `spread` in one latent of each particle, to regain a lost mode."""
    key_noise, key_accept = random.split(key)
    count, dim = moved.z.shape
    chosen = jnp.arange(count)[:, None] % dim == jnp.arange(dim)
    there = moved.z + chosen * _LEAP * spread * random.normal(key_noise, (count, 1))
    gain = jax.vmap(log_density)(there) - moved.log_density
    accepted = jnp.isfinite(gain) & (jnp.log(random.uniform(key_accept, gain.shape)) < gain)
    return jnp.where(accepted[:, None], there, moved.z)
