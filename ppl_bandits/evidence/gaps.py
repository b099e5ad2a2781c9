"""Measures how far the pooled rewards of two arms are from their like-for-like difference.

A posterior pools each arm's rows, whenever they came. The *gap* is the like-for-like estimate less
the pooled one. It is 0 where the split never changed, and it is independent of the pooled estimate
under a right model (Hausman, 1978).
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.evidence.explained import Explained
from ppl_bandits.evidence.moments import OBSERVED, WEIGHTED, divided
from ppl_bandits.evidence.outcomes import Outcome
from ppl_bandits.evidence.pairs import Pairs
from ppl_bandits.evidence.plays import Plays
from ppl_bandits.evidence.unanswered import central_moments, outlooks
from ppl_bandits.types import Booleans, Floats, Integers

_BY_CHANCE = 0.01  # that a look finds some gap where the model is right
_AGREES = 0.25  # of a value, by which the mean of a reward that stands in for it may differ
_FINEST = 0.01  # of a lift's variance: a gap known better than this has no more say for it
_ROUNDING = 1e-6  # of the range of the arms' means
_DETOUR = 2.0  # a comparison goes by way of a third arm if that divides its variance by this
_MET = 0.05  # but not if the weight of their side is this share of the rarer arm's occasions


class Gaps(NamedTuple):
    """For each arm against one other: the gap and its variance, `[outlooks, arms]`."""

    gap: Floats
    variance: Floats
    shared: Floats
    """The part of the variance that comes from that other arm, and so moves all the gaps alike."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The evidence on some arms, in units of their values. Arms are counted by their place."""

    sums: Sums
    pairs: Pairs
    slots: Integers
    outcomes: Outcome
    unanswered: Plays | None = None
    explained: Explained | None = None
    """What the contexts account for, where there are any."""
    signed: bool = True
    """Whether the outcomes stand for the values. If not, gaps only say how far off those are."""

    @functools.cached_property
    def pooled(self) -> Floats:
        """The terms of all of each arm's rows."""
        return self.pairs.side(self.slots, self.slots)[:, WEIGHTED]

    @property
    def count(self) -> Floats:
        """Each arm's occasions."""
        return self.pooled[:, 0]

    @functools.cached_property
    def level(self) -> Floats:
        """The mean outcome of all of each arm's rows."""
        return np.asarray(moments.mean(self.pooled, self.outcomes.line))

    @property
    def reference(self) -> int:
        """The arm that was played most."""
        return int(self.count.argmax())

    @property
    def parts(self) -> list["Comparison"]:
        """The evidence on each number of the reward alone."""
        each = map(self.outcomes.of_part, range(len(self.sums.origin)))
        return [Comparison(self.sums, self.pairs, self.slots, x, self.unanswered) for x in each]

    def _variance(self, sums: Floats, outcomes: Outcome) -> Floats:
        """Return the variance of the outcome around its own mean, but for what contexts explain."""
        centre = moments.mean(sums, outcomes.line)
        squares = moments.squares(sums, outcomes.line, centre, np.nan_to_num(outcomes.hidden))
        left = 1.0 if self.explained is None else self.explained.left
        return np.asarray(left * divided(squares, sums[..., 0]))

    @functools.cached_property
    def variances(self) -> tuple[Floats, Floats]:
        """The variance of each arm's outcome, and that of all the arms' in its units.

        An arm has not seen its own tail until it has about as many rows as the kurtosis, so it
        borrows so many from the others.
        """
        count = self.count
        own = self._variance(self.pooled, self.outcomes)
        scale = (self.outcomes.line[:, 1:] ** 2).sum(-1)
        common = scale * divided(count @ own, count @ scale)
        _, variance, _, fourth = central_moments(self.sums)
        counted = self.outcomes.line[:, 1:].any(0)
        borrowed = np.nan_to_num(divided(fourth, variance**2) * counted).max(initial=1.0)
        return (count * own + borrowed * common) / (count + borrowed), common

    @property
    def noise(self) -> Floats:
        """The larger of those two. For constant rewards, a floor stands in for their rounding."""
        least = _ROUNDING * np.ptp(np.where(self.count > 0, self.level, self.level[self.reference]))
        return np.asarray(np.maximum(*self.variances).clip(min=least**2))

    def of_lifts(self, variance: Floats, base: int) -> Floats:
        """Return the variance of each arm's mean less that of `base`, given that of one row."""
        of_means = divided(variance, self.count)
        return np.asarray(of_means + of_means[base])

    def gaps(self, base: int) -> Gaps:
        """Compare each arm with `base`: directly, or by way of the arm that met them most."""
        direct = self._direct(base)
        met = self._met(base)
        if met.all() or (hub := self.pairs.hub(self.slots)) in (None, self.slots[base]):
            return direct
        count = len(self.slots)
        wider = self
        if hub not in self.slots:  # its own outcome all but cancels, so any will do
            outcomes = self.outcomes.of(np.append(np.arange(count), base))
            wider = dataclasses.replace(self, slots=np.append(self.slots, hub), outcomes=outcomes)
        of_hub = wider._direct(int((wider.slots == hub).argmax()))
        gap, variance, shared = (x[:, :count] for x in of_hub)
        of_base = variance[:, [base]]
        detour = Gaps(gap - gap[:, [base]], variance + of_base, shared + of_base)
        better = (_DETOUR * detour.variance[0] < direct.variance[0]) & ~met
        return Gaps._make(np.where(better, x, y) for x, y in zip(detour, direct, strict=True))

    def shrunk(self, gaps: Gaps, among: Booleans) -> Gaps:
        """Pull the noisy gaps `among` these toward their mean, as far as they all look alike.

        Their true spread is estimated as by DerSimonian and Laird (1986), plus a standard error.
        """
        if not among.any():
            return gaps
        (gap,), (variance,), (shared,) = gaps
        noise = variance - shared + _FINEST * self.of_lifts(self.noise, self.reference)
        among = among & (noise > 0)
        others = among.sum() - 1
        if others < 2:  # shrinking gains nothing among fewer than three (Stein, 1956)
            return gaps
        noise = noise * (1 + divided((gap - np.median(gap[among])) ** 2, self.noise))  # as `errors`
        weight = divided(1.0 * among, noise)
        excess = weight @ (gap - np.average(gap, weights=weight)) ** 2 - others
        scale = weight.sum() - weight @ weight / weight.sum()
        spread = float(divided(max(excess + np.sqrt(2 * others), 0), scale))

        weight /= 1 + spread * weight
        centre = np.average(gap, weights=weight)
        of_centre = 1 / weight.sum() + np.average(shared, weights=weight)
        stands_out = np.abs(gap - centre) * np.sqrt(weight) - self.by_chance() + 1
        kept = np.where(among, np.maximum(spread * weight, stands_out.clip(0, 1)), 1)
        alike = kept * shared + (1 - kept) * of_centre
        left = np.where(among, kept * noise + alike, variance)
        return Gaps._make(x[None] for x in (centre + kept * (gap - centre), left, alike))

    def _met(self, base: int) -> Booleans:
        """Tell which arms met `base` on a good share of the occasions of the rarer of the two."""
        count = self.count
        weight = self.pairs.side(self.slots, self.slots[base])[:, WEIGHTED, 0]
        return np.asarray(weight >= _MET * np.minimum(count, count[base]))

    def _direct(self, base: int) -> Gaps:
        slots = self.slots
        outcomes = self.outcomes
        count = self.count
        usual = self.noise
        slopes = outcomes.line[base, 1:]
        found = []
        for pairs in outlooks(self.pairs, self.sums, self.unanswered, slots[[base]], slopes):
            gap = np.zeros(len(slots))
            of_sides = []
            met = np.ones(len(slots), bool)
            for sign, arm, side in (
                (1, np.arange(len(slots)), pairs.side(slots, slots[base])),
                (-1, np.full(len(slots), base), pairs.side(slots[base], slots)),
            ):
                own = outcomes.of(arm)
                weight = side[:, WEIGHTED, 0]
                gap += sign * (moments.mean(side[:, WEIGHTED], own.line) - self.level[arm])
                noise = np.maximum(usual[arm], self._variance(side[:, OBSERVED], own))
                share = np.minimum(divided(side[:, OBSERVED, 0], weight**2), 1)
                of_sides.append(np.maximum(noise * share - divided(usual[arm], count[arm]), 0))
                met &= weight > 0
            variance = sum(of_sides)
            if self.explained is not None:
                expected, error = self.explained.gaps(slots, base)
                gap -= expected
                variance += error
            # Arms that never met are compared as if on one occasion.
            variance = np.where(met, variance, usual + usual[base])
            found.append([np.where(met, gap, 0), variance, met * of_sides[1]])
        compared = (count > 0) & (count[base] > 0) & (np.arange(len(slots)) != base)
        return Gaps._make(np.stack(found, 1) * compared)

    @functools.cached_property
    def contradicts_pooling(self) -> bool:
        """Whether some gap is larger than chance would make it."""
        return self.has_gap(self.by_chance())

    def by_chance(self, level: float = _BY_CHANCE) -> float:
        """Return the standard errors that some arm's lift is off by with a chance of `level`."""
        return float(ndtri(1 - level / (2 * max(len(self.slots) - 1, 1))))

    def errors(self, difference: Floats, variance: Floats) -> Floats:
        """Return the size of each arm's `difference` in standard errors.

        The rewards' spread is taken around what was expected of them. Otherwise one click in one
        play, at a rate of 1%, would stand out by ten.
        """
        spread = 1 + divided(difference**2, self.noise)
        return np.asarray(divided(np.abs(difference), np.sqrt(variance * spread)))

    def has_gap(self, errors: float) -> bool:
        """Tell whether some gap among the answered rows is over so many standard errors."""
        if not self.signed:
            return any(part.has_gap(errors) for part in self.parts)
        if self.unanswered is not None:
            return dataclasses.replace(self, unanswered=None).has_gap(errors)
        gap, variance, _ = self.gaps(self.reference)
        real = np.abs(gap) > 1e-6 * np.abs(self.level).max()
        return bool((real & ((self.errors(gap, variance) > errors) | (variance == 0))).any())

    def with_stand_ins(self, levels: Floats) -> "Comparison":
        """Give an outcome to the arms whose value is no line of the rewards' means.

        `levels` are the values on the arms' own rows. If they are about the means of some part of
        the reward, then that part is the outcome.
        """
        outcomes = self.outcomes
        count = self.count * np.isfinite(levels)
        if outcomes.nearly[count > 0].all():
            return self
        modelled = count @ np.where(count > 0, levels, 0)
        from_origin = divided(self.pooled[:, 1 : 1 + len(self.sums.origin)], self.count[:, None])
        seen = count @ (self.sums.origin + from_origin)
        part = int(np.abs(seen - modelled).argmin())
        if abs(seen[part] - modelled) > _AGREES * abs(modelled):
            return dataclasses.replace(self, signed=False)
        line = outcomes.of_part(part).line
        line[:, 0] = self.sums.origin[part]
        line = np.where(outcomes.nearly[:, None], outcomes.line, line)
        return dataclasses.replace(self, outcomes=outcomes._replace(line=line))
