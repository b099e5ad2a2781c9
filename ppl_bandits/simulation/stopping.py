"""Tries a stopping rule at each update of a run, and records what it first says."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.evidence.outcomes import Outcome, Parts, predicted
from ppl_bandits.evidence.sequential import beats
from ppl_bandits.inputs.columns import conform, count_rows, encode, has_many_rows, one_row
from ppl_bandits.inputs.containers import listed
from ppl_bandits.modeling.derived.reward_moments import RewardMoments
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely, run_by_run, select, take, unchunked
from ppl_bandits.policies.base import Feedback, Task
from ppl_bandits.policies.learner import InferenceState, Learner, LearnerState
from ppl_bandits.policies.population import Population, posterior_values
from ppl_bandits.policies.stopping import StoppingRule, Sums
from ppl_bandits.rounds import Candidates, Problems, Rows
from ppl_bandits.sets.region import Region
from ppl_bandits.sets.solved_slates import SolvedSlates
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.simulation.like_for_like import MOST_ARMS, Keeper, Kept, leader_of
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
    shown: Array
    """Whether each arm has had a reward."""
    observer: LearnerState | None
    """The posterior of a policy that has none of its own."""


class StopEvaluator(eqx.Module):
    """A stopping rule, with the learner whose posterior it reads."""

    rule: StoppingRule
    learner: Learner
    keeper: Keeper | None
    known: RewardMoments | None
    """Both only for a rule with an `error`."""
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
        graph = traced_env.offer.graph
        offer = traced_env.offer_shapes
        if not isinstance(offer, Candidates) or isinstance(offer, Region):
            raise ValueError("stop needs a list of arms to name one of, which this world lacks.")
        if isinstance(offer, SolvedSlates | WholeSlates):
            raise ValueError(
                "stop names the best single arm, but here a solver picks the slates, or a reward "
                "is for a whole slate, so no arm is best by itself. Leave stop out."
            )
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
        keeper = known = None
        if rule.error is not None:
            if traced_env.num_arms > MOST_ARMS:
                raise ValueError(
                    f"stop's error keeps sums for each pair of arms, and {traced_env.num_arms:,} "
                    f"arms are past its limit of {MOST_ARMS}. Use fewer, or another limit."
                )
            shared = not varies and offer.context is None
            parts = Parts.of(take(task.examples.reward, slice(1)), learner.model)
            keeper = Keeper(traced_env.num_arms, offer.pick, parts, shared)
            known = RewardMoments.of(learner.model)
        return cls(
            rule=jax.tree.map(np.array, rule),
            learner=learner,
            keeper=keeper,
            known=known,
            context=context,
            allowed=_allowed(stop.get("eligible"), traced_env.num_arms),
            occasions=occasions,
            observes=observes,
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

    def start(self, task: Task, key: Key) -> StopState:
        """Return the state before a run's first update."""
        key_init = random.split(key, 3)[2]
        return StopState(
            verdict=StopRecord(jnp.array(-1), jnp.array(jnp.nan), jnp.array(False)),
            shown=jnp.zeros(task.num_arms, bool),
            observer=self.learner.init(task, key_init) if self.observes else None,
        )

    def look(
        self,
        stop_state: StopState,
        evidence: Kept | None,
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
        shown = stop_state.shown.at[feedback.batch.rows.arm].max(feedback.batch.weight > 0)
        stop_state = stop_state._replace(shown=shown)
        open_ = (stop_state.verdict.step < 0) & ~state.failed & (feedback.now > 0)

        def verdict() -> StopRecord:
            population = self._population(traced_env, world, key_rounds)
            met = open_
            arm = None
            if evidence is not None:
                proved, arm = self._proved(evidence, state.posterior, population, met, key_now)
                met &= proved
            if self.rule.reads_posterior:
                met, arm = self._named(state.posterior, population, arm, met, key_now)
            truth = population.average(traced_env.value(world, population.rows))
            others = population.eligible & (jnp.arange(len(truth)) != arm)
            behind = jnp.where(others, truth, -jnp.inf).max() - truth[arm]
            wrong = behind >= -1e-12 * jnp.abs(truth[arm])
            record = StopRecord(feedback.now, behind.clip(0), wrong)
            return select(met & shown[arm], record, stop_state.verdict)

        return stop_state._replace(verdict=rarely(open_, verdict, stop_state.verdict)), problems

    def _proved(
        self,
        evidence: Kept,
        posterior: InferenceState,
        population: Population,
        wanted: Array,
        key: Key,
    ) -> tuple[Array, Array]:
        """Tell whether an arm beats all the others like for like, and return that arm."""
        assert self.known is not None
        assert self.keeper is not None
        assert self.rule.error is not None
        model = self.learner.model
        eligible = jnp.asarray(population.eligible)
        draws = predicted(self.known, self.learner.inference, posterior, population, key, model)
        binary = self.keeper.parts.binary
        outcomes = Outcome.fitted(draws, jnp.nan_to_num(evidence.origin), binary)
        possible = eligible & ~outcomes.excluded
        by_rewards = (outcomes.exact | ~possible).all() & self.keeper.shared
        arm = jnp.where(
            by_rewards,
            leader_of(evidence.sums, outcomes, possible),
            jnp.where(possible, draws.value.mean(0), -jnp.inf).argmax(),
        )
        settled = ~possible | (jnp.arange(len(possible)) == arm)
        level = self.rule.error / eligible.sum()

        def is_proved(by_model: Array) -> Array:
            sides = evidence.sums[arm], evidence.sums[:, arm]
            return jnp.all(settled | beats(*sides, outcomes.of(arm), outcomes, level, by_model))

        def also_by_model() -> Array:
            values = self._values(posterior, population, random.fold_in(key, -1), _MORE_DRAWS)
            lead = values[:, arm, None] - values
            return is_proved(jnp.nan_to_num(lead.mean(0) / lead.std(0)))

        proved = is_proved(jnp.full(len(possible), jnp.inf))
        return rarely(wanted & proved & ~by_rewards, also_by_model, proved), arm

    def _named(
        self,
        posterior: InferenceState,
        population: Population,
        arm: Array | None,
        wanted: Array,
        key: Key,
    ) -> tuple[Array, Array]:
        """Tell whether an arm meets the other limits: by default, that of least expected loss."""
        eligible = jnp.asarray(population.eligible)
        first = Sums.of(self._values(posterior, population, key, _FIRST_DRAWS), eligible)
        near = wanted & (eligible & self.rule.is_near(first, _SLACK)).any()
        arrays, static = eqx.partition(self, eqx.is_array)
        closely = run_by_run(lambda own, *rest: eqx.combine(own, static)._closely(*rest))
        arguments = arrays, posterior, population, first, near, key
        sums = rarely(near, functools.partial(closely, *arguments), first)
        if arm is None:
            arm = jnp.where(eligible, sums.loss[0], jnp.inf).argmin()
        return near & (sums.draws >= _ALL_DRAWS) & self.rule.is_near(sums, 0.0)[arm], arm

    def _values(
        self, posterior: InferenceState, population: Population, key: Key, count: int
    ) -> Array:
        model = self.learner.model
        inference = self.learner.inference
        return posterior_values(model, inference, posterior, population, key, count)

    def _closely(
        self, posterior: InferenceState, population: Population, first: Sums, near: Array, key: Key
    ) -> Sums:
        """Add draws until there are as many as an agent takes, or the rule is out of reach."""
        eligible = jnp.asarray(population.eligible)

        def more(carry: tuple[Array, Sums]) -> tuple[Array, Sums]:
            own = random.fold_in(key, -carry[1].draws.astype(int))
            values = self._values(posterior, population, own, _MORE_DRAWS)
            sums = jax.tree.map(jnp.add, carry[1], Sums.of(values, eligible))
            near = (eligible & self.rule.is_near(sums, _SLACK)).any()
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
    contexts: Columns | None = conform("context", encode("context", rows, {}), known)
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
