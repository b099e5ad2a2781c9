"""Rules that say when an experiment has found its best arm. docs/experiments.md has the method."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from ppl_bandits.policies.learner import Learner
from ppl_bandits.policies.reward_transforms import Forecast
from ppl_bandits.system.arguments import check_number
from ppl_bandits.types import Numbers

PRIOR_DRAWS = 1024
_TRIMMED = 0.005  # of the prior's draws at each end, so that a prior with no variance has a spread
_ENOUGH_NEAR = 20  # draws, to estimate a density from


class Sums(NamedTuple):
    """Sums over posterior draws of the arms' values. Those of several samples add up."""

    draws: Array
    wins: Array
    loss: Array
    """`[2, arms]`: of the value that each arm forgoes, and of its square."""
    gaps: Array
    """`[4, arms]`: of the first powers of the leader's lead over each arm, less a `centre`."""


class Leader(NamedTuple):
    """The arm of the highest mean in a first sample, its mean there, and its lead over each arm."""

    arm: Array
    level: Array
    centre: Array

    @classmethod
    def of(cls, values: Array, eligible: Array) -> "Leader":
        """Find the leader of draws `[draws, arms]`."""
        mean = values.mean(0)
        arm = jnp.where(eligible, mean, -jnp.inf).argmax()
        return cls(arm, mean[arm], mean[arm] - mean)

    def sums(self, values: Array, eligible: Array) -> Sums:
        """Sum draws `[draws, arms]`."""
        loss = jnp.where(eligible, values, -jnp.inf).max(-1, keepdims=True) - values
        best = eligible & (loss == 0)
        gap = values[:, self.arm, None] - values - self.centre
        return Sums(
            jnp.array(float(len(values))),
            (best / best.sum(-1, keepdims=True)).sum(0),
            jnp.stack([loss.sum(0), (loss**2).sum(0)]),
            jnp.stack([(gap**power).sum(0) for power in (1, 2, 3, 4)]),
        )


def trimmed(prior: Array) -> Array:
    """Pull in the most extreme of each arm's prior draws `[draws, arms]`."""
    ends = jnp.nanquantile(prior, jnp.array([_TRIMMED, 1 - _TRIMMED]), axis=0)
    return jnp.where(jnp.isnan(prior), ends[1], prior).clip(*ends)


class StoppingRule(NamedTuple):
    """The limits that one arm has to meet. An `error` of None sets none."""

    expected_loss: float | Numbers
    prob_best: float | Numbers
    error: float | Numbers | None

    @classmethod
    def of(
        cls, expected_loss: object = None, prob_best: object = None, error: object = None
    ) -> "StoppingRule":
        """Check the limits that a user gave. With none, `prob_best` is 0.95."""
        if prob_best is None:
            prob_best = 0.95 if expected_loss is None and error is None else 0.0
        return cls(
            jnp.inf if expected_loss is None else check_number("expected_loss", expected_loss),
            check_number("prob_best", prob_best, 0, 1),
            None if error is None else check_number("error", error, 0, 0.5, above=True),
        )

    def check(self, learner: Learner) -> None:
        """Refuse to promise an error rate where it would not hold."""
        if self.error is not None and learner.forgets:
            raise ValueError(
                "error= needs a posterior that keeps all its evidence. One that forgets names a "
                "false winner sooner or later. Drop discount and half_life, or use expected_loss."
            )
        if self.error is not None and isinstance(learner.transform, Forecast):
            raise ValueError(
                "error= needs a model of the rewards themselves, not of a predictor's forecasts. "
                "Drop the predictor, or use expected_loss."
            )

    def met(
        self,
        leader: Leader,
        sums: Sums,
        eligible: Array,
        prior: Array | None,
        dropped: Array | int = 0,
        slack: Array | float = 0.0,
    ) -> Array:
        """Tell for each arm whether it meets the limits, or is within `slack` standard errors.

        `prior` holds `trimmed` prior draws, and `dropped` counts the arms that were removed.
        """
        count = sums.draws
        margin = slack / jnp.sqrt(sums.draws)
        loss, square = sums.loss / count
        loss -= margin * jnp.sqrt(jnp.maximum(square - loss**2, 0))
        wins = sums.wins / count + margin * jnp.sqrt(self.prob_best * (1 - self.prob_best))
        met: Array = (
            eligible & (loss <= self.expected_loss) & (wins + slack / count >= self.prob_best)
        )
        if self.error is None or prior is None:
            return met
        needed = jnp.log((eligible.sum() + dropped) / self.error)
        own = jnp.arange(len(eligible)) == leader.arm
        # An arm that the model rules out is behind by an infinite amount.
        beaten = (_log_evidence(leader, sums, prior, margin) >= needed) | (leader.centre == jnp.inf)
        return met & own & (beaten | own | ~eligible).all()


def _log_evidence(leader: Leader, sums: Sums, prior: Array, margin: Array) -> Array:
    """Return the log Bayes factor of "the leader is better than this arm" against "they are equal".

    It is the prior's density of the lead at 0 over the posterior's, which is a martingale while
    the arms are equal, times the ratio of their chances that the lead is positive.
    """
    first, second, third, fourth = sums.gaps / sums.draws
    variance = second - first**2
    skew = (third - 3 * first * second + 2 * first**3) / variance**1.5
    kurtosis = (fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4) / variance**2
    z = (leader.centre + first) / jnp.sqrt(variance)
    z += margin * jnp.sqrt(1 + z**2 / 2)
    z = jnp.where(margin > 0, z, _as_gaussian(z, -skew, kurtosis - 3))
    lead = prior[:, leader.arm, None] - prior
    before = jnp.nan_to_num(lead.mean(0) / lead.std(0))
    # A prior on a log scale has far more density at a tie than its standard deviation suggests.
    near = (jnp.abs(lead) < jnp.abs(leader.level)).sum(0)
    of_density = jnp.abs(leader.level) * len(lead) / near * (2 / jnp.pi) ** 0.5
    spread = jnp.fmin(lead.std(0), jnp.where(near >= _ENOUGH_NEAR, of_density, jnp.inf))
    narrowing = jnp.maximum(jnp.log(spread) - jnp.log(variance) / 2, 0)
    return (z * jnp.abs(z) - before**2) / 2 + log_ndtr(z) - log_ndtr(before) - narrowing


def _as_gaussian(z: Array, skew: Array, kurtosis: Array) -> Array:
    """Shorten a distance in standard deviations to allow for a tail that is long on that side.

    Skew is treated as a Gamma's (Wilson and Hilferty), and the rest of the excess kurtosis as
    a Student t's. A short tail gets no credit.
    """
    long = skew.clip(1e-6)
    plain = jnp.minimum(z, (jnp.cbrt(1 + long * z / 2) - 1 + long**2 / 36) * 6 / long)
    freedom = 4 + 6 / (kurtosis - 1.5 * skew**2).clip(1e-6)
    shortened = jnp.sqrt((freedom - 0.5) * jnp.log1p(plain**2 / (freedom - 2)))
    return jnp.minimum(plain, shortened)
