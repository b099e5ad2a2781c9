"""Exact Gamma, Beta and Dirichlet draws, by rejection over whole arrays."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import flattened, max_over_runs
from ppl_bandits.types import Key


def _log_acceptance(y: Array) -> Array:
    """Return log(1 + y) - y + y^2/2 - y^3/3, without cancellation near 0."""
    series = -(y**4) * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y * (1 / 7 - y * (1 / 8 - y / 9)))))
    direct = jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3))
    return jnp.where(jnp.abs(y) < 0.125, series, direct)


@flattened
def _accepted(counter: Array, d: Array) -> Array:
    """Return y such that d * (1 + y)^3 is Gamma(d + 1/3, 1), by Marsaglia and Tsang (2000)."""
    c = jax.lax.rsqrt(9 * d)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, found = carry
        bits = random.scramble(counter, number)
        y = c * random.high_normal(bits)
        # Phrased as a rejection, so that a NaN shape ends the loop and gives NaN.
        rejected = (y <= -1) | (jnp.log(random.low_uniform(bits)) >= 3 * d * _log_acceptance(y))
        return number + 1, jnp.where((found == -jnp.inf) & ~rejected, y, found)

    start = jnp.int64(1), jnp.full_like(d, -jnp.inf)
    return jax.lax.while_loop(lambda carry: (carry[1] == -jnp.inf).any(), attempt, start)[1]


def _gamma(key: Key, index: Array, shape: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Draw Gamma(shape, 1) as `body * exp(log_factor)`, and return `combine` of the two.

    A shape below 1 draws at shape + 1 and takes the factor U ** (1 / shape), as a logarithm so
    that tiny draws keep their ratios. Without one, the factor is a constant that folds away.
    """
    counter = random.counters(key, index)
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    y = _accepted(counter, d.astype(jnp.float32))

    def finish(small: bool) -> Array:
        log_factor = jnp.zeros(y.shape)
        if small:
            log_uniform = jnp.log(random.low_uniform(random.scramble(counter))).astype(jnp.float64)
            log_factor = jnp.where(shape < 1, log_uniform / shape, log_factor)
        return combine(d * (1 + y.astype(jnp.float64)) ** 3, log_factor)

    drawn: Array = jax.lax.cond(
        max_over_runs(shape < 1), lambda: finish(True), lambda: finish(False)
    )
    return drawn


def gamma_at(key: Key, index: Array, shape: Array) -> Array:
    """Draw Gamma(shape, 1) at the positions `index`."""
    return _gamma(key, index, shape, lambda body, log_factor: body * jnp.exp(log_factor))


def log_gamma_at(key: Key, index: Array, shape: Array) -> Array:
    """Draw the logarithm of Gamma(shape, 1) at the positions `index`."""
    return _gamma(key, index, shape, lambda body, log_factor: jnp.log(body) + log_factor)


def beta_at(key: Key, index: Array, a: Array, b: Array) -> Array:
    """Draw Beta(a, b) at the positions `index`."""

    def share(body: Array, log_factor: Array) -> Array:
        return body[0] / (body[0] + body[1] * jnp.exp(log_factor[1] - log_factor[0]))

    return _gamma(key, jnp.stack([2 * index, 2 * index + 1]), jnp.stack([a, b]), share)


def dirichlet_at(key: Key, index: Array, concentration: Array) -> Array:
    """Draw a Dirichlet over the last axis, at the positions `index`."""

    def shares(body: Array, log_factor: Array) -> Array:
        parts = body * jnp.exp(log_factor - log_factor.max(-1, keepdims=True))
        return parts / parts.sum(-1, keepdims=True)

    return _gamma(key, index, concentration, shares)
