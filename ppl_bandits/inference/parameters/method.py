"""Runs a method at fixed parameters, and now and then refits those and relearns the rows."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ppl_bandits.inference.base import Draws, Inference, Piece
from ppl_bandits.inference.history import History
from ppl_bandits.inference.merging import merged, no_hashes
from ppl_bandits.inference.parameters.objective import Guides, first_guides, log_evidence
from ppl_bandits.inference.refits import LazyInference, Schedule
from ppl_bandits.inference.svi import gaussian as svi
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading.program import pack, unpack
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely, select
from ppl_bandits.numerics.lbfgs import descend
from ppl_bandits.rounds import Batch, CheckFlags, Problem, Problems, Rows, Score, joined
from ppl_bandits.rounds.padding import example_of
from ppl_bandits.types import Key

NO_EVIDENCE = Problem(
    "The evidence is not finite, so the model's parameters were not fitted. Check their initial "
    "values and constraints, and rescale huge inputs or rewards.",
    failed=True,
    code="parameters.no_evidence",
)
UNSETTLED = Problem(
    "The evidence was still rising when the search for the model's parameters ended, so it may "
    "have no maximum. Give the parameters priors with numpyro.sample, use fewer of them, or start "
    "them nearer to their scale.",
    code="parameters.unsettled",
)
_PROBLEMS = (NO_EVIDENCE, UNSETTLED)
_GROWTH = 0.25
_NETWORK_GROWTH = 0.1
_STEPS = 25  # gradients in a round
_ROUNDS = 80  # the most in a fit
_SETTLED = 0.01  # a gain in log evidence for each parameter: that of moving by a seventh of an sd
_NETWORK = 100  # parameters; with more, a bandit refits more often, by a single round
_ANCHORED_ROWS = 50  # for each parameter; past that, the pull towards the start fades


class _Search(NamedTuple):
    """The search for the parameters, after some rounds."""

    params: Array
    guides: Guides
    loss: Array
    gain: Array
    rounds: Array


class State(NamedTuple):
    """The rows, the unconstrained parameters, and the method's own state under them."""

    history: History
    hashes: Array
    params: Array
    given: object
    schedule: Schedule


