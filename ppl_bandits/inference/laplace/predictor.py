"""A generalised linear model, seen through the one number that each row's likelihood reads."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Known


def linear_predictor(
    model: Model, given: Callable[[Array], Known], weights: Array, row: Batch
) -> tuple[Array, Array]:
    """Return a row's predictor at `weights`, and its slope in them."""
    variable = structure(model).predictor
    value, slope = jax.value_and_grad(
        lambda w: model.on_row(variable, given(w), row.rows, row.reward).sum()
    )(weights)
    return value, slope


def loss_derivatives(model: Model, predictor: Array, row: Batch) -> tuple[Array, Array]:
    """Return the first two derivatives of a row's weighted loss in its predictor."""
    variable = structure(model).predictor
    assert variable is not None

    def loss(x: Array) -> Array:
        known = {variable: x.reshape(model.graph.shapes[variable])}
        return -model.row_log_likelihood(known, row.rows, row.reward)

    first, second = (
        jnp.where(row.weight > 0, row.weight * derivative, 0.0)
        for derivative in jax.jvp(jax.grad(loss), (predictor,), (jnp.ones(()),))
    )
    return first, jnp.maximum(second, 0.0)
