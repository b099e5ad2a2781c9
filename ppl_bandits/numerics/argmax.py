"""Maximising with ties broken at random."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.types import Key


def fair_top(key: Key, score: Array, eligible: Array, count: int = 1) -> Array:
    """Return the positions of the `count` best eligible scores, best first.

    `score` must hold no NaN. Infinite scores tie with each other like any others.
    """
    position = jnp.arange(score.size, dtype=jnp.int64)
    lottery = (random.bits_at(key, position) >> np.uint64(33)).astype(jnp.int64)
    if count > 1:
        return jnp.lexsort((lottery, -score, ~eligible))[:count]
    tied = eligible & (score == jnp.where(eligible, score, -jnp.inf).max())
    # The position rides in the low bits: a plain maximum is much cheaper than an argmax.
    return jnp.where(tied, (lottery << 32) | position, 0).max(keepdims=True) & 0xFFFFFFFF


def by_weight(key: Key, weight: Array) -> Array:
    """Return a position at random, in proportion to its weight."""
    cumulative = weight.cumsum()
    return (cumulative <= random.uniform(key) * cumulative[-1]).sum()


def promoted(score: Array, position: Array) -> Array:
    """Raise one score above all the others, which keep their order. A NaN stays."""
    top = jnp.where(jnp.isfinite(score), score, -jnp.inf).max()
    chosen = (jnp.arange(score.size) == position) & ~jnp.isnan(score)
    return jnp.where(chosen, top + 1e-9 * jnp.abs(top) + 1e-100, score)
