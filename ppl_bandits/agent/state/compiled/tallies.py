"""Repeats a decision many times, to find its propensity."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.state.compiled.related import related_decisions
from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, max_over_runs, parts_of_type, size_of, take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Candidates
from ppl_bandits.types import Key, StateT

_MANY = 1024  # candidates, from which it pays to find those that can win
_SHORTEST = 128
_RANKING = 12  # draws of all the candidates, which rank them
_TESTING = 24  # and those which test the ranks
_MARGIN = 2  # a shortlist is this many times as long as the test found it had to be


def tally(
    policy: Policy,
    state: Any,
    offer: Candidates,
    step: Array,
    key: Key,
    draws: int,
    played: int,
) -> tuple[Array, Array]:
    """Return the positions `[draws, pick]` of many decisions, and whether any was blind.

    The first `played` are distributed exactly as the policy's. Among many candidates, the rest
    are made among a shortlist that holds every winner of some draws which had no say in it.
    """
    keys = random.key_array(key, draws)
    many = type(offer) is Candidates and offer.arm.size >= _MANY and offer.pick <= _SHORTEST
    pays = played <= _TESTING < draws // 4
    related = None
    if pays and played:  # their noise does no harm to a propensity, but would to a report
        related = related_decisions(policy, state, offer, random.fold_in(key, -2), draws)
    if related is not None:
        own, blind = _decisions(policy, state, offer, step, keys[:played])
        # Only plain draws notice a value that is NaN, and then choose at random.
        return jnp.where(blind, related.at[:played].set(own), related), blind
    if not (many and pays and isinstance(policy, Learner) and not policy.rule.compares):
        return _decisions(policy, state, offer, step, keys)
    tested, blind = _decisions(policy, state, offer, step, keys[:_TESTING])
    scores = in_batches(
        lambda key: policy.rule.score(policy, state, step, key, None)(offer.rows),
        random.key_array(random.fold_in(key, -1), _RANKING),
        size_of(offer.rows),
    )
    hope = jnp.nan_to_num(scores.mean(0) + 3 * scores.std(0), nan=jnp.inf)
    ranked = jnp.lexsort((-hope, ~offer.eligible))
    rank = jnp.zeros_like(ranked).at[ranked].set(jnp.arange(ranked.size))

    def among(length: int) -> tuple[Array, Array]:
        kept = ranked[:length]
        arm, features, eligible = take((offer.arm, offer.features, offer.eligible), kept)
        short = Candidates(arm, offer.context, features, eligible, offer.pick)
        positions, blind = _decisions(policy, state, short, step, keys[_TESTING:])
        return kept[positions], blind

    lengths = sorted({_SHORTEST, ranked.size // 8, ranked.size})
    too_short = (_MARGIN * rank[tested].max() >= np.array(lengths[:-1])).sum()
    branches = [functools.partial(among, length) for length in lengths]
    rest, also_blind = jax.lax.switch(max_over_runs(too_short), branches)
    return jnp.concatenate([tested, rest]), blind | also_blind


def numbers_drawn(state: object) -> int:
    """Return how many numbers a decision draws at least, where latents are tied in blocks."""
    return sum(gaussian.blocks.size for gaussian in parts_of_type(state, BlockGaussian))


def _decisions(
    policy: Policy[StateT], state: StateT, offer: Candidates, step: Array, keys: Array
) -> tuple[Array, Array]:
    def decision(key: Array) -> tuple[Array, Array | bool]:
        choice = policy.exploit(state, offer, step, Key(key))
        return choice.position, choice.blind

    positions, blind = in_batches(decision, keys, max(offer._work, numbers_drawn(state)))
    return positions, jnp.any(blind)
