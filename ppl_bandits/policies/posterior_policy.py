"""The base of policies that choose by values drawn from the posterior."""

import abc
import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, LearnerState, ModelPolicy, Rule
from ppl_bandits.rounds import Rows, Score
from ppl_bandits.system.arguments import check_integer, number_field
from ppl_bandits.types import Key, ModelFunction

_MAX_KEPT = 2**17  # numbers in the draws of whole latents that decisions share
_MAX_DRAWS = 2**16


class Values:
    """The values of one round's candidates under the posterior, as `score` gets them.

    Attributes
    ----------
    eligible
        Booleans `[candidates]`. The others are never played, so leave them out of comparisons.
    step
        The number of this decision, from 1.

    Examples
    --------
    >>> def score(self, values, key):
    ...     return values.draw(key) - values.sample.std(0)
    """

    def __init__(
        self,
        learner: Learner,
        state: LearnerState,
        rows: Rows,
        eligible: Array,
        step: Array,
        count: int,
    ) -> None:
        self._learner = learner
        self._state = state
        self._rows = rows
        self._count = count
        self.eligible = eligible
        self.step = step

    def draw(self, key: Key, scale: Array | None = None) -> Array:
        """Return the candidates' values under one fresh posterior draw.

        Parameters
        ----------
        key
            A JAX random key.
        scale
            A factor by which to widen the posterior's standard deviation, as for `Thompson`.

        Returns
        -------
        Array
            The values `[candidates]`.
        """
        model = self._learner.model
        inference = self._learner.inference
        return inference.scorer(model, self._state.posterior, key, scale)(self._rows)

    @functools.cached_property
    def mean(self) -> Array:
        """The posterior mean of each value `[candidates]`."""
        model = self._learner.model
        state = self._state
        return self._learner.inference.mean_value(model, state.posterior, self._rows, state.key)

    @functools.cached_property
    def sample(self) -> Array:
        """The values `[draws, candidates]` under the policy's number of `draws`.

        The decisions between two updates share these draws, which makes them cheap.
        """
        model = self._learner.model
        inference = self._learner.inference
        state = self._state.posterior
        key = random.fold_in(self._state.key, -1 - self._state.updated_at)
        count = self._count
        if count * model.dim > _MAX_KEPT:  # a scorer draws only the latents that these rows read
            return in_batches(self.draw, random.key_array(key, count), size_of(self._rows))
        latents = inference.sample_many(model, state, key, count)
        with model.at(inference._params(state)):
            return jax.vmap(model.value, (0, None))(latents, self._rows)


class PosteriorPolicy(ModelPolicy):
    """A policy that is written as one method, `score`, of values drawn from the posterior.

    A subclass inherits learning, input checks, health, summaries, propensities and saving. Its
    class variable `draws` says how many draws `Values.sample` holds.

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        How to get posterior draws.
    floor
        The share of decisions spread evenly over the eligible arms.
    discount
        A row weighs `discount ** (decisions made since its own)`. The prior never fades.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> class Cautious(pb.PosteriorPolicy):
    ...     def score(self, values, key):
    ...         return values.draw(key) - 0.5 * values.sample.std(0)
    >>> pb.Agent(Cautious(pb.models.bernoulli, floor=0.01), ["a", "b"]).choose().arm in "ab"
    True
    """

    model: ModelFunction = eqx.field(static=True)
    inference: Inference = eqx.field(default_factory=Auto)
    floor: float = number_field("floor", 0.0, 1.0, kw_only=True)
    discount: float = number_field("discount", 1.0, 1.0, above=True, kw_only=True)
    draws: ClassVar[int] = 128

    @abc.abstractmethod
    def score(self, values: Values, key: Key) -> Array:
        """Return a number for each candidate. The eligible one with the highest is played.

        It runs under `jit`, so write it with `jax.numpy`, and take all its randomness from `key`.

        Parameters
        ----------
        values
            The values of this round's candidates under the posterior.
        key
            A JAX random key.

        Returns
        -------
        Array
            The scores `[candidates]`.
        """

    def prepare(self, task: Task) -> Policy:
        """Read the model and settle the inference method."""
        count = check_integer("draws", self._sample_size(task), 2, _MAX_DRAWS)
        rule = Scored.of(self, count)
        draws = max(task.update_every, count)
        return self._learner(task, rule, draws, explore=self.floor, discount=self.discount)

    def _sample_size(self, task: Task) -> int:
        return self.draws

    @property
    def _plays_one_draw(self) -> bool:
        return False


class Scored(Rule):
    """A policy's `score`, with a sample of `count` draws."""

    policy: PosteriorPolicy
    count: int = eqx.field(static=True)

    @classmethod
    def of(cls, policy: PosteriorPolicy, count: int, **changes: object) -> "Scored":
        """Keep only the policy's own options, so that equal models share compiled code."""
        bare = object.__new__(type(policy))
        vars(bare).update(vars(policy), model=None, inference=None, **changes)
        return cls(bare, count)

    @property
    def compares(self) -> bool:
        """Whether one row's score may depend on the others, through draws that decisions share."""
        return self.count > 0

    @property
    def plays_one_draw(self) -> bool:
        """Whether the scores are simply the values under one posterior draw."""
        return self.policy._plays_one_draw

    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        """Return the function to maximise in decision number `step`."""

        def score(rows: Rows) -> Array:
            known = jnp.ones(len(rows.arm), bool)
            if eligible is not None and len(eligible) == len(known):  # else they are not the list
                known = eligible
            values = Values(learner, state, rows, known, step, self.count or PosteriorPolicy.draws)
            scores = jnp.asarray(self.policy.score(values, key), float)
            if scores.shape != known.shape:
                raise ValueError(
                    f"{type(self.policy).__name__}.score must return one number for each of the "
                    f"{len(known)} candidates, but gave shape {scores.shape}."
                )
            return scores

        return score
