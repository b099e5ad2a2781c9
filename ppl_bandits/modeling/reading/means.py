"""The mean of a reward's distribution, where NumPyro may have no formula or a wrong one."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.modeling.reading.sites import steadied, unwrapped

_DRAWS = 512
# A double exponential rule: the nodes lie exp(sinh(u)) spreads from the centre, 1e-10 to 1e130.
_GRID = (-3.8, 6.4, 128)
_FAR_TAIL = -180.0  # log weights below this carry no part of a mean that exists


class Mean(NamedTuple):
    """A mean, which is not finite where the distribution has none."""

    value: Array
    drawn: bool = False
    """It is a Monte Carlo estimate, whose noise depends on the shape of the batch."""


def expectation(fn: dist.Distribution) -> Mean:
    """Return a distribution's mean: by formula, enumeration, quadrature or else Monte Carlo."""
    base = unwrapped(fn)
    value, drawn = _from_parts(base) or _by_formula(base) or _numerically(base)
    return Mean(jnp.broadcast_to(value, fn.shape()), drawn)


def _from_parts(fn: dist.Distribution) -> Mean | None:
    """Return the mean of a distribution that is linear in the means of its parts."""
    rule = facts_of(type(fn)).mean
    parts: list[Mean] = []

    def mean_of(part: dist.Distribution) -> Array:
        parts.append(expectation(part))
        return parts[-1].value

    value = rule(fn, mean_of) if rule else None
    return None if value is None else Mean(value, any(part.drawn for part in parts))


def _by_formula(fn: Any) -> Mean | None:
    # These formulas give NaN, though a category is a number here and a truncation has ends.
    facts = facts_of(type(fn))
    if not (facts.categorical or (facts.truncated and type(fn.base_dist) is dist.Cauchy)):
        with contextlib.suppress(NotImplementedError):
            return Mean(fn.mean)
    return None


def _numerically(fn: Any) -> Mean:
    base = fn
    steps = []
    if type(fn).sample is dist.TransformedDistribution.sample:
        base = unwrapped(fn.base_dist)
        steps = fn.transforms

    def transform(x: Array) -> Array:
        for step in steps:
            x = step(x)
        return x

    if base.has_enumerate_support and not fn.event_dim:
        outcomes = base.enumerate_support(expand=False).reshape(-1, *[1] * len(fn.shape()))
        return Mean((transform(outcomes) * jnp.exp(base.log_prob(outcomes))).sum(0))
    if not fn.event_dim and _has_plain_density(base):
        return Mean(_by_quadrature(base, transform, len(fn.shape())))
    return Mean(_by_drawing(fn), drawn=True)


def _has_plain_density(fn: dist.Distribution) -> bool:
    """Tell whether a family is known to have one peak or slope, and no point masses."""
    modules = (dist.continuous.__name__, dist.truncated.__name__)
    return type(fn).__module__ in modules and not fn.event_dim


def _untruncated(fn: Any) -> Any:
    return fn.base_dist if facts_of(type(fn)).truncated else fn


def _extent(fn: Any) -> tuple[Array, Array, Array, Array]:
    """Return the ends of the support, a point in the bulk of the density, and its width."""
    low = getattr(fn.support, "lower_bound", -jnp.inf)
    high = getattr(fn.support, "upper_bound", jnp.inf)
    whole = _untruncated(fn)
    centre = getattr(whole, "loc", 0.0)
    spread = getattr(whole, "scale", 1.0)
    if whole.support is not dist.constraints.real:
        with contextlib.suppress(NotImplementedError):
            mean = whole.mean
            variance = whole.variance
            centre = jnp.where(jnp.isfinite(mean), mean, centre)
            spread = jnp.where(jnp.isfinite(variance), jnp.sqrt(variance), spread)
    return jnp.asarray(low), jnp.asarray(high), jnp.clip(centre, low, high), jnp.asarray(spread)


def _by_quadrature(fn: Any, transform: Callable[[Array], Array], ndim: int) -> Array:
    """Integrate `transform` against a density, outwards from its bulk to each end."""
    low, high, centre, spread = _extent(fn)
    u = np.linspace(*_GRID).reshape(-1, *[1] * ndim)
    sides = []
    for sign, bound in ((-1, low), (1, high)):
        bounded = jnp.isfinite(bound)
        empty = bound == centre
        end = jnp.where(bounded & ~empty, bound, centre + sign * spread)
        length = sign * (end - centre)
        log_step = jnp.log(jnp.minimum(spread, length)) + np.sinh(u)
        # Towards a finite end, the steps shrink so that they only approach it.
        gone, left = (jax.nn.log_sigmoid(s * (log_step - jnp.log(length))) for s in (1, -1))
        near = jnp.where(gone < left, centre, end) + sign * length * jnp.where(
            gone < left, jnp.exp(gone), -jnp.exp(left)
        )
        x = jnp.where(bounded, near, centre + sign * jnp.exp(log_step))
        log_width = log_step + np.log(np.cosh(u)) + 2 * bounded * left
        sides += [x, jnp.where(empty, -jnp.inf, log_width)]
    parts = jnp.broadcast_arrays(*sides)
    x = jnp.concatenate(parts[::2])
    log_width = jnp.concatenate(parts[1::2])
    # A truncation's own normaliser underflows in a far tail, and the weights need none.
    log_density = _untruncated(fn).log_prob
    log_weight = jax.lax.stop_gradient(log_density(x) + log_width)
    log_weight = jnp.where(jnp.isfinite(log_weight), log_weight, -jnp.inf)
    log_weight -= log_weight.max(0)
    # Nodes without weight are moved, since an overflow there would spoil the sum and its slope.
    live = log_weight > -700
    x = jnp.where(live, x, centre)
    terms = jax.nn.softmax(jnp.where(live, log_density(x) + log_width, -jnp.inf), 0) * transform(x)
    tail = (jnp.abs(terms) * (log_weight < _FAR_TAIL)).sum(0)
    return jnp.where(tail <= 1e-3 * jnp.abs(terms).sum(0), terms.sum(0), jnp.nan)


def _by_drawing(fn: Any) -> Array:
    try:  # one fixed key, so that every arm meets the same noise
        draws = steadied(fn).sample(jax.random.key(0, impl="threefry2x32"), (_DRAWS,))
    except NotImplementedError as error:
        raise ContractError(
            f"The reward's {type(fn).__name__} has neither a mean nor a way to sample. Add "
            "numpyro.deterministic('value', ...) with each row's expected reward."
        ) from error
    mean: Array = draws.mean(0)
    if fn.support.is_discrete or fn.event_dim:
        return mean
    # Where a mean exists, x**2 * density(x) vanishes far out. Draws alone cannot show that.
    spread = jnp.abs(draws - mean).mean(0)
    far = jax.lax.stop_gradient(jnp.stack([mean - 1e100 * spread, mean + 1e100 * spread]))
    heavy = fn.support(far) & (fn.log_prob(far) + jnp.log(1e200 * spread) > np.log(1e-6))
    return jnp.where(heavy.any(0) & (spread > 0), jnp.nan, mean)
