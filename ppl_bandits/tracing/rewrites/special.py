"""Ratios of Gamma functions, in forms that are short to compile and to differentiate."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_STEPS = 8


@jax.custom_jvp
def log_rising(base: Array, count: Array) -> Array:
    """Return log Gamma(base + count) - log Gamma(base).

    Subtracting two values of `gammaln` would lose the digits at a large base, and costs more.
    This is Stirling's series after eight steps of the recurrence, which leaves out under 1e-12.
    """

    def series(inverse: Array) -> Array:
        r = inverse**2
        return inverse * (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188))))

    def product(x: Array) -> Array:
        """Return x (x + 1) ... (x + 7) / (x + 8)^8, whose factors pair up from both ends."""
        unit = (x + _STEPS) ** -2
        ends = x * (x + 7) * unit
        return math.prod((ends + extra * unit for extra in (6, 10, 12)), start=ends)

    low = base + _STEPS
    high = base + _STEPS + count
    stirling = (base - 0.5) * jnp.log1p(count / low) + count * (jnp.log(high) - 1)
    steps = jnp.log(product(base) / product(base + count))
    return stirling + series(1 / high) - series(1 / low) + steps


def _digamma_beyond_log(x: Array) -> Array:
    """Return digamma(x) - log(x + 8), by the same steps and series."""
    inverse = 1 / (x + _STEPS)
    ends = x * (x + 7)
    r = inverse**2
    series = inverse / 2 + r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))
    return -series - (2 * x + 7) * sum(1 / (ends + extra) for extra in (0, 6, 10, 12))


log_rising.defjvps(
    lambda tangent, _, base, count: (
        tangent
        * (
            jnp.log1p(count / (base + _STEPS))
            + _digamma_beyond_log(base + count)
            - _digamma_beyond_log(base)
        )
    ),
    lambda tangent, _, base, count: (
        tangent * (jnp.log(base + count + _STEPS) + _digamma_beyond_log(base + count))
    ),
)


def log_beta(a: Array, b: Array) -> Array:
    """Return the logarithm of the Beta function, or NaN unless both arguments are positive."""
    small = jnp.where(a <= b, a, b)
    large = jnp.where(a <= b, b, a)
    return jnp.where(small > 0, jax.lax.lgamma(small) - log_rising(large, small), jnp.nan)
