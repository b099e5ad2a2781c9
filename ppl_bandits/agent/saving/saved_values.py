"""Refuses a file that holds a number which no agent could have saved.

Some NaN and infinities are real: missing cells, rows without a time, diagnostics, a fit that has
failed, and sums that huge rewards have overflowed. Those must load, so each check names what is
certain to be finite.
"""

import math
import re
from collections.abc import Iterable

import jax
import numpy as np

from ppl_bandits.agent.saving import saved_keys
from ppl_bandits.agent.saving.archive import require
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.experiment import Books, Contents
from ppl_bandits.agent.state.packed_rows import PackedBatch, as_words
from ppl_bandits.agent.state.records import PastRows, Record, are_single, rows_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.checking.scores import COUNT, SCORE
from ppl_bandits.evidence.evidence import Evidence, Sums
from ppl_bandits.evidence.plays import Plays
from ppl_bandits.inference.carrying import kinds_of
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Rows
from ppl_bandits.types import HostArray

_HUGE = 1e50  # a reward or a count from which sums of its powers may overflow
_LARGEST_COUNT = 2**63 - 1
_LONGEST_SLATE = 2**20

_FREE_PARTS = frozenset(
    "stats trace strain swarm shape weights past tuned_at doubt substitute price".split()
)
"""The parts of a state that may hold anything: diagnostics, log densities, and a user's own."""
_INPUTS = re.compile(r"\brows\.(context|features)\b")
_WEIGHTED = re.compile(r"(.*\.)(?:pool|members|log_weight)\b")


def check(
    snapshot: Snapshot, settings: Settings, contents: Contents, doubts: Doubts, books: Books
) -> None:
    """Raise unless every number of a loaded agent is one that it could have had."""
    _counts("a counter", doubts.of_decisions.values())
    _finite("its budget's limit", books.survey and books.survey.packed())
    _flags("an arm's being active", snapshot.setup.arms.active)
    _check_progress(snapshot)
    if settings.window is not None:
        timed = all(record.closed or record.time is not None for record in contents.unlearnt)
        require(timed, "an open decision has no time for its window to start at")
    if snapshot.program is None:
        return
    _check_rows("its example", snapshot.program.task.examples.rows, snapshot.program.task.num_arms)
    _finite("its example", snapshot.program.task.examples.reward)
    arms = len(snapshot.setup.arms.names)
    _check_monitor(snapshot.totals.monitor, arms)
    rewards = [_check_recent(snapshot), _check_records(contents.decisions(), snapshot)]
    rewards += [_check_past(past, arms) for past in contents.learnt_past + contents.unlearnt_past]
    evidence = snapshot.totals.evidence
    if evidence is not None:
        rewards += [rows.plays.reward for rows in evidence.waiting]
    may_overflow = _any_huge([snapshot.totals.counts, rewards]) or _has_huge_sums(evidence)
    if evidence is not None:
        _check_evidence(evidence, arms, may_overflow)
    if not (may_overflow or doubts.of_decisions):  # among which is a score that was NaN
        _check_state(snapshot)
        if snapshot.provisional is not None:
            _check_state(snapshot.serving)


def _finite(what: str, arrays: object) -> None:
    holds = all(np.isfinite(x).all() for x in jax.tree.leaves(arrays))
    require(holds, f"{what} holds NaN or an infinity")


def _finite_or_missing(what: str, arrays: object) -> None:
    require(
        not any(np.isinf(x).any() for x in jax.tree.leaves(arrays)), f"{what} holds an infinity"
    )


def _amounts(what: str, arrays: object) -> None:
    _finite(what, arrays)
    require(all(np.all(x >= 0) for x in jax.tree.leaves(arrays)), f"{what} is negative")


def _counts(what: str, numbers: Iterable[float]) -> None:
    holds = all(0 <= x <= _LARGEST_COUNT and x == int(x) for x in numbers)
    require(holds, f"{what} is no whole number from 0 to {_LARGEST_COUNT:.0e}")


def _flags(what: str, values: Iterable[object]) -> None:
    require(set(values) <= {False, True}, f"{what} is neither true nor false")


def _known_arms(what: str, arm: object, arms: int) -> None:
    slots = np.asarray(arm)
    require(((slots >= 0) & (slots < arms)).all(), f"{what} names an unknown arm")


