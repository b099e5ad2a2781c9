"""Posteriors that are represented by a pool of draws."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeVar

from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.types import Key

MAX_POOL_NUMBERS = 2**28


def check_pool_size(method: str, draws: int, dim: int, remedy: str) -> None:
    """Refuse at once a pool that is past the limit."""
    if draws * dim > MAX_POOL_NUMBERS:
        raise ValueError(
            f"{method} would keep {draws:,} vectors of {dim:,} latents, past the limit of "
            f"{MAX_POOL_NUMBERS:,} numbers. {remedy}, or use SVI(guide='meanfield')."
        )


def needed_effective_size(plan: Plan) -> float:
    """Return the effective size below which a pool cannot serve the decisions of one update."""
    return min(plan.draws, 100) / 5


def effective_size(log_weight: Array) -> Array:
    """Return the number of equally weighted draws that weighted ones are worth."""
    weight = jnp.exp(log_weight - log_weight.max())
    return weight.sum() ** 2 / (weight**2).sum()


def share_to_take(log_weight: Array, gain: Array, left: Array, wanted: Array | float) -> Array:
    """Return the largest share of `gain`, up to `left`, that keeps the `wanted` effective size."""

    def too_much(halvings: Array | float) -> Array:
        return ~(effective_size(log_weight + left * 0.5**halvings * gain) >= wanted)

    def bisect(number: Array, halvings: Array) -> Array:
        trial = halvings - 64 * 0.5**number
        return jnp.where(too_much(trial), halvings, trial)

    halvings = rarely(
        too_much(0.0), lambda: jax.lax.fori_loop(0, 14, bisect, jnp.array(128.0)), jnp.zeros(())
    )
    share: Array = left * 0.5**halvings
    return share


def running_weight(log_weight: Array) -> Array:
    """Return the running sum of the normalised weights."""
    return jnp.cumsum(jax.nn.softmax(log_weight))


def systematic(cumulative: Array, key: Key, count: int) -> Array:
    """Pick `count` places by a running sum of weights, repeating as few as can be."""
    points = (random.uniform(key) + jnp.arange(count)) / count * cumulative[-1]
    return jnp.searchsorted(cumulative, points, side="right")


class _HoldsPool(Protocol):
    """A state with a pool of draws."""

    @property
    def pool(self) -> Array: ...


_Pooled = TypeVar("_Pooled", bound=_HoldsPool, default=Any)


class PoolInference(Inference[_Pooled]):
    """A method whose state holds unconstrained draws `[..., dim]` in the field `pool`."""

    def _cumulative(self, state: _Pooled) -> Array | None:
        """Return the running sum of the draws' weights, or None if they are equal."""
        return None

    def _picked(self, state: _Pooled, key: Key, count: int) -> Array:
        """Return members `[count, dim]` by weight, repeating as few as can be."""
        pool = state.pool.reshape(-1, state.pool.shape[-1])
        cumulative = self._cumulative(state)
        if cumulative is not None:
            return pool[systematic(cumulative, key, count)]
        # Equal weights need no search.
        index = random.integer(key, len(pool)) + jnp.arange(count) * len(pool) // count
        return pool[index % len(pool)]

    def sample(self, model: Model, state: _Pooled, key: Key) -> Latents:
        """Return one member of the pool."""
        return model.constrain(self._picked(state, key, 1)[0])

    def sample_many(self, model: Model, state: _Pooled, key: Key, count: int) -> Latents:
        """Return `count` members of the pool."""
        return jax.vmap(model.constrain)(self._picked(state, key, count))
