"""Turns a snapshot and what has arrived into the next snapshot."""

from collections.abc import Sequence

import numpy as np

from ppl_bandits.agent.learning import present
from ppl_bandits.agent.learning.past_rows import past_batch, with_past_totals
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.records import PastRows, Record, batch_of, times_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Snapshot
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.rounds import Problem
from ppl_bandits.types import Floats

_LEFT_OUT = Problem(
    "Some rewards were not learnt, since the model cannot produce them. Either a reward that "
    "was reported in parts was not whole when its window closed, or one was accepted just as the "
    "agent switched its policy. Report every part, and pause the workers during a switch.",
    code="rewards.left_out",
    lasting=True,
)


def learnt(
    snapshot: Snapshot,
    records: Sequence[Record],
    past: Sequence[PastRows],
    now: Progress,
    settings: Settings,
    *,
    in_place: bool = False,
    for_good: bool = False,
) -> Snapshot:
    """Return the snapshot after one update on past rows and decisions. A refit may be left due.

    `for_good` says that what fades now cannot be learnt again.
    """
    program = snapshot.bound
    faded = 1.0
    stray = False
    batch = decided = batch_of(records, program.layout, default_reward(program, settings))
    taught = [past_batch(program, rows) for rows in past]
    if past:
        batch = PackedBatch.joined([*(part for part, _ in taught), decided])
    if settings.half_life is not None:
        times = [
            np.full(part.size, np.nan) if rows.time is None else rows.time[behind.row]
            for rows, (part, behind) in zip(past, taught, strict=True)
        ]
        made = np.concatenate([*times, times_of(records)])
        time = now.time
        if past:  # these do not move the clock, but later ones have to outweigh the earlier
            time = _reached(snapshot, records, past, now.time, settings.half_life, for_good)
            stray = any((each > time).any() for each in times)
        snapshot, batch, faded = _aged(snapshot, batch, made, time, settings)
    new = snapshot.updated(batch, settings.seed, now.decisions, in_place=in_place, faded=faded)
    if new is None:
        new = _without_errors(snapshot, batch, settings.seed, now.decisions, faded)
    if stray:
        new = new.with_problems([present.STRAY_ROW])
    for rows in past:
        new = with_past_totals(new.totalled(), rows)
    if not decided.size:
        return new
    return new._replace(
        recent=(*new.recent, decided), recent_records=(*new.recent_records, *records)
    )


def _reached(
    snapshot: Snapshot,
    records: Sequence[Record],
    past: Sequence[PastRows],
    now: float,
    half_life: float,
    for_good: bool,
) -> float:
    """Return the time to which past rows bring the present."""
    times, counts = present.dated_rows(past)
    # The other rows count against a stray one, but their own times are the clock's to judge.
    others = float(len(records))
    if for_good and present.STRAY_ROW not in snapshot.problems:  # a second one confirms it
        others += float(snapshot.totalled().totals.counts.sum())
    times = np.append(times, np.nan)
    return present.latest_trusted(times, np.append(counts, others), now, half_life)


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
    faded = snapshot.share_kept(now, settings)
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
