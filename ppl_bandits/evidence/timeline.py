"""Each arm's decisions and rewards by period, in a table whose periods lengthen as it fills."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.pairs import summed
from ppl_bandits.evidence.plays import Plays, distinct_pairs
from ppl_bandits.types import Floats, Integers

_MOST_PERIODS = 100
_FEWEST_PERIODS = 8
_MOST_CELLS = 2**16
# Each length is a multiple of the last. Read as seconds, they pass a minute, an hour and a day.
_LENGTHS = np.concatenate(
    [
        2.0 ** np.arange(-20, 3),
        [12, 60, 120, 240, 1200, 3600, 7200, 21_600, 43_200],
        86_400 * 2.0 ** np.arange(1000),
    ]
)


class Timeline(NamedTuple):
    """A cell for each period and arm that had a decision."""

    length: float
    start: Floats
    arm: Integers
    sums: Floats
    """`[cells, 2 + parts]`: the decisions, those of them that have a reward, and its totals."""

    @classmethod
    def empty(cls, parts: int) -> "Timeline":
        """Return no cells, for rewards with so many numbers."""
        return cls(_LENGTHS[0], np.zeros(0), np.zeros(0, np.int64), np.zeros((0, 2 + parts)))

    def with_rows(self, when: Floats, plays: Plays, num_arms: int) -> "Timeline":
        """Count rows at these times. A reward that is NaN has not come."""
        most = np.clip(_MOST_CELLS // num_arms, _FEWEST_PERIODS, _MOST_PERIODS)
        start = np.concatenate([self.start, when])
        starts = np.unique(start)
        for length in _LENGTHS[_LENGTHS.searchsorted(self.length) :]:
            starts = np.unique(np.floor(starts / length)) * length
            if len(starts) <= most:
                break
        period = np.searchsorted(starts, start, "right") - 1
        (period, arm), cell = distinct_pairs(period, np.concatenate([self.arm, plays.arm]))
        came = ~np.isnan(plays.reward[:, 0])
        new = plays.weight * np.vstack(
            [np.ones(len(when)), came, np.where(came, plays.reward.T, 0)]
        )
        sums = summed(cell, np.hstack([self.sums.T, new]).T)
        return Timeline(float(length), starts[period], arm, sums)
