"""The sums of pairs of arms, which grow with the arms and not with the history."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.moments import KINDS, OF_A_SLATE, WEIGHTED, divided
from ppl_bandits.evidence.plays import Plays, Rivalries, distinct_pairs, distinct_tallies
from ppl_bandits.types import Floats, HostArray, Integers

_MOST_PAIRS = 128 * 128
_FEWEST_ANCHORS = 5


class Pairs(NamedTuple):
    """The sides of the pairs that have met. The side (a, a) holds all of a's rows, at weight 1.

    Past 128 arms, a pair is kept only if one of its arms is an *anchor*.
    """

    keys: Integers
    """The arm that was played and its rival, as one number, in order."""
    sums: Floats
    """`[sides, KINDS, terms]`."""

    @classmethod
    def empty(cls, parts: int) -> "Pairs":
        """Return no sums, of rewards with so many numbers."""
        return cls(np.zeros(0, np.int64), np.zeros((0, KINDS, moments.num_terms(parts))))

    @classmethod
    def of(cls, plays: Plays, origin: Floats, anchors: Integers) -> "Pairs":
        """Sum resolved rows, with rewards measured from `origin`."""
        tallies, tally = distinct_tallies(plays.tally)
        (tally, arm), cell = distinct_pairs(tally, plays.arm)
        terms = moments.terms_of(plays.reward - origin, plays.spread, plays.hidden)
        plain = once = twice = summed(cell, terms, plays.weight)
        if plays.in_slate.any() or (plays.inverse != 1).any():
            weight = plays.weight * plays.inverse
            once = summed(cell, terms, weight)
            twice = summed(cell, terms, weight * plays.inverse * OF_A_SLATE**plays.in_slate)

        met = Rivalries.of(tallies, tally, arm, anchors)
        weights = moments.kinds_of(met.own_chance, met.rival_chance, 1.0, 1.0)
        sides = weights[..., None] * np.stack([once, twice, twice], 1)[met.cell]
        return cls._merged(
            np.concatenate([arm[met.cell], arm]),
            np.concatenate([met.rival, arm]),
            np.concatenate([sides, plain[:, None].repeat(KINDS, 1)]),
        )

    @classmethod
    def _merged(cls, played: Integers, rival: Integers, sums: Floats) -> "Pairs":
        (played, rival), place = distinct_pairs(played, rival)
        flat = sums.reshape(len(sums), KINDS * sums.shape[-1])
        return cls(played << 32 | rival, summed(place, flat).reshape(-1, *sums.shape[1:]))

    @property
    def arms(self) -> tuple[Integers, Integers]:
        """The arm that was played in each side, and its rival."""
        return self.keys >> 32, self.keys & 0xFFFFFFFF

    def plus(self, other: "Pairs") -> "Pairs":
        """Add two sets of sums."""
        place = np.searchsorted(self.keys, other.keys)
        known = place < len(self.keys)
        known[known] = self.keys[place[known]] == other.keys[known]
        sums = self.sums.copy()
        sums[place[known]] += other.sums[known]
        if known.all():
            return self._replace(sums=sums)
        place = place[~known]
        keys = np.insert(self.keys, place, other.keys[~known])
        return Pairs(keys, np.insert(sums, place, other.sums[~known], 0))

    def scaled(self, factor: float) -> "Pairs":
        """Let every row count for this share of its occasions."""
        return self._replace(sums=factor * self.sums)

    def among(self, anchors: Integers) -> "Pairs":
        """Drop the pairs that have no anchor."""
        played, rival = self.arms
        kept = (played == rival) | np.isin(played, anchors) | np.isin(rival, anchors)
        return self if kept.all() else Pairs(self.keys[kept], self.sums[kept])

    def side(self, played: HostArray | int, rival: HostArray | int) -> Floats:
        """Return the sums of some sides, which are 0 where the arms have not met."""
        wanted = np.asarray(played, np.int64) << 32 | rival
        if not len(self.keys):
            return np.zeros((*wanted.shape, *self.sums.shape[1:]))
        place = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        return np.asarray(self.sums[place] * (self.keys[place] == wanted)[..., None, None])

    def hub(self, arms: Integers) -> int | None:
        """Return the arm that has met these most, if any has."""
        played, rival = self.arms
        meets = np.isin(rival, arms) & (played != rival)
        if not meets.any():
            return None
        return int(np.bincount(played[meets], np.sqrt(self.sums[meets, WEIGHTED, 0])).argmax())

    def totals(self, plays: Plays, origin: Floats, num_arms: int) -> tuple[Floats, Floats]:
        """Return each arm's occasions and the sum of its first reward, with some more rows."""
        arms = np.arange(num_arms)
        occasions, total = self.side(arms, arms)[:, WEIGHTED, :2].T
        reward = plays.reward[:, 0] - origin[0]
        return (
            occasions + np.bincount(plays.arm, plays.weight, num_arms),
            total + np.bincount(plays.arm, plays.weight * reward, num_arms),
        )


def anchors_of(occasions: Floats, total: Floats, first: Integers) -> Integers:
    """Return the arms whose pairs are worth keeping: `first`, the extremes, and the most played."""
    count = max(_MOST_PAIRS // len(occasions), _FEWEST_ANCHORS)
    if len(occasions) <= count:
        return np.arange(len(occasions))
    ahead = divided(total - occasions * total.sum() / occasions.sum(), np.sqrt(occasions))
    extremes = ahead.argmax(), ahead.argmin()  # a reward may be a loss, such as churn
    ranked = [*first[: count // 2], *extremes, *np.argsort(-occasions, kind="stable")[:count]]
    return np.array(list(dict.fromkeys(ranked))[:count])


def summed(place: Integers, rows: Floats, weight: Floats | float = 1.0) -> Floats:
    """Add up the rows of a matrix that have the same place, which counts from 0."""
    return np.stack([np.bincount(place, weight * column) for column in rows.T], -1, dtype=float)
