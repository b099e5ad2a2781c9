"""Quadratics that stand for one row's log likelihood in its predictors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Numbers

_NEWTON_STEPS = 12
_LONGEST_STEP = 1.5  # in a logit or a log rate, beyond which Newton's method overshoots


class Quadratic(NamedTuple):
    """A concave quadratic in each predictor, whose slope at x is `intercept - curvature * x`."""

    curvature: Array
    intercept: Array

    def slope(self, predictors: Array) -> Array:
        """Return the slope at some predictors."""
        return self.intercept - self.curvature * predictors

    def times(self, weight: Numbers) -> "Quadratic":
        """Return the quadratic of a row that counts so many times. Padding comes to exactly 0."""
        return Quadratic(*(jnp.where(weight > 0, weight * x, 0.0) for x in self))


def expanded(effects: Effects, at: Array, hypers: Known, row: Batch) -> Quadratic:
    """Expand a row's log likelihood around some predictors. For a Gaussian that is exact."""
    gradient = jax.grad(lambda predictors: effects.log_likelihood(predictors, hypers, row))
    curvature = jnp.maximum(-jnp.diagonal(jax.jacfwd(gradient)(at)), 0.0)
    return Quadratic(curvature, gradient(at) + curvature * at)


def most_likely(effects: Effects, mean: Array, variance: Array, hypers: Known, row: Batch) -> Array:
    """Return about the mode of a row's predictors, under a Gaussian prior and the row's weight."""

    def step(_: Array, at: Array) -> Array:
        own = expanded(effects, at, hypers, row).times(row.weight)
        move = (mean - at + variance * own.slope(at)) / (1 + variance * own.curvature)
        return at + jnp.nan_to_num(move).clip(-_LONGEST_STEP, _LONGEST_STEP)

    # From far above, Newton's method lowers a log rate by only 1 a step.
    found: Array = jax.lax.fori_loop(0, _NEWTON_STEPS, step, mean.clip(-8.0, 8.0))
    return found
