"""A plain Hamiltonian chain, for a density that is already about white. It compiles quickly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.types import Key

PATH = 1.8  # in standard deviations: just over the quarter turn that decorrelates a Gaussian
MAX_LEAPFROGS = 16
MAX_STEP = 0.9
ACCEPTANCE = 0.8

_Point = tuple[Array, Array, Array]  # a position, with its log density and gradient


def walk(
    log_density: Callable[[Array], Array], start: Array, burn_in: int, moves: int, key: Key
) -> tuple[Array, Array]:
    """Return the positions `[moves, dim]` after a burn-in that tunes, and their acceptance."""
    at = jax.value_and_grad(log_density)

    def move(
        carry: tuple[_Point, Array], number: Array
    ) -> tuple[tuple[_Point, Array], tuple[Array, Array]]:
        here, step_size = carry
        key_momentum, key_size, key_accept = random.split(random.fold_in(key, number), 3)
        momentum = random.normal(key_momentum, start.shape)
        # Sizes vary, so that the chain still gets away from a steep region. Move 0 has a size of
        # 0, and only finds the density, so that the model is compiled once.
        size = step_size * (number > 0) * (0.2 + 1.2 * random.uniform(key_size) ** 0.5)

        def leapfrog(_: Array, point: tuple[_Point, Array]) -> tuple[_Point, Array]:
            (u, _, gradient), momentum = point
            half = momentum + size / 2 * gradient
            density, gradient = at(u + size * half)
            return (u + size * half, density, gradient), half + size / 2 * gradient

        steps = jnp.where(number > 0, jnp.ceil(PATH / step_size).clip(max=MAX_LEAPFROGS), 1)
        there, final = jax.lax.fori_loop(0, steps.astype(int), leapfrog, (here, momentum))
        gain = there[1] - here[1] + (momentum**2 - final**2).sum() / 2
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0.0)))
        here = select(random.uniform(key_accept) < chance, there, here)
        rate = 0.4 * ((number > 0) & (number <= burn_in))
        step_size = (step_size * jnp.exp(rate * (chance - ACCEPTANCE))).clip(1e-6, MAX_STEP)
        return (here, step_size), (here[0], chance)

    unknown = start, jnp.array(-jnp.inf, float), jnp.zeros_like(start)
    first = unknown, jnp.array(MAX_STEP * len(start) ** -0.25, float)
    points, chances = jax.lax.scan(move, first, jnp.arange(1 + burn_in + moves))[1]
    return points[-moves:], chances[-moves:].mean()
