"""Turns a snapshot and what has arrived into the next snapshot."""

import copy
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD, PackedBatch, as_numbers
from ppl_bandits.agent.state.preparing import default_reward
from ppl_bandits.agent.state.records import PastRows, Record, batch_of, owners, times_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Program, Progress, Snapshot
from ppl_bandits.checking.monitor import SMALLEST_BLOCK, Source
from ppl_bandits.checking.report import gross_misfit
from ppl_bandits.checking.seen import Seen
from ppl_bandits.inputs.columns import conform
from ppl_bandits.inputs.occasions import Occasions, repetitions, tallied
from ppl_bandits.modeling.derived.weighting import weighted
from ppl_bandits.modeling.proofs.totals import insufficient
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.policies.model_free import UCB, Uniform
from ppl_bandits.rounds import Batch, Problem, Rows
from ppl_bandits.types import Floats

_ONE_BY_ONE = "bernoulli_trial and predictor replace the reward of each occasion"
_LOOKS_PER_DOUBLING = 3
_LEFT_OUT = Problem(
    "Some rewards were not learnt, since the model cannot produce them. Either a reward that "
    "was reported in parts was not whole when its window closed, or one was accepted just as the "
    "agent switched its policy. Report every part, and pause the workers during a switch.",
    code="rewards.left_out",
    lasting=True,
)


def check_rewards(program: Program, records: Sequence[Record], batch: PackedBatch) -> None:
    """Raise unless the policy can learn from the `batch` that some decisions make."""
    for row, message in program.input_errors(batch).items():
        size = WORD * program.layout.reward.width
        reward = as_numbers(batch.rewards[row * size : (row + 1) * size])
        id = records[owners(records)[row]].id
        raise ValueError(f"The decision {id!r} got the reward {reward}. {message}")


def checked_past(program: Program, past: PastRows) -> PackedBatch:
    """Return what past rows teach, or raise if the policy cannot learn from them."""
    batch, behind = _of_past(program, past)
    for place, message in program.input_errors(batch).items():
        held = np.hstack([x[place] for x in jax.tree.leaves(behind.reward)]).tolist()
        raise ValueError(
            f"Row {behind.row[place]} has the reward {held}{behind.of_trials(place)}. {message}"
        )
    return batch


def widened(program: Program, past: PastRows) -> tuple[Rows, Occasions]:
    """Return past rows in the types that the agent has now."""
    assert past.data is not None
    (arm, context, features), occasions = past.data
    known = program.example.rows
    inputs = (
        conform("context", context, known.context),
        conform("features", features, known.features),
    )
    return Rows(arm, *inputs), occasions


def _of_past(program: Program, past: PastRows) -> tuple[PackedBatch, Occasions]:
    batch, behind = _batch_for(program.policy, *widened(program, past))
    return program.layout.packed(batch, past.step), behind


def _batch_for(policy: Policy, rows: Rows, occasions: Occasions) -> tuple[Batch, Occasions]:
    """Return what teaches `policy` as the occasions would, and the user's row behind each row."""
    if isinstance(policy, Learner) and policy.transform is None:
        return weighted(policy.model, rows, occasions)
    if isinstance(policy, Learner):
        if occasions.trials is not None:
            raise insufficient(_ONE_BY_ONE)
        rows, occasions = take((rows, occasions), repetitions(occasions.weight, _ONE_BY_ONE))
        return Batch(rows, occasions.reward, np.ones(len(rows.arm))), occasions
    if occasions.trials is not None and type(policy) not in (UCB, Uniform):
        raise insufficient(f"{type(policy).__name__} has no model from which to prove that")
    return Batch(rows, occasions.mean_reward, occasions.counts), occasions


