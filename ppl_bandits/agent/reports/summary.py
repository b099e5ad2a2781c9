"""The tables of an agent's arms: their values, their lifts and their chances of being chosen."""

import numpy as np

from ppl_bandits.agent.reports.comparing import Judge
from ppl_bandits.agent.reports.posterior import real_model
from ppl_bandits.agent.reports.values import (
    MOST_DRAWS,
    check_single_arms,
    compared_slots,
    draws_for,
)
from ppl_bandits.agent.serving import drawing
from ppl_bandits.agent.serving.pausing import while_paused
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.program import Narrow
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.names import as_index
from ppl_bandits.modeling.derived.metrics import measuring
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Problem
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, Integers

_UNREACHED = Problem(
    "At these inputs every arm has the same value under every draw, so no data can tell them "
    "apart. A regression does that where all its inputs are 0. Pass it intercept=True.",
    code="value.unreached",
)


def summary(
    store: DecisionStore, doubts: Doubts, request: Request, baseline: object, metric: object
) -> pd.DataFrame:
    """Return a row for each eligible arm."""
    snapshot = request.snapshot.totalled()
    request = request._replace(snapshot=snapshot)
    slots = compared_slots(request)
    measure = None if metric is None else _measure(store, request, metric)
    base = None if baseline is None else _place_of(baseline, request, slots)
    unlearnt = store.unlearnt(request.published)
    pending, closed = (
        [unlearnt[slot, stage] for slot in slots.tolist()] for stage in (False, True)
    )
    counts = snapshot.totals.counts[slots] + closed
    columns: dict[str, object] = {"count": counts, "pending": np.array(pending, np.int64)}
    values = ranked = np.full((1, len(slots)), np.nan)
    if isinstance(snapshot.bound.policy, Learner):
        judge = Judge(store, doubts, request, measure)
        values = judge.values
        ranked = judge.ranked_values
        if len(slots) > 1 and (values == values[0, 0]).all():
            doubts.noticed.append(_UNREACHED)
    columns |= dict(zip(("mean", "low", "high"), _interval(values), strict=True))
    columns["prob_best"], columns["expected_loss"] = standings(ranked)
    if base is not None:
        lift = judge.lifts(base)
        columns |= dict(zip(("lift", "lift_low", "lift_high"), _interval(lift), strict=True))
        columns["prob_beats"] = np.where(np.isnan(lift), np.nan, lift > 0).mean(0)
    return pd.DataFrame(columns, as_index([snapshot.setup.arms.names[x] for x in slots], "arm"))


def standings(values: Floats) -> tuple[Floats, Floats]:
    """Return each arm's chance of being the best and its expected loss, from draws of values."""
    loss = values.max(-1, keepdims=True) - values
    best = np.where(np.isnan(loss), np.nan, loss == 0)
    return (best / best.sum(-1, keepdims=True)).mean(0), loss.mean(0)


def _measure(store: DecisionStore, request: Request, metric: object) -> Narrow:
    """Return a model whose value is the metric. Spare places are harmless only to the value."""
    program = request.snapshot.bound
    program.learner("A metric")
    sizes = store.vocabulary.sizes(request.snapshot.setup)
    sizes |= {column: first + len(new) for column, (first, new) in (request.levels or {}).items()}
    model, runs = real_model(request.snapshot, sizes)
    known = program.memo.metrics
    key = repr(metric)  # a wrong metric may be unhashable
    if key not in known or known[key][0] is not model:
        known[key] = model, measuring(model, metric, program.task.examples)
    return Narrow(known[key][1], runs)


def _interval(draws: Floats) -> tuple[Floats, ...]:
    """Return the mean and the ends of a 95% interval. A sort is thrice as quick as `quantile`."""
    ordered = np.sort(draws, axis=0)
    tail = int(0.025 * len(draws))
    with np.errstate(invalid="ignore"):
        mean = draws.mean(0)
    # The mean is not finite for an arm that the model rules out.
    return mean, *np.where(np.isfinite(mean), ordered[[tail, -1 - tail]], mean)


def _place_of(baseline: object, request: Request, slots: Integers) -> int:
    request.snapshot.bound.learner("A lift")
    check_single_arms(request, "A lift")
    (slot,) = request.snapshot.setup.arms.slots([baseline])
    if slot not in slots:
        raise ValueError(f"The baseline {baseline!r} is not eligible. Add it to eligible.")
    return int((slots == slot).argmax())


def probabilities(
    store: DecisionStore, request: Request, labels: pd.Index | None
) -> pd.Series | pd.DataFrame:
    """Return each active arm's chance of being chosen now, by request if those have `labels`."""
    request = while_paused(request, store.paused, request.snapshot.setup.slate_size or 1)
    different, place, _ = request.unique()
    arms = request.snapshot.setup.arms
    slots = different.candidates.arm
    draws = draws_for(different.size * slots.shape[1]) if different.size > 1 else MOST_DRAWS
    by_slot = np.zeros((different.size, len(arms.names)))
    by_candidate = drawing.chances(store, different, draws, common=True)
    np.add.at(by_slot, (np.arange(different.size)[:, None], slots), by_candidate)
    table = by_slot[:, arms.active][place]
    names = as_index(list(arms.slot_of), "arm")
    if labels is None:
        return pd.Series(table[0], names, name="probability")
    return pd.DataFrame(table, labels, names)
