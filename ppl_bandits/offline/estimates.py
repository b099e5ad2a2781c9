"""Off-policy estimates of fixed policies' values, and of their differences."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppl_bandits.health.verdict import verdict
from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.names import as_index
from ppl_bandits.logs.log import Log, check_log, of_single_occasions, scored_reward
from ppl_bandits.offline.doubts import (
    doubts_of_lift,
    doubts_of_log,
    doubts_of_value,
    effective_size,
    weights_of,
)
from ppl_bandits.offline.estimators import Estimate, Estimators
from ppl_bandits.offline.judged_reward import judged_as
from ppl_bandits.offline.per_arm import (
    Predictions,
    Target,
    predicted_rewards,
    prediction_stages,
    target_chances,
)
from ppl_bandits.offline.slates import check_weights_hold
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing.precision import in_float64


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

    Where the target plays arms that the log could not have, the estimates take those to earn what
    the same arms did elsewhere, or for `dr` their predictions. The intervals then allow for any
    rate there, and are NaN for rewards other than 0 and 1.

    In a log with positions, the value is the mean reward of one position, and the intervals take
    the rows of a slate together. Cascades, and one reward for a whole slate, are refused.

    Parameters
    ----------
    target
        An `Agent`, as it stands now; the name of an arm to play always; or probabilities `[arms]`
        or `[rows, arms]` in the order of `log.arms`. A Series, dict or table is matched by name.
        A column of text names the arm to play in each row. An agent that has learnt rows of the
        log is refused.
        Probabilities `[arms]` are renormalised over each row's eligible arms.
        With positions, an agent chooses a slate of each row's size. A target may then also be a
        list of a slate's arms, or probabilities `[positions, arms]` or `[rows, arms, positions]`.
    log
        A log with propensities, and a row for each occasion.
    predictions
        Expected rewards of the same shapes, or a reward model, which is cross-fitted in three
        folds and whose value must be the expected reward. Of several rewards, such as a hurdle's,
        the one whose mean that is gets judged.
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
        interval of `dm` is NaN, since the error of the predictions is not known.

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
    estimators, found, doubts = _estimates(
        {None: target}, log, predictions, seed, inference, progress
    )
    for message in doubts + doubts_of_value(found[None], estimators):
        warnings.warn(message, InferenceWarning, stacklevel=3)
    return _table(found[None], estimators)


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
    estimators, found, doubts = _estimates(targets, log, predictions, seed, inference, progress)
    base = found[names[0] if baseline is None else baseline]
    tables = []
    for name, estimate in found.items():
        lift = estimators.lift(estimate, base)
        own = doubts_of_value(estimate, estimators)
        own += doubts_of_lift(lift, estimators, estimate, base)
        doubts += [f"{message} Affected: {name!r}." for message in own]
        tables.append(_table(estimate, estimators, lift))
    for message in doubts:
        warnings.warn(message, InferenceWarning, stacklevel=3)
    table = pd.concat(tables)
    labels = as_index(names).repeat(len(base.figures)), table.index
    return table.set_axis(pd.MultiIndex.from_arrays(labels, names=["target", "estimator"]))


class _Found(NamedTuple):
    """Each target's estimate, and any doubts that concern them all."""

    estimators: Estimators
    estimates: dict[Any, Estimate]
    doubts: list[str]


def _table(
    estimate: Estimate, estimators: Estimators, lift: Estimate | None = None
) -> pd.DataFrame:
    ess = effective_size(weights_of(estimate, estimators))
    rows = [[*figures, ess] for figures in estimate.figures.values()]
    columns = ["value", "low", "high", "ess"]
    if lift is not None:
        rows = [[*row, *more] for row, more in zip(rows, lift.figures.values(), strict=True)]
        columns += ["lift", "lift_low", "lift_high"]
    return pd.DataFrame(rows, pd.Index(list(estimate.figures), name="estimator"), columns)


def _estimates(
    targets: Mapping[Any, Target],
    log: Log,
    predictions: Predictions | None,
    seed: int,
    inference: Inference,
    progress: bool,
) -> _Found:
    """Estimate each target's value. A single target has the name None."""
    check_log(log)
    log = of_single_occasions(log, "An off-policy estimate")
    check_inference(inference)
    seed = check_seed(seed)
    if log._propensity is None:
        raise ValueError(
            "The log has no propensities. Pass propensity= to read_log (1 / arms, if "
            "the logging was uniform), or run the agent with propensities=True. A solver's "
            "decisions have them only if that is a number, such as propensities=100."
        )
    if not callable(predictions) and type(inference) is not Auto:
        raise ValueError(
            "inference fits a reward model. Pass one as predictions=, or leave it out."
        )
    if callable(predictions):
        log = judged_as(predictions, log)
    scored_reward(log)  # so that a log with no such reward is refused before any fit
    check_weights_hold(log)
    with Progress("evaluate", 1 + len(targets) + prediction_stages(predictions), progress) as bar:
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
    estimators = Estimators(log, expected)
    doubts += doubts_of_log(log._unanswered)
    estimates = {name: estimators.value(chances) for name, chances in all_chances.items()}
    return _Found(estimators, estimates, doubts)