def learnt(
    snapshot: Snapshot,
    records: Sequence[Record],
    past: Sequence[PastRows],
    now: Progress,
    settings: Settings,
    in_place: bool = False,
) -> Snapshot:
    """Return the snapshot after one update on past rows and decisions. A refit may be left due."""
    program = snapshot.bound
    faded = 1.0
    batch = decided = batch_of(records, program.layout, default_reward(program, settings))
    taught = [_of_past(program, rows) for rows in past]
    if past:
        batch = PackedBatch.joined([*(part for part, _ in taught), decided])
    if settings.half_life is not None:
        times = [
            np.full(part.size, np.nan) if rows.time is None else rows.time[behind.row]
            for rows, (part, behind) in zip(past, taught, strict=True)
        ]
        made = np.concatenate([*times, times_of(records)])
        snapshot, batch, faded = _aged(snapshot, batch, made, now.time, settings)
    new = snapshot.updated(batch, settings.seed, now.decisions, in_place, faded)
    if new is None:
        new = _without_errors(snapshot, batch, settings.seed, now.decisions, faded)
    for rows in past:
        new = _with_past_totals(new.totalled(), rows)
    return new.with_recent(decided) if decided.weights else new


def _aged(
    snapshot: Snapshot,
    batch: PackedBatch,
    made: Floats,
    now: float,
    settings: Settings,
) -> tuple[Snapshot, PackedBatch, float]:
    """Weigh rows by their age. The share of their weight that the earlier rows keep comes last.

    Rows from before the agent was told any time count from the first time that there is.
    """
    if np.isnan(now):
        now = float(np.fmax.reduce(made, initial=np.nan))
    made = np.where(np.isnan(made), np.fmin.reduce(made, initial=now), made)
    batch = batch.weighted(np.asarray(settings.fading(np.nan_to_num(now - made))))
    faded = 1.0 if snapshot.time is None else float(settings.fading(now - snapshot.time))
    held = faded * snapshot.held + float(np.frombuffer(batch.weights).sum())
    if not batch.size:
        batch = snapshot.bound.padding
    return snapshot._replace(time=None if np.isnan(now) else now, held=held), batch, faded


def _without_errors(
    snapshot: Snapshot, batch: PackedBatch, seed: int, now: int, faded: float
) -> Snapshot:
    """Learn the rest of a batch, so that one row in a store cannot stop all learning."""
    errors = snapshot.bound.input_errors(batch)
    good = [row for place, row in enumerate(batch.each()) if place not in errors]
    rest = PackedBatch.joined(good) if good else snapshot.bound.padding
    new = snapshot.updated(rest, seed, now, faded=faded)
    assert new is not None
    return new.with_problems([_LEFT_OUT])


def _with_past_totals(snapshot: Snapshot, past: PastRows) -> Snapshot:
    (rows, occasions) = widened(snapshot.bound, past)
    monitor = copy.copy(snapshot.totals.monitor)
    if snapshot.bound.checked:
        seen = Seen.of_occasions(rows, occasions, past.step, monitor.occasions)
        monitor.add(seen, float(occasions.counts.sum()))
        monitor.totals |= bool((seen.trials != 1).any())
    counts = tallied(snapshot.totals.counts, np.asarray(rows.arm), occasions.counts)
    return snapshot._replace(totals=snapshot.totals._replace(counts=counts, monitor=monitor))


def watched(snapshot: Snapshot) -> Snapshot:
    """Score the rows that wait for the model's check, if there are enough; note gross misfit."""
    recent = snapshot.recent
    if recent and (len(recent) >= SMALLEST_BLOCK or recent[-1].size > 1):
        snapshot = snapshot.totalled()
    totals = snapshot.totals
    before = totals.monitor
    learner = (
        snapshot.bound.checked if before.held >= SMALLEST_BLOCK and not snapshot.recent else None
    )
    if not (learner and before.is_due(learner.model, snapshot.discount)):
        return snapshot
    if any(problem.failed for problem in snapshot.problems):  # the model is not to blame
        after = dataclasses.replace(before, waiting=(), singles=(), held=0)
        return snapshot._replace(totals=totals._replace(monitor=after))
    state = snapshot.posterior
    misfit = totals.misfit
    source = Source(learner.model, learner.inference, state, snapshot.discount, snapshot.now)
    after = copy.copy(before).with_scores(source)
    grown = [(m.scored**_LOOKS_PER_DOUBLING).bit_length() for m in (before, after)]
    if grown[0] < grown[1] and not misfit:
        misfit = " ".join(gross_misfit(after, learner.model))
    return snapshot._replace(totals=totals._replace(monitor=after, misfit=misfit))
