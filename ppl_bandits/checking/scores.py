"""Scores a reward by its place among its replicates.

Under a right model the reward is any member of its pool with equal chance. So a score that treats
the members alike has a known mean, variance and skewness, whatever the distribution.
"""

import functools

import numpy as np
from scipy.special import ndtri

from ppl_bandits.checking.replicates import POOL
from ppl_bandits.types import Floats, HostArray

SCORES = LEVEL, SPREAD, SKEW, TAILS, OUTLIERS, ZEROS = range(6)
SUMS = COUNT, SCORE, VARIANCE, THIRD, SQUARE, SLACK, OBSERVED, PREDICTED, SCATTER = range(9)
"""What is added up over rows: the score, its two moments under the model, its own square, how
far below 0 its mean may lie, and a plain quantity that a user can read beside it, with its
variance for the level."""
OUTER = 3
"""So many of a pool's lowest, and as many of its highest, lie outside its central range."""

_FAR = 1.5  # an outlier lies this many times the central 80% range from the median


def weighed(sums: HostArray, weights: HostArray) -> HostArray:
    """Add up `[groups, SUMS]` under each column of weights for the groups' scores."""
    total = weights.T @ sums
    squared = [VARIANCE, SQUARE, SCATTER]
    total[:, squared] = (weights * weights).T @ sums[:, squared]
    total[:, THIRD] = (weights * weights * weights).T @ sums[:, THIRD]
    return np.asarray(total)


@functools.cache
def _by_rank() -> Floats:
    """Return functions of the rank, averaged over each run of ties `[function, first, last]`."""
    rank = np.arange(POOL)
    z = ndtri((rank + 0.5) / POOL)
    outside = np.abs(rank - 31.5) > POOL / 2 - OUTER
    middle = np.abs(rank - 31.5) < POOL / 4
    functions = [z, z**2 / 2**0.5, z**3 / 6**0.5, z**4 / 24**0.5, outside, z < 0, middle]
    sums = np.pad(np.cumsum(functions, 1), ((0, 0), (1, 0)))
    lengths = np.maximum(rank - rank[:, None] + 1, 1)
    table: Floats = (sums[:, None, 1:] - sums[:, :-1, None]) / lengths
    return table.reshape(len(table), -1)


def _kinds(flags: HostArray) -> tuple[list[int], HostArray]:
    """Return one row of each different kind, and each row's place among those."""
    packed = np.packbits(flags, 1)
    each = packed.view(f"V{packed.shape[1]}").ravel().tolist()
    examples = {pattern: row for row, pattern in enumerate(each)}
    places = {pattern: place for place, pattern in enumerate(examples)}
    return list(examples.values()), np.array([places[pattern] for pattern in each])


def _scores(ties: HostArray, flags: HostArray) -> HostArray:
    """Return the scores `[SCORES, pools, POOL]` of the members of sorted pools."""
    scores = np.concatenate([_by_rank()[:4].take(ties, 1), 2.0 * flags])
    scores -= scores.mean(2, keepdims=True)
    # What a lower score explains is taken out, so a reward of two values has only a level.
    for lower, higher in ((LEVEL, slice(SPREAD, None)), (SPREAD, slice(TAILS, TAILS + 1))):
        base = scores[lower]
        slope = np.einsum("srp,rp->sr", scores[higher], base) / (
            np.einsum("rp,rp->r", base, base) + 1e-12
        )
        scores[higher] -= slope[..., None] * base
    return scores


def score(
    values: HostArray, weight: HostArray, trials: HostArray, slack: float
) -> tuple[HostArray, HostArray]:
    """Return the terms `[rows, SCORES, SUMS]` of pools, and each reward's first and last rank.

    `slack` is how many standard deviations the predicted level may be too high by.
    """
    pool = np.sort(values)
    rank = np.arange(POOL)
    row = np.arange(len(values))
    starts = np.ones((len(pool), POOL + 1), bool)
    starts[:, 1:-1] = pool[:, 1:] != pool[:, :-1]
    first = np.maximum.accumulate(starts[:, :-1] * rank, 1)
    last = np.minimum.accumulate(np.where(starts[:, 1:], rank, POOL)[:, ::-1], 1)[:, ::-1]
    ties = first * POOL + last
    own = (pool < values[:, :1]).sum(1)
    width = pool[:, -7:-6] - pool[:, 6:7]
    far = (np.abs(pool - pool[:, POOL // 2, None]) > _FAR * width) & (width > 0)
    flags = np.stack([far, pool == 0])

    # Pools with the same ties and flags have the same scores, and most pools are like another.
    examples, kind = _kinds(np.concatenate([starts, *flags], 1))
    scores = _scores(ties[examples], flags[:, examples])
    squares = scores * scores
    seen = scores[:, kind, own]
    variance = squares.mean(2)[:, kind]
    seen = seen * (variance > 1e-9)
    variance = variance * (variance > 1e-9)
    third = np.einsum("srp,srp->sr", squares, scores)[:, kind] / POOL
    shares = _by_rank()[4:]
    observed = [values[:, 0] / trials, *shares[:, ties[row, own]], *flags[:, row, own]]
    by_flags = (flags.sum(2) - flags[:, row, own]) / (POOL - 1)
    even = shares[:, POOL - 1, None].repeat(len(pool), 1)
    predicted = [values[:, 1:].mean(1) / trials, *even, *by_flags]

    # A heavy row is still one observation, and a light one has left the posterior wider.
    share = weight / max(1.0, (weight**2).sum() / weight.sum())
    noise = share**2 * np.maximum(1, 1 / weight)
    level = (np.array(SCORES) == LEVEL)[:, None]
    terms = [
        np.broadcast_to(share, seen.shape),
        share * seen,
        noise * variance,
        noise * share * third,
        noise * seen**2,
        share * np.sqrt(variance) * slack * level,
        share * np.array(observed),
        share * np.array(predicted),
        noise * values[:, 1:].var(1) / trials**2 * level,
    ]
    return np.array(terms).T, np.stack([first[row, own], last[row, own]])
