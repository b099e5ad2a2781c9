"""Confidence limits for a mean, which hold where the sample is skewed or shows no spread.

Each limit comes from the Bayesian bootstrap of the sample with one more row, as extreme as a row
can be in that direction. For a rate that is Clopper and Pearson's interval. An amount may be larger
than any that was seen, so there the limit is at least as far out as Hall's (1992).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv, stdtrit

from ppl_bandits.types import Floats, HostArray, Integers

TAIL = 0.025
_LEAST_SKEW = 1e-4  # both formulas divide by the skew, and are at their limits by here

Number = float | HostArray


class Scale(NamedTuple):
    """What a log shows of the values that a reward can take."""

    least: float
    most: float
    is_rate: bool
    """Whether every reward is 0 or 1, so that the range is taken as certain."""

    @classmethod
    def of(cls, reward: HostArray) -> "Scale":
        """Return the range of some rewards. A constant amount may yet vary by its size."""
        if ((reward == 0) | (reward == 1)).all():
            return cls(0.0, 1.0, is_rate=True)
        least = float(reward.min())
        most = float(reward.max())
        if least == most:
            return cls(least - abs(least), most + abs(most), is_rate=False)
        return cls(least, most, is_rate=False)


class Unanswered(NamedTuple):
    """The decisions that a log lacks, since they have had no reward."""

    share: float
    low: float
    high: float
    """What they may come out at: the mean of the low rewards, or of the high ones."""

    @classmethod
    def of(cls, share: float, reward: HostArray) -> "Unanswered":
        """Judge them by the rewards that have come."""
        if not share:
            return cls(0.0, 0.0, 0.0)
        least, most, is_rate = Scale.of(reward)
        if is_rate or np.ptp(reward) == 0:
            return cls(share, least, most)
        high = reward > reward.mean()
        return cls(share, reward[~high].mean(), reward[high].mean())

    def in_a_lift(self) -> "Unanswered":
        """Return the same for the difference of two policies."""
        return self._replace(low=self.low - self.high, high=self.high - self.low)

    def widened(self, low: Number, high: Number) -> Floats:
        """Return limits that allow for them to come out at either end."""
        lowest = (1 - self.share) * low + self.share * self.low
        highest = (1 - self.share) * high + self.share * self.high
        return np.array([np.minimum(low, lowest), np.maximum(high, highest)])


class Moments(NamedTuple):
    """A sample's size and mean, and the sums of its squared and cubed deviations; or many such."""

    size: Number
    mean: Number
    squares: Number
    cubes: Number

    @classmethod
    def of(cls, sample: Floats) -> "Moments":
        """Return the moments of one sample."""
        mean = sample.mean()
        deviation = sample - mean
        square = deviation * deviation
        return cls(len(sample), mean, square.sum(), square @ deviation)

    @classmethod
    def of_powers(cls, size: HostArray, sums: HostArray) -> "Moments":
        """Return the moments of samples, from sums `[samples, 3]` of their first three powers."""
        first, second, third = sums.T
        mean = first / size
        squares = np.maximum(second - mean * first, 0)
        cubes = third - 3 * mean * second + 2 * mean**2 * first
        possible = squares**1.5  # rounding can leave more
        return cls(size, mean, squares, np.clip(cubes, -possible, possible))

    def mirrored(self) -> "Moments":
        """Return the moments of the sample with its signs changed."""
        return Moments(self.size, -self.mean, self.squares, -self.cubes)

    def joined(self, row: Number) -> "Moments":
        """Return the moments with one more row."""
        size = self.size + 1
        shift = (row - self.mean) / size
        squares = self.squares + shift**2 * size * self.size
        cubes = self.cubes + shift**3 * size * self.size * (size - 2) - 3 * shift * self.squares
        return Moments(size, self.mean + shift, squares, cubes)

    @property
    def skew(self) -> HostArray:
        """The skewness of the sample's mean, which is kept off 0."""
        cube = np.asarray(self.squares) ** 1.5
        skew = self.cubes / np.where(cube > 0, cube, 1)
        return np.asarray(np.copysign(np.maximum(np.abs(skew), _LEAST_SKEW), skew))


def upper_limit(sample: Moments, extreme: Number, is_rate: bool, tail: float = TAIL) -> HostArray:
    """Return what the true mean exceeds with a chance of `tail`, if a row may reach `extreme`."""
    sample = sample.joined(extreme)
    limit = _bootstrap_limit(sample, tail)
    if is_rate:
        return limit
    return np.asarray(np.maximum(limit, _hall_limit(sample, tail)))


def lower_limit(sample: Moments, extreme: Number, is_rate: bool) -> HostArray:
    """Return the other end of a 95% interval."""
    return 0.0 - upper_limit(sample.mirrored(), -extreme, is_rate)


def typical_extreme(mean: float, highest: Floats) -> float:
    """Return how high one more row could be, given the `highest` that each row could have been.

    Rows count by how far they reach. The very highest would make the interval needlessly wide
    wherever a few propensities are tiny.
    """
    reach = highest - mean
    reach.clip(min=0, out=reach)
    total = reach.sum()
    return float(mean + reach @ reach / total) if total else mean


class Units(NamedTuple):
    """What varies independently in a log: each row, or else each slate."""

    slate: Integers | None
    """Each row's, if any has several rows."""
    rows: Floats | float = 1.0
    """How many each has."""

    @classmethod
    def of(cls, slate: Integers | None) -> "Units":
        """Return the units of rows with these slates, if any."""
        if slate is None or slate.max() + 1 == len(slate):
            return cls(None)
        return cls(slate, np.bincount(slate).astype(float))

    @property
    def are_rows(self) -> bool:
        """Whether each is a single row."""
        return self.slate is None

    def sample(self, values: Floats) -> Floats:
        """Return a number for each unit, whose mean is that of the rows, and varies as that does.

        This is the usual linearisation of a ratio, since slates may differ in size.
        """
        if self.slate is None:
            return values
        mean = values.mean()
        return np.asarray(mean + np.bincount(self.slate, values - mean) / np.mean(self.rows))

    def extreme(self, mean: float, highest: Floats, sample: Floats) -> float:
        """Return how high one more unit could be: by one extreme row, or as high slates are."""
        of_row = typical_extreme(mean, highest)
        if self.slate is None:
            return of_row
        return max(
            mean + (of_row - mean) / float(np.mean(self.rows)), typical_extreme(mean, sample)
        )


def _bootstrap_limit(sample: Moments, tail: float) -> HostArray:
    """Match a Gamma distribution to three moments of the mean under Dirichlet weights."""
    size = sample.size
    deviation = np.sqrt(sample.squares / (size * (size + 1)))
    skew = 2 * sample.skew * np.sqrt(size * (size + 1)) / (size + 2)
    shape = 4 / skew**2
    quantile = gammaincinv(shape, np.where(skew > 0, 1 - tail, tail))
    return np.asarray(sample.mean + deviation * (quantile - shape) * skew / 2)


def _hall_limit(sample: Moments, tail: float) -> HostArray:
    """Invert the cubic that removes the skew of Student's statistic."""
    size = sample.size
    error = np.sqrt(sample.squares / (size * (size - 1)))
    skew = sample.skew
    statistic = 3 / skew * (np.cbrt(1 + skew * (stdtrit(size - 1, tail) - skew / 6)) - 1)
    return np.asarray(sample.mean - statistic * error)
