"""The four estimators of a target's value and of its lift, with their intervals."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.offline.intervals import (
    Moments,
    Scale,
    Unanswered,
    lower_limit,
    upper_limit,
)
from ppl_bandits.offline.support import MATERIAL, Logger, Support, Supports
from ppl_bandits.types import Floats, HostArray

_LEANING_ROWS = 20  # the effective rows at which an arm's weighted and plain means count alike


class Figures(NamedTuple):
    """An estimate with its 95% interval."""

    value: float
    low: float = np.nan
    high: float = np.nan

    @classmethod
    def around(cls, value: float, low: float, high: float) -> "Figures":
        """Widen an interval as far as it takes to hold the estimate."""
        if np.isnan(low):
            return cls(value)
        return cls(value, np.fmin(low, value), np.fmax(high, value))


class Estimate(NamedTuple):
    """What a log says of one target, or of the difference of two."""

    chances: HostArray
    supports: Supports
    figures: dict[str, Figures]


class _Terms(NamedTuple):
    """For each row, `base + slope * reward`. Their mean is what a seen part earns."""

    base: Floats | float
    slope: Floats

    def at(self, reward: Floats | float) -> Floats:
        terms = self.slope * reward
        terms += self.base
        return terms


class Estimators:
    """Judges targets on one log, given any expected rewards `[rows or 1, candidates]`."""

    def __init__(self, log: Log, expected: HostArray | None) -> None:
        self.logger = Logger.of(log)
        self.reward = scored_reward(log)
        self.scale = Scale.of(self.reward)
        self.unanswered = Unanswered.of(log._unanswered, self.reward)
        self._log = log
        self._expected = expected
        self._names = ["ips", "snips"] if expected is None else ["ips", "snips", "dm", "dr"]

    def value(self, chances: HostArray) -> Estimate:
        """Estimate what a target would have earned."""
        supports = Supports.of(chances, self.logger)
        support = supports.suspected
        figures = {}
        for name in self._names:
            value = self._value(name, chances, supports.proved)
            if name == "dm" or self.is_unbounded(supports):
                figures[name] = Figures(value)
                continue
            limits = self._limits(name, self._terms(name, chances, support), support)
            limits = self.unanswered.widened(*limits)
            if self.scale.is_rate:
                limits = limits.clip(0, 1)
            figures[name] = Figures.around(value, *limits)
        return Estimate(chances, supports, figures)

    def lift(self, target: Estimate, baseline: Estimate) -> Estimate:
        """Estimate how much more one target would have earned than another."""
        chances = target.chances - baseline.chances
        if not chances.any():
            nothing = Support(np.zeros(len(self.reward)), unseen=chances)
            figures = dict.fromkeys(self._names, Figures(0.0, 0.0, 0.0))
            if "dm" in figures:
                figures["dm"] = Figures(0.0)
            return Estimate(chances, Supports(nothing, nothing), figures)
        supports = Supports.of(chances, self.logger, target.supports, baseline.supports)
        support = supports.suspected
        lacking = any(x.suspected.lacking for x in (supports, target.supports, baseline.supports))
        figures = {}
        for name in self._names:
            lift = target.figures[name].value - baseline.figures[name].value
            if name == "dm" or self.is_unbounded(supports):
                figures[name] = Figures(lift)
                continue
            if name == "snips" and not lacking:
                own = self._normalised(target.supports.suspected)
                other = self._normalised(baseline.supports.suspected)
                terms = _Terms(own.base - other.base, own.slope - other.slope)
            else:  # weights of both signs cannot be normalised
                terms = self._terms("ips" if name == "snips" else name, chances, support)
            limits = self._limits(name, terms, support)
            limits = self.unanswered.in_a_lift().widened(*limits)
            if self.scale.is_rate:
                limits = limits.clip(-1, 1)
            figures[name] = Figures.around(lift, *limits)
        return Estimate(chances, supports, figures)

    def is_unbounded(self, supports: Supports) -> bool:
        """Tell whether a material part of a target is unseen, and could earn any amount."""
        return supports.proved.share > MATERIAL and not self.scale.is_rate

    def _value(self, name: str, chances: HostArray, support: Support) -> float:
        if name == "dm":
            return float(self._direct(chances).mean())
        if name != "dr" and not support.weight.any():
            return np.nan
        value = self._terms(name, chances, support).at(self.reward).mean()
        if support.unseen.any():
            guess = self._expected if name == "dr" else self._arm_means(support.weight)
            assert guess is not None
            value += support.earned(guess, self.logger).mean()
        return float(value)

    def _direct(self, chances: HostArray) -> Floats:
        assert self._expected is not None
        return np.asarray(np.einsum("...c,...c", chances, self._expected))

    def _terms(self, name: str, chances: HostArray, support: Support) -> _Terms:
        weight = support.weight
        if name == "snips" and weight.any():
            return self._normalised(support)
        if name != "dr":
            return _Terms(0.0, weight)
        assert self._expected is not None
        predicted = self._direct(chances) - support.earned(self._expected, self.logger)
        return _Terms(predicted - weight * self.logger.played(self._expected), weight)

    def _normalised(self, support: Support) -> _Terms:
        """Linearise the ratio sum(w r) / sum(w), for the share of each row that is seen."""
        weight = support.weight
        seen = 1 - support.masses()[0]
        ratio = weight @ self.reward / weight.sum()
        slope = weight * seen.mean() / weight.mean()
        return _Terms(ratio * (seen - slope), slope)

    def _arm_means(self, weight: Floats) -> HostArray:
        """Guess each candidate's reward from what its arm earned under the weights.

        An arm that lacks support has few rows, with very unequal weights. So the guess leans on the
        arm's plain mean, and that in turn on the mean of all the rows. In a slate, it is of
        what the arm earned beyond its positions' means.
        """
        arm = self._log._batch.rows.arm
        offers = self._log._offers
        position = self._log._position
        reward = self.reward
        if position is not None:
            of_position = np.bincount(position, reward)[position] / np.bincount(position)[position]
            reward = reward - of_position

        def total(column: Floats | None) -> Floats:
            return np.asarray(np.bincount(arm, column, len(self._log.arms)), float)

        plain = (total(reward) + reward.mean()) / (total(None) + 1)
        met = total(weight)
        typical = np.divide(total(weight**2), met, out=np.ones(len(met)), where=met > 0)
        lean = _LEANING_ROWS * typical
        means = (total(weight * reward) + lean * plain) / (met + lean)
        table = means[offers.arm]
        table = table if len(table) == 1 else table[offers.pool]
        if position is not None:
            table = (table + of_position[:, None]).clip(self.scale.least, self.scale.most)
        return np.asarray(table)

    def _limits(self, name: str, terms: _Terms, support: Support) -> Floats:
        """Give the unseen part its worst rewards for one limit, and its best for the other."""
        least, most, is_rate = self.scale
        units = self.logger.units
        is_rate = is_rate and units.are_rows  # a slate's mean may take any value
        seen = units.sample(terms.at(self.reward))
        if len(seen) < 2 and not is_rate:
            return np.full(2, np.nan)
        positive, negative = support.masses()
        ends = [terms.at(reward) for reward in self._extreme_rewards(name)]
        lowest = np.minimum(*ends)
        highest = np.maximum(*ends)
        if positive.any() or negative.any():
            worst = np.broadcast_to(positive * least - negative * most, lowest.shape)
            best = np.broadcast_to(positive * most - negative * least, lowest.shape)
            below = Moments.of(seen + units.sample(worst))
            above = Moments.of(seen + units.sample(best))
            lowest += worst
            highest += best
        else:
            below = above = Moments.of(seen)
        low = lower_limit(below, -units.extreme(-float(below.mean), -lowest, -seen), is_rate)
        high = upper_limit(above, units.extreme(float(above.mean), highest, seen), is_rate)
        return np.array([low, high])

    def _extreme_rewards(self, name: str) -> tuple[Floats | float, Floats | float]:
        """Return the least and the most that each row could well have earned."""
        if name != "dr" or self.scale.is_rate or np.ptp(self.reward) == 0:
            return self.scale.least, self.scale.most
        assert self._expected is not None
        predicted = self.logger.played(self._expected)
        residual = self.reward - predicted
        return predicted + residual.min(), predicted + residual.max()
