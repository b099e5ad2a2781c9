"""Each arm's decisions and rewards by period, in a table whose periods lengthen as it fills."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.moments import divided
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

    def swing(self, slopes: Floats, noise: float, errors: float = 1.0) -> float:
        """Return the standard deviation over time of a line of the rewards.

        What its variance `noise` could explain, within so many standard `errors`, is left out.
        """
        starts, period = np.unique(self.start, return_inverse=True)
        of_cells = np.column_stack([self.sums[:, 1], self.sums[:, 2:] @ slopes])
        variances = [0.0]
        for most in (4, 16, len(starts)):  # a slow change shows best in long periods
            count, total = summed(period * most // len(starts), of_cells).T
            others = np.count_nonzero(count) - 1
            between = divided(total**2, count).sum() - total.sum() ** 2 / count.sum()
            variances.append(between - noise * (others + errors * np.sqrt(2 * others)))
        return float(np.sqrt(max(variances) / self.sums[:, 1].sum()))

    def within_arms(self) -> "Timeline":
        """Measure each arm's rewards from their own mean."""
        of_arms = summed(self.arm, self.sums)
        level = divided(of_arms[:, 2:], of_arms[:, 1:2])[self.arm]
        apart = self.sums[:, 2:] - self.sums[:, 1:2] * level
        return self._replace(sums=np.hstack([self.sums[:, :2], apart]))

    def with_rows(self, when: Floats, plays: Plays, num_arms: int) -> "Timeline":
        """Count rows at these times. A reward that is NaN has not come."""
        most = np.clip(_MOST_CELLS // num_arms, _FEWEST_PERIODS, _MOST_PERIODS)
        start = np.concatenate([self.start, when])
        starts = np.unique(start)
        shortest = max(self.length, np.abs(starts).max() * 2.0**-53)
        for length in _LENGTHS[_LENGTHS.searchsorted(shortest) :]:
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
