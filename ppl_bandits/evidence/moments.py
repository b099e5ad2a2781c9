"""The weighted moments of an arm's rewards, in which all evidence is kept.

A row that played the arm a, where b had a chance too, has the weight w = p_b / (p_a + p_b) in the
pair's side (a, b). That makes both sides cover the same occasions, in expectation. A side is an
array `[..., KINDS, terms]`. Its terms are the products of two entries of (1, reward), and last the
weight of the rewards whose spread a total has hidden. It all works on the host and under a trace.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.types import Integers

KINDS = 3
WEIGHTED, OBSERVED, EXPECTED = range(KINDS)
"""The sums under w; under w², as the variance turned out; and under w (1 - w), as it was due."""
MOST_PARTS = 12
"""Of a reward with more numbers, only the first are kept."""
OF_A_SLATE = 2.0
"""Two arms of one slate vary together, which at most doubles the variance of their difference."""

Either = Any
"""A NumPy array or a JAX one."""


def namespace(array: object) -> Any:
    """Return the module whose functions suit an array."""
    return jnp if isinstance(array, Array) else np


def num_terms(parts: int) -> int:
    """Return how many terms a reward of so many numbers has."""
    return (parts + 1) * (parts + 2) // 2 + 1


def num_parts(terms: int) -> int:
    """Undo `num_terms`."""
    return math.isqrt(2 * (terms - 1)) - 1


@functools.cache
def _products(size: int) -> tuple[Integers, Integers]:
    """Return the two entries that each term multiplies."""
    return np.triu_indices(size)


def terms_of(reward: Either, spread: Either = 0.0, hidden: Either = 0.0) -> Either:
    """Return the terms of rewards `[rows, parts]`.

    Where a reward is the mean of several, `spread` is their variance, or else `hidden` is the share
    of it that is not known.
    """
    xp = namespace(reward)
    one = xp.ones(len(reward))
    entries = [one, *reward.T]
    spreads = [0.0, *xp.broadcast_to(spread, reward.shape).T]
    products = [
        entries[first] * entries[second] + (spreads[first] if first == second else 0.0)
        for first, second in zip(*_products(len(entries)), strict=True)
    ]
    return xp.stack([*products, hidden * one]).T


def kinds_of(own: Either, rival: Either, ratio: Either, dependence: Either) -> Either:
    """Return the weights `[..., KINDS]` of rows, given the chances of their arm and of a rival."""
    xp = namespace(rival)
    share = rival / (own + rival)
    weight = ratio * share
    return xp.stack([weight, dependence * weight**2, dependence * ratio * weight * (1 - share)], -1)


def total(sums: Either, line: Either) -> Either:
    """Return the sum of an outcome, which is the `line` of (1, reward), from summed terms."""
    return (sums[..., : line.shape[-1]] * line).sum(-1)


def mean(sums: Either, line: Either) -> Either:
    """Return the mean of that outcome, or 0 where there is no weight."""
    return divided(total(sums, line), sums[..., 0])


def squares(sums: Either, line: Either, centre: Either, noise: Either) -> Either:
    """Return the sum of its squared distances from `centre`. `noise` is its variance in a total."""
    xp = namespace(sums)
    size = line.shape[-1]
    centred = line - centre[..., None] * (np.arange(size) == 0)
    first, second = _products(size)
    products = centred[..., first] * centred[..., second] * np.where(first == second, 1, 2)
    seen = xp.maximum((sums[..., :-1] * products).sum(-1), 0)
    return seen + sums[..., -1] * xp.where(sums[..., -1] > 0, noise, 0)


def divided(above: Either, below: Either) -> Either:
    """Divide by a weight, with 0 where there is none."""
    xp = namespace(below)
    return xp.where(below > 0, above / xp.where(below > 0, below, 1), 0)
