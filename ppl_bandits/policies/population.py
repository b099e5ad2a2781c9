"""Each arm's value, averaged over a population of occasions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Inference
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Key, Numbers


class Population(NamedTuple):
    """Rows, and the weight of each in the average of its arm."""

    rows: Rows
    weight: Numbers
    """`[occasions, arms]`, in the order of the rows. An arm's add up to 1, or to 0 for padding."""

    @property
    def eligible(self) -> Numbers:
        """Which arms are not padding."""
        return self.weight.sum(0) > 0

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
