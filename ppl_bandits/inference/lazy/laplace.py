"""Laplace on a generalised linear model, corrected for skew, with online steps between refits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from ppl_bandits.inference.base import Checks, Draws, Inference
from ppl_bandits.inference.gaussian import IMPRECISE, BlockGaussian, GaussianInference
from ppl_bandits.inference.laplace import dense, problems
from ppl_bandits.inference.laplace.one_row import absorb_each
from ppl_bandits.inference.lazy.base import Refitting
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.skew import Shape, corrected
from ppl_bandits.inference.refits import Schedule
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, rarely, select, take
from ppl_bandits.numerics.newton import FUSED
from ppl_bandits.rounds import Batch, Problem, Problems, Rows, Score, has_failed
from ppl_bandits.types import Key

UNCORRECTED = Problem(
    "The posterior is too skewed for Laplace, and the draws that should correct it did not move. "
    "Centre and scale the inputs, narrow a very wide prior, or use NUTS().",
    code="laplace.uncorrected",
)
_GROWTH = 0.25
_MAX_BEND = 0.15
_LEAST_GROWTH = 0.125  # of the rows that are kept, between two refits of a large block
_LARGE = 128  # latents in a block
_LATENTS_FOR_A_ROW = 8
_BULK = 4096  # rows
_MAX_FADED = 0.1
_INVERSE_LINKS: dict[str | None, Callable[[Array], Array]] = {
    None: jnp.asarray,
    "exp": jnp.log,
    "logistic": logit,
}


class State(NamedTuple):
    """The posterior, and what it is refitted to."""

    gaussian: BlockGaussian
    mode: Array
    """The mean at the last refit."""
    latest: Batch
    """A row, along which a refit judges its precision."""
    evidence: Evidence
    schedule: Schedule
    shape: Shape


class LazyLaplace(Refitting[State], GaussianInference[State]):
    """The settings of `laplace`, applied to a part's evidence."""

    laplace: dense.DenseLaplace
    sequential: bool = eqx.field(static=True)
    problems: ClassVar[tuple[Problem, ...]] = (
        problems.UNCONVERGED,
        problems.INDEFINITE,
        IMPRECISE._replace(lasting=False),
        UNCORRECTED,
    )
    _name: ClassVar[str] = "Laplace"
    _checks: ClassVar[Checks] = Checks.REFITS

    @property
    def _online(self) -> dense.DenseLaplace:
        return dataclasses.replace(self.laplace, online=True)

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the prior."""
        prior = self._online.init(model, plan, key).gaussian
        latest = jax.tree.map(jnp.asarray, plan.example)
        schedule = Schedule.first(self.problems)
        evidence = Evidence.empty(model, plan)
        shape = Shape.gaussian(plan, *prior.mean.shape, keeps_rows=evidence.history is not None)
        return State(prior, prior.mean, latest, evidence, schedule, shape)

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Add to the evidence, and take an online step."""
        evidence, report = state.evidence.added(model, batch, fade)
        schedule = state.schedule.advanced(batch, fade, _GROWTH, self.problems)
        patience = _patience(model)

        def step() -> tuple[BlockGaussian, Array]:
            if patience and structure(model).predictor is not None:
                new, failed = absorb_each(model, state.gaussian, batch, self.laplace.tolerance)
            else:
                found, report = self._online.update(model, _dense(state), batch, fade, key)
                new = found.gaussian
                failed = has_failed(report)
            bend = in_batches(
                lambda row: _bend(model, new, state.mode, row), batch, _size_of_a_bend(model)
            )
            bent = ((batch.weight > 0) & ~(bend < _MAX_BEND)).any()
            if patience:  # on nearly separable rows, some row is bent after every refit
                kept = 0 if evidence.history is None else evidence.history.used
                bent &= schedule.changed > jnp.maximum(patience, _LEAST_GROWTH * kept)
            return new, failed | bent

        gaussian = state.gaussian
        due = jnp.array(True)
        if self.sequential and not _is_bulk(batch, evidence):
            due_anyway = _is_due(state.schedule, schedule, patience)
            gaussian, due = rarely(~due_anyway, step, (gaussian, due))
        schedule = schedule._replace(due=due)
        heaviest = take(batch, jnp.argmax(batch.weight)[None])
        heaviest = jax.tree.map(lambda new, old: new.astype(old.dtype), heaviest, state.latest)
        latest = select(heaviest.weight[0] > 0, heaviest, state.latest)
        new_state = State(gaussian, state.mode, latest, evidence, schedule, state.shape)
        return new_state, report | schedule.report(self.problems)

    def refit(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Find the mode of all the evidence, and correct the Gaussian there for skew."""
        collapsed = Collapsed(model, state.evidence)
        rows = reduction_of(model).sampled, state.evidence.history
        keys = sum(summary.keys.total for summary in reduction_of(model).summaries.values())
        found, report = self.laplace.search(
            model,
            _dense(state),
            jnp.zeros(()),
            collapsed.summarised,
            rows,
            state.latest,
            key,
            terms=keys,
        )
        history = state.evidence.history
        heavy = dense.is_heavy(found.gaussian, history)
        chunk = 0 if history is None else history.chunks.weight.shape[1]
        gaussian, shape, failed = corrected(
            collapsed.at_many_points if heavy else collapsed.log_posterior,
            found.gaussian,
            state.shape,
            random.fold_in(key, -1),
            numbers=Work.of_density(model).on(chunk + keys),
            heavy=heavy,
        )
        new = state._replace(gaussian=gaussian, mode=gaussian.mean, shape=shape)
        return new, report | {UNCORRECTED: failed}

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one posterior draw."""
        return model.constrain(state.shape.on(state.gaussian).draw(key))

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return draws, which have no formula for their density."""
        draw = state.shape.on(state.gaussian).draw
        numbers = model.dim * min(state.gaussian.blocks.size, FUSED)
        return Draws(in_batches(draw, random.key_array(key, count), numbers)[None])

    def scorer(self, model: Model, state: State, key: Key, scale: Array | None) -> Score:
        """Draw once, with the shape of any block that is skewed."""
        return state.shape.on(state.gaussian).scorer(model, key, 1.0 if scale is None else scale)

    def mean_value(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value, by draws where it is skewed."""
        by_draws = functools.partial(Inference.mean_value, self)
        return _either(by_draws, super().mean_value, model, state, rows, key)

    def value_quantile(
        self, model: Model, state: State, rows: Rows, level: Array, key: Key
    ) -> Array:
        """Return the posterior quantile of each row's value, by draws where it is skewed."""
        by_draws = functools.partial(Inference.value_quantile, self)
        return _either(by_draws, super().value_quantile, model, state, rows, level, key)


def _patience(model: Model) -> float:
    """Return how many rows a large block takes by online steps before it may be refitted.

    A refit costs size^3 and a step size^2, so the refits then add about a constant factor.
    """
    if model.param_shapes:  # whose changes only a refit follows
        return 0.0
    return max(structure(model).blocks.size - _LARGE, 0) / _LATENTS_FOR_A_ROW


def _is_bulk(batch: Batch, evidence: Evidence) -> bool:
    """Tell whether a refit would take less time than compiling an online step for a batch."""
    room = 0 if evidence.history is None else evidence.history.chunks.weight.size
    return len(batch.weight) >= max(_BULK, room // 8)


def _is_due(before: Schedule, after: Schedule, patience: float) -> Array:
    """Tell whether a refit is due whatever an online step would find."""
    if not patience:
        return after.due
    at_prior = (after.held == 0) & (after.changed == 0)
    # The steps of a large block leave the fading to the next refit.
    faded = (after.changed + after.fitted - after.held) / 2
    grown = after.due & (after.changed > patience)
    return (before.due & ~at_prior) | grown | (faded > _MAX_FADED * after.held)


def _either(
    skewed: Callable[..., Array],
    plain: Callable[..., Array],
    model: Model,
    state: State,
    *rest: object,
) -> Array:
    found: Array = jax.lax.cond(
        state.shape.used.any(),
        lambda: skewed(model, state, *rest),
        lambda: plain(model, state, *rest),
    )
    return found


def _dense(state: State) -> dense.State:
    return dense.State(state.gaussian, history=None, informed=jnp.array(True), doubt=jnp.zeros(()))


def _size_of_a_bend(model: Model) -> int:
    """Return the numbers of one row's `_bend`, which copies the root if there are several."""
    blocks = structure(model).blocks
    return blocks.size**2 if blocks.count > 1 else Work.of_density(model).on(1)


def _bend(model: Model, gaussian: BlockGaussian, mode: Array, row: Batch) -> Array:
    """Measure how stale the curvature of rows like this one has become since the refit.

    Under a logistic or a logarithmic link, the logarithm of a row's curvature changes by no more
    than its linear predictor does. The error of the mean is about half that change, times the
    change in standard deviations.
    """
    blocks = gaussian.blocks
    mean, root = gaussian.block(blocks.of(row.rows))

    def predictors(weights: Array) -> Array:
        found = []
        for name in model.observed:
            concave = model.forms[name].facts.concave
            assert concave is not None
            argument, link = concave
            variable = model.outputs.sites[name].params[argument]
            value = model.on_row(variable, blocks.given(weights), row.rows, row.reward)
            found.append(_INVERSE_LINKS[link](value).ravel())
        return jnp.concatenate(found)

    change = jnp.abs(predictors(mean) - predictors(mode[blocks.of(row.rows)]))
    sd = jnp.linalg.norm(jax.jacrev(predictors)(mean) @ root, axis=-1)
    return jnp.where(change > 0, change * jnp.maximum(1, change / sd), 0.0).max()
