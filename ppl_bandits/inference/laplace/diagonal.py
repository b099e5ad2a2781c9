"""Online diagonal Laplace for a generalised linear model, at the cost of the weights touched.

For logistic regression this is Algorithm 3 of Chapelle and Li (2011).
"""

import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from ppl_bandits.inference.gaussian import FactorGaussian, GaussianInference, merged
from ppl_bandits.inference.laplace import problems
from ppl_bandits.inference.laplace.predictor import linear_predictor, loss_derivatives
from ppl_bandits.inference.nesting import carried
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.ownership import owned_by
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics.batching import all_finite
from ppl_bandits.numerics.roots import increasing_root
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.types import Key

_TRIED_ROWS = 8
_MAX_FACTOR = 1.25  # in a standard deviation, as for any other approximation


class State(NamedTuple):
    """Each weight's mean and standard deviation."""

    gaussian: FactorGaussian


class DiagonalLaplace(GaussianInference[State]):
    """Newton's method with conjugate gradients, over the weights that a batch touches."""

    max_steps: int = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    _name: ClassVar[str] = "Laplace"

    @property
    def _diagonal(self) -> bool:
        return True

    def _unchecked(self, model: Model) -> list[str]:
        found = f"That spread was checked on {_TRIED_ROWS} rows only"
        if self.sequential:
            found = "That spread was not checked"
        return [
            "The posterior is diagonal online Laplace, which ignores all correlations between "
            "latents, so the spread of an arm's value can be off by several times. "
            f"{found}."
        ]

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the prior, whose typical centre and spread are its exact mean and sd."""
        return State(FactorGaussian.diagonal(*model.typical()))

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Move the touched weights to the mode, and add the curvature there to their precision."""
        mean = state.gaussian.mean
        sd = state.gaussian.sd
        active = structure(model).active
        if fade is not None:
            prior_mean, prior_sd = model.typical()
            kept = fade / sd**2
            fresh = (1 - fade) / prior_sd**2
            mean = (kept * mean + fresh * prior_mean) / (kept + fresh)
            sd = (kept + fresh) ** -0.5
        index = jax.vmap(active.positions)(batch.rows, batch.reward)
        touched = jnp.arange(model.dim)
        slot = index
        if index.size < model.dim:
            touched, slot = jnp.unique(
                index, return_inverse=True, size=index.size, fill_value=model.dim
            )
        predictor, x = jax.vmap(functools.partial(linear_predictor, model, active.given))(
            mean[index], batch
        )
        design = _Design(slot.reshape(index.shape), x * sd[index], touched.size)
        move, curvature, good = self._mode(model, design, predictor, batch)
        report = {problems.NO_STEP: ~good}
        if not self.sequential:
            at_mode = predictor + design.times(move)
            bend = jax.vmap(functools.partial(loss_derivatives, model))(at_mode, batch)[1]
            report[problems.CORRELATED] = good & _misjudges_rows(design, bend, curvature, batch)
        move = jnp.where(good, move, 0.0)
        curvature = jnp.where(good, curvature, 1.0)
        old_sd = sd.at[touched].get(mode="clip")
        mean = mean.at[touched].add(move * old_sd, mode="drop")
        sd = sd.at[touched].set(old_sd * jax.lax.rsqrt(curvature), mode="drop")
        return State(FactorGaussian.diagonal(mean, sd)), report

    def grown(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Keep the old weights, and start the new ones at their prior."""
        mean, sd = model.typical()
        kept = carried(old.shapes, model.shapes)
        mean = mean.at[kept].set(state.gaussian.mean)
        sd = sd.at[kept].set(state.gaussian.sd)
        return State(FactorGaussian.diagonal(mean, sd)), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Return the arms' weights to their prior."""
        mean, sd = model.typical()
        own = owned_by(model, arms, model.shapes)
        return State(
            FactorGaussian.diagonal(
                jnp.where(own, mean, state.gaussian.mean), jnp.where(own, sd, state.gaussian.sd)
            )
        )

    def _mode(
        self, model: Model, design: "_Design", start: Array, batch: Batch
    ) -> tuple[Array, Array, Array]:
        """Return the mode and the Hessian's diagonal there, in units of the old sd."""
        derivatives = jax.vmap(functools.partial(loss_derivatives, model))
        squares = design._replace(x=design.x * jax.vmap(merged)(design.slot, design.x))

        def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            u, _, count = carry
            predictor = start + design.times(u)
            slope, curvature = derivatives(predictor, batch)
            gradient = u + design.transposed(slope)
            diagonal = 1 + squares.transposed(curvature)
            direction = design.solved(curvature, diagonal, -gradient)
            change = design.times(direction)

            def along(t: Array) -> tuple[Array, Array]:
                slope, curvature = derivatives(predictor + t * change, batch)
                first = (u + t * direction) @ direction + slope @ change
                return first, direction @ direction + curvature @ change**2

            one = jnp.ones(())
            length = increasing_root(along, 0 * one, one, one, 1e-3 / (1 + jnp.abs(change).max()))
            return u + length * direction, -gradient @ direction, count + 1

        u, decrement, _ = jax.lax.while_loop(
            lambda carry: (carry[1] > self.tolerance**2) & (carry[2] < self.max_steps),
            step,
            (jnp.zeros(design.size), jnp.array(jnp.inf), jnp.array(0)),
        )
        diagonal = 1 + squares.transposed(derivatives(start + design.times(u), batch)[1])
        return u, diagonal, (decrement <= self.tolerance**2) & all_finite((u, diagonal))


class _Design(NamedTuple):
    """A sparse matrix with `size` columns; row i holds `x[i]` in the columns `slot[i]`."""

    slot: Array
    x: Array
    size: int

    def times(self, vector: Array) -> Array:
        return (self.x * vector[self.slot]).sum(-1)

    def transposed(self, vector: Array) -> Array:
        return jnp.zeros(self.size).at[self.slot].add(self.x * vector[:, None])

    def solved(self, curvature: Array, diagonal: Array, vector: Array) -> Array:
        """Divide by the Hessian whose rows have this `curvature`, given its `diagonal`."""
        found: Array = cg(
            lambda v: v + self.transposed(curvature * self.times(v)),
            vector,
            tol=1e-4,
            maxiter=200,
            M=lambda v: v / diagonal,
        )[0]
        return found


def _misjudges_rows(design: _Design, curvature: Array, diagonal: Array, batch: Batch) -> Array:
    """Tell whether the sd of a row's predictor is far from that under the whole Hessian.

    No check of single latents shows this: each step of a random walk can be about right, while
    their sum is several times too wide.
    """
    real = jnp.cumsum(batch.weight > 0)
    places = (jnp.arange(_TRIED_ROWS) + 0.5) / _TRIED_ROWS * real[-1]

    def is_off(row: Array) -> Array:
        x = jnp.zeros(design.size).at[design.slot[row]].add(design.x[row])
        ratio = (x @ (x / diagonal)) / (x @ design.solved(curvature, diagonal, x))
        return jnp.abs(jnp.log(ratio)) > 2 * jnp.log(_MAX_FACTOR)

    off: Array = jax.lax.map(is_off, jnp.searchsorted(real, places))
    return off.any()
