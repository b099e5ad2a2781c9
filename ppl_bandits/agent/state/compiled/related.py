"""Makes a tally's decisions from draws that share their work, where a method has such draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Candidates
from ppl_bandits.types import Key

_FEW = 16  # candidates, up to which independent draws cost little
_MOST_PICKED = 32
_MOST_VALUES = 2**26


def related_decisions(
    policy: Policy, state: Any, offer: Candidates, key: Key, count: int
) -> Array | None:
    """Return the positions `[count, pick]` of decisions, or None if there is no such shortcut."""
    if not (type(offer) is Candidates and isinstance(policy, Learner)):
        return None
    pays = _FEW < offer.arm.size <= _MOST_VALUES // count and offer.pick <= _MOST_PICKED
    if not (pays and policy.rule.plays_one_draw) or (policy.by_position and offer.pick > 1):
        return None
    key_values, key_ties, key_first = random.split(key, 3)
    method = policy.inference
    found = method._related_values(policy.model, state.posterior, offer.rows, key_values, count)
    if found is None:
        return None
    best = jnp.stack([_best(key_ties, values, offer.eligible, offer.pick) for values in found])
    # Neighbours then come from different kinds of draw, so that any few are a fair sample.
    decisions = best.transpose(2, 1, 0, 3).reshape(-1, offer.pick)[:count]
    # The first is played. Related draws tally a rare arm far less steadily than independent ones,
    # so its propensity is right only if any of them could have been that one.
    return jnp.roll(decisions, random.integer(key_first, count), 0)


def _best(key: Key, values: Array, eligible: Array, pick: int) -> Array:
    """Return the positions of the best values along the last axis, in one pass for each pick.

    Values that agree to some ten digits tie. One lottery serves all the draws, each of which flips
    other bits of the tickets, so that tied candidates take turns.
    """
    size = eligible.size
    low = (1 << size.bit_length()) - 1
    order = jnp.argsort(random.bits_at(key, jnp.arange(size)))
    ticket = jnp.zeros(size, jnp.int64).at[order].set(jnp.arange(size))
    each_draw = jnp.arange(values.size // size).reshape(*values.shape[:-1], 1)
    flips = random.bits_at(random.fold_in(key, -1), each_draw).astype(jnp.int64) & low
    # These integers are in the order of the values. The ticket rides in their low bits.
    bits = jax.lax.bitcast_convert_type(values, jnp.int64)
    ordered = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    lowest = np.iinfo(np.int64).min
    ranked = jnp.where(eligible, ordered & ~low | (ticket ^ flips), lowest)
    best = [ranked.max(-1, keepdims=True)]
    for _ in range(1, pick):
        best.append(jnp.where(ranked < best[-1], ranked, lowest).max(-1, keepdims=True))
    return order[(jnp.concatenate(best, -1) & low) ^ flips]
