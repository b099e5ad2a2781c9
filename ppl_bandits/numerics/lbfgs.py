"""Limited-memory BFGS with backtracking, on one call site of the objective."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.batching import all_finite, select
from ppl_bandits.system.lazy import optax


class Descent(NamedTuple):
    """Where the search ended, and how many evaluations it took."""

    point: Array
    value: Array
    gradient: Array
    steps: Array


class _Search(NamedTuple):
    best: Descent
    direction: Array
    length: Array
    memory: "optax.OptState"


def descend(
    function: Callable[[Array], Array], size: int, max_steps: Array, tolerance: float
) -> Descent:
    """Minimise from 0 until no gradient component exceeds `tolerance`.

    The caller scales the problem so that a move of 1 is large: no step is longer than that,
    unless curvature already seen calls for it.
    """
    optimiser = optax.scale_by_lbfgs(memory_size=10, scale_init_precond=True)

    def step(search: _Search) -> _Search:
        best = search.best
        point = best.point + search.length * search.direction
        value, gradient = jax.value_and_grad(function)(point)
        slope = search.length * best.gradient @ search.direction
        gained = value <= best.value + 1e-4 * slope + 1e-14 * jnp.abs(value)
        ascent, memory = optimiser.update(gradient, search.memory, point)
        ascent = jnp.asarray(ascent)
        # Negative curvature can turn the direction uphill; then the memory starts afresh.
        downhill = ascent @ gradient > 0
        plain = gradient / jnp.maximum(1.0, jnp.linalg.norm(gradient))
        taken = _Search(
            Descent(point, value, gradient, best.steps + 1),
            -jnp.where(downhill, ascent, plain),
            jnp.minimum(1.0, 8 * search.length),
            select(downhill, memory, optimiser.init(point)),
        )
        shortened = search._replace(
            best=best._replace(steps=best.steps + 1), length=search.length / 4
        )
        return select(gained & all_finite((value, gradient)), taken, shortened)

    def unfinished(search: _Search) -> Array:
        best = search.best
        started = jnp.isfinite(best.value) & (jnp.abs(best.gradient).max() > tolerance)
        return (best.steps == 0) | (started & (best.steps < max_steps))

    zero = jnp.zeros(size)
    first = Descent(zero, jnp.array(jnp.inf), zero, jnp.array(0))
    search = _Search(first, zero, jnp.array(1.0), optimiser.init(zero))
    return jax.lax.while_loop(unfinished, step, search).best
