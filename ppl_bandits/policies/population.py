"""Each arm's value, averaged over a population of occasions."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Inference
from ppl_bandits.modeling.derived.generation import prior_sampler
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.sharing import shared
from ppl_bandits.types import Key


class Population(NamedTuple):
    """Rows, and the weight of each in the average of its arm."""

    rows: Rows
    weight: Array
    """`[occasions, arms]`, in the order of the rows. An arm's add up to 1, or to 0 for padding."""

    @property
    def eligible(self) -> Array:
        """Which arms are not padding."""
        return self.weight.any(0)

    def average(self, values: Array) -> Array:
        """Return each arm's average of a value for each row."""
        return jnp.where(self.weight > 0, self.weight * values.reshape(self.weight.shape), 0).sum(0)


@compiled
def posterior_values(
    model: Model,
    inference: Inference,
    state: InferenceState,
    population: Population,
    key: Key,
    count: int,
    measure: Model | None = None,
) -> Array:
    """Return `count` draws of each arm's average value, or of the value of the model `measure`."""
    rows = population.rows
    if measure is None and len(population.weight) == 1:  # a scorer serves one context, but faster
        return in_batches(
            lambda key: population.average(inference.scorer(model, state, key, None)(rows)),
            random.key_array(key, count),
            size_of(rows),
        )
    valued = measure or model

    def of_draw(key: Key) -> Array:
        latents = inference.sample(model, state, key)
        with valued.at(inference._params(state)):
            return population.average(valued.value(latents, rows))

    return in_batches(of_draw, random.key_array(key, count), size_of(rows) + model.dim)


class Prior(eqx.Module):
    """Draws a model's latents from their priors."""

    sampler: Callable[[Key, Batch], Latents]
    example: Batch

    @classmethod
    def of(cls, model: Model, example: Batch) -> "Prior":
        """Trace the model; not under a trace."""
        return cls(shared(lambda: prior_sampler(model, example), Prior, model, example), example)

    def values(
        self, model: Model, params: Array | None, population: Population, key: Key, count: int
    ) -> Array:
        """Return `count` draws of each arm's average value."""

        def of_draw(key: Key) -> Array:
            latents = self.sampler(key, self.example)
            with model.at(params):
                return population.average(model.value(latents, population.rows))

        size = size_of(population.rows) + model.dim
        return in_batches(of_draw, random.key_array(key, count), size)
