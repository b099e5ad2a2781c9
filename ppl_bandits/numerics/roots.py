"""Roots of increasing functions, and the quantiles found that way."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

_MAX_STEPS = 200


def increasing_root(
    value_and_slope: Callable[[Array], tuple[Array, Array]],
    low: Array,
    high: Array,
    start: Array,
    tolerance: Array | float,
) -> Array:
    """Find, elementwise, where an increasing function crosses 0 between `low` and `high`.

    Newton steps are taken while they stay in the bracket and keep shrinking; bisection
    otherwise.
    """

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, low, high, moved, count = carry
        value, slope = value_and_slope(x)
        low = jnp.where(value <= 0, x, low)
        high = jnp.where(value < 0, high, x)
        newton = x - value / slope
        good = (newton >= low) & (newton <= high) & (jnp.abs(newton - x) <= 0.5 * moved)
        new = jnp.where(moved > tolerance, jnp.where(good, newton, (low + high) / 2), x)
        return new, low, high, jnp.abs(new - x), count + 1

    carry: tuple[Array, ...] = (start, low, high, jnp.full_like(start, jnp.inf), jnp.array(0))
    return jax.lax.while_loop(
        lambda carry: (carry[3] > tolerance).any() & (carry[4] < _MAX_STEPS), step, carry
    )[0]


def _quantile(
    cdf: Callable[[Array], Array],
    pdf: Callable[[Array], Array],
    moments: tuple[Array, Array, Array],
    top: float,
    level: Array,
) -> Array:
    mean, sd, skew = moments
    z = special.ndtri(level)
    low = jnp.zeros_like(mean)
    high = jnp.minimum(top, mean + sd * jnp.sqrt(level / (1 - level)))  # Cantelli's inequality
    guess = mean + sd * (z + skew * (z**2 - 1) / 6)  # Cornish and Fisher's expansion
    start = jnp.where((guess > low) & (guess < high), guess, (mean + high) / 2)
    return increasing_root(lambda x: (cdf(x) - level, pdf(x)), low, high, start, 1e-6 * sd)


def beta_quantile(a: Array, b: Array, level: Array) -> Array:
    """Return the quantile of Beta(a, b) at `level`."""
    total = a + b
    sd = jnp.sqrt(a * b / (total + 1)) / total
    skew = 2 * (b - a) / ((total + 2) * total * sd)
    return _quantile(
        lambda x: special.betainc(a, b, x),
        lambda x: stats.beta.pdf(x, a, b),
        (a / total, sd, skew),
        1.0,
        level,
    )


def gamma_quantile(shape: Array, level: Array) -> Array:
    """Return the quantile of Gamma(shape, 1) at `level`."""
    return _quantile(
        lambda x: special.gammainc(shape, x),
        lambda x: stats.gamma.pdf(x, shape),
        (shape, jnp.sqrt(shape), 2 / jnp.sqrt(shape)),
        jnp.inf,
        level,
    )
