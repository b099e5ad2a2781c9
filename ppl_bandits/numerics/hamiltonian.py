"""Plain Hamiltonian moves, for a density that is already about white. They compile quickly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random

_PATH = 1.8  # in standard deviations: just over the quarter turn that decorrelates a Gaussian
_MAX_LEAPFROGS = 16
_ACCEPTANCE = 0.8


class Walk(NamedTuple):
    """Positions after each move `[moves, walkers, dim]`, and how the walk went."""

    points: Array
    first_density: Array
    """Each walker's log density at its start."""
    acceptance: Array


def walk(
    log_density: Callable[[Array], Array], start: Array, burn_in: int, moves: int, key: Array
) -> Walk:
    """Move walkers `[walkers, dim]`, tuning one step size for all during the burn-in."""
    count, dim = start.shape
    at = jax.vmap(jax.value_and_grad(log_density))

    def move(carry: Any, number: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        here, step_size = carry
        key_momentum, key_size, key_accept = random.split(random.fold_in(key, number), 3)
        momentum = random.normal(key_momentum, start.shape)
        # Sizes vary, so that a walker in a steep region still gets away. Move 0 has a size of 0,
        # and only finds the densities, so that the model is compiled once.
        size = step_size * (number > 0) * (0.2 + 1.2 * random.uniform(key_size, (count, 1)) ** 0.5)

        def leapfrog(_: Array, point: Any) -> Any:
            (u, _, gradient), momentum = point
            half = momentum + size / 2 * gradient
            density, gradient = at(u + size * half)
            return (u + size * half, density, gradient), half + size / 2 * gradient

        steps = jnp.where(number > 0, jnp.ceil(_PATH / step_size).clip(max=_MAX_LEAPFROGS), 1)
        there, final = jax.lax.fori_loop(0, steps.astype(int), leapfrog, (here, momentum))
        gain = there[1] - here[1] + (momentum**2 - final**2).sum(-1) / 2
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0.0)))
        accepted = random.uniform(key_accept, (count,)) < chance
        here = jax.tree.map(lambda new, old: jnp.where(accepted, new.T, old.T).T, there, here)
        rate = min(0.4 * count**0.5, 2.0) * ((number > 0) & (number <= burn_in))
        step_size = (step_size * jnp.exp(rate * (chance.mean() - _ACCEPTANCE))).clip(1e-6, 0.9)
        return (here, step_size), (here[0], here[1], chance.mean())

    unknown = start, jnp.full(count, -jnp.inf), jnp.zeros_like(start)
    first = unknown, jnp.array(0.9 * dim**-0.25)
    points, densities, chances = jax.lax.scan(move, first, jnp.arange(1 + burn_in + moves))[1]
    return Walk(points[-moves:], densities[0], chances[-moves:].mean())
