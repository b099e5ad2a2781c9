"""Means and densities far in a tail, where NumPyro's formulas underflow."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf, erfc, expi
from jax.typing import ArrayLike

from ppl_bandits.families.means import MeanOf

LogDensity = Callable[[Array], Array]

_FAR = 20.0  # sds, from which a short continued fraction is exact
_UNBOUNDED = 1e100  # sds, which stand in for an infinite bound and keep gradients finite
_ROUNDS_TO_ONE = 8.3  # sds, at which the Normal's distribution function does
_ROOT_OF_2_PI = math.sqrt(2 * math.pi)


def mean_of_truncated(fn: Any, mean_of: MeanOf) -> Array | None:
    """Return the mean of a truncated Normal."""
    if type(fn.base_dist) is not dist.Normal:
        return None
    low = getattr(fn, "low", -jnp.inf)
    high = getattr(fn, "high", jnp.inf)
    return _normal_mean(fn.base_dist.loc, fn.base_dist.scale, low, high)


def mean_of_truncated_gamma(fn: Any, mean_of: MeanOf) -> Array:
    """Use NumPyro's formula, and past its reach the Normal that bends alike at the nearer bound."""
    low = getattr(fn, "low", 0.0)
    high = getattr(fn, "high", jnp.inf)
    shape = fn.base_dist.concentration
    rate = fn.base_dist.rate
    edge = jnp.clip(shape / rate, low, high)
    slope = (shape - 1) / edge - rate
    bend = jnp.maximum((shape - 1) / edge**2, 1e-12 * (slope**2 + rate**2))
    nearby = _normal_mean(edge + slope / bend, bend**-0.5, low, high)
    mean = fn.mean
    return jnp.where((low < mean) & (mean < high), mean, nearby)


def mean_of_gompertz(fn: dist.Gompertz, mean_of: MeanOf) -> Array:
    """Expand `exp(c) * E1(c)` for a large concentration, at which its first factor overflows."""
    small = jnp.minimum(fn.concentration, 500.0)
    large = jnp.maximum(fn.concentration, 500.0)
    expanded = 1 / (large + 1 - 1 / (large + 3 - 4 / (large + 5)))
    mean = jnp.where(fn.concentration < 500, -jnp.exp(small) * expi(-small), expanded)
    return jnp.asarray(mean / fn.rate)


def mean_of_power_law(fn: dist.LowerTruncatedPowerLaw, mean_of: MeanOf) -> Array:
    """Return the mean, which is infinite unless the density falls faster than `x**-2`."""
    exists = fn.alpha < -2
    alpha = jnp.where(exists, fn.alpha, -3.0)
    return jnp.where(exists, fn.low * (alpha + 1) / (alpha + 2), jnp.inf)


def density_of_one_sided(fn: Any) -> LogDensity | None:
    """Return the log density of a Normal with one bound. NumPyro's is infinite past 38 sds."""
    base = fn.base_dist
    if type(base) is not dist.Normal:
        return None
    beyond = (fn.low - base.loc if hasattr(fn, "low") else base.loc - fn.high) / base.scale
    near = jnp.minimum(beyond, _FAR)
    far = jnp.clip(beyond, _FAR, _UNBOUNDED)
    is_near = beyond < _FAR
    factor = jnp.where(is_near, _above(near), 1 / (_ROOT_OF_2_PI * (far + _far_excess(far))))
    log_mass = jnp.log(factor) - jnp.where(is_near, 0.0, far**2 / 2)

    def log_density(value: Array) -> Array:
        inside = fn.support(value) if fn._validate_args else True
        return jnp.where(inside, base.log_prob(value) - log_mass, -jnp.inf)

    return log_density


def density_of_two_sided(fn: dist.TwoSidedTruncatedDistribution) -> LogDensity | None:
    """Mirror a Normal whose bounds lie so far above it that NumPyro finds no mass between them."""
    base = fn.base_dist
    if type(base) is not dist.Normal:
        return None
    mirrors = fn.low - base.loc > _ROUNDS_TO_ONE * base.scale
    sign = jnp.where(mirrors, -1.0, 1.0)
    mirrored = dist.TwoSidedTruncatedDistribution(
        dist.Normal(sign * base.loc, base.scale, validate_args=False),
        low=jnp.where(mirrors, -fn.high, fn.low),
        high=jnp.where(mirrors, -fn.low, fn.high),
        validate_args=fn._validate_args,
    )
    return lambda value: jnp.asarray(mirrored.log_prob(sign * value))


def _above(x: Array) -> Array:
    return erfc(x / math.sqrt(2)) / 2


def _far_excess(x: Array) -> Array:
    """Return the mean of `z - x` over a standard Normal's `z > x`, by Laplace's fraction."""
    denominator = x
    for step in range(8, 1, -1):
        denominator = x + step / denominator
    return 1 / denominator


def _tail(x: Array) -> tuple[Array, Array]:
    """Return the mass above `x >= 0` over the density at `x`, and the mean excess over `x`."""
    near = jnp.minimum(x, _FAR)
    hazard = jnp.exp(-(near**2) / 2) / (_ROOT_OF_2_PI * _above(near))
    excess = jnp.where(x < _FAR, hazard - near, _far_excess(jnp.maximum(x, _FAR)))
    return 1 / (x + excess), excess


def _normal_mean(loc: ArrayLike, scale: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    """Return the mean of a Normal between two bounds, either of which may be infinite."""
    loc, scale, low, high = (jnp.asarray(x, float) for x in (loc, scale, low, high))

    def in_sds(start: Array, end: Array) -> Array:
        finite = jnp.isfinite(end - start)
        return jnp.where(finite, jnp.where(finite, end - start, 0.0) / scale, _UNBOUNDED)

    # Look from the bound that is nearer to `loc`, which lies at `a` sds, to the other at `b`.
    below = in_sds(low, loc)
    above = in_sds(loc, high)
    upwards = below <= above
    sign = jnp.where(upwards, 1.0, -1.0)
    edge = jnp.where(upwards, low, high)
    a = -jnp.where(upwards, below, above)
    b = jnp.where(upwards, above, below)
    width = in_sds(low, high)
    fall = width * (a + b) / 2  # of the log density, from one bound to the other
    narrow = width * (1 + jnp.abs(a)) < 1e-3
    straddles = (a < 0) & ~narrow

    mass = jnp.where(straddles, erf(b / math.sqrt(2)) - erf(a / math.sqrt(2)), 2.0) / 2
    shift = -jnp.expm1(-fall) * jnp.exp(-(a**2) / 2) / (_ROOT_OF_2_PI * mass)

    # In a tail the mean is measured from the bound, and masses against the density there.
    mass_a, excess_a = _tail(jnp.maximum(a, 0.0))
    mass_b, excess_b = _tail(b)
    mass_b *= jnp.exp(-fall)
    between = jnp.where(straddles | narrow, 1.0, mass_a - mass_b)
    excess = (mass_a * excess_a - mass_b * (excess_b + width)) / between
    excess = jnp.where(narrow, width * (0.5 - fall / 12), excess)
    mean = jnp.where(straddles, loc + sign * scale * shift, edge + sign * scale * excess)
    return jnp.where(jnp.isnan(loc), jnp.nan, mean)