def _check_rows(what: str, rows: Rows, arms: int) -> None:
    _known_arms(what, rows.arm, arms)
    _finite_or_missing(what, (rows.context, rows.features))
    _amounts(what, (rows.position, rows.slate))


def _any_huge(arrays: object) -> bool:
    return any((np.isfinite(x) & (np.abs(x) > _HUGE)).any() for x in jax.tree.leaves(arrays))


def _has_huge_sums(evidence: Evidence | None) -> bool:
    """Tell whether huge rewards have been summed. Damage to one array does not look like that."""
    if evidence is None or (sums := evidence.sums) is None:
        return False
    in_both = not any((np.abs(x) <= _HUGE).all() for x in (sums.powers, sums.pairs.sums))
    return in_both or _any_huge(sums.origin)


def _check_progress(snapshot: Snapshot) -> None:
    _counts("a counter", [snapshot.updates, snapshot.now, snapshot.amended, snapshot.lost])
    _counts("the room in its history", [] if snapshot.room == math.inf else [snapshot.room])
    _finite("the time of its last update", snapshot.time)
    _amounts("the weight of its rows", snapshot.held)
    _flags("a refit's being due", [snapshot.due])
    if snapshot.due:
        policy = snapshot.bound.policy
        require(isinstance(policy, Learner) and policy.defers, "it awaits a refit, but has none")
    if snapshot.provisional is not None:
        *counters, time = snapshot.provisional.progress
        _counts("a counter", counters)
        _finite_or_missing("the time of its last update", time)


def _check_recent(snapshot: Snapshot) -> object:
    """Return the rewards of the latest decisions, which have passed."""
    what = "a recent decision"
    _check_heads(what, list(snapshot.recent_records))
    if not snapshot.recent:
        return None
    batch, steps = snapshot.bound.layout.unpacked(as_words(*PackedBatch.joined(snapshot.recent)))
    _check_rows(what, batch.rows, len(snapshot.setup.arms.names))
    _finite(what, batch.reward)
    _amounts(what, (batch.weight, steps))
    return batch.reward


def _check_heads(what: str, records: list[Record]) -> None:
    sizes = {record.size for record in records}
    _counts(f"the size of {what}", sizes)
    require(max(sizes, default=0) <= _LONGEST_SLATE, f"{what} played more arms than there are")
    _amounts(f"the step of {what}", np.array([record.step for record in records]))
    _finite(f"the time of {what}", np.array([r.time for r in records if r.time is not None]))


def _check_records(records: list[Record], snapshot: Snapshot) -> HostArray:
    """Return the rewards of the decisions, which have passed."""
    layout = snapshot.bound.layout
    _check_heads("a decision", records)
    if with_rows := [record for record in records if record.rows]:
        _, propensity, *inputs = layout.row.unpack(layout.words(rows_of(with_rows, layout)))
        _finite_or_missing("a decision", (propensity, inputs))
        require(not (propensity < 0).any(), "a propensity is negative")
    if set(layout.features.kinds) == {"f"}:
        offered = {record.offered.features for record in records if record.offered}
        _finite_or_missing("an offer", [np.frombuffer(features) for features in offered])
    _finite("a cost", np.frombuffer(b"".join([record.charged or b"" for record in records])))

    rewards = np.frombuffer(b"".join([record.reward or b"" for record in records]))
    # Minus infinity marks a position that was not seen, and NaN a part that was left out.
    has_parts = layout.reward.width > 1 or not are_single(records)
    possible = (rewards < math.inf) | (np.isnan(rewards) & has_parts)
    require(possible.all(), "a reward holds NaN or an infinity")
    return rewards


def _check_past(past: PastRows, arms: int) -> object:
    """Return the rewards of past rows, which have passed."""
    what = "a row from learn"
    _counts("a counter", [past.step])
    require(past.id == past.id, "an id is NaN")
    if past.data is None:
        return None
    rows, occasions = past.data
    _check_rows(what, rows, arms)
    _finite(what, occasions.reward)
    _amounts(what, (occasions.row, occasions.weight, occasions.trials))
    _finite_or_missing(what, (past.time, past.logging.time, past.logging.propensity))
    return occasions.reward


