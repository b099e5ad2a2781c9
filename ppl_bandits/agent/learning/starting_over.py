"""Learns again all that an agent has kept: under another policy, or after rewards have changed."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.agent.learning import next_snapshot, present, settling
from ppl_bandits.agent.learning.model_check import watched
from ppl_bandits.agent.learning.past_rows import checked_past, widened, with_past
from ppl_bandits.agent.saving import saved_pruned, saved_snapshot
from ppl_bandits.agent.saving.saved_pruned import Extent
from ppl_bandits.agent.state import preparing
from ppl_bandits.agent.state.experiment import Contents
from ppl_bandits.agent.state.growing import carried, check_gaps
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import PastRows, Record, batch_of, by_step, owners, rows_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Setup, Snapshot
from ppl_bandits.agent.state.valid_rewards import check_rewards, default_reward
from ppl_bandits.evidence.evidence import Evidence
from ppl_bandits.inference.nesting import NotCarriedError
from ppl_bandits.modeling.guards.missing import gaps_in
from ppl_bandits.modeling.reading.gaps import without_gaps
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import takes_slates
from ppl_bandits.rounds import Problem, Rows

# A file of format 2 knows this problem by its very words.
_NOT_AMENDED = Problem(
    "Some rewards came inside their windows but were delivered after those had been learnt, and "
    "the agent no longer has all its rows to learn them again. They are counted in agent.dropped. "
    "Deliver rewards sooner, lengthen the window, or do not prune.",
    code="rewards.not_amended",
    lasting=True,
)


class _Kept(NamedTuple):
    """The rows that a snapshot has learnt, as far as they are still there."""

    records: list[Record]
    past: list[PastRows]
    held: float
    learnt: float
    """How many occasions those are, and how many the snapshot has learnt."""

    @classmethod
    def of(cls, snapshot: Snapshot, contents: Contents) -> "_Kept":
        records = sorted((*contents.forgotten, *contents.learnt), key=by_step)
        if not all(record.rows or record.is_empty for record in records):
            records = []  # the rest are those that got no reward
        past = [rows for rows in contents.learnt_past if rows.data]
        given = filter(None, (rows.data for rows in past))
        held = len(owners(records)) + sum(occasions.counts.sum() for _, occasions in given)
        return cls(records, past, float(held), float(snapshot.totalled().totals.counts.sum()))

    @property
    def whole(self) -> bool:
        return bool(np.isclose(self.held, self.learnt, rtol=1e-9, atol=0))

    def taught(self, prior: Snapshot, now: Progress, settings: Settings) -> Snapshot:
        """Return a snapshot at its prior after it has learnt the rows."""
        prior = prior._replace(amended=now.amended)
        if not (self.records or self.past):
            return prior
        new = next_snapshot.learnt(prior, self.records, self.past, now, settings, in_place=True)
        return watched(new.refitted(settings.seed))


def forgetting(old: Snapshot, setup: Setup, settings: Settings) -> Snapshot:
    """Return a snapshot with this setup that has learnt nothing, to take the place of `old`."""
    first = Snapshot.first(setup, settings)
    return first._replace(updates=old.updates, lost=old.lost, settled=old.settled)


def at_its_prior(old: Snapshot, settings: Settings, policy: Policy, task: Task) -> Snapshot:
    """Return a snapshot with the setup of `old`, and a prepared policy that has learnt nothing."""
    return preparing.at_prior(forgetting(old, old.setup, settings), settings, policy, task)


def has_all_rows(old: Snapshot, contents: Contents) -> bool:
    """Tell whether every row that a snapshot has learnt is still there."""
    return _Kept.of(old, contents).whole


def taught(
    prior: Snapshot, old: Snapshot, contents: Contents, now: Progress, settings: Settings
) -> Snapshot:
    """Return a snapshot at its prior after it has learnt the rows that `old` has."""
    return _Kept.of(old, contents).taught(prior, now, settings)


def inputs_kept(snapshot: Snapshot, contents: Contents) -> list[Rows]:
    """Return the inputs of the decisions and the past rows of every stage."""
    program = snapshot.bound
    past = [rows for rows in (*contents.learnt_past, *contents.unlearnt_past) if rows.data]
    found = [widened(program, rows)[0] for rows in past]
    if records := [record for record in contents.decisions() if record.rows]:
        layout = program.layout
        arm, _, context, features = layout.row.unpack(layout.words(rows_of(records, layout)))
        found.append(Rows(arm, context, features))
    return found


def amended(old: Snapshot, contents: Contents, now: Progress, settings: Settings) -> Snapshot:
    """Return a snapshot that has learnt the rewards of closed decisions as they stand now."""
    if (start := _before_the_log(old, contents, settings)) is None:
        lost = old.lost + now.amended - old.amended
        return old._replace(amended=now.amended, lost=lost).with_problems([_NOT_AMENDED])
    return _relearnt(start, old, contents, now, settings)


def without(
    old: Snapshot, contents: Contents, left: Contents, now: Progress, settings: Settings
) -> Snapshot:
    """Return a snapshot that has learnt only what is `left` of the contents."""
    if (start := _before_the_log(old, contents, settings)) is None:
        raise ValueError(
            "To unlearn rows, the agent learns all its others again, but it no longer has them. "
            "Rows are lost with keep_log=False, by an earlier release's pruning, and from learn() "
            "in a file of format 1. To go on from the rows that it has, first call "
            "switch(policy, drop_missing=True)."
        )
    return _relearnt(start, old, left, now, settings)


def after_pruning(
    old: Snapshot, contents: Contents, gone: list[Record], now: Progress, settings: Settings
) -> Snapshot:
    """Return a snapshot that keeps what some decisions have taught, since they are to go.

    From there it can learn the others again, when one of them is amended or retracted.
    """
    if not gone or (start := _before_the_log(old, contents, settings)) is None:
        return old
    before = saved_pruned.extent_of(old)
    times = [x for x in (before.earliest, before.latest, *(r.time for r in gone)) if x is not None]
    extent = Extent(
        occasions=before.occasions + len(owners(gone)),
        earliest=min(times, default=None),
        latest=max(times, default=None),
    )
    # They are learnt as of their own time, so that they go on fading from there.
    then = now._replace(decisions=gone[-1].step, time=min(max(times, default=np.nan), now.time))
    learnt = _Kept(gone, [], 0.0, 0.0).taught(start, then, settings)
    learnt = settling.with_surprises(learnt, gone, settings)
    return old._replace(pruned=saved_pruned.dumps(learnt._replace(pruned=b""), extent))


def _before_the_log(old: Snapshot, contents: Contents, settings: Settings) -> Snapshot | None:
    """Return a snapshot that has learnt all but the rows that are kept; None if some are lost."""
    kept = _Kept.of(old, contents)
    extent = saved_pruned.extent_of(old)
    whole = kept._replace(held=kept.held + extent.occasions).whole
    evidence = old.totals.evidence
    if not whole and evidence is not None and not evidence.missed:
        # An amendment may say that positions of a slate were not seen, so they no longer count.
        unseen = sum(r.size - len(r.counted()) for r in kept.records if not r.retracted)
        whole = kept.held + extent.occasions + unseen >= kept.learnt
    if not (whole and settings.keep_log):
        return None
    program = old.bound
    if not old.pruned:
        start = at_its_prior(old, settings, program.policy, program.task)
        return start._replace(settled=old.settled._replace(surprises=0.0))
    start = saved_pruned.loads(old, settings)
    counts = start.totals.counts
    counts = np.pad(counts, (0, len(old.totals.counts) - len(counts)))
    start = start._replace(
        setup=old.setup,
        totals=start.totals._replace(counts=counts),
        updates=old.updates,
        lost=old.lost,
        settled=old.settled._replace(surprises=start.settled.surprises),
        pruned=old.pruned,
    )
    if start.bound.task is program.task:
        return start
    try:  # arms or levels have come since
        return carried(start, settings, program.policy, program.task)
    except NotCarriedError:
        return None


def _relearnt(
    start: Snapshot, old: Snapshot, contents: Contents, now: Progress, settings: Settings
) -> Snapshot:
    kept = _Kept.of(old, contents)
    return settling.anew(kept.taught(start, now, settings), kept.records, settings)


def refaded(old: Snapshot, contents: Contents, now: Progress, settings: Settings) -> Snapshot:
    """Return a snapshot whose rows have faded to an earlier time, or `old` if they cannot.

    If most rows are later than that time, it is the time that is in doubt, and they stay.
    """
    kept = _Kept.of(old, contents)
    times, counts = present.dated_rows(kept.past, kept.records)
    if not kept.whole or 2 * counts[times > now.time].sum() > counts.sum():
        return old
    kept = kept._replace(past=present.pulled_back(kept.past, now.time))
    return kept.taught(at_its_prior(old, settings, old.bound.policy, old.bound.task), now, settings)


def with_evidence(old: Snapshot, contents: Contents, settings: Settings) -> Snapshot:
    """Return what an earlier release stored, with the evidence of the rows that are still kept."""
    new = old.totalled()
    kept = _Kept.of(new, contents)
    evidence = Evidence(missed=0.0 if kept.whole else kept.learnt - kept.held)
    for past in kept.past:
        evidence = with_past(new, evidence, past)
    if kept.records:
        packed = batch_of(kept.records, new.bound.layout, default_reward(new.bound, settings))
        evidence = new.with_decisions(evidence, kept.records, packed)
    return new._replace(totals=new.totals._replace(evidence=evidence))


def switched(
    old: Snapshot,
    contents: Contents,
    now: Progress,
    settings: Settings,
    policy: Policy,
    drop_missing: bool,
    sizes: Mapping[Hashable, int],
) -> Snapshot:
    """Return a snapshot that has learnt, under `policy`, the rows that `old` has.

    The open columns have these `sizes`.
    """
    setup = old.setup._replace(policy=policy, switches=old.setup.switches + 1, withheld=())
    setup = setup._replace(indicators=False)
    if old.program and takes_slates(policy) and not setup.slate_size:
        raise ValueError(
            "The agent has a reward for each arm, but the new model takes one for a whole slate. "
            "Start a new agent for it."
        )
    new = forgetting(old, setup, settings)
    new = new._replace(settled=settling.after_switch(old.settled, now.decisions))
    if old.program is None:
        return new
    if not (drop_missing or has_all_rows(old, contents)) and (
        same := _as_it_is(old, policy, settings)
    ):
        return same
    with_gaps = [rows for rows in inputs_kept(old, contents) if gaps_in(rows).any()]
    row = old.program.example.rows
    row = row if with_gaps else without_gaps(row)
    new = preparing.started(new, settings, row, sizes, spare=sizes != old.setup.capacities)
    for inputs in with_gaps:
        check_gaps(new, inputs, lead=1)
    program = new.bound
    kept = _Kept.of(old, contents)
    if any(contents):
        _check_same_rewards(old.program, program)
    if not (drop_missing or kept.whole):
        raise ValueError(
            f"The agent has learnt {kept.learnt:,.0f} occasions, but has the rows of only "
            f"{kept.held:,.0f}. Rows are lost with keep_log=False, by pruning, and from learn() in "
            "a file of format 1. To switch on those that it has, pass drop_missing=True."
        )
    answered = [r for r in (*kept.records, *contents.unlearnt) if r.reward and not r.late]
    if answered:
        default = default_reward(program, settings)
        check_rewards(program, answered, batch_of(answered, program.layout, default))
    for rows in (*kept.past, *contents.unlearnt_past):
        checked_past(program, rows)
    return kept.taught(new, now, settings)


def _as_it_is(old: Snapshot, policy: Policy, settings: Settings) -> Snapshot | None:
    """Return a snapshot whose state serves another policy, if `load` would allow that."""
    setup = old.setup._replace(policy=policy, switches=old.setup.switches + 1)
    first = Snapshot.first(setup, settings)
    try:
        new, _ = saved_snapshot.with_policy(first, settings, saved_snapshot.policy_out(old), None)
    except ValueError:
        return None
    return old._replace(setup=setup, program=new.program, leaves=new.leaves, provisional=None)


def _check_same_rewards(old: Program, new: Program) -> None:
    forms = [jax.tree.map(lambda x: x.shape[1:], p.example.reward) for p in (old, new)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"The agent's rewards have the shapes {forms[0]}, but the new policy takes {forms[1]}. "
            "Give its model the same rewards, or start a new agent that learns from the log."
        )
