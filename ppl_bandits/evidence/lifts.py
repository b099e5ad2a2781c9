"""Corrects posterior lifts for what the model does not know.

A posterior pools each arm's rows, whenever they came. The *gap* is the like-for-like estimate less
the pooled one. It is 0 where the split never changed, and it is independent of the pooled estimate
under a right model (Hausman, 1978). So a lift is shifted by the gap and widened by its variance,
and keeps the prior, the pooling and the population that it had.
"""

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

_Z = float(ndtri(0.975))
_BY_CHANCE = 0.01  # that a look finds some gap where the model is right
_EFFICIENT = 2.0  # a posterior may be this much more precise than a mean, with no help from a prior
_FOR_LUCK = 0.15  # of the variance. Without it, 95% intervals cover as little as 94%
_REFUTES = 4.0  # standard errors between a posterior lift and the evidence
_AGREES = 0.25  # of a value, by which the mean of a reward that stands in for it may differ
_BY_CONTEXT = 1.5  # a bias can reach two standard deviations of the season, or more in one context
_DETOUR = 2.0  # a comparison goes by way of a third arm if that divides its variance by this
_MET = 0.05  # but not if the weight of their side is this share of the rarer arm's occasions


class Gaps(NamedTuple):
    """For each arm against one other: the gap and its variance, `[outlooks, arms]`."""

    gap: Floats
    variance: Floats


