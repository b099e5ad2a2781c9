"""Means, densities and draws far in a tail, where NumPyro's formulas underflow."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf, erfc, expi
from jax.typing import ArrayLike

from ppl_bandits.families.means import MeanOf
from ppl_bandits.types import Key

_FAR = 20.0  # sds, from which a short continued fraction is exact
_UNBOUNDED = 1e100  # sds, which stand in for an infinite bound and keep gradients finite
_ROOT_OF_2_PI = math.sqrt(2 * math.pi)
_EXPONENTIAL_FROM = {dist.Laplace: 1.0, dist.SoftLaplace: 20.0, dist.Logistic: 40.0}
"""The scales from its centre past which a density falls exponentially, to the last digit."""


def mean_of_truncated(fn: Any, mean_of: MeanOf) -> Array | None:
    """Return the mean of a truncated Normal."""
    if type(fn.base_dist) is not dist.Normal:
        return None
    return _normal_mean(fn.base_dist.loc, fn.base_dist.scale, *_bounds(fn))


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


def steady_truncated(fn: Any) -> dist.Distribution:
    """Return an equal distribution whose density and draws hold wherever its bounds lie.

    Past 38 sds or so, NumPyro's density is infinite, and its draws leave the support.
    """
    base = fn.base_dist
    family = type(fn)
    if type(base) is dist.Normal:
        family = _STEADY[family]
    elif type(base) in _EXPONENTIAL_FROM:  # a nearer centre leaves the same tail between the bounds
        low, high = _bounds(fn)
        reach = _EXPONENTIAL_FROM[type(base)] * base.scale
        loc = jnp.clip(base.loc, low - reach, high + reach)
        base = type(base)(loc, base.scale, validate_args=False)
    bounds = {name: getattr(fn, name) for name in fn.arg_constraints}
    steady: dist.Distribution = family(base, **bounds, validate_args=fn._validate_args)
    return steady


def _bounds(fn: Any) -> tuple[Any, Any]:
    return getattr(fn, "low", -jnp.inf), getattr(fn, "high", jnp.inf)


def _beyond(fn: Any) -> Array:
    """Return how many sds a truncated Normal's centre lies outside its support."""
    base = fn.base_dist
    low, high = _bounds(fn)
    return jnp.asarray(jnp.maximum(low - base.loc, base.loc - high) / base.scale)


def _one_sided(fn: Any, value: ArrayLike) -> Array:
    """Return the log density of a Normal with one bound."""
    beyond = _beyond(fn)
    near = jnp.minimum(beyond, _FAR)
    far = jnp.clip(beyond, _FAR, _UNBOUNDED)
    is_near = beyond < _FAR
    factor = jnp.where(is_near, _above(near), 1 / (_ROOT_OF_2_PI * (far + _far_excess(far))))
    log_mass = jnp.log(factor) - jnp.where(is_near, 0.0, far**2 / 2)
    inside = fn.support(value) if fn._validate_args else True
    return jnp.where(inside, fn.base_dist.log_prob(value) - log_mass, -jnp.inf)


def _two_sided(fn: Any, value: ArrayLike) -> Array:
    """Mirror a Normal whose bounds lie above it, where NumPyro subtracts two numbers near 1."""
    base = fn.base_dist
    mirrors = fn.low > base.loc
    sign = jnp.where(mirrors, -1.0, 1.0)
    mirrored = dist.TwoSidedTruncatedDistribution(
        dist.Normal(sign * base.loc, base.scale, validate_args=False),
        low=jnp.where(mirrors, -fn.high, fn.low),
        high=jnp.where(mirrors, -fn.low, fn.high),
        validate_args=fn._validate_args,
    )
    return jnp.asarray(mirrored.log_prob(sign * value))


def _draws(fn: Any, key: Key, sample_shape: tuple[int, ...] = ()) -> Array:
    """Draw as NumPyro does, but far out from the Rayleigh tail that falls at the same rate."""
    base = fn.base_dist
    low, high = _bounds(fn)
    chance = jax.random.uniform(key, fn.shape(sample_shape), minval=sys.float_info.min)
    beyond = _beyond(fn)
    far = jnp.maximum(beyond, _FAR)
    rate = far + 1 / far
    width = (high - low) / base.scale
    fall = -jnp.log1p(chance * jnp.expm1(-width * (rate + width / 2)))
    excess = base.scale * 2 * fall / (rate + jnp.sqrt(rate**2 + 2 * fall))
    in_tail = jnp.where(base.loc < low, low + excess, high - excess)
    return jnp.where(beyond < _FAR, fn.icdf(chance), in_tail)


_STEADY: dict[type, type] = {
    family: type(family.__name__, (family,), {"log_prob": density, "sample": _draws})
    for family, density in (
        (dist.LeftTruncatedDistribution, _one_sided),
        (dist.RightTruncatedDistribution, _one_sided),
        (dist.TwoSidedTruncatedDistribution, _two_sided),
    )
}
"""For each kind of truncation, the subclass that a Normal takes."""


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
