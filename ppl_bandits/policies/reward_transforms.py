"""Stand-ins for the rewards, which a learner is taught in their place."""

import abc
from typing import Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select, take
from ppl_bandits.policies.predictors import Predictor
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key, Numbers, StateT


def single_reward(batch: Batch) -> Numbers:
    """Return the rewards of a batch that is known to have one number for each row."""
    assert not isinstance(batch.reward, dict)
    return batch.reward


def any_outside_unit_interval(batch: Batch) -> Array:
    """Tell whether a row that is not padding has a single reward outside [0, 1]."""
    reward = single_reward(batch)
    return jnp.any((batch.weight > 0) & ((reward < 0) | (reward > 1)))


class RewardTransform(eqx.Module, Generic[StateT]):
    """Turns each reward, a single number, into what the model observes."""

    def check(self, model: Model) -> None:
        """Raise if the model cannot observe what `apply` gives."""

    @abc.abstractmethod
    def init(self, example: Batch) -> StateT:
        """Return the state before any reward."""

    @abc.abstractmethod
    def apply(self, state: StateT, batch: Batch, key: Key) -> tuple[StateT, Batch]:
        """Return the next state, and the batch to learn from."""

    def like(self, batch: Batch) -> Batch:
        """Return a batch that `apply` could give, to check against the model."""
        return batch

    def input_errors(self, batch: Batch) -> dict[str, Array]:
        """Check the real rewards."""
        return {}


class BernoulliTrial(RewardTransform[None]):
    """A coin that shows 1 with a reward's probability (Agrawal and Goyal, 2012)."""

    def init(self, example: Batch) -> None:
        """Keep no state."""

    def apply(self, state: None, batch: Batch, key: Key) -> tuple[None, Batch]:
        """Flip a coin for each row."""
        reward = single_reward(batch)
        heads = random.uniform(key, batch.weight.shape) < reward
        return None, batch._replace(reward=heads.astype(reward.dtype))

    def like(self, batch: Batch) -> Batch:
        """Return each coin's likelier side."""
        reward = single_reward(batch)
        return batch._replace(reward=(reward > 0.5).astype(reward.dtype))

    def input_errors(self, batch: Batch) -> dict[str, Array]:
        """Object to a reward that is no probability."""
        outside = any_outside_unit_interval(batch)
        return {"A Bernoulli trial needs rewards in [0, 1]. Rescale them.": outside}


class Forecast(RewardTransform[StateT]):
    """An online predictor's forecast of a reward, made before it sees that reward."""

    predictor: Predictor[StateT]

    def check(self, model: Model) -> None:
        """Refuse a model that cannot observe any real number."""
        for name in model.observed:
            if not (form := model.forms[name]).real:
                raise ValueError(
                    f"A forecast can be any real number, but {form.family.__name__} needs "
                    f"{form.support}. With a predictor, use a model such as pb.models.linear."
                )

    def init(self, example: Batch) -> StateT:
        """Return the predictor's first state."""
        state: StateT = jax.tree.map(jnp.asarray, self.predictor.init(take(example.rows, 0)))
        return state

    def apply(self, state: StateT, batch: Batch, key: Key) -> tuple[StateT, Batch]:
        """Forecast and then learn each row in turn."""

        def one(state: StateT, row: Batch) -> tuple[StateT, Array]:
            forecast = jnp.asarray(self.predictor.predict(state, row.rows), float)
            if forecast.shape:
                raise ValueError(
                    f"predict must return one number, but gave shape {forecast.shape}."
                )
            learnt = self.predictor.update(state, row.rows, jnp.asarray(row.reward))
            kept = select(jnp.asarray(row.weight) > 0, learnt, state)
            before, after = (
                jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", s) for s in (state, kept)
            )
            if before != after:
                raise ValueError(
                    f"The predictor's update changed its state from {before} to {after}. Have "
                    "init return the final shapes and types, such as 0.0 for 0."
                )
            return kept, forecast

        state, forecasts = jax.lax.scan(one, state, batch)
        return state, batch._replace(reward=forecasts)

    def like(self, batch: Batch) -> Batch:
        """Return the rewards as real numbers."""
        return batch._replace(reward=single_reward(batch).astype(np.float64))
