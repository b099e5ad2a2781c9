"""Slice sampling along coordinates (Neal, 2003), which needs no derivative and no step size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.types import Key

_MOST_TRIES = 40  # by then the interval has shrunk onto the point


class _Walk(NamedTuple):
    tried: Array
    """How many points have been tried in all."""
    done: Array
    """How many coordinates are finished. It starts at -1, for the density of the first point."""
    tries: Array
    point: Array
    density: Array
    level: Array
    ends: Array


def sliced(
    log_density: Callable[[Array], Array],
    point: Array,
    coordinates: Array,
    widths: Array,
    key: Key,
    skip: Array | bool = False,
) -> Array:
    """Move along each of some coordinates in turn, by shrinking an interval of its width.

    The density is called in one place, so that it is compiled once.
    """

    def coordinate(done: Array) -> Array:
        return coordinates[done.clip(0, len(coordinates) - 1)]

    def step(walk: _Walk) -> _Walk:
        where, height, position = random.uniform(random.fold_in(key, walk.tried), (3,))
        low, high = walk.ends
        move = low + where * (high - low)
        trial = walk.point.at[coordinate(walk.done)].add(move)
        density = log_density(trial)
        density = jnp.where(jnp.isfinite(density), density, -jnp.inf)
        inside = (walk.done < 0) | (density > walk.level)
        finished = inside | (walk.tries >= _MOST_TRIES)
        density = jnp.where(inside, density, walk.density)
        shrunk = jnp.where(move < 0, jnp.stack([move, high]), jnp.stack([low, move]))
        fresh = widths[coordinate(walk.done + 1)] * jnp.stack([-position, 1 - position])
        return _Walk(
            tried=walk.tried + 1,
            done=walk.done + finished,
            tries=jnp.where(finished, 0, walk.tries + 1),
            point=jnp.where(inside, trial, walk.point),
            density=density,
            level=jnp.where(finished, density + jnp.log1p(-height), walk.level),
            ends=jnp.where(finished, fresh, shrunk),
        )

    none = jnp.zeros((), int)
    done = jnp.where(skip, len(coordinates), none - 1)
    start = _Walk(none, done, none, point, jnp.zeros(()), jnp.zeros(()), jnp.zeros(2))
    return jax.lax.while_loop(lambda walk: walk.done < len(coordinates), step, start).point


def adapted(widths: Array, moves: Array) -> Array:
    """Bring each width towards some six times the size of its coordinate's moves, if it moved."""
    return jnp.where(moves > 0, 0.7 * widths + 0.3 * 6 * moves, widths)
