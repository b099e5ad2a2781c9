"""A model and an inference method, bound to a task: what every model-based policy shares."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NewType

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inference.carrying import carried_over, kinds_of, retyped
from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inference.refits import LazyInference
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.guards.batches import OUT_OF_RANGE, check_batch
from ppl_bandits.modeling.guards.rows import in_bounds, lossless, supported
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.ownership import has_own_latents, has_unclaimed_latents
from ppl_bandits.modeling.read import for_methods, read_model
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.policies.base import Feedback, Policy, Task
from ppl_bandits.policies.reward_transforms import RewardTransform
from ppl_bandits.rounds import (
    Batch,
    Candidates,
    Choice,
    Offer,
    Problem,
    Problems,
    Rows,
    Score,
    has_failed,
)
from ppl_bandits.rounds.padding import example_of
from ppl_bandits.tracing.rewrites.loops import hoisting_loop
from ppl_bandits.types import Key, ModelFunction

EXPLORE_AFTER_FAILURE = 0.5
"""The share of decisions played at random while the latest fit has failed."""

InferenceState = NewType("InferenceState", object)
"""The state of an inference method, which the layers above only hand back to that method."""


class LearnerState(NamedTuple):
    """The state of a `Learner`."""

    posterior: InferenceState
    failed: Array
    updated_at: Array
    key: Key
    """Fixed for the run, so that a Monte Carlo mean does not explore by its own noise."""
    history: History | None
    """Every row with its current weight, if the learner `records`."""
    transform: object
    price: Array | None = None
    """What a unit of cost takes off a score, if there is a budget. The caller sets it."""


class Rule(eqx.Module):
    """How a posterior scores the rows of a round."""

    @property
    def compares(self) -> bool:
        """Whether one row's score may depend on the others, through draws that decisions share."""
        return False

    @property
    def plays_one_draw(self) -> bool:
        """Whether the scores are simply the values under one posterior draw."""
        return False

    @abc.abstractmethod
    def score(
        self,
        learner: "Learner",
        state: LearnerState,
        step: Array,
        key: Key,
        eligible: Array | None,
    ) -> Score:
        """Return the function to maximise in decision number `step`."""


