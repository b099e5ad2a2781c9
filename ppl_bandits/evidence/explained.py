"""The part of a gap that a contextual model has already allowed for.

Where the split depends on the visitor, an arm's rows differ from the others' in their contexts too.
The model's own predictions for the sampled rows show how much of a gap that makes.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.evidence.moments import divided
from ppl_bandits.evidence.outcomes import Outcome, Predicted
from ppl_bandits.evidence.plays import Plays, Rivalries, distinct_tallies
from ppl_bandits.evidence.sample import Sample
from ppl_bandits.types import Floats, HostArray, Integers

_PERIODS = 16
_RICHEST = 3.0


class Explained(NamedTuple):
    """Sampled rows, each with the weight of all that it stands for, and their predictions."""

    plays: Plays
    chance: Floats
    """Of having been sampled."""
    prediction: Floats
    left: float
    """The share of the outcome's variance that the predictions leave."""
    noise: Floats
    """Each compared arm's variance under the model, on its own rows."""
    swing: float
    swing_left: float
    """The standard deviation over time of the outcome's level, and at most of the residual's."""
    asked: Floats
    shared: Floats
    """Draws `[draws, arms]` of the values: for the population that was asked about, and for the
    occasions on which each arm had rivals."""

    @classmethod
    def of(
        cls,
        sums: Sums,
        sample: Sample,
        draws: Predicted,
        outcomes: Outcome,
        place: Integers,
        asked: Floats,
    ) -> "Explained":
        """Join sampled rows with draws for them. Each row's arm has a `place` in `outcomes`."""
        plays = sample.plays
        own = outcomes.of(place)
        slopes = own.line[:, 1:]
        known = np.where(slopes != 0, slopes * (draws.mean - sums.origin), 0)
        of_means = own.line[:, 0] + known.sum(-1)
        of_means = np.where(np.isnan(of_means), draws.value, of_means)
        prediction = np.nan_to_num(of_means.mean(0), posinf=0, neginf=0)
        in_asked_units = np.where(own.nearly, of_means, draws.value)
        outcome = own.line[:, 0] + (slopes * (plays.reward - sums.origin)).sum(-1)
        noise = own._replace(variance=draws.variance.mean(0))
        inside = (slopes**2 * plays.spread).sum(-1) + plays.hidden * np.nan_to_num(noise.hidden)
        weight = plays.weight / sample.chance
        count = len(outcomes.line)

        residual = outcome - prediction
        left, whole = (
            np.average((x - by_arm(x, place, weight, count)[place]) ** 2 + inside, weights=weight)
            for x in (residual, outcome)
        )
        contested = weight * sample.chance_of_others
        return cls(
            plays=plays._replace(weight=weight),
            chance=sample.chance,
            prediction=prediction,
            left=float(left / whole) if whole > 0 else 1.0,
            noise=by_arm(noise.noise, place, weight, count),
            swing=sums.timeline.swing(np.average(slopes, 0, weight), whole),
            swing_left=_most_swing(residual, weight, plays),
            asked=asked,
            shared=np.stack([by_arm(x, place, contested, count) for x in in_asked_units]),
        )

    def season(self, moved: Floats) -> Floats:
        """Return the size of any season, given the share of it that a moving split would hide.

        The outcome's level also rises as the policy improves, and the residual's does not. A season
        that multiplies the rewards is larger for a population that earns more.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            asked, shared = (np.abs(np.median(x, 0)) for x in (self.asked, self.shared))
            richer = np.nan_to_num(divided(asked, shared)).clip(1, _RICHEST)
        return np.asarray(
            richer * np.minimum(self.swing, self.swing_left / np.maximum(1 - moved, 1e-6))
        )

    def reach(self, base: int) -> Floats:
        """Return the share of each lift's error that the shared occasions do not speak for."""
        with np.errstate(invalid="ignore", over="ignore"):
            asked, apart = (
                (x - x[:, [base]]).var(0) for x in (self.asked, self.asked - self.shared)
            )
            return np.asarray(np.nan_to_num(divided(apart, asked), nan=1.0).clip(max=1) ** 0.5)

    def levels(self, slots: Integers) -> tuple[Floats, Floats]:
        """Return the mean prediction for each arm's rows, and the sample's error in it.

        The error is NaN for an arm that has no row in the sample.
        """
        plays = self.plays
        size = max(slots.max(), plays.arm.max()) + 1
        count = np.bincount(plays.arm, plays.weight, size)
        level = by_arm(self.prediction, plays.arm, plays.weight, size)
        # A few sampled rows show little of their arm's spread, so the spread of all stands in.
        middle = np.average(self.prediction, weights=plays.weight)
        spread = np.average((self.prediction - middle) ** 2, weights=plays.weight)
        share = divided(plays.weight, count[plays.arm])
        error = spread * np.bincount(plays.arm, (1 - self.chance) * share**2, size)
        return level[slots], np.where(count > 0, error, np.nan)[slots]

    def gaps(self, slots: Integers, base: int) -> tuple[Floats, Floats]:
        """Return the predictions' gap for each arm against `base`, and the sample's error in it."""
        plays = self.plays
        size = max(slots.max(), plays.arm.max()) + 1
        count = np.bincount(plays.arm, plays.weight, size)
        level = by_arm(self.prediction, plays.arm, plays.weight, size)
        apart = self.prediction - level[plays.arm]
        doubt = (1 - self.chance) * (plays.weight * apart) ** 2
        of_arms = np.bincount(plays.arm, doubt, size)
        spread = by_arm(apart**2, plays.arm, plays.weight, size)

        tallies, tally = distinct_tallies(plays.tally)
        met = Rivalries.of(tallies, tally, plays.arm, slots[[base]])
        row = met.cell
        weight = plays.inverse[row] * met.rival_chance / (met.own_chance + met.rival_chance)
        of_base = plays.arm[row] == slots[base]
        other = np.where(of_base, met.rival, plays.arm[row])
        gap = np.zeros(len(slots))
        error = np.zeros(len(slots))
        for sign, side, arm in ((1, ~of_base, slots), (-1, of_base, slots[base])):

            def total(x: HostArray, side: HostArray = side) -> Floats:
                return np.asarray(np.bincount(other, x[row] * weight * side, size)[slots])

            whole = total(plays.weight)
            gap += sign * divided(total(plays.weight * apart), whole)
            # This is Σ doubt (w / W - 1 / n)², in which most rows have no w.
            twice = np.bincount(other, doubt[row] * weight**2 * side, size)[slots]
            own = divided(twice, whole**2) - 2 * divided(total(doubt), whole * count[arm])
            own = np.maximum(own + divided(of_arms[arm], count[arm] ** 2), 0)
            error += np.where(whole > 0, own, spread[arm])
        return gap, error


def by_arm(x: Floats, place: Integers, weight: Floats, count: int) -> Floats:
    """Return the mean of each of `count` arms, given each row's `place` among them."""
    return np.asarray(divided(*(np.bincount(place, y, count) for y in (weight * x, weight))))


def _most_swing(residual: Floats, weight: Floats, plays: Plays) -> float:
    """Return about the most by which the residuals' level may vary over time."""
    order = np.lexsort((plays.moment, plays.group, plays.step, plays.time))
    runs = [run for run in np.array_split(order, _PERIODS) if len(run)]
    levels = [np.average(residual[run], weights=weight[run]) for run in runs]
    return 1.5 * float(np.std(levels))
