"""Replaces a row's likelihood by a Gaussian observation of its predictor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics.roots import increasing_root
from ppl_bandits.rounds import Batch

LogLikelihood = Callable[[Array], Array]

_FLATTEST = 1e-6  # curvature for each unit of slope; a flatter one would put its peak too far off
_NARROWEST = 1e-4


class Quadratic(NamedTuple):
    """The log likelihood `height - precision * (predictor - target) ** 2 / 2`."""

    precision: Array
    target: Array
    height: Array


def log_likelihood(model: Model, site: str, others: Latents, row: Batch) -> LogLikelihood:
    """Return one row's weighted log likelihood at a site, as a function of the predictor."""
    predictors = sparsity_of(model).observed[site]

    def at(predictor: Array) -> Array:
        known = model.given(others) | predictors.given(predictor[None])
        found = model.on_row(model.outputs.sites[site].log_prob, known, row.rows, row.reward)
        return jnp.where(row.weight > 0, row.weight * found.sum(), 0.0)

    return at


def _rule(nodes: int) -> tuple[Array, Array]:
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    return jnp.asarray(points), jnp.asarray(weights / weights.sum())


def _through(point: Array, value: Array, slope: Array, curvature: Array) -> Quadratic:
    distance = jnp.where(curvature == 0, 0.0, slope / curvature)
    return Quadratic(curvature, point + distance, value + slope * distance / 2)


def exactly(function: LogLikelihood, near: Array) -> Quadratic:
    """Return a log likelihood that is itself a quadratic."""
    (value, slope), (_, bend) = jax.jvp(jax.value_and_grad(function), (near,), (jnp.ones(()),))
    return _through(near, value, slope, -bend)


def averaged(function: LogLikelihood, mean: Array, sd: Array) -> Quadratic:
    """Return the quadratic with the same mean value, slope and curvature under a Gaussian.

    A posterior that these reproduce is the best Gaussian by the variational bound (Opper and
    Archambeau, 2009). Laplace's, at the mode, is off by a little in each of thousands of skewed
    latents, which adds up in any weight that they share.
    """
    points, weights = _rule(9)
    sd = jnp.maximum(sd, _NARROWEST)
    values, slopes = jax.vmap(jax.value_and_grad(function))(mean + sd * points)
    slope = (weights * slopes).sum()
    # Stein's identity gives the curvature from the slopes, even where a bend lies between points.
    curvature = jnp.maximum(-(weights * points * slopes).sum() / sd, _FLATTEST * jnp.abs(slope))
    return _through(mean, (weights * values).sum() + curvature * sd**2 / 2, slope, curvature)


def matched(function: LogLikelihood, mean: Array, variance: Array) -> Quadratic:
    """Return the quadratic that gives a Gaussian the moments and the mass that `function` does."""
    sd = jnp.maximum(jnp.sqrt(variance), 1e-12)

    def log_density(u: Array) -> Array:
        return function(mean + sd * u) - u**2 / 2

    def falling(u: Array) -> tuple[Array, Array]:
        slope, bend = jax.jvp(jax.grad(log_density), (u,), (jnp.ones(()),))
        return -slope, -bend

    slope, bend = falling(jnp.zeros(()))
    low = jnp.minimum(0, -slope)
    high = jnp.maximum(0, -slope)
    mode = increasing_root(falling, low, high, -slope / bend, 0.01 * jax.lax.rsqrt(bend))
    spread = jax.lax.rsqrt(falling(mode)[1])
    points, weights = _rule(21)
    places = mode + spread * points
    log_masses = jax.vmap(log_density)(places) + points**2 / 2 + jnp.log(weights * spread)
    shares = jax.nn.softmax(log_masses)
    shift = (shares * places).sum()
    narrowing = 1 / (shares * (places - shift) ** 2).sum() - 1
    narrowing = jnp.maximum(narrowing, _FLATTEST * jnp.abs(shift) + 1e-15)
    target = shift * (1 + narrowing) / narrowing
    height = jax.nn.logsumexp(log_masses) + (jnp.log1p(narrowing) + shift * target) / 2
    return Quadratic(narrowing / sd**2, mean + sd * target, height)


def log_mass(quadratic: Quadratic, mean: Array, variance: Array) -> Array:
    """Return the log of a likelihood's mean under a Gaussian."""
    precision, target, height = quadratic
    narrowing = precision * variance
    return height - (jnp.log1p(narrowing) + precision * (target - mean) ** 2 / (1 + narrowing)) / 2