class Learner(Policy[LearnerState]):
    """A policy that maximises a `Rule` over an inference method's posterior."""

    model: Model = eqx.field(static=True)
    inference: Inference
    rule: Rule
    draws: int = eqx.field(static=True)
    explore: float = eqx.field(static=True)
    discount: float = eqx.field(static=True)
    transform: RewardTransform | None = None
    records: bool = eqx.field(static=True, default=False)
    forgets: bool = eqx.field(static=True, default=False)
    """Whether old rows lose weight, by the `discount` or by the caller's clock."""

    def plan(self, task: Task) -> Plan:
        """Return how the posterior is used in `task`."""
        return _plan(self.model, _transformed(task, self.transform), self.draws, self.forgets)

    def init(self, task: Task, key: Key) -> LearnerState:
        """Return the state before any update."""
        key_inference, key_fixed = random.split(key)
        plan = self.plan(task)
        history = History.empty(plan) if self.records else None
        posterior = self.inference.init(self.model, plan, key_inference)
        own = None if self.transform is None else self.transform.init(plan.example)
        return LearnerState(
            posterior=posterior,
            failed=jnp.array(False),
            updated_at=jnp.zeros((), int),
            key=key_fixed,
            history=history,
            transform=own,
        )

    def update(
        self, state: LearnerState, feedback: Feedback, key: Key, faded: Array | float = 1.0
    ) -> tuple[LearnerState, Problems]:
        """Pass the rows to the inference method, weighed by their age.

        `faded` is the share of their weight that the caller's clock has left to the earlier rows.
        """
        batch = _used(self.model, feedback.batch)
        fade = None
        own = state.transform
        if self.transform is not None:
            own, batch = self.transform.apply(own, batch, random.fold_in(key, -2))
        if feedback.replaced is not None and has_own_latents(self.model):
            state = self._forget(state, feedback.replaced, batch, random.fold_in(key, -1))
        if self.forgets:
            fade = faded * self.discount ** (feedback.now - state.updated_at).astype(float)
            age = jnp.maximum(feedback.now - feedback.decided, 0).astype(float)
            batch = batch._replace(weight=batch.weight * self.discount**age)
        posterior, problems = self.inference.update(self.model, state.posterior, batch, fade, key)
        if feedback.replaced is not None and has_unclaimed_latents(self.model):
            problems = problems | {_NOT_FORGOTTEN: feedback.replaced.any()}
        failed = has_failed(problems)
        history = None if state.history is None else state.history.extend(batch, fade)
        new = LearnerState(posterior, failed, feedback.now, state.key, history, own, state.price)
        return new, problems

    @property
    def defers(self) -> bool:
        """Whether its updates leave a refit that is due to `refit`."""
        return isinstance(self.inference, LazyInference) and self.inference.defers

    def refit(self, state: LearnerState, key: Key) -> tuple[LearnerState, Problems]:
        """Do the work that an update has deferred."""
        assert isinstance(self.inference, LazyInference)
        posterior, problems = self.inference.refit_if_due(self.model, state.posterior, key)
        failed = state.failed | has_failed(problems)
        return state._replace(posterior=posterior, failed=failed), problems

    def _forget(self, state: LearnerState, arms: Array, batch: Batch, key: Key) -> LearnerState:
        example = example_of(batch)
        plan = Plan(example, 1, self.draws, sequential=True, forgets=self.forgets)

        def forget() -> LearnerState:
            posterior = self.inference.forget(self.model, plan, state.posterior, arms, key)
            history = None if state.history is None else state.history.without(arms)
            return state._replace(posterior=posterior, history=history)

        return rarely(arms.any(), forget, state)

    def choose(self, state: LearnerState, offer: Offer, step: Array, key: Key) -> Choice:
        """Maximise the rule's score, apart from the share of decisions made at random."""
        explore = random.uniform(random.fold_in(key, 1)) < self.random_share(state)
        return self._maximise(state, offer, step, key, explore)

    def random_share(self, state: LearnerState) -> Array:
        """Return the floor, or more after a failed fit."""
        return jnp.maximum(self.explore, EXPLORE_AFTER_FAILURE * state.failed)

    def exploit(self, state: LearnerState, offer: Offer, step: Array, key: Key) -> Choice:
        """Maximise the rule's score."""
        return self._maximise(state, offer, step, key, False)

    @property
    def _decision_loop(self) -> Callable[..., Any]:
        return hoisting_loop if self.rule.compares else jax.lax.fori_loop

    def _maximise(
        self, state: LearnerState, offer: Offer, step: Array, key: Key, explore: Array | bool
    ) -> Choice:
        eligible = offer._scored if isinstance(offer, Candidates) else None
        score = self.rule.score(self, state, step, random.fold_in(key, 0), eligible)

        def of_inputs_taken(rows: Rows) -> Array:
            """Show the offer for certain that a model without `position` does not read it."""
            return score(rows if self.by_position else rows._replace(position=None))

        return offer.maximise(of_inputs_taken, random.fold_in(key, 2), explore)

    @property
    def by_position(self) -> bool:
        """Whether its model is told the position of a row."""
        return self.model.inputs.row.position is not None

    def grown(
        self, task: Task, old: Policy, state: LearnerState, key: Key
    ) -> tuple[LearnerState, Problems]:
        """Carry the posterior over to a model with more arms or levels, or with wider types."""
        assert isinstance(old, Learner)
        plan = self.plan(task)
        if self.transform is not None:
            like = eqx.filter_eval_shape(self.transform.init, plan.example)
            state = state._replace(transform=retyped(state.transform, like))
        sizes = [(x.model.num_arms, x.model.caller.level_counts) for x in (self, old)]
        same_model = sizes[0] == sizes[1] or self.model == old.model
        if same_model and kinds_of(self.inference) == kinds_of(old.inference):
            # The history may have outgrown its first buffer.
            capacity = max((x.chunks.weight.size for x in histories(state)), default=task.capacity)
            roomy = dataclasses.replace(task, capacity=capacity)
            return retyped(state, eqx.filter_eval_shape(self.init, roomy, key)), {}
        posterior, problems = carried_over(
            (self.inference, self.model), (old.inference, old.model), plan, state.posterior, key
        )
        state = state._replace(posterior=InferenceState(posterior), failed=has_failed(problems))
        return state, problems

    def input_errors(self, data: Offer | Batch) -> dict[str, Array]:
        """Object to an index out of range, and to a reward that the model cannot produce."""
        if isinstance(data, Candidates) and data.pick > 1 and self.by_position:
            placed = jax.vmap(data._at)(jnp.arange(data.pick))
            good = jax.vmap(lambda rows: in_bounds(self.model, rows))(placed)
            return {_OUT_OF_RANGE: ~good.all()}
        if isinstance(data, Offer):
            rows = data._checked if isinstance(data, Candidates) else data.rows
            return {_OUT_OF_RANGE: ~in_bounds(self.model, rows).all()}
        real = jnp.asarray(data.weight) > 0
        found = {}
        if self.transform is not None:
            found = self.transform.input_errors(data)
            data = self.transform.like(data)
        outside = real & ~in_bounds(self.model, data.rows, data.reward)
        for message, good in lossless(self.model, data.reward).items():
            found[message] = (real & ~good).any()
        for name, good in supported(self.model, data.rows, data.reward).items():
            form = self.model.forms[name]
            message = (
                f"A reward is outside the support of the site {name!r}: {form.family.__name__} "
                f"needs {form.support}. Choose a distribution that can produce it."
            )
            found[message] = (real & ~good).any()
            outside &= good  # a category past the last is an index too, but this says more
        return found | {_OUT_OF_RANGE: outside.any()}