class Comparison(NamedTuple):
    """The evidence on some arms, in units of their values. Arms are counted by their place."""

    sums: Sums
    pairs: Pairs
    slots: Integers
    outcomes: Outcome
    unanswered: Plays | None
    explained: Explained | None
    """What the contexts account for, where there are any."""
    signed: bool = True
    """Whether the outcomes stand for the values. If not, gaps only say how far off those are."""

    @property
    def pooled(self) -> Floats:
        """The terms of all of each arm's rows."""
        return self.pairs.side(self.slots, self.slots)[:, WEIGHTED]

    @property
    def reference(self) -> int:
        """The arm that was played most."""
        return int(self.pooled[:, 0].argmax())

    @property
    def parts(self) -> list["Comparison"]:
        """The evidence on each number of the reward alone."""
        return [
            self._replace(outcomes=self.outcomes.of_part(part), explained=None, signed=True)
            for part in range(len(self.sums.origin))
        ]

    def _variance(self, sums: Floats, outcomes: Outcome) -> Floats:
        """Return the variance of the outcome around its own mean, but for what contexts explain."""
        centre = moments.mean(sums, outcomes.line)
        squares = moments.squares(sums, outcomes.line, centre, np.nan_to_num(outcomes.hidden))
        left = 1.0 if self.explained is None else self.explained.left
        return np.asarray(left * divided(squares, sums[..., 0]))

    def variances(self) -> tuple[Floats, Floats]:
        """Return the variance of each arm's outcome, and that of all the arms' in its units.

        An arm has not seen its own tail until it has about as many rows as the kurtosis, so it
        borrows so many from the others.
        """
        pooled = self.pooled
        count = pooled[:, 0]
        own = self._variance(pooled, self.outcomes)
        scale = (self.outcomes.line[:, 1:] ** 2).sum(-1)
        common = scale * divided(count @ own, count @ scale)
        _, variance, _, fourth = central_moments(self.sums)
        counted = self.outcomes.line[:, 1:].any(0)
        borrowed = np.nan_to_num(divided(fourth, variance**2) * counted).max(initial=1.0)
        return (count * own + borrowed * common) / (count + borrowed), common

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
            wider = self._replace(slots=np.append(self.slots, hub), outcomes=outcomes)
        gap, variance = (x[:, :count] for x in wider._direct(int((wider.slots == hub).argmax())))
        detour = Gaps(gap - gap[:, [base]], variance + variance[:, [base]])
        better = (_DETOUR * detour.variance[0] < direct.variance[0]) & ~met
        return Gaps._make(np.where(better, x, y) for x, y in zip(detour, direct, strict=True))

    def _met(self, base: int) -> Booleans:
        """Tell which arms met `base` on a good share of the occasions of the rarer of the two."""
        count = self.pooled[:, 0]
        weight = self.pairs.side(self.slots, self.slots[base])[:, WEIGHTED, 0]
        return np.asarray(weight >= _MET * np.minimum(count, count[base]))

    def _direct(self, base: int) -> Gaps:
        slots = self.slots
        outcomes = self.outcomes
        pooled = self.pooled
        count = pooled[:, 0]
        level = moments.mean(pooled, outcomes.line)
        usual = np.maximum(*self.variances())
        slopes = outcomes.line[base, 1:]
        found = []
        for pairs in outlooks(self.pairs, self.sums, self.unanswered, slots[[base]], slopes):
            gap = np.zeros(len(slots))
            variance = np.zeros(len(slots))
            met = np.ones(len(slots), bool)
            for sign, arm, side in (
                (1, np.arange(len(slots)), pairs.side(slots, slots[base])),
                (-1, np.full(len(slots), base), pairs.side(slots[base], slots)),
            ):
                own = outcomes.of(arm)
                weight = side[:, WEIGHTED, 0]
                gap += sign * (moments.mean(side[:, WEIGHTED], own.line) - level[arm])
                noise = np.maximum(usual[arm], self._variance(side[:, OBSERVED], own))
                share = np.minimum(divided(side[:, OBSERVED, 0], weight**2), 1)
                variance += np.maximum(noise * share - divided(usual[arm], count[arm]), 0)
                met &= weight > 0
            if self.explained is not None:
                expected, error = self.explained.gaps(slots, base)
                gap -= expected
                variance += error
            # Arms that never met are compared as if on one occasion.
            found.append([np.where(met, gap, 0), np.where(met, variance, usual + usual[base])])
        compared = (count > 0) & (count[base] > 0) & (np.arange(len(slots)) != base)
        gap, variance = np.stack(found, 1) * compared
        return Gaps(gap, variance)

    def contradicts_pooling(self, *, at_all: bool = False) -> bool:
        """Tell whether some gap is larger than chance would make it, or else is there `at_all`."""
        if not self.signed:
            return any(part.contradicts_pooling(at_all=at_all) for part in self.parts)
        gap, variance = self._replace(unanswered=None).gaps(self.reference)
        limit = 0 if at_all else ndtri(1 - _BY_CHANCE / (2 * max(len(self.slots) - 1, 1)))
        slight = 1e-6 * np.abs(moments.mean(self.pooled, self.outcomes.line)).max()
        return bool((np.abs(gap) > limit * np.sqrt(variance) + slight).any())

    def with_stand_ins(self, levels: Floats) -> "Comparison":
        """Give an outcome to the arms whose value is no line of the rewards' means.

        `levels` are the values on the arms' own rows. If they are about the means of some part of
        the reward, then that part is the outcome.
        """
        outcomes = self.outcomes
        count = self.pooled[:, 0] * np.isfinite(levels)
        if outcomes.nearly[count > 0].all():
            return self
        modelled = count @ np.where(count > 0, levels, 0)
        seen = count @ (
            self.sums.origin
            + divided(self.pooled, self.pooled[:, :1])[:, 1 : 1 + len(self.sums.origin)]
        )
        part = int(np.abs(seen - modelled).argmin())
        if abs(seen[part] - modelled) > _AGREES * abs(modelled):
            return self._replace(signed=False)
        line = outcomes.of_part(part).line
        line[:, 0] = self.sums.origin[part]
        line = np.where(outcomes.nearly[:, None], outcomes.line, line)
        return self._replace(outcomes=outcomes._replace(line=line))

    def corrected(self, values: Floats, base: int, seed: int) -> Floats:
        """Return draws of each arm's lift over `base`, given posterior draws of the values."""
        with np.errstate(invalid="ignore", over="ignore"):
            lifts = values - values[:, [base]]
            posterior = np.nan_to_num(lifts.var(0), posinf=0)
            middle = np.nan_to_num(lifts.mean(0), posinf=0, neginf=0)
        if self.signed:
            shift, extra = self._correction(base, middle, posterior)
        else:
            extra = _EFFICIENT * posterior * sum(part._in_errors(base) for part in self.parts)
            shift = np.zeros_like(extra)

        # One interval covers those of all the outlooks.
        reach = _Z * np.sqrt(posterior + extra)
        low = (shift - reach).min(0)
        high = (shift + reach).max(0)
        extra = np.maximum(((high - low) / (2 * _Z)) ** 2 - posterior, 0)
        widened = np.flatnonzero(extra > 1e-6 * posterior)
        noise = np.random.default_rng(seed).standard_normal((len(lifts), len(widened)))
        lifts[:, widened] += np.sqrt(extra[widened]) * (noise - noise.mean(0))
        return np.asarray(lifts + (low + high) / 2)

    def _correction(self, base: int, middle: Floats, posterior: Floats) -> tuple[Floats, Floats]:
        """Return what to add to lifts of this mean and variance, and to their variance."""
        believed, real = self._pooled_variances(base)
        of_data = np.minimum(np.where(believed > 0, divided(posterior, believed), 1), 1)
        follows = np.minimum(_EFFICIENT * of_data, 1)
        gap, variance = self.gaps(base)
        shift = follows * gap
        extra = follows**2 * _with_luck(variance, real)
        extra += of_data * posterior * divided(real - believed, believed)
        contradicted = self.contradicts_pooling()
        moved = divided(variance[0], variance[0] + real)
        if self.explained is not None:
            # A season biases each context in its own way, and the gap is only their average.
            bias = _BY_CONTEXT * self.explained.season(moved)
            extra += bias**2 * moved * self.explained.reach(base)
            return shift, extra + contradicted * ((1 - follows) * gap) ** 2

        # A prior or a pooling that the evidence refutes gives way to the evidence.
        count = self.pooled[:, 0]
        level = moments.mean(self.pooled, self.outcomes.line)
        alone = level - level[base] + gap - middle
        noise = np.maximum(*self.variances())
        error = divided(noise, count) + divided(noise[base], count[base])
        error = error + _with_luck(variance, error)
        apart = np.abs(divided(alone[0] - shift[0], np.sqrt(error[0])))
        # What a pooling borrows from other arms has the bias of their times, which no gap shows.
        within = self.sums.timeline.within_arms()
        usual = np.average(noise, weights=count + 1e-300)
        seasonal = contradicted or within.swing(self.outcomes.line[base, 1:], usual, _REFUTES) > 0
        borrowed = seasonal * (1 - follows) * np.minimum(4 * moved, 1)
        refuted = np.maximum(np.clip(apart - _REFUTES, 0, 1), borrowed)
        refuted *= (count > 0) & (count[base] > 0) & self.outcomes.exact & self.outcomes.exact[base]
        extra += refuted * np.maximum(error - posterior - extra, 0)
        extra += refuted * (1 - refuted) * (alone - shift) ** 2
        return shift + refuted * (alone - shift), extra

    def _in_errors(self, base: int) -> Floats:
        """Return the square of each gap and its variance, in units of the pooled variance."""
        gap, variance = self.gaps(base)
        pooled = divided(np.maximum(*self.variances()), self.pooled[:, 0])
        return np.asarray(divided(gap**2 + variance, pooled + pooled[base]))

    def _pooled_variances(self, base: int) -> tuple[Floats, Floats]:
        """Return the variance of each pooled lift as the model has it, and as it is.

        The two are equal unless the rewards are clearly noisier than the model says.
        """
        count = self.pooled[:, 0]
        seen, _ = self.variances()
        modelled = self.outcomes.noise if self.explained is None else self.explained.noise
        modelled = np.where(np.isfinite(modelled) & (modelled > 0), modelled, seen)

        def is_clear(ratio: Floats, count: Floats) -> Booleans:
            return np.asarray((ratio - 1.1) * np.sqrt(count / 2) > 4)

        overall = divided(count @ seen, count @ modelled)
        ratio = divided(seen, modelled)
        excess = np.maximum(
            np.where(is_clear(overall, count.sum()), overall, 1),
            np.where(is_clear(ratio, count), ratio, 1),
        )
        believed = divided(modelled, count)
        real = believed * excess
        return believed + believed[base], real + real[base]


def _with_luck(variance: Floats, pooled: Floats) -> Floats:
    """Widen a gap's variance, since a bandit looks less at an arm after its bad luck."""
    return variance + np.minimum(2 * variance, _FOR_LUCK * (pooled + variance))
