"""Tries a stopping rule at each update of a run, and records what it first says."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inputs.columns import conform, count_rows, encode, has_many_rows, one_row
from ppl_bandits.inputs.containers import listed
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely, run_by_run, select, take, unchunked
from ppl_bandits.policies.base import Feedback, Task
from ppl_bandits.policies.learner import InferenceState, Learner, LearnerState
from ppl_bandits.policies.population import Population, Prior, posterior_values
from ppl_bandits.policies.stopping import PRIOR_DRAWS, Leader, StoppingRule, Sums, trimmed
from ppl_bandits.rounds import Candidates, Problems, Rows
from ppl_bandits.sets.region import Region
from ppl_bandits.simulation.traced_env import TracedEnvironment, World
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import Booleans, Columns, Key

_LIMITS = ("expected_loss", "prob_best", "error")
_INPUTS = ("context", "eligible")
_OCCASIONS = 128  # rounds of a world, over which its arms' values are averaged
_MAX_ROWS = 2**16
# A look takes more draws only while the rule is within `_SLACK` standard errors of being met.
_FIRST_DRAWS = 32
_MORE_DRAWS = 256
_ALL_DRAWS = 10_000
_SLACK = 3.5


class StopRecord(NamedTuple):
    """What a rule first said in one run."""

    step: Array
    """How many decisions had been made, or -1 while it has not stopped."""
    loss: Array
    wrong: Array


class StopState(NamedTuple):
    """The state of a `StopEvaluator` in one run."""

    verdict: StopRecord
    prior: Array | None
    observer: LearnerState | None
    """The posterior of a policy that has none of its own."""


class StopEvaluator(eqx.Module):
    """A stopping rule, with the learner whose posterior it reads."""

    rule: StoppingRule
    learner: Learner
    prior: Prior | None
    context: Columns | None
    """Any contexts that take the place of the world's."""
    allowed: Booleans
    occasions: int = eqx.field(static=True)
    observes: bool = eqx.field(static=True)
    """Whether the learner only watches another policy play."""

    @classmethod
    def of(
        cls,
        stop: Mapping[str, object],
        learner: Learner,
        observes: bool,
        traced_env: TracedEnvironment,
        task: Task,
    ) -> "StopEvaluator":
        """Check a user's rule against a world and a learner."""
        rule = StoppingRule.of(*map(stop.get, _LIMITS))
        rule.check(learner)
        graph = traced_env.offer.graph
        offer = traced_env.offer_shapes
        if not isinstance(offer, Candidates) or isinstance(offer, Region):
            raise ValueError("stop needs a list of arms to name one of, which this world lacks.")
        if traced_env.replaces_arms:
            raise ValueError("stop needs arms that stay, but this world replaces them.")
        varies = graph.depends(graph.outputs[1], graph.inputs[1:])
        context = _contexts(stop.get("context"), task)
        occasions = _OCCASIONS if varies else 1
        occasions = occasions if context is None else count_rows(context=context)
        if occasions * traced_env.num_arms > _MAX_ROWS:
            raise ValueError(
                f"stop would compare {traced_env.num_arms:,} arms on {occasions:,} occasions "
                f"at each update, past the limit of {_MAX_ROWS:,} pairs. Use fewer of either."
            )
        prior = None if rule.error is None else Prior.of(learner.model, learner.plan(task).example)
        allowed = _allowed(stop.get("eligible"), traced_env.num_arms)
        return cls(
            jax.tree.map(np.array, rule), learner, prior, context, allowed, occasions, observes
        )

    def _population(self, traced_env: TracedEnvironment, world: World, key: Key) -> Population:
        """Return every arm's row in some rounds of the world, which are the same at each look."""

        def occasion(number: Array) -> tuple[Rows, Array]:
            offer = traced_env.offer(world, number + 1, random.fold_in(key, number))[1]
            offered = (offer.arm == jnp.arange(traced_env.num_arms)[:, None]) & offer.eligible
            rows = take(offer.rows, offered.argmax(-1))
            if self.context is not None:
                own = take(self.context, jnp.full(traced_env.num_arms, number))
                rows = rows._replace(context=own)
            return rows, offered.any(-1) & self.allowed

        rows, counted = jax.vmap(occasion)(jnp.arange(self.occasions))
        flat = unchunked(rows)
        return Population(flat, counted / counted.sum(0).clip(1))

    def start(self, traced_env: TracedEnvironment, task: Task, world: World, key: Key) -> StopState:
        """Return the state before a run's first update."""
        key_rounds, key_prior, key_init = random.split(key, 3)
        prior = None
        learner = self.learner
        if self.prior is not None:
            population = self._population(traced_env, world, key_rounds)
            prior = trimmed(
                self.prior.values(learner.model, None, population, key_prior, PRIOR_DRAWS)
            )
        verdict = StopRecord(jnp.array(-1), jnp.array(jnp.nan), jnp.array(False))
        return StopState(verdict, prior, learner.init(task, key_init) if self.observes else None)

    def look(
        self,
        stop_state: StopState,
        state: LearnerState,
        feedback: Feedback,
        traced_env: TracedEnvironment,
        world: World,
        key: Key,
    ) -> tuple[StopState, Problems]:
        """Try the rule after an update, given the policy's `state`."""
        key_rounds = random.split(key, 3)[0]
        key_now = random.fold_in(key, -1 - feedback.now)
        problems: Problems = {}
        if stop_state.observer is not None:
            state, problems = self.learner.update(stop_state.observer, feedback, key_now)
            stop_state = stop_state._replace(observer=state)
        open_ = (stop_state.verdict.step < 0) & ~state.failed & (feedback.now > 0)

        def verdict() -> StopRecord:
            population = self._population(traced_env, world, key_rounds)
            met, arm = self._named(state.posterior, population, stop_state.prior, open_, key_now)
            truth = population.average(traced_env.value(world, population.rows))
            others = population.eligible & (jnp.arange(len(truth)) != arm)
            behind = jnp.where(others, truth, -jnp.inf).max() - truth[arm]
            wrong = behind >= -1e-12 * jnp.abs(truth[arm])
            return select(met, StopRecord(feedback.now, behind.clip(0), wrong), stop_state.verdict)

        return stop_state._replace(verdict=rarely(open_, verdict, stop_state.verdict)), problems

    def _named(
        self,
        posterior: InferenceState,
        population: Population,
        prior: Array | None,
        wanted: Array,
        key: Key,
    ) -> tuple[Array, Array]:
        """Tell whether the rule is met, and return the arm of least expected loss."""
        values = self._values(posterior, population, key, _FIRST_DRAWS)
        eligible = population.eligible
        leader = Leader.of(values, eligible)
        first = leader.sums(values, eligible)
        near = wanted & self.rule.met(leader, first, eligible, prior, slack=_SLACK).any()
        arrays, static = eqx.partition(self, eqx.is_array)
        closely = run_by_run(lambda own, *rest: eqx.combine(own, static)._closely(*rest))
        arguments = arrays, posterior, population, prior, leader, first, near, key
        sums = rarely(near, functools.partial(closely, *arguments), first)
        met = near & (sums.draws >= _ALL_DRAWS) & self.rule.met(leader, sums, eligible, prior).any()
        return met, jnp.where(eligible, sums.loss[0], jnp.inf).argmin()

    def _values(
        self, posterior: InferenceState, population: Population, key: Key, count: int
    ) -> Array:
        model = self.learner.model
        inference = self.learner.inference
        return posterior_values(model, inference, posterior, population, key, count)

    def _closely(
        self,
        posterior: InferenceState,
        population: Population,
        prior: Array | None,
        leader: Leader,
        first: Sums,
        near: Array,
        key: Key,
    ) -> Sums:
        """Add draws until there are as many as an agent takes, or the rule is out of reach."""
        eligible = population.eligible

        def more(carry: tuple[Array, Sums]) -> tuple[Array, Sums]:
            own = random.fold_in(key, -carry[1].draws.astype(int))
            values = self._values(posterior, population, own, _MORE_DRAWS)
            sums = jax.tree.map(jnp.add, carry[1], leader.sums(values, eligible))
            near = self.rule.met(leader, sums, eligible, prior, slack=_SLACK).any()
            return near & (sums.draws < _ALL_DRAWS), sums

        return jax.lax.while_loop(lambda carry: carry[0], more, (near, first))[1]


def check_stop(stop: object) -> dict[str, object] | None:
    """Return a copy of a user's rule, or raise unless it holds `should_stop`'s arguments."""
    if stop is None:
        return None
    if not isinstance(stop, Mapping) or not stop.keys() <= {*_LIMITS, *_INPUTS}:
        raise ValueError(
            f"stop must be a dict such as {{'error': 0.05}}, with keys among {_LIMITS + _INPUTS}, "
            f"but got {stop!r}."
        )
    StoppingRule.of(*map(stop.get, _LIMITS))
    return dict(stop)


def _contexts(context: object, task: Task) -> Columns | None:
    if context is None:
        return None
    known = take(task.examples.rows.context, slice(1))
    rows = context if has_many_rows(context, known) else one_row("context", context, known)
    contexts: Columns | None = conform("context", encode("context", rows, None), known)
    return contexts


def _allowed(eligible: object, num_arms: int) -> Booleans:
    if eligible is None:
        return np.ones(num_arms, bool)
    arms = [
        check_integer("An eligible arm", x, 0, num_arms - 1) for x in listed("eligible", eligible)
    ]
    if not arms:
        raise ValueError("There is no eligible arm. List at least one, or leave eligible out.")
    return np.isin(np.arange(num_arms), arms)
