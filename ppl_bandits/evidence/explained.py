"""The part of a gap that a contextual model has already allowed for.

Where the split depends on the visitor, an arm's rows differ from the others' in their contexts too.
The model's own predictions for the sampled rows show how much of a gap that makes.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.moments import divided
from ppl_bandits.evidence.outcomes import Outcome, Predicted
from ppl_bandits.evidence.plays import Plays, Rivalries, distinct_tallies
from ppl_bandits.types import Floats, HostArray, Integers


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

    @classmethod
    def of(
        cls,
        plays: Plays,
        chance: Floats,
        rows: Predicted,
        outcomes: Outcome,
        place: Integers,
        origin: Floats,
    ) -> "Explained":
        """Join rows with their posterior means. Each row's arm has a `place` in `outcomes`."""
        own = outcomes.of(place)
        slopes = own.line[:, 1:]
        of_means = own.line[:, 0] + np.where(slopes != 0, slopes * (rows.mean - origin), 0).sum(-1)
        prediction = np.nan_to_num(
            np.where(np.isnan(of_means), rows.value, of_means), posinf=0, neginf=0
        )
        outcome = own.line[:, 0] + (slopes * (plays.reward - origin)).sum(-1)
        noise = own._replace(variance=rows.variance)
        inside = (slopes**2 * plays.spread).sum(-1) + plays.hidden * np.nan_to_num(noise.hidden)
        weight = plays.weight / chance

        def by_arm(x: Floats) -> Floats:
            sums = (np.bincount(place, y, len(outcomes.line)) for y in (weight * x, weight))
            return np.asarray(divided(*sums))

        left, whole = (
            weight @ ((x - by_arm(x)[place]) ** 2 + inside) for x in (outcome - prediction, outcome)
        )
        share = float(left / whole) if whole > 0 else 1.0
        return cls(plays._replace(weight=weight), chance, prediction, share, by_arm(noise.noise))

    def gaps(self, slots: Integers, base: int) -> tuple[Floats, Floats]:
        """Return the predictions' gap for each arm against `base`, and the sample's error in it."""
        plays = self.plays
        size = max(slots.max(), plays.arm.max()) + 1
        count = np.bincount(plays.arm, plays.weight, size)
        level = divided(np.bincount(plays.arm, plays.weight * self.prediction, size), count)
        apart = self.prediction - level[plays.arm]
        doubt = (1 - self.chance) * (plays.weight * apart) ** 2
        of_arms = np.bincount(plays.arm, doubt, size)
        spread = divided(np.bincount(plays.arm, plays.weight * apart**2, size), count)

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