_NOT_FORGOTTEN = Problem(
    "A replaced arm kept what was learnt about the old one, since its latents are not known to be "
    'its own. Sample them inside numpyro.plate("arm", num_arms).',
    code="arms.not_forgotten",
)
_OUT_OF_RANGE = f"An index {OUT_OF_RANGE}"


def _used(model: Model, batch: Batch) -> Batch:
    """Drop the inputs that the model does not take, so that no history stores them."""
    return batch._replace(rows=model.taken(batch.rows))


def _transformed(task: Task, transform: RewardTransform | None) -> Task:
    """Return the task with rewards like those that the model will see."""
    if transform is None:
        return task
    if isinstance(task.examples.reward, dict) or task.examples.reward.ndim != 1:
        raise ValueError("bernoulli_trial and predictor need one number as each reward.")
    return dataclasses.replace(task, examples=transform.like(task.examples))


def _plan(model: Model, task: Task, draws: int, forgets: bool) -> Plan:
    example = example_of(_used(model, task.examples))
    return Plan(example, task.capacity, draws, sequential=True, forgets=forgets)


def takes_slates(policy: Policy) -> bool:
    """Tell whether a user's policy has a model of one reward for a whole slate."""
    return isinstance(policy, ModelPolicy) and "slate" in parameters(policy.model)


class ModelPolicy(Policy[None]):
    """A user's description of a model-based policy; `prepare` turns it into a `Learner`."""

    model: eqx.AbstractVar[ModelFunction]
    inference: eqx.AbstractVar[Inference]

    def __check_init__(self) -> None:
        parameters(self.model)
        check_inference(self.inference)

    def choose(self, state: None, offer: Offer, step: Array, key: Key) -> Choice:
        """Refuse to run: call `prepare`, and use the policy that it returns."""
        raise TypeError(f"Call {type(self).__name__}.prepare(task), and use the policy it returns.")

    def _learner(
        self,
        task: Task,
        rule: Rule,
        draws: int,
        explore: float = 0.0,
        discount: float = 1.0,
        transform: RewardTransform | None = None,
    ) -> Learner:
        task = _transformed(task, transform)
        rows, reward, _ = task.examples
        model = read_model(
            self.model, rows, reward, task.num_arms, task.source, task._level_counts, task._withheld
        )
        if model.unplayable:
            raise ValueError(model.unplayable)
        check_batch(model, _used(model, task.examples), f"from {task.source}")
        if transform is not None:
            transform.check(model)
        forgets = discount < 1 or task._fades
        inference = prepare(self.inference, model, _plan(model, task, draws, forgets))
        model = for_methods(model, (inference, rule, transform))
        return Learner(
            model=model,
            inference=inference,
            rule=rule,
            draws=draws,
            explore=explore,
            discount=discount,
            transform=transform,
            forgets=forgets,
        )
