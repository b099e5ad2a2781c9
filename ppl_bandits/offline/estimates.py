"""Off-policy estimates of fixed policies' values, and of their differences."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ppl_bandits.health.verdict import verdict
from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.names import as_index
from ppl_bandits.logs.log import Log, check_log, scored_reward
from ppl_bandits.offline.per_arm import (
    Predictions,
    Target,
    predicted_rewards,
    prediction_stages,
    target_chances,
)
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Floats, HostArray


@in_float64
def evaluate(
    target: Target,
    log: Log,
    predictions: Predictions | None = None,
    seed: int = 0,
    *,
    inference: Inference = Auto(),
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate the mean reward that `target` would have earned on the logged occasions.

    With w the target's probability of the logged arm over its propensity, and q the predicted
    reward: `ips` is mean(w r), `snips` is sum(w r) / sum(w), `dm` is the mean of q under the
    target, and `dr` is `dm` + mean(w (r - q)) (Dudík, Langford and Li, 2011).

    Parameters
    ----------
    target
        An `Agent`, as it stands now; the name of an arm to play always; or probabilities `[arms]`
        or `[rows, arms]` in the order of `log.arms`. A Series, dict or table is matched by name.
        A column of text names the arm to play in each row.
        Probabilities `[arms]` are renormalised over each row's eligible arms.
    log
        A log with propensities.
    predictions
        Expected rewards of the same shapes, or a reward model, which is cross-fitted in three
        folds and whose value must be the expected reward.
    seed
        Fixes the folds and their fits.
    inference
        The method that fits a reward model.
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
    (estimate,), doubts = _estimates({None: target}, log, predictions, seed, inference, progress)
    for message in doubts:
        warnings.warn(message, InferenceWarning, stacklevel=3)
    return estimate.table()


@in_float64
def compare_policies(
    targets: Mapping[Any, Target],
    log: Log,
    baseline: NameLike | None = None,
    predictions: Predictions | None = None,
    seed: int = 0,
    *,
    inference: Inference = Auto(),
    progress: bool = True,
) -> pd.DataFrame:
    """Evaluate several fixed policies on one log, and estimate each one's lift over a baseline.

    The lift is taken row by row, so its interval leaves out the noise that two targets share.

    Parameters
    ----------
    targets
        Targets by name, each as for `evaluate`.
    log
        A log with propensities.
    baseline
        The name of the target to compare with; by default the first.
    predictions, seed, inference, progress
        As for `evaluate`. A reward model is fitted once for all the targets.

    Returns
    -------
    DataFrame
        The tables of `evaluate`, indexed by (target, estimator). `lift` is the value less the
        baseline's by the same estimator, with its 95% interval `lift_low` and `lift_high`.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> rows = pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0, 1, 1] * 100})
    >>> log = pb.read_log(rows, propensity=0.5)
    >>> float(pb.compare_policies({"new": "a", "old": "b"}, log, "old").lift["new", "ips"])
    0.5
    """
    if not isinstance(targets, Mapping) or not targets or None in targets:
        raise ValueError(
            f"targets must be a dict such as {{'new': agent, 'old': 'red'}}, but got {targets!r}."
        )
    names = list(targets)
    if baseline is not None and baseline not in names:
        raise ValueError(f"baseline must be one of the targets {names}, but got {baseline!r}.")
    found, doubts = _estimates(targets, log, predictions, seed, inference, progress)
    for message in doubts:
        warnings.warn(message, InferenceWarning, stacklevel=3)
    base = found[0 if baseline is None else names.index(baseline)]
    table = pd.concat([estimate.table(base) for estimate in found])
    labels = as_index(names).repeat(len(base.terms)), table.index
    return table.set_axis(pd.MultiIndex.from_arrays(labels, names=["target", "estimator"]))


class _Estimate(NamedTuple):
    """For each estimator, a number for each row of the log, whose mean is the estimate."""

    terms: dict[str, Floats]
    ess: float

    def table(self, baseline: "_Estimate | None" = None) -> pd.DataFrame:
        rows = [
            (*_interval(x), self.ess, *(_interval(x - baseline.terms[name]) if baseline else ()))
            for name, x in self.terms.items()
        ]
        columns = ["value", "low", "high", "ess", "lift", "lift_low", "lift_high"]
        index = pd.Index(list(self.terms), name="estimator")
        return pd.DataFrame(rows, index, columns[: len(rows[0])])


def _estimates(
    targets: Mapping[Any, Target],
    log: Log,
    predictions: Predictions | None,
    seed: int,
    inference: Inference,
    progress: bool,
) -> tuple[list[_Estimate], list[str]]:
    """Return each target's estimate, and any doubts. A single target has the name None."""
    check_log(log)
    check_inference(inference)
    seed = check_seed(seed)
    if log._propensity is None:
        raise ValueError(
            "The log has no propensities. Pass propensity= to read_log (1 / arms, if "
            "the logging was uniform), or run the agent with propensities=True."
        )
    if not callable(predictions) and type(inference) is not Auto:
        raise ValueError(
            "inference fits a reward model. Pass one as predictions=, or leave it out."
        )
    with Progress("evaluate", 1 + len(targets) + prediction_stages(predictions), progress) as bar:
        reward = scored_reward(log)
        arm = log._batch.rows.arm
        all_chances = {}
        for name, target in targets.items():
            bar.begin("the target's chances")
            try:
                all_chances[name] = target_chances(target, log)
            except ValueError as error:
                if name is None:
                    raise
                raise ValueError(f"For the target {name!r}: {error}") from error
        expected, problems = predicted_rewards(predictions, log, seed, inference, bar.begin)
    doubts = [f"In the fit behind the predictions: {x}" for x in verdict(problems).problems]
    place = log._offers.places(np.asarray(arm))
    found = []

    def of_logged(table: HostArray) -> HostArray:
        return np.asarray(table[np.arange(len(arm)) % len(table), place])

    for name, chances in all_chances.items():
        weight = of_logged(chances) / log._propensity
        with np.errstate(invalid="ignore"):
            snips = weight @ reward / weight.sum()
            terms = {
                "ips": weight * reward,
                "snips": snips + weight * (reward - snips) / weight.mean(),
            }
            ess = float(np.nan_to_num(weight.sum() ** 2 / (weight @ weight)))
        if expected is not None:
            terms["dm"] = np.broadcast_to(np.einsum("...c,...c", chances, expected), len(log))
            terms["dr"] = terms["dm"] + weight * (reward - of_logged(expected))
        whose = "" if name is None else f" Affected: {name!r}."
        doubts += [message + whose for message in _doubts(weight, reward, ess)]
        found.append(_Estimate(terms, ess))
    return found, doubts


def _interval(terms: HostArray) -> tuple[float, float, float]:
    count = len(terms)
    mean = terms.mean()
    half = stdtrit(count - 1, 0.975) * terms.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
    return mean, mean - half, mean + half


def _doubts(weight: HostArray, reward: HostArray, ess: float) -> list[str]:
    count = len(weight)
    found = []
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