class WithParameters(LazyInference[State]):
    """A prepared `method`, which sees the parameters as constants."""

    method: Inference
    draws: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    forgets: bool = eqx.field(static=True)
    """All three as in the `Plan`."""

    @property
    def name(self) -> str:
        """What results call this method."""
        return self.method.name

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the parameters' initial values, and the method's first state."""
        given = self.method.init(model, plan, key)
        schedule = Schedule.first(_PROBLEMS)
        return State(History.empty(plan), no_hashes(), model.first_params(), given, schedule)

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and in a bandit have the method learn them."""
        history, hashes = merged(state.history, state.hashes, batch, fade)
        growth = _NETWORK_GROWTH if state.params.size > _NETWORK else _GROWTH
        schedule = state.schedule.advanced(batch, fade, growth, _PROBLEMS)
        given = state.given
        report: Problems = {}
        if self.sequential:
            with model.at(state.params):
                given, report = self.method.update(model, given, batch, fade, key)
        report = {problem: flag & ~schedule.due for problem, flag in report.items()}
        report |= schedule.report(_PROBLEMS)
        return State(history, hashes, state.params, given, schedule), report

    def refit_if_due(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """If it is due, move the parameters and relearn the rows. Then let the method refit."""
        key_search, key_init, key_update, key_refit = random.split(key, 4)
        flags = CheckFlags()
        rows = state.history.rows()
        example = example_of(rows)
        plan = Plan(example, len(rows.weight), self.draws, self.sequential, self.forgets)

        def refit() -> tuple[Array, object, Schedule, Array]:
            params, report = self._search(model, state, key_search)
            with model.at(params):
                fresh = self.method.init(model, plan, key_init)
                fade = jnp.ones(()) if plan.forgets else None
                given, found = self.method.update(model, fresh, rows, fade, key_update)
            return params, given, state.schedule.refitted(report, _PROBLEMS), flags.bits(found)

        unchanged = state.params, state.given, state.schedule, jnp.zeros((), int)
        params, given, schedule, bits = rarely(state.schedule.due, refit, unchanged)
        report = schedule.report(_PROBLEMS) | flags.flags(bits)
        if isinstance(self.method, LazyInference):
            with model.at(params):
                given, found = self.method.refit_if_due(model, given, key_refit)
            report = joined(report, found)
        return state._replace(params=params, given=given, schedule=schedule), report

    def _search(self, model: Model, state: State, key: Key) -> tuple[Array, Problems]:
        """Maximise the evidence by L-BFGS, together with any guides.

        On a bandit's first rows the maximum is at an edge, such as a noise of 0, where it would
        stop exploring. A network would learn its rows by heart. So in both cases a Cauchy prior
        holds the parameters near their start.
        """
        count = state.params.size
        held = state.schedule.held
        first = model.first_params()
        anchor = (self.sequential or count > _NETWORK) / (1 + held / (_ANCHORED_ROWS * count))
        rounds = 1 if self.sequential and count > _NETWORK else _ROUNDS
        with model.at(state.params):
            guides = first_guides(model, key)
        flat, unravel = ravel_pytree((state.params, [g and svi.no_change(g) for g in guides]))

        def round_(carry: _Search) -> _Search:
            params, guides, before, _, number = carry

            def moved(change: Array) -> tuple[Array, Guides]:
                shift, changes = unravel(change)
                each = zip(guides, changes, strict=True)
                return params + shift, [g and svi.changed(g, x) for g, x in each]

            def loss(change: Array) -> Array:
                point = moved(change)
                pull = anchor * jnp.log1p((point[0] - first) ** 2).sum()
                return pull - log_evidence(model, state.history, *point)

            found = descend(loss, flat.size, jnp.array(_STEPS), 1e-4)
            return _Search(*moved(found.point), found.value, before - found.value, number + 1)

        def rising(carry: _Search) -> Array:
            return (held > 0) & (carry.gain > _SETTLED * count)

        start = _Search(state.params, guides, jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.array(0))
        end = jax.lax.while_loop(lambda now: rising(now) & (now.rounds < rounds), round_, start)
        failed = (held > 0) & ~jnp.isfinite(end.loss)
        report = {NO_EVIDENCE: failed, UNSETTLED: rising(end) & (rounds > 1)}
        return select(failed, state.params, end.params), report

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and each parameter as the first corner of the new one."""
        fresh = self.init(
            model, dataclasses.replace(plan, capacity=state.history.chunks.weight.size), key
        )
        known = unpack(state.params, old.param_shapes).values()
        params = unpack(fresh.params, model.param_shapes)
        if [x.ndim for x in known] == [x.ndim for x in params.values()]:
            for variable, x in zip(list(params), known, strict=True):
                params[variable] = params[variable].at[tuple(map(slice, x.shape))].set(x)
        schedule = fresh.schedule._replace(held=state.schedule.held)
        packed = pack(params, model.param_shapes)
        return state._replace(params=packed, given=fresh.given, schedule=schedule), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Drop the arms' rows, and call for a refit."""
        schedule = state.schedule._replace(due=jnp.array(True))
        return state._replace(history=state.history.without(arms), schedule=schedule)

    def _params(self, state: State) -> Array:
        return state.params

    def _pieces(self, model: Model, state: State) -> list[Piece]:
        return self.method._pieces(model, state.given)

    def _at(self, job: str, model: Model, state: State, *arguments: object) -> Any:
        with model.at(state.params):
            return getattr(self.method, job)(model, state.given, *arguments)

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one draw, given the parameters."""
        return dict(self._at("sample", model, state, key))

    def sample_many(self, model: Model, state: State, key: Key, count: int) -> Latents:
        """Return `count` draws, given the parameters."""
        return dict(self._at("sample_many", model, state, key, count))

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return the method's draws for diagnostics."""
        return Draws(*self._at("examine", model, state, key, count))

    def moments(self, model: Model, state: State) -> tuple[Array, Array] | None:
        """Return the method's moments, if it has them."""
        found: tuple[Array, Array] | None = self._at("moments", model, state)
        return found

    def scorer(self, model: Model, state: State, key: Key, scale: Array | None) -> Score:
        """Draw once, and return the function that values any rows under that draw."""
        drawn: Score = self._at("scorer", model, state, key, scale)

        def score(rows: Rows) -> Array:
            with model.at(state.params):
                return drawn(rows)

        return score

    def mean_value(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value."""
        return jnp.asarray(self._at("mean_value", model, state, rows, key))

    def value_quantile(
        self, model: Model, state: State, rows: Rows, level: Array, key: Key
    ) -> Array:
        """Return the posterior quantile of each row's value."""
        return jnp.asarray(self._at("value_quantile", model, state, rows, level, key))
