"""Exact Gamma, Beta and Dirichlet draws, by rejection over whole arrays."""

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import max_over_runs


def _log_acceptance(y: Array) -> Array:
    """Return log(1 + y) - y + y^2/2 - y^3/3, without cancellation near 0."""
    series = -(y**4) * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y * (1 / 7 - y * (1 / 8 - y / 9)))))
    direct = jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3))
    return jnp.where(jnp.abs(y) < 0.125, series, direct)


def _gamma_parts(key: Array, index: Array, shape: Array) -> tuple[Array, Array]:
    """Draw Gamma(shape, 1) as `body * exp(log_factor)`, so that tiny draws keep their ratios.

    This is Marsaglia and Tsang's method (2000). A shape below 1 draws at shape + 1 and takes
    the factor U ** (1 / shape).
    """
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    d32 = d.astype(jnp.float32)
    c32 = jax.lax.rsqrt(9 * d32)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, found = carry
        bits = random.bits_at(key, index + (number << 48))
        y = c32 * random.high_normal(bits)
        # Phrased as a rejection, so that a NaN shape ends the loop and gives NaN.
        rejected = (y <= -1) | (jnp.log(random.low_uniform(bits)) >= 3 * d32 * _log_acceptance(y))
        return number + 1, jnp.where((found == -jnp.inf) & ~rejected, y, found)

    _, y = jax.lax.while_loop(
        lambda carry: max_over_runs(carry[1] == -jnp.inf),
        attempt,
        (jnp.int64(1), jnp.full_like(d32, -jnp.inf)),
    )
    log_uniform = jnp.log(random.low_uniform(random.bits_at(key, index)))
    return d * (1 + y.astype(jnp.float64)) ** 3, jnp.where(shape < 1, log_uniform / shape, 0.0)


def gamma_at(key: Array, index: Array, shape: Array) -> Array:
    """Draw Gamma(shape, 1) at the positions `index`."""
    body, log_factor = _gamma_parts(key, index, shape)
    return body * jnp.exp(log_factor)


def beta_at(key: Array, index: Array, a: Array, b: Array) -> Array:
    """Draw Beta(a, b) at the positions `index`."""
    body, log_factor = _gamma_parts(key, jnp.stack([2 * index, 2 * index + 1]), jnp.stack([a, b]))
    return body[0] / (body[0] + body[1] * jnp.exp(log_factor[1] - log_factor[0]))


def dirichlet_at(key: Array, index: Array, concentration: Array) -> Array:
    """Draw a Dirichlet over the last axis, at the positions `index`."""
    body, log_factor = _gamma_parts(key, index, concentration)
    parts = body * jnp.exp(log_factor - log_factor.max(-1, keepdims=True))
    return parts / parts.sum(-1, keepdims=True)
