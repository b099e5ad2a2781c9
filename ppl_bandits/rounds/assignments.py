"""Finds the best arm for each position of a slate, when a score depends on both."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.system.lazy import optax
from ppl_bandits.types import Key

# Both are shares of the scores that are compared, and never of the range of all, since a model
# may rule a place out by a score such as -1e9.
_ROUNDING = 1e-13
_TIE = 1e-10
_LARGEST = 1e150  # beside a larger score, the others would be scaled to 0


def best_assignment(key: Key, scores: Array, eligible: Array) -> Array:
    """Return a different candidate for each position, so that their scores have the highest sum.

    `scores` is `[positions, candidates]`, and holds no NaN. Ties are broken at random.
    """
    gains = _in_unit_range(scores, eligible)
    by_sorting, is_best = _by_sorting(key, gains, eligible)
    return rarely(~is_best, lambda: _by_solver(random.fold_in(key, -1), gains), by_sorting)


def _in_unit_range(scores: Array, eligible: Array) -> Array:
    """Scale finite scores into [-1, 1]. No sum of those outweighs what the others are given."""
    finite = jnp.isfinite(scores) & eligible
    scaled = jnp.where(finite, scores, 0.0).clip(-_LARGEST, _LARGEST)
    scaled /= jnp.abs(scaled).max().clip(1 / _LARGEST)
    infinite = 2 * len(scores) + 1.0
    gains = jnp.where(finite, scaled, jnp.sign(scores) * infinite)
    return jnp.where(eligible, gains, -2 * infinite**2)


def _by_sorting(key: Key, gains: Array, eligible: Array) -> tuple[Array, Array]:
    """Give the best candidates the positions that matter most, and tell whether that is optimal.

    It is for any product of an arm's number and a position's. The test costs one pass over the
    scores, where the solver took 12 ms for 100 positions, in each of a propensity's draws.
    """
    best = fair_top(key, gains.sum(0), eligible, len(gains))
    own = gains[:, best]
    others = gains.at[:, best].set(-jnp.inf)
    beats_the_rest = (own.min(-1) >= others.max(-1)).all()
    ends = own[:, np.array([0, -1])]
    spread = (ends[:, 1] - ends[:, 0]) / jnp.abs(ends).max().clip(1 / _LARGEST)
    order = jnp.argsort(jnp.round(spread / _TIE), stable=True)
    own = own[order]
    # Monge's condition: if no neighbours gain by trading places, then no arms do.
    kept = own[:-1, :-1] + own[1:, 1:]
    traded = own[:-1, 1:] + own[1:, :-1]
    size = jnp.abs(own[:-1, :-1]) + jnp.abs(own[1:, 1:])
    no_gain_by_trading = (traded - kept <= _ROUNDING * size).all()
    return jnp.zeros_like(best).at[order].set(best), beats_the_rest & no_gain_by_trading


def _by_solver(key: Key, gains: Array) -> Array:
    shuffled = jnp.argsort(random.uniform(key, gains.shape[1:]))  # which breaks ties
    positions, candidates = optax.assignment.hungarian_algorithm(-gains[:, shuffled])
    return jnp.zeros(len(gains), jnp.int64).at[positions].set(shuffled[candidates])
