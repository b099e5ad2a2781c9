"""Rank-one steps of a full Gaussian, for the rows of a generalised linear model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import IMPRECISE, BlockGaussian
from ppl_bandits.inference.laplace import problems
from ppl_bandits.inference.laplace.predictor import linear_predictor, loss_derivatives, row_loss
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import all_finite, max_over_runs
from ppl_bandits.numerics.newton import project, transform
from ppl_bandits.numerics.roots import increasing_root
from ppl_bandits.numerics.square_root import imprecise, shrink_root
from ppl_bandits.rounds import Batch, Problems, has_failed

_Carry = tuple[BlockGaussian, Array]
_STEPS = np.linspace(-6, 6, 161)  # their sinh is in sd: dense near the mode, and out to 200


def absorb_row(
    model: Model, gaussian: BlockGaussian, row: Batch, tolerance: float, *, matched: bool = False
) -> tuple[BlockGaussian, Problems]:
    """Take one row of a generalised linear model, whose new mode lies on a known line.

    A `matched` step moves to the mean and variance along that line, in place of the mode.
    """
    index = gaussian.blocks.of(row.rows)
    mean, root = gaussian.block(index)
    predictor, x = linear_predictor(model, gaussian.blocks.given, mean, row)
    projection = project(x, root)
    variance = (projection**2).sum()

    def stationarity(pull: Array) -> tuple[Array, Array]:
        slope, curvature = loss_derivatives(model, predictor + variance * pull, row)
        return pull + slope, 1 + variance * curvature

    slope, curvature = loss_derivatives(model, predictor, row)
    low = jnp.minimum(0, -slope)
    high = jnp.maximum(0, -slope)
    precision = tolerance * jax.lax.rsqrt(variance) / (1 + variance + variance * curvature)
    pull = increasing_root(stationarity, low, high, -slope / (1 + variance * curvature), precision)
    curvature = loss_derivatives(model, predictor + variance * pull, row)[1]
    if matched:
        pull, curvature = _matched(model, row, predictor, variance, pull, curvature)
    good = all_finite((pull, variance * curvature))
    pull, curvature, projection = (
        jnp.where(good, part, 0.0) for part in (pull, curvature, projection)
    )
    new_mean = mean + pull * transform(root, projection)
    blurred = good & (row.weight > 0) & imprecise(mean, root, x[None], curvature)
    new = gaussian.with_block(index, new_mean, shrink_root(root, projection, curvature))
    return new, {problems.NO_STEP: ~good, IMPRECISE: blurred}


def absorb_each(
    model: Model, gaussian: BlockGaussian, batch: Batch, tolerance: float
) -> tuple[BlockGaussian, Array]:
    """Take a matched step for each row in turn, and tell whether any failed."""

    def step(number: Array | int, carry: _Carry) -> _Carry:
        row = jax.tree.map(lambda x: jnp.asarray(x)[number], batch)
        new, report = absorb_row(model, carry[0], row, tolerance, matched=True)
        return new, carry[1] | has_failed(report)

    start = gaussian, jnp.array(False)
    if len(batch.weight) == 1:
        return step(0, start)
    end = max_over_runs(jnp.where(batch.weight > 0, jnp.arange(len(batch.weight)) + 1, 0))
    found: _Carry = jax.lax.fori_loop(0, end, step, start)
    return found


def _matched(
    model: Model, row: Batch, predictor: Array, variance: Array, pull: Array, curvature: Array
) -> tuple[Array, Array]:
    """Turn the pull and curvature of the predictor's mode into those of its mean and variance."""
    sd = jnp.sqrt(variance / (1 + variance * curvature))
    change = variance * pull + sd * np.sinh(_STEPS)
    loss = row.weight * jax.vmap(lambda x: row_loss(model, x, row))(predictor + change)
    log_mass = np.log(np.cosh(_STEPS)) - change**2 / (2 * variance) - loss
    mass = jax.nn.softmax(jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf))
    mean = mass @ change
    narrowing = jnp.maximum(1 / (mass @ (change - mean) ** 2) - 1 / variance, 0.0)
    # A row that the posterior is sure of, or that is padding, gives the quadrature nothing.
    usable = (variance * curvature > 1e-9) & all_finite((mean, narrowing))
    return jnp.where(usable, mean / variance, pull), jnp.where(usable, narrowing, curvature)
