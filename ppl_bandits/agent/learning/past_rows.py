"""What the rows that were given to `learn` teach a policy, and add to the totals."""

import copy

import jax
import numpy as np

from ppl_bandits.agent.state import played
from ppl_bandits.agent.state.growing import as_level
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import PastRows
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.checking.seen import Seen
from ppl_bandits.evidence.evidence import Evidence, Waiting
from ppl_bandits.inputs.columns import conform
from ppl_bandits.inputs.occasions import Occasions, repetitions, tallied
from ppl_bandits.modeling.derived.totals import insufficient
from ppl_bandits.modeling.derived.weighting import weighted
from ppl_bandits.modeling.guards.missing import by_column
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.policies.model_free import UCB, Uniform
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.slates import joined

_ONE_BY_ONE = "bernoulli_trial and predictor replace the reward of each occasion"


def checked_past(program: Program, past: PastRows) -> PackedBatch:
    """Return what past rows teach, or raise if the policy cannot learn from them."""
    batch, behind = past_batch(program, past)
    for place, message in program.input_errors(batch).items():
        held = np.hstack([x[place] for x in jax.tree.leaves(behind.reward)]).tolist()
        raise ValueError(
            f"Row {behind.row[place]} has the reward {held}{behind.of_trials(place)}. {message}"
        )
    return batch


def widened(program: Program, past: PastRows) -> tuple[Rows, Occasions]:
    """Return past rows in the types that the agent has now."""
    assert past.data is not None
    (arm, context, features, position, _), occasions = past.data
    known = program.example.rows
    inputs = (
        conform("context", context, known.context),
        conform("features", features, known.features),
    )
    # Text may have followed in a column that held only gaps, which are then its first level.
    coded = [key for key, x in by_column(known).items() if x.dtype != float]
    return as_level(Rows(arm, *inputs, position), coded), occasions


def past_batch(program: Program, past: PastRows) -> tuple[PackedBatch, Occasions]:
    """Return what past rows teach, and the user's row behind each row."""
    batch, behind = _batch_for(program.policy, *_as_taught(program, past))
    each = program.layout.for_members(np.arange(len(behind.row)))
    return program.layout.packed(batch, past.step), take(behind, each)


def _as_taught(program: Program, past: PastRows) -> tuple[Rows, Occasions]:
    """Do as `widened`, and join the rows of each whole slate."""
    rows, occasions = widened(program, past)
    if not (size := program.layout.slate_size):
        return rows, occasions
    slates = joined(Batch(rows, {}, occasions.weight), size).rows
    return slates, take(occasions, slice(None, None, size))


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


def with_past_totals(snapshot: Snapshot, past: PastRows) -> Snapshot:
    """Return the snapshot with past rows in its counts, its evidence and the model's check."""
    rows, occasions = widened(snapshot.bound, past)
    monitor = copy.copy(snapshot.totals.monitor)
    if snapshot.bound.checked:
        taught = _as_taught(snapshot.bound, past)
        seen = Seen.of_occasions(*taught, past.step, monitor.occasions)
        monitor.add(seen, float(taught[1].counts.sum()))
        monitor.totals |= bool((seen.trials != 1).any())
    counts = tallied(snapshot.totals.counts, np.asarray(rows.arm), occasions.counts)
    evidence = snapshot.totals.evidence
    if evidence is not None:
        evidence = with_past(snapshot, evidence, past)
    totals = snapshot.totals._replace(counts=counts, monitor=monitor, evidence=evidence)
    return snapshot._replace(totals=totals)


def with_past(snapshot: Snapshot, evidence: Evidence, past: PastRows) -> Evidence:
    """Return a snapshot's evidence with past rows."""
    rows, occasions = widened(snapshot.bound, past)
    plays = played.of_past(
        np.asarray(rows.arm),
        occasions,
        past.logging,
        past.time,
        step=past.step,
        batch=evidence.batches,
        parts=snapshot.bound.parts,
    )
    place = np.full(len(plays.arm), past.step + evidence.given)
    inputs = played.varying_inputs(
        rows, snapshot.bound.layout, snapshot.setup.arms.features is not None
    )
    evidence = evidence._replace(
        given=evidence.given + float(plays.weight.sum()),
        batches=evidence.batches + 1,
        dated=evidence.dated
        if past.time is None or past.logging.time is None
        else past.logging.dated,
    )
    return evidence.with_rows(Waiting(plays, place, inputs), snapshot.setting)
