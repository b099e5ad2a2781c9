"""A generalised linear model, seen through the one number that each row's likelihood reads."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Known

LogLikelihood = Callable[[Array, Batch], Array]
_LOOKUP = 32  # numbers in a product of matrices that take as long as one that is looked up


def linear_predictor(
    model: Model, given: Callable[[Array], Known], weights: Array, row: Batch
) -> tuple[Array, Array]:
    """Return a row's predictor at `weights`, and its slope in them."""
    variable = structure(model).predictor
    value, slope = jax.value_and_grad(
        lambda w: model.on_row(variable, given(w), row.rows, row.reward).sum()
    )(weights)
    return value, slope


def row_loss(model: Model, predictor: Array, row: Batch) -> Array:
    """Return minus a row's log likelihood at its predictor, before its weight."""
    variable = structure(model).predictor
    assert variable is not None
    known = {variable: predictor.reshape(model.graph.shapes[variable])}
    return -model.row_log_likelihood(known, row.rows, row.reward)


def loss_derivatives(model: Model, predictor: Array, row: Batch) -> tuple[Array, Array]:
    """Return the first two derivatives of a row's weighted loss in its predictor."""
    slope = jax.grad(lambda x: row_loss(model, x, row))
    first, second = (
        jnp.where(row.weight > 0, row.weight * derivative, 0.0)
        for derivative in jax.jvp(slope, (predictor,), (jnp.ones(()),))
    )
    return first, jnp.maximum(second, 0.0)


def at_many_points(model: Model, of_rows: Model) -> LogLikelihood:
    """Return the log likelihood of `of_rows`, in the form that is quickest for many `z` at once.

    It is `model` with the sites whose rows are kept. Where that pays, the rows are laid out as a
    matrix, so that one product takes the place of a lookup for each row and point.
    """
    proved = structure(model)
    variable = proved.predictor
    blocks = proved.blocks
    if variable is None or of_rows.observed != model.observed:
        return of_rows.log_likelihood
    work = Work.of(model, variable)
    if model.dim + work.shared_reads > _LOOKUP * work.row:
        return of_rows.log_likelihood

    def laid_out(row: Batch) -> tuple[Array, Array]:
        offset, x = linear_predictor(model, blocks.given, jnp.zeros(blocks.size), row)
        own = jnp.arange(blocks.count)[:, None] == blocks.of(row.rows)
        return offset, jnp.where(own, x, 0.0).ravel()

    def of_row(predictor: Array, row: Batch) -> Array:
        return jnp.where(row.weight > 0, -row.weight * row_loss(model, predictor, row), 0.0)

    def log_likelihood(z: Array, batch: Batch) -> Array:
        offset, design = jax.vmap(laid_out)(batch)
        return jax.vmap(of_row)(offset + design @ blocks.split(z).ravel(), batch).sum()

    return log_likelihood
