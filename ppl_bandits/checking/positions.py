"""Compares positions arm for arm, since a bandit gives its best arms the best positions.

A model that lacks an effect of position credits it to the arms, so the rows of an arm that never
moves say nothing of it, and only add noise. As in the test of Cochran, Mantel and Haenszel, a
*contrast* gives each position a number, and weighs a row by how far that is from its arm's mean.
"""

import numpy as np

from ppl_bandits.checking.scores import SUMS, VARIANCE, weighed
from ppl_bandits.types import Floats, HostArray, Integers

STARTS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 20, 50])
"""The first position of each range."""
TREND = -1
"""The contrast that falls steadily down a slate. Each of the others marks a run of ranges."""

_FIRST, _LAST = np.triu_indices(len(STARTS))
_RANGES = np.arange(len(STARTS))[:, None]
_CONTRASTS = np.column_stack([(_RANGES >= _FIRST) & (_RANGES <= _LAST), -np.log2(1 + STARTS)])


def range_of(position: HostArray) -> Integers:
    """Return the range that each position falls in."""
    return np.searchsorted(STARTS, position, "right") - 1


def contrast_of(first: Integers, last: Integers) -> Integers:
    """Return the contrast that marks each run of ranges."""
    table = np.zeros((len(STARTS), len(STARTS)), int)
    table[_FIRST, _LAST] = np.arange(len(_FIRST))
    return np.asarray(table[first, last])


def described(first: int, last: int) -> str:
    """Name a run of ranges, or the side of the trend that is compared with the other."""
    if first == TREND:
        return "earlier positions"
    if last + 1 == len(STARTS):
        return f"positions from {STARTS[first]}"
    low = STARTS[first]
    high = STARTS[last + 1] - 1
    return f"position {low}" if low == high else f"positions {low} to {high}"


def _means(shown: HostArray, contrasts: Floats) -> Floats:
    """Return the mean `[arms, contrasts]` over each arm's rows."""
    return np.asarray(shown / np.maximum(shown.sum(1, keepdims=True), 1e-300) @ contrasts)


def matched(
    shown: HostArray, arm: Integers, ranges: Integers, terms: HostArray
) -> tuple[HostArray, HostArray]:
    """Add rows to `shown`, and return it with their sums `[contrasts, 2, SUMS]`.

    `shown` is `[arms, ranges]`: how much each arm has told in each range, as its scores' variance.
    The two sums are of the rows above their arm's mean, and of those below it.
    """
    cells, cell = np.unique(arm * len(STARTS) + ranges, return_inverse=True)
    sums = np.zeros((len(cells), len(SUMS)))
    np.add.at(sums, cell, terms)
    arm, ranges = np.divmod(cells, len(STARTS))
    shown = np.pad(shown, ((0, max(arm[-1] + 1 - len(shown), 0)), (0, 0)))
    shown[arm, ranges] += sums[:, VARIANCE]
    gap = _CONTRASTS[ranges] - _means(shown[arm], _CONTRASTS)
    gap[~shown[arm].any(1)] = 0  # such an arm's replicates have never varied
    return shown, np.stack([weighed(sums, side.clip(min=0)) for side in (gap, -gap)], 1)


def luck(shown: HostArray) -> Floats:
    """Return for each contrast about how far a bandit's own moves can shift its total score.

    An arm is promoted after good luck, and demoted after bad luck. The bias is the covariance of
    its mean contrast with its total score, which is 0 if all arms are shown alike or none moves.
    """
    mean = _means(shown, _CONTRASTS)
    spread = np.sqrt(np.maximum(_means(shown, _CONTRASTS**2) - mean**2, 0))
    overall = _means(shown.sum(0, keepdims=True), _CONTRASTS)
    return np.asarray(np.sqrt(shown.sum(1)) @ np.minimum(np.abs(mean - overall), spread))
