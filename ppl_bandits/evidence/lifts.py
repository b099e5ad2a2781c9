"""Corrects posterior lifts for what the model does not know.

A lift is shifted by its gap and widened by the gap's variance. So it keeps the prior, the pooling
and the population that it had, unless the rewards refute those.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_bandits.evidence.gaps import Comparison, Gaps
from ppl_bandits.evidence.moments import divided
from ppl_bandits.types import Booleans, Floats

_Z = float(ndtri(0.975))
_EFFICIENT = 2.0  # a posterior may be this much more precise than a mean, with no help from a prior
_FOR_LUCK = 0.15  # of the variance. Without it, 95% intervals cover as little as 94%
_REFUTES = 0.003  # the chance that a look begins to doubt a prior or a pooling that is right
_OF_A_PRIOR = 0.05, 0.15  # its shares of the precision at which it starts and ends giving way
_CLEAR_SEASON = 4.0  # standard errors
_BY_CONTEXT = 1.5  # a bias can reach two standard deviations of the season, or more in one context


class _Lift(NamedTuple):
    """The mean and the variance of each arm's lift, `[outlooks, arms]` or `[arms]`."""

    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, lifts: Floats) -> "_Lift":
        """Sum up draws. An arm that the model rules out gets zeros."""
        with np.errstate(invalid="ignore", over="ignore"):
            mean = np.nan_to_num(lifts.mean(0), posinf=0, neginf=0)
            return cls(mean, np.nan_to_num(lifts.var(0), posinf=0))


class _Correction(NamedTuple):
    """A corrected lift."""

    lift: _Lift
    refuted: float = 0.0
    """How far the rewards refute the model, from 0 to 1."""
    shared: Floats | float = 0.0
    """The share of each arm's added variance that all the arms have in common."""


def lifts_of(values: Floats, base: int) -> Floats:
    """Return draws of each arm's value less that of `base`."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(values - values[:, [base]])


def corrected(comparison: Comparison, values: Floats, base: int, seed: int) -> Floats:
    """Return draws of each arm's lift over `base`, given posterior draws of the values."""
    lifts = lifts_of(values, base)
    posterior = _Lift.of(lifts)
    return _moved(lifts, posterior, _correction(comparison, base, posterior, shrink=False), seed)


def ranking(comparison: Comparison, values: Floats, seed: int) -> Floats | None:
    """Return corrected draws by which to rank the arms, or None if the posterior's will do.

    The corrections are shrunk, or else the luckiest of many rarely played arms would come first.
    """
    base = comparison.reference
    if not np.isfinite(values[:, base]).all():
        return None
    lifts = lifts_of(values, base)
    posterior = _Lift.of(lifts)
    correction = _correction(comparison, base, posterior, shrink=True)
    if not (correction.refuted or comparison.contradicts_pooling):
        return None
    return np.asarray(values[:, [base]] + _moved(lifts, posterior, correction, seed))


def follows_a_reward(comparison: Comparison, values: Floats) -> bool:
    """Tell whether posterior lifts agree with those of some number of the reward."""
    base = comparison.reference
    with np.errstate(invalid="ignore", over="ignore"):
        middle = np.nan_to_num(values.mean(0), posinf=0, neginf=0)
    for part in comparison.parts:
        apart = (part.level - middle) - (part.level - middle)[base]
        errors = part.errors(apart * (part.count > 0), part.of_lifts(part.noise, base))
        if errors.max() <= part.by_chance(_REFUTES):
            return True
    return False


def disagree(comparison: Comparison, fewer: Floats, more: Floats) -> bool:
    """Tell whether draws of values differ by more than the further rows behind `more` explain."""
    base = comparison.reference
    first = _Lift.of(lifts_of(fewer, base))
    second = _Lift.of(lifts_of(more, base))
    variance = np.maximum(first.variance - second.variance, 0.1 * first.variance)
    errors = divided(np.abs(first.mean - second.mean), np.sqrt(variance))
    return bool((errors * (comparison.count > 0) > comparison.by_chance()).any())


def _moved(lifts: Floats, posterior: _Lift, correction: _Correction, seed: int) -> Floats:
    """Shift and widen draws in place, so that one interval covers those of all the outlooks."""
    wanted = correction.lift
    reach = _Z * np.sqrt(wanted.variance)
    low = (wanted.mean - reach).min(0)
    high = (wanted.mean + reach).max(0)
    extra = ((high - low) / (2 * _Z)) ** 2 - posterior.variance
    widened = np.flatnonzero(extra > 1e-6 * posterior.variance)
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((len(lifts), len(widened)))
    if (shared := np.broadcast_to(correction.shared, extra.shape)[widened]).any():
        noise *= np.sqrt(1 - shared)
        noise += np.sqrt(shared) * rng.standard_normal((len(lifts), 1))
    lifts[:, widened] += np.sqrt(extra[widened]) * (noise - noise.mean(0))
    lifts += (low + high) / 2 - posterior.mean
    return np.asarray(lifts)


