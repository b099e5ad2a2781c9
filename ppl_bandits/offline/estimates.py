"""Off-policy estimates of a fixed policy's value."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from ppl_bandits.logs.log import Log, check_log, scored_reward
from ppl_bandits.numerics.arguments import check_seed
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.offline.per_arm import predicted_rewards, prediction_stages, target_chances
from ppl_bandits.progress import Progress
from ppl_bandits.rounds import InferenceWarning


@in_float64
def evaluate(
    target: Any, log: Log, predictions: Any = None, seed: int = 0, *, progress: bool = True
) -> pd.DataFrame:
    """Estimate the mean reward that `target` would have earned on the logged occasions.

    With w the target's probability of the logged arm over its propensity, and q the predicted
    reward: `ips` is mean(w r), `snips` is sum(w r) / sum(w), `dm` is the mean of q under the
    target, and `dr` is `dm` + mean(w (r - q)) (Dudík, Langford and Li, 2011).

    Parameters
    ----------
    target
        An `Agent`, as it stands now; or probabilities `[arms]` or `[rows, arms]` in the order of
        `log.arms`. A Series, dict or table is matched by name. Probabilities `[arms]` are
        renormalised over each row's eligible arms.
    log
        A log with propensities.
    predictions
        Expected rewards of the same shapes, or a reward model, which is cross-fitted in three
        folds and whose value must be the expected reward.
    seed
        Fixes the folds and their fits.
    progress
        Whether work longer than a few seconds shows a progress bar.

    Returns
    -------
    DataFrame
        The rows `ips` and `snips`, and given predictions `dm` and `dr`. The columns are `value`,
        its 95% interval `low` and `high`, and the weights' effective sample size `ess`. The
        interval of `dm` leaves out any error in the predictions.

    Warns
    -----
    InferenceWarning
        If the target and the logging policy overlap too little, or rewards are too rare, for the
        estimates to hold.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> table = pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0] * 200, "p": 0.5})
    >>> float(pb.evaluate([0.75, 0.25], pb.read_log(table, propensity="p")).value["ips"])
    0.75
    """
    check_log(log)
    seed = check_seed(seed)
    if log._propensity is None:
        raise ValueError(
            "The log has no propensities. Pass propensity= to read_log (1 / arms, if "
            "the logging was uniform), or run the agent with propensities=True."
        )
    with Progress("evaluate", 2 + prediction_stages(predictions), progress) as bar:
        reward, arm = scored_reward(log), log._batch.rows.arm
        bar.begin("the target's chances")
        chances = target_chances(target, log)
        expected, doubts = predicted_rewards(predictions, log, seed, bar.begin)
    place = log._offers.places(arm)

    def of_logged(table: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(table[np.arange(len(arm)) % len(table), place])

    weight = of_logged(chances) / log._propensity
    with np.errstate(invalid="ignore"):
        snips = weight @ reward / weight.sum()
        terms = {"ips": weight * reward, "snips": snips + weight * (reward - snips) / weight.mean()}
        ess = float(np.nan_to_num(weight.sum() ** 2 / (weight @ weight)))
    if expected is not None:
        terms["dm"] = np.broadcast_to(np.einsum("...c,...c", chances, expected), len(log))
        terms["dr"] = terms["dm"] + weight * (reward - of_logged(expected))
    for message in doubts + _doubts(weight, reward, ess):
        warnings.warn(message, InferenceWarning, stacklevel=3)
    rows = [(*_interval(x), ess) for x in terms.values()]
    return pd.DataFrame(
        rows, pd.Index(list(terms), name="estimator"), ["value", "low", "high", "ess"]
    )


def _interval(terms: NDArray[Any]) -> tuple[float, float, float]:
    count, mean = len(terms), terms.mean()
    half = stdtrit(count - 1, 0.975) * terms.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
    return mean, mean - half, mean + half


def _doubts(weight: NDArray[Any], reward: NDArray[Any], ess: float) -> list[str]:
    count, found = len(weight), []
    if ess < np.clip(0.1 * count, 100, 1000):
        found.append(
            f"Overlap is poor: the weights leave an effective sample size of {ess:.0f} from "
            f"{count:,} rows, so the estimates and their intervals are unreliable. Log more rows, "
            "or log with a higher floor."
        )
    elif (rewarded := np.count_nonzero(weight * reward)) < 10:
        found.append(
            f"Only {rewarded} of the rows that the target could play have a reward other than 0, "
            "so the intervals are too narrow. Log more rows."
        )
    # The weights have mean 1 if the logging policy could play whatever the target does.
    if abs(weight.mean() - 1) > max(0.02, 4 * weight.std() / np.sqrt(count)):
        found.append(
            "Overlap is poor or the propensities are wrong: the weights average "
            f"{weight.mean():.2f}, "
            "not 1, so the estimates are biased. Check the propensities and the eligible arms, "
            "and log with a floor above 0."
        )
    return found