def _check_monitor(monitor: Monitor, arms: int) -> None:
    what = "the check of its model"
    _counts(f"a counter in {what}", [monitor.arrived, monitor.scored])
    _amounts(what, (monitor.occasions, monitor.period))
    _flags(f"a flag in {what}", [monitor.totals])
    require(monitor.period > 0, f"{what} has periods of no length")  # they double until rows fit
    for seen in monitor.waiting:
        _check_rows(what, seen.rows, arms)
        _finite(what, seen.reward)
        _amounts(what, (seen.weight, seen.trials, seen.step))
        _finite_or_missing(what, seen.place)
    for tally in monitor.tallies.values():
        # The other sums hold the model's own draws, or the inverse of a weight that may be tiny.
        for sums in (tally.whole, tally.by_arm, tally.by_column, tally.by_time, tally.by_position):
            _finite(what, sums[..., [COUNT, SCORE]])
        _finite(what, tally.ranks)


def _check_plays(plays: Plays, inputs: object, arms: int) -> None:
    what = "a row of its evidence"
    _known_arms(what, plays.arm, arms)
    _amounts(what, (plays.weight, plays.step))
    _finite(what, (plays.reward, plays.spread, plays.hidden))
    _finite_or_missing(what, (plays.time, plays.moment, inputs))
    require((plays.inverse >= 0).all(), f"{what} has an impossible propensity")


def _check_evidence(evidence: Evidence, arms: int, may_overflow: bool) -> None:
    _counts("a counter", [evidence.batches])
    _flags("a flag of its evidence", {evidence.dated} - {None})
    _amounts("a count of its evidence", (evidence.given, evidence.missed))
    for rows in evidence.waiting:
        _check_plays(rows.plays, rows.inputs, arms)
        _finite("a row of its evidence", rows.place)
    if evidence.sums is not None:
        _check_sums(evidence.sums, arms, may_overflow)


def _check_sums(sums: Sums, arms: int, may_overflow: bool) -> None:
    what = "a sum of its evidence"
    timelines = sums.timed, sums.untimed
    every_pairs = [pairs for pairs in (sums.pairs, sums.faded) if pairs is not None]
    _finite(what, (sums.origin, sums.step, [(x.length, x.start) for x in timelines]))
    _finite_or_missing(what, sums.time)
    for arm in [x.arm for x in timelines] + [pairs.arms for pairs in every_pairs]:
        _known_arms(what, arm, arms)
    if not may_overflow:
        _finite(what, (sums.powers, [x.sums for x in timelines], [x.sums for x in every_pairs]))
    if (sample := sums.sample) is not None:
        _check_plays(sample.plays, sample.inputs, arms)
        _amounts(what, (sample.size, sample.lot))
        require(sample.threshold >= 0, f"{what} holds NaN")


def _is_ours(policy: Policy) -> bool:
    """Tell whether the library wrote a policy and its methods. A user's may keep any number."""
    methods = kinds_of(policy.inference) if isinstance(policy, Learner) else []
    return all(kind.__module__.startswith("ppl_bandits.") for kind in (type(policy), *methods))


def _check_state(snapshot: Snapshot) -> None:
    names = saved_keys.state_keys(jax.eval_shape(snapshot.bound.form.state, snapshot.leaves))
    state = dict(zip(names, map(np.asarray, snapshot.leaves), strict=True))
    for name, weight in state.items():
        if name.endswith(saved_keys.HISTORY_WEIGHT):
            used = state[name.removesuffix("chunks.weight") + "used"]
            require(0 <= used <= weight.size, "its history has more rows than places")
    if not _is_ours(snapshot.bound.policy):
        return
    if state.get("failed") or any(problem.failed for problem in snapshot.problems):
        return
    for name, array in state.items():
        what = f"its state ({name})"
        if _INPUTS.search(name):
            _finite_or_missing(what, array)
        elif _FREE_PARTS.isdisjoint(name.split(".")):
            _finite(what, _of_live_draws(name, state))


def _of_live_draws(name: str, state: dict[str, HostArray]) -> HostArray:
    """Return an array of a state, without any draws that have lost all their weight."""
    weighted = _WEIGHTED.match(name)
    if weighted is None or (log_weight := state.get(f"{weighted[1]}log_weight")) is None:
        return state[name]
    live = log_weight > -math.inf
    if live.any() and state[name].shape[: live.ndim] == live.shape:
        return np.asarray(state[name][live])
    return state[name]