def _correction(comparison: Comparison, base: int, posterior: _Lift, shrink: bool) -> _Correction:
    """Move a lift by its gap, as far as the posterior follows the arms' own rewards."""
    if not comparison.signed:
        return _Correction(_widened(comparison, base, posterior))
    believed, real = _pooled_variances(comparison, base)
    of_data = np.minimum(np.where(believed > 0, divided(posterior.variance, believed), 1), 1)
    follows = np.minimum(_EFFICIENT * of_data, 1)
    gaps = comparison.gaps(base)
    shifted = posterior.mean + follows * gaps.gap[0]
    refuted = _refuted(comparison, shifted, _alone(comparison, base, posterior, gaps))
    shrunk = shrink & (comparison.count > 0) & (np.arange(len(follows)) != base)
    gaps = comparison.shrunk(gaps, shrunk)
    variance = posterior.variance + follows**2 * _with_luck(gaps.variance, real)
    variance += of_data * posterior.variance * divided(real - believed, believed)
    lift = _Lift(posterior.mean + follows * gaps.gap, variance)

    # What a pooling borrows from other arms has the bias of their times, which no gap shows. Nor is
    # it known how much of a gap a prior has already taken away.
    moved = divided(gaps.variance[0], gaps.variance[0] + real)
    borrowed = np.interp(1 - of_data, _OF_A_PRIOR, (0, 1)) * np.minimum(4 * moved, 1)
    if borrowed.any():
        borrowed *= _is_seasonal(comparison, base)
    alone = _alone(comparison, base, posterior, gaps)
    lift = _giving_way(comparison, lift, alone, np.maximum(refuted, borrowed), shrunk)
    # Where the rewards cannot replace the model, the part of the gap that it ignores is a doubt.
    ignored = np.isnan(alone.variance) * (borrowed > 0) * (1 - follows) * gaps.gap
    variance = lift.variance + ignored**2

    if (explained := comparison.explained) is not None:
        # A season biases each context in its own way, and the gap is only their average.
        bias = _BY_CONTEXT * explained.season(moved)
        variance += bias**2 * moved * explained.reach(base)
    # Only a ranking looks at several lifts together.
    shared = shrink * np.minimum(divided(gaps.shared[0], gaps.variance[0]), 1)
    return _Correction(_Lift(lift.mean, variance), refuted, shared)


def _widened(comparison: Comparison, base: int, posterior: _Lift) -> _Lift:
    """Allow for the gaps of all of a reward's parts, where none of them stands for the value."""
    errors = np.zeros(())
    for part in comparison.parts:
        gap, variance, _ = part.gaps(base)
        errors = errors + divided(gap**2 + variance, part.of_lifts(part.noise, base))
    return posterior._replace(variance=posterior.variance * (1 + _EFFICIENT * errors))


def _alone(comparison: Comparison, base: int, posterior: _Lift, gaps: Gaps) -> _Lift:
    """Return the lift that the rewards give with no prior. A model serves only for the contexts.

    Its variance is NaN where they cannot give it.
    """
    pooled = comparison.level - comparison.level[base]
    known = (comparison.count > 0) & comparison.outcomes.exact
    known &= known[base] & (np.arange(len(known)) != base)
    variance = np.where(known, comparison.of_lifts(comparison.noise, base), np.nan)
    if comparison.explained is not None:
        expected, error = comparison.explained.levels(comparison.slots)
        pooled += posterior.mean - (expected - expected[base])
        variance += error + error[base]
    return _Lift(pooled + gaps.gap, variance + _with_luck(gaps.variance, variance))


def _refuted(comparison: Comparison, mean: Floats, alone: _Lift) -> float:
    """Return how far the rewards' own lifts refute any of these means, from 0 to 1."""
    errors = comparison.errors(alone.mean[0] - mean, np.nan_to_num(alone.variance[0]))
    return float(np.clip(errors.max() - comparison.by_chance(_REFUTES), 0, 1))


def _giving_way(
    comparison: Comparison, lift: _Lift, alone: _Lift, share: Floats, shrunk: Booleans
) -> _Lift:
    """Mix lifts with a `share` of the rewards' own, where those are known."""
    known = np.isfinite(alone.variance[0])
    share = share * known
    extra = np.fmax(alone.variance - lift.variance, 0)
    apart = Gaps(alone.mean - lift.mean, extra, shared=0 * extra)
    gap, extra, _ = comparison.shrunk(apart, shrunk & known)
    variance = lift.variance + share * extra + share * (1 - share) * gap**2
    return _Lift(lift.mean + share * gap, variance)


def _is_seasonal(comparison: Comparison, base: int) -> bool:
    """Tell whether the arms' own rewards clearly moved over time."""
    if comparison.contradicts_pooling:
        return True
    noise = np.average(comparison.noise, weights=comparison.count + 1e-300)
    if comparison.explained is not None:  # the timeline holds what the contexts explain too
        noise = divided(noise, np.asarray(comparison.explained.left))
    slopes = comparison.outcomes.line[base, 1:]
    return comparison.sums.timeline.within_arms().swing(slopes, noise, _CLEAR_SEASON) > 0


def _pooled_variances(comparison: Comparison, base: int) -> tuple[Floats, Floats]:
    """Return the variance of each pooled lift as the model has it, and as it is.

    The two are equal unless the rewards are clearly noisier than the model says.
    """
    count = comparison.count
    seen, _ = comparison.variances
    modelled = (comparison.explained or comparison.outcomes).noise
    modelled = np.where(np.isfinite(modelled) & (modelled > 0), modelled, seen)

    def is_clear(ratio: Floats, count: Floats) -> Booleans:
        return np.asarray((ratio - 1.1) * np.sqrt(count / 2) > 4)

    overall = divided(count @ seen, count @ modelled)
    ratio = divided(seen, modelled)
    excess = np.maximum(
        np.where(is_clear(overall, count.sum()), overall, 1),
        np.where(is_clear(ratio, count), ratio, 1),
    )
    return comparison.of_lifts(modelled, base), comparison.of_lifts(modelled * excess, base)


def _with_luck(variance: Floats, pooled: Floats) -> Floats:
    """Widen a gap's variance, since a bandit looks less at an arm after its bad luck."""
    return variance + np.minimum(2 * variance, _FOR_LUCK * (pooled + variance))
