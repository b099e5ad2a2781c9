"""The sums of pairs of arms, which grow with the arms and not with the history."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.moments import KINDS, OF_A_SLATE, WEIGHTED, divided
from ppl_bandits.evidence.plays import Plays, Rivalries, distinct_pairs, distinct_tallies
from ppl_bandits.types import Floats, HostArray, Integers

_MOST_PAIRS = 128 * 128
_FEWEST_ANCHORS = 4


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
        dependence = np.where(plays.in_slate, OF_A_SLATE, 1.0)
        once = plays.weight * plays.inverse
        twice = once * plays.inverse * dependence
        of_cells = summed(cell, np.stack([once, twice, twice], -1)[..., None] * terms[:, None])

        met = Rivalries.of(tallies, tally, arm, anchors)
        weights = moments.kinds_of(met.own_chance, met.rival_chance, 1.0, 1.0)
        keys = arm[met.cell] << 32 | met.rival
        sides = cls._merged(keys, weights[..., None] * of_cells[met.cell])
        return sides.plus(cls.pooled(plays, origin))

    @classmethod
    def pooled(cls, plays: Plays, origin: Floats) -> "Pairs":
        """Return only the sides (a, a)."""
        terms = moments.terms_of(plays.reward - origin, plays.spread, plays.hidden)
        keys, sums = cls._merged(plays.arm << 32 | plays.arm, plays.weight[:, None] * terms)
        return cls(keys, sums[:, None].repeat(KINDS, 1))

    @classmethod
    def _merged(cls, keys: Integers, sums: Floats) -> "Pairs":
        keys, place = np.unique(keys, return_inverse=True)
        return cls(keys, summed(place, sums))

    def plus(self, other: "Pairs") -> "Pairs":
        """Add two sets of sums."""
        keys = np.concatenate([self.keys, other.keys])
        return self._merged(keys, np.concatenate([self.sums, other.sums]))

    def scaled(self, factor: float) -> "Pairs":
        """Let every row count for this share of its occasions."""
        return self._replace(sums=factor * self.sums)

    def among(self, anchors: Integers) -> "Pairs":
        """Drop the pairs that have no anchor."""
        played = self.keys >> 32
        rival = self.keys & 0xFFFFFFFF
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
        played = self.keys >> 32
        rival = self.keys & 0xFFFFFFFF
        meets = np.isin(rival, arms) & (played != rival)
        if not meets.any():
            return None
        return int(np.bincount(played[meets], np.sqrt(self.sums[meets, WEIGHTED, 0])).argmax())

    def anchors(self, num_arms: int, first: Integers) -> Integers:
        """Return the arms whose pairs are worth keeping: `first`, the best, and the most played."""
        arms = np.arange(num_arms)
        count = max(_MOST_PAIRS // num_arms, _FEWEST_ANCHORS)
        if num_arms <= count:
            return arms
        pooled = self.side(arms, arms)[:, WEIGHTED]
        occasions = pooled[:, 0]
        line = np.eye(1 + moments.num_parts(pooled.shape[-1]))[1]
        overall = moments.mean(pooled.sum(0), line)
        ahead = divided(moments.total(pooled, line) - overall * occasions, np.sqrt(occasions))
        ranked = [
            *first[: count // 2],
            ahead.argmax(),
            *np.argsort(-occasions, kind="stable")[:count],
        ]
        return np.array(list(dict.fromkeys(ranked))[:count])


def summed(place: Integers, rows: Floats) -> Floats:
    """Add up the rows that have the same place. The places count from 0, with none left out."""
    width = int(np.prod(rows.shape[1:]))
    flat = (place[:, None] * width + np.arange(width)).ravel()
    return np.bincount(flat, rows.ravel()).astype(float).reshape(-1, *rows.shape[1:])
