"""The warnings that go with an off-policy estimate."""

import numpy as np

from ppl_bandits.offline.estimators import Estimate, Estimators
from ppl_bandits.offline.support import MATERIAL
from ppl_bandits.types import Floats

_FEW_REWARDS = 10


def weights_of(estimate: Estimate, estimators: Estimators) -> Floats:
    """Return the target's chance of each row's arm over its propensity."""
    return estimators.logger.played(estimate.chances) / estimators.logger.propensity


def effective_size(weight: Floats) -> float:
    """Return how many rows of equal weight would tell as much."""
    return float(weight.sum() ** 2 / (weight @ weight)) if weight.any() else 0.0


def doubts_of_log(unanswered: float) -> list[str]:
    """Return any reason to distrust every estimate from a log that lacks this share of rows."""
    if unanswered <= MATERIAL:
        return []
    return [
        f"The log lacks {unanswered:.0%} of the agent's decisions, which have had no "
        "reward. Those may differ from the rest, so the intervals allow for all of them being low "
        "or high. Observe them first, or give the agent a window."
    ]


def doubts_of_value(estimate: Estimate, estimators: Estimators) -> list[str]:
    """Return the reasons to distrust a target's estimates."""
    weight = weights_of(estimate, estimators)
    count = len(weight)
    support = estimate.supports.proved
    if support.share > MATERIAL:
        cause = "Overlap is poor"
        if support.inferred:
            cause += " or the propensities are wrong"
        return [
            f"{cause}: the weights average {weight.mean():.2f}, and {support.share:.0%} of the "
            "target's choices are of arms that had next to no chance in their rows. "
            + _consequence(estimate, estimators)
        ]
    found = []
    if (ess := effective_size(weight)) < np.clip(0.1 * count, 100, 1000):
        found.append(
            f"Overlap is poor: the weights leave an effective sample size of {ess:.0f} from "
            f"{count:,} rows, so the estimates and their intervals are unreliable. Log more rows, "
            "or log with a higher floor."
        )
    elif (rewarded := np.count_nonzero(weight * estimators.reward)) < _FEW_REWARDS:
        found.append(
            f"Only {rewarded} of the rows that the target could play have a reward other than 0, "
            "so the estimates are rough. If the rewards are amounts, the intervals may be too "
            "narrow. Log more rows."
        )
    independent = estimators.logger.units.sample(weight)
    if weight.mean() - 1 > max(0.02, 4 * independent.std() / np.sqrt(len(independent))):
        found.append(
            "Overlap is poor or the propensities are wrong: the weights average "
            f"{weight.mean():.2f}, not 1, so the estimates are biased. Check the propensities and "
            "the eligible arms, and that the target was not made from the arms that were played."
        )
    return found


def doubts_of_lift(lift: Estimate, estimators: Estimators, *parts: Estimate) -> list[str]:
    """Return any missing support that shows only in the difference of two targets."""
    share = lift.supports.proved.share
    if share <= MATERIAL or any(part.supports.proved.share > MATERIAL for part in parts):
        return []
    return [
        "Overlap is poor where the target differs from the baseline: they choose arms that had "
        f"next to no chance, in about {min(share, 1):.0%} of the rows. "
        + _consequence(lift, estimators)
    ]


def _consequence(estimate: Estimate, estimators: Estimators) -> str:
    interval = "the intervals allow for any rate"
    if estimators.is_unbounded(estimate.supports):
        interval = "there is no interval, since the rewards have no known bounds"
    return (
        f"The log cannot tell what those would earn, so the estimates guess it, and {interval}. "
        "Log with a floor above 0, and check the eligible arms."
    )
