"""The leapfrog that every sampler moves by, and a plain Hamiltonian chain that compiles quickly."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.types import AnyArray, Key

PATH = 1.8  # in standard deviations: just over the quarter turn that decorrelates a Gaussian
MAX_LEAPFROGS = 16
MAX_STEP = 0.9
ACCEPTANCE = 0.8


class Point(NamedTuple, Generic[AnyArray]):
    """A position, with the log density there and its gradient in whitened coordinates."""

    position: AnyArray
    log_density: AnyArray
    gradient: AnyArray


def evaluator(log_density: Callable[[Array], Array]) -> Callable[[Array], Point[Array]]:
    """Return the function that makes a `Point` of a position."""
    return lambda position: Point(position, *jax.value_and_grad(log_density)(position))


def leapfrog(
    at: Callable[[AnyArray], Point[AnyArray]],
    position: AnyArray,
    gradient: AnyArray,
    momentum: AnyArray,
    size: AnyArray,
    coloured: Callable[[AnyArray], AnyArray] = lambda move: move,
) -> tuple[Point[AnyArray], AnyArray]:
    """Return the point and the momentum after one step, in JAX or in NumPy.

    Where positions are not whitened, `coloured` turns a whitened move into one of theirs.
    """
    halfway = momentum + size / 2 * gradient
    there = at(position + size * coloured(halfway))
    return there, halfway + size / 2 * there.gradient


def proposal(
    at: Callable[[AnyArray], Point[AnyArray]],
    here: Point[AnyArray],
    momentum: AnyArray,
    size: AnyArray,
    steps: Array | int,
    coloured: Callable[[AnyArray], AnyArray] = lambda move: move,
) -> tuple[Point[AnyArray], AnyArray]:
    """Return where so many leapfrogs end, and the log of Metropolis's ratio for going there."""

    def step(_: object, end: tuple[Point[AnyArray], AnyArray]) -> tuple[Point[AnyArray], AnyArray]:
        point, momentum = end
        return leapfrog(at, point.position, point.gradient, momentum, size, coloured)

    end = here, momentum
    if isinstance(steps, int):  # as for walkers in NumPy, which JAX cannot loop over
        for number in range(steps):
            end = step(number, end)
    else:
        end = jax.lax.fori_loop(0, steps, step, end)
    there, final = end
    return there, there.log_density - here.log_density + (momentum**2 - final**2).sum(-1) / 2


def walk(
    log_density: Callable[[Array], Array], start: Array, burn_in: int, moves: int, key: Key
) -> tuple[Array, Array]:
    """Return the positions `[moves, dim]` after a burn-in that tunes, and their acceptance.

    The density should already be about white.
    """

    def move(
        carry: tuple[Point[Array], Array], number: Array
    ) -> tuple[tuple[Point[Array], Array], tuple[Array, Array]]:
        here, step_size = carry
        key_momentum, key_size, key_accept = random.split(random.fold_in(key, number), 3)
        momentum = random.normal(key_momentum, start.shape)
        # Sizes vary, so that the chain still gets away from a steep region. Move 0 has a size of
        # 0, and only finds the density, so that the model is compiled once.
        size = step_size * (number > 0) * (0.2 + 1.2 * random.uniform(key_size) ** 0.5)
        steps = jnp.where(number > 0, jnp.ceil(PATH / step_size).clip(max=MAX_LEAPFROGS), 1)
        there, gain = proposal(evaluator(log_density), here, momentum, size, steps.astype(int))
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0.0)))
        here = select(random.uniform(key_accept) < chance, there, here)
        rate = 0.4 * ((number > 0) & (number <= burn_in))
        step_size = (step_size * jnp.exp(rate * (chance - ACCEPTANCE))).clip(1e-6, MAX_STEP)
        return (here, step_size), (here.position, chance)

    unknown = Point(start, jnp.array(-jnp.inf, float), jnp.zeros_like(start))
    first = unknown, jnp.array(MAX_STEP * len(start) ** -0.25, float)
    points, chances = jax.lax.scan(move, first, jnp.arange(1 + burn_in + moves))[1]
    return points[-moves:], chances[-moves:].mean()
