"""The Gaussian latents at one value of the scales, and the affine terms that rows read of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.sparsity.predictors import Predictors
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics.tree_cholesky import Factor, Precision, Terms
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Columns


class Frame(NamedTuple):
    """A value of the scales, and the cells that rows read as affine functions there."""

    scales: Array
    """The latents that are not Gaussian, unconstrained."""
    origin: Array
    """The coordinates from which the unknowns are measured, which keeps rounding small."""
    cells: Array
    """Each cell's vector along its own path, as `[cells, width]`."""


class Member(NamedTuple):
    """A Gaussian over the unknowns of a frame."""

    frame: Frame
    factor: Factor
    skew: Array | None = None
    """How each unknown's standard normal is bent, if the model has latents that call for that."""


class Prior(NamedTuple):
    """The joint prior density, as exp(`log_scale` - sum of squares / 2)."""

    frame: Frame
    precision: Precision
    log_scale: Array


def others_at(model: Model, scales: Array) -> Latents:
    """Return the latents that are not Gaussian."""
    own = sparsity_of(model).scales
    return own.constrain(scales) if own else {}


def latents_at(model: Model, frame: Frame, unknowns: Array) -> Latents:
    """Return all the latents."""
    others = others_at(model, frame.scales)
    return sparsity_of(model).coordinates.at(frame.origin + unknowns, others).latents | others


def prior_at(model: Model, scales: Array, origin: Array) -> Prior:
    """Return the prior at a value of the scales."""
    proof = sparsity_of(model)
    tree = proof.tree
    others = others_at(model, scales)
    point = proof.coordinates.at(origin, others)

    def slopes(direction: Array) -> list[Array]:
        found: list[Array] = jax.jvp(
            lambda x: proof.coordinates.at(x, others).arrays, (origin,), (direction,)
        )[1]
        return found

    # No term reads two unknowns of one column, so one derivative serves all of a column's.
    # The barrier keeps XLA from working these out in its slow interpreter.
    columns = jax.lax.optimization_barrier(jnp.asarray(tree.columns()))
    directions = (columns[:, None] == np.arange(1, tree.width)).astype(float)
    each = zip(point.arrays, jax.vmap(slopes, 1, 1)(directions), strict=True)
    cells, steps = (jnp.column_stack(pair) for pair in each)
    precision = Precision.zero(tree).added(
        tree, Terms(proof.step_leaves, steps), jnp.ones(len(steps))
    )
    log_scale = model.log_density(proof.gaussian, point.latents | others) + point.log_jacobian
    log_scale += (steps[:, 0] ** 2).sum() / 2
    if proof.scales:
        log_scale += proof.scales.log_prior(scales)
    return Prior(Frame(scales, origin, cells), precision, log_scale)


def terms_of(
    model: Model, frame: Frame, predictors: list[Predictors], rows: Rows, reward: Columns | None
) -> Terms:
    """Return the terms of some predictors, with all of one row's before the next's."""
    proof = sparsity_of(model)
    tree = proof.tree
    others = model.given(others_at(model, frame.scales))

    def of_row(row: Rows, reward: Columns | None) -> Terms:
        def predicted(touched: Known) -> Array:
            return jnp.concatenate([x.of(others | touched, row, reward) for x in predictors])

        positions = proof.fields.positions_by_read(row, reward)
        touched = {read: frame.cells[own, 0] for read, own in positions.items()}
        constants = predicted(touched)
        vectors = jnp.zeros((len(constants), tree.width))
        leaves = [jnp.full((len(constants), 1), tree.size)]
        for read, jacobian in jax.jacrev(predicted)(touched).items():
            own = positions[read].ravel()
            slopes = jacobian.reshape(len(constants), -1)
            vectors += slopes @ frame.cells[own] if own.size > 1 else slopes * frame.cells[own]
            if read not in proof.border_reads:
                # An index that is masked out may point anywhere, so only cells with a slope count.
                leaves.append(
                    jnp.where(slopes != 0, jnp.asarray(proof.cell_leaves)[own], tree.size)
                )
        candidates = jnp.concatenate(leaves, -1)
        deepest = jnp.asarray(tree.depth)[candidates].argmax(-1)
        return Terms(
            candidates[jnp.arange(len(constants)), deepest], vectors.at[:, 0].set(constants)
        )

    leaves, vectors = jax.vmap(of_row)(rows, reward)
    return Terms(leaves.ravel(), vectors.reshape(leaves.size, -1))
