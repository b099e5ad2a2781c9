"""Laplace on a generalised linear model. In a bandit, it takes online steps between refits."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from ppl_bandits.inference.gaussian import IMPRECISE, BlockGaussian, GaussianInference
from ppl_bandits.inference.laplace import dense, problems
from ppl_bandits.inference.lazy.base import Refitting, Schedule
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import LOG_CONCAVE
from ppl_bandits.numerics.batching import rarely, select, take
from ppl_bandits.rounds import Batch, Problem, Problems

_GROWTH = 0.25
_MAX_BEND = 0.15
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


class LazyLaplace(Refitting, GaussianInference):
    """The settings of `laplace`, applied to a part's evidence."""

    laplace: dense.DenseLaplace
    sequential: bool = eqx.field(static=True)
    problems: ClassVar[tuple[Problem, ...]] = (
        *(problems.UNCONVERGED, problems.INDEFINITE, Problem(*IMPRECISE)),
    )

    @property
    def name(self) -> str:
        """What results call this method."""
        return "Laplace"

    @property
    def _online(self) -> dense.DenseLaplace:
        return dataclasses.replace(self.laplace, online=True)

    def init(self, model: Model, plan: Plan, key: Array) -> State:
        """Return the prior."""
        prior = self._online.init(model, plan, key).gaussian
        latest, schedule = jax.tree.map(jnp.asarray, plan.example), Schedule.first(self.problems)
        return State(prior, prior.mean, latest, Evidence.empty(model, plan), schedule)

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Array
    ) -> tuple[State, Problems]:
        """Add to the evidence, and take an online step."""
        evidence, report = state.evidence.added(model, batch, fade)
        schedule = state.schedule.advanced(batch, fade, _GROWTH, self.problems)

        def step() -> tuple[BlockGaussian, Array]:
            new, found = self._online.update(model, _dense(state), batch, fade, key)
            bend = jax.vmap(lambda row: _bend(model, new.gaussian, state.mode, row))(batch)
            bent = (batch.weight > 0) & ~(bend < _MAX_BEND)
            failed = [flag for problem, flag in found.items() if problem.failed]
            return new.gaussian, bent.any() | jnp.array(failed).any()

        gaussian, due = state.gaussian, jnp.array(True)
        if self.sequential:
            gaussian, due = rarely(~schedule.due, step, (gaussian, due))
        schedule = schedule._replace(due=due)
        heaviest = take(batch, jnp.argmax(batch.weight)[None])
        heaviest = jax.tree.map(lambda new, old: new.astype(old.dtype), heaviest, state.latest)
        latest = select(heaviest.weight[0] > 0, heaviest, state.latest)
        new_state = State(gaussian, state.mode, latest, evidence, schedule)
        return new_state, report | schedule.report(self.problems)

    def refit(self, model: Model, state: State, key: Array) -> tuple[State, Problems]:
        """Move to the mode of all the evidence."""
        summarised = Collapsed(model, state.evidence).summarised
        rows = model.reduction.sampled, state.evidence.history
        found, report = self.laplace.search(
            model, _dense(state), jnp.zeros(()), summarised, rows, state.latest, key
        )
        return state._replace(gaussian=found.gaussian, mode=found.gaussian.mean), report


def _dense(state: State) -> dense.State:
    return dense.State(state.gaussian, None, jnp.array(True), jnp.zeros(()))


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
            argument, link = LOG_CONCAVE[model.forms[name].family]
            variable = model.outputs.sites[name].params[argument]
            value = model.on_row(variable, blocks.given(weights), row.rows, row.reward)
            found.append(_INVERSE_LINKS[link](value).ravel())
        return jnp.concatenate(found)

    change = jnp.abs(predictors(mean) - predictors(mode[blocks.of(row.rows)]))
    sd = jnp.linalg.norm(jax.jacrev(predictors)(mean) @ root, axis=-1)
    return jnp.where(change > 0, change * jnp.maximum(1, change / sd), 0.0).max()
