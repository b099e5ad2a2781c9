"""Laplace with a full Hessian for each block, for any differentiable model."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.inference.gaussian import (
    IMPRECISE,
    BlockGaussian,
    GaussianInference,
    gaussian_prior,
)
from ppl_bandits.inference.growth import renewed, widened_gaussian
from ppl_bandits.inference.history import History
from ppl_bandits.inference.laplace import problems
from ppl_bandits.inference.laplace.one_row import absorb_row
from ppl_bandits.inference.laplace.predictor import (
    LogLikelihood,
    at_many_points,
    linear_predictor,
)
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.ownership import owned_by
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import lbfgs, newton, random
from ppl_bandits.numerics.batching import select, take
from ppl_bandits.numerics.square_root import imprecise
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.types import Key

_DESCENDS = 512  # latents in a block, above which the mode is first sought without Hessians
_MAX_DESCENT = 300
_HEAVY = 2**20  # numbers behind one gradient, above which a run takes longer than compiling
_PROBES = 8
# At probes one sd out along every axis: the mean gap in log density per latent, and the worst
# axis's relative gap in slope. A Beta(1, n) on the logit scale gives 0.2; a funnel more than 1.
_MAX_GAP = 0.5


class State(NamedTuple):
    """The last good fit, and the rows if the method refits."""

    gaussian: BlockGaussian
    history: History | None
    informed: Array
    """Whether `gaussian` can stand in for the prior."""
    doubt: Array
    """Online, the weight that is left on the latest fit that was far from Gaussian."""


class DenseLaplace(GaussianInference[State]):
    """Newton's method in coordinates whitened by the previous fit."""

    diagonal: bool = eqx.field(static=True)
    online: bool = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    _name: ClassVar[str] = "Laplace"

    @property
    def _diagonal(self) -> bool:
        return self.diagonal

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the prior if it is Gaussian, and else a rough stand-in for it."""
        proved = structure(model)
        exact = proved.glm and not self.diagonal
        if exact:
            start = gaussian_prior(model, proved.blocks, {})
        else:
            centre, spread = map(proved.blocks.split, model.typical())
            start = BlockGaussian(centre, jax.vmap(jnp.diag)(spread), proved.blocks)
        return State(
            start, None if self.online else History.empty(plan), jnp.array(exact), jnp.zeros(())
        )

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Move to the new mode, or keep the previous fit and report why not."""
        proved = structure(model)
        old = state.gaussian
        rank_one = proved.predictor is not None and len(batch.weight) == 1 and fade is None
        if self.online and rank_one and not self.diagonal:
            gaussian, of_row = absorb_row(model, old, take(batch, 0), self.tolerance)
            return state._replace(gaussian=gaussian), of_row

        history = None if state.history is None else state.history.extend(batch, fade)
        # Online, the last posterior holds the prior once; what fades of it is topped up.
        kept = (self.online & state.informed) * (1.0 if fade is None else fade)

        terms = len(batch.weight) if self.online else 0

        def of_batch(z: Array) -> Array | float:
            return model.log_likelihood(z, batch) if self.online else 0.0

        state, report = self.search(
            model, state, kept, of_batch, (model, history), batch, key, terms=terms
        )
        return state._replace(history=history), report

    def search(
        self,
        model: Model,
        state: State,
        kept: Array,
        log_likelihood: Callable[[Array], Array | float],
        rows: tuple[Model, History | None],
        batch: Batch,
        key: Key,
        *,
        terms: int,
    ) -> tuple[State, Problems]:
        """Find the mode under a `log_likelihood`, and that of `rows` under their own model.

        The share `kept` of the prior is the last fit. `batch` holds the latest rows.
        `log_likelihood` evaluates the model on so many `terms`, such as rows.
        """
        proved = structure(model)
        old = state.gaussian
        history = rows[1]
        work = Work.of_density(model)
        of_chunk: LogLikelihood = rows[0].log_likelihood
        if is_heavy(old, history):
            of_chunk = at_many_points(model, rows[0])

        def point(u: Array) -> Array:
            return old.blocks.join(old.mean + newton.transform(old.root, u))

        def of_prior(z: Array) -> Array:
            return -jnp.where(kept < 1, (1 - kept) * model.log_prior(z), 0.0) - log_likelihood(z)

        def loss(u: Array) -> Array:
            z = point(u)
            of_rows = 0.0 if history is None else history.differentiable_total(of_chunk, z)
            return kept * (u**2).sum() / 2 + of_prior(z) - of_rows

        def expansion(u: Array, root: Array) -> newton.Expansion:
            # The terms are added up before they meet the roots, whose products cost size^3.
            z = old.mean + newton.transform(old.root, u)
            along = old.root @ root

            def of_term(term: Callable[[Array], Array], count: int) -> newton.Expansion:
                numbers = work.on(count)
                return newton.derivatives(lambda x: term(old.blocks.join(x)), z, along, numbers)

            def of_rows(chunk: Batch) -> newton.Expansion:
                return of_term(lambda z: -of_chunk(z, chunk), len(chunk.weight))

            found = of_term(of_prior, terms)
            if history is not None:
                found = history.total(of_rows, found)
            value, gradient, hessian = newton.whitened(found, along)
            if self.online:
                value += kept * (u**2).sum() / 2
                gradient += kept * newton.project(u, root)
                hessian += kept * root.mT @ root
            return value, gradient, hessian

        key_start, key_probe = random.split(key)
        start = jnp.zeros_like(old.mean)
        if not proved.glm:  # a symmetric start can be a saddle, which Newton never leaves
            start += jnp.where(state.informed, 0.0, 0.1) * random.normal(key_start, start.shape)
        elif old.blocks.size > _DESCENDS:
            # A gradient costs size^2, so that many are cheaper than one more Hessian.
            start = lbfgs.descend(
                lambda u: loss(u.reshape(old.mean.shape)),
                model.dim,
                jnp.array(_MAX_DESCENT),
                self.tolerance / model.dim**0.5,
            ).point.reshape(old.mean.shape)
        found = newton.minimise(
            expansion,
            start,
            jnp.broadcast_to(jnp.eye(old.blocks.size), old.root.shape),
            self.max_steps,
            self.tolerance,
        )
        good = found.converged & found.definite
        report: Problems = {
            problems.UNCONVERGED: ~found.converged,
            problems.INDEFINITE: found.converged & ~good,
        }
        if self.online:
            report[problems.NO_STEP] = ~good & (batch.weight > 0).any()
        doubt = state.doubt * kept
        if not proved.glm:
            signs = jnp.sign(random.normal(key_probe, (_PROBES // 2, *start.shape)))
            signs = jnp.concatenate([signs, -signs])
            probes = found.point + newton.transform(found.root, signs)
            value, gradient = jax.vmap(jax.value_and_grad(loss))(probes)
            gap = jnp.abs((value - found.value) / model.dim - 0.5).mean()
            steepness = (signs * newton.project(gradient, found.root)).mean(0)
            worst = jnp.maximum(gap, jnp.abs(steepness - 1).max())
            doubt = jnp.maximum(doubt, good & ~(worst < _MAX_GAP))
            report[problems.NOT_GAUSSIAN] = doubt > 0.1
        root = _diagonal_root(found.root) if self.diagonal else found.root
        new = BlockGaussian(old.blocks.split(point(found.point)), old.root @ root, old.blocks)
        if proved.predictor is not None:  # a refit is judged afresh each time
            lost = IMPRECISE if self.online else IMPRECISE._replace(lasting=False)
            report[lost] = good & _blurred(model, new, take(batch, jnp.argmax(batch.weight)))
        informed = state.informed | (good & (batch.weight > 0).any())
        return State(select(good, new, old), None, informed, doubt), report

    def grown(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Refit, or online swap the old prior for the new."""
        if not self.online:
            refitted: tuple[State, Problems] = super().grown(model, plan, old, state, key)
            return refitted
        guess = self.init(model, plan, key).gaussian
        new, good = widened_gaussian(state.gaussian, guess, old.log_prior, model.log_prior)
        if self.diagonal:
            new = BlockGaussian(new.mean, _diagonal_root(new.root), new.blocks)
        return state._replace(gaussian=new), {problems.UNCONVERGED: ~good}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Refit, or online draw the arms' latents afresh from the prior's own Gaussian."""
        if not self.online:
            return super().forget(model, plan, state, arms, key)
        prior = self.update(model, self.init(model, plan, key), plan.example, None, key)[0].gaussian
        new = renewed(state.gaussian, prior, owned_by(model, arms, model.free_shapes))
        if self.diagonal:
            new = BlockGaussian(
                new.mean, jax.vmap(jnp.diag)(jnp.linalg.norm(new.root, axis=-1)), new.blocks
            )
        return state._replace(gaussian=new)


def is_heavy(gaussian: BlockGaussian, history: History | None) -> bool:
    """Tell whether gradients cost so much that they are best taken many at a time."""
    rows = 0 if history is None else history.chunks.weight.size
    return gaussian.root.size + rows * gaussian.mean.size > _HEAVY


def _diagonal_root(root: Array) -> Array:
    """Keep only the diagonal of the precision, given an upper-triangular root."""
    inverse = solve_triangular(root, jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape))
    return jax.vmap(jnp.diag)(jax.lax.rsqrt((inverse**2).sum(-2)))


def _blurred(model: Model, gaussian: BlockGaussian, row: Batch) -> Array:
    """Judge the precision of a generalised linear model's posterior along an absorbed row."""
    mean, root = gaussian.block(gaussian.blocks.of(row.rows))
    x = linear_predictor(model, gaussian.blocks.given, mean, row)[1]
    return jnp.logical_and(row.weight > 0, imprecise(mean, root, x[None]))
