"""Decides what each reported reward does to its decision, by the time at which it happened."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.feedback import events
from ppl_bandits.agent.feedback.events import Event
from ppl_bandits.agent.state.clock import Stamps, shown, skew
from ppl_bandits.agent.state.experiment import Counters
from ppl_bandits.agent.state.packed_rows import as_numbers
from ppl_bandits.agent.state.records import UNSEEN, Record
from ppl_bandits.agent.state.sticky_ids import given_id, id_before
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.rounds import Problem
from ppl_bandits.types import Name

_MISSED = Problem(
    "A reward that happened inside its window was delivered after the window had closed. Without "
    "a log it cannot be learnt any more, and is counted in agent.dropped. Use keep_log=True, or "
    "deliver rewards before time moves past their windows.",
    code="rewards.missed",
)
_ONE_ON_TIME = Counters(pending=-1, on_time=1)  # which the stores only read


class Answers(NamedTuple):
    """The decisions that some rewards change, before and after, and what they add to the counts."""

    old: list[Record]
    new: list[Record]
    counted: Counters
    problems: list[Problem]


def in_force(store: DecisionStore, records: list[Record], when: Stamps) -> list[Record]:
    """Return the decision that each id named when its reward happened, or raise if it had none."""
    stamps = when.times if when.each else when.times * len(records)
    return [
        record
        if record.time is None or record.time <= stamp
        else _made_by(store, record, stamp, when.dated)
        for record, stamp in zip(records, stamps, strict=True)
    ]


def _made_by(store: DecisionStore, record: Record, stamp: float, dated: bool) -> Record:
    """Go back from a decision that is later than a reward, through those that it replaced."""
    while record.time is not None and stamp < record.time:
        (before,) = store.find([id_before(record)])
        if before is None:
            if record.time - stamp <= skew(record.time, dated, store.settings):
                break
            raise ValueError(
                f"The decision {given_id(record)!r} was made at {shown(record.time, dated)}, but "
                f"its reward is dated {shown(stamp, dated)}, so it cannot have led to it. Leave "
                "that event out, or correct its clock or zone. A date alone means midnight in UTC."
            )
        record = before
    return record


def answers(
    store: DecisionStore,
    records: list[Record],
    rewards: list[bytes],
    when: Stamps | None,
    adding: list[bool],
    named: list[Event] | None = None,
) -> Answers:
    """Apply each reward to its decision, or raise if one contradicts an earlier one.

    The events that they are `named` for count once.
    """
    settings = store.settings
    window = settings.window
    at_once = window is None and named is None
    if at_once and len(records) == 1 and not records[0].closed:  # a plain round
        return Answers(records, [records[0].answered(rewards[0], False, True)], _ONE_ON_TIME, [])
    if at_once and _are_all_new(records):  # the usual batch, which needs none of the rest
        closed_now = [x.answered(y, False, True) for x, y in zip(records, rewards, strict=True)]
        return Answers(
            records, closed_now, Counters(pending=-len(records), on_time=len(records)), []
        )
    stamps: list[float | None] = [None] * len(records)
    if when is not None and when.each:
        stamps = list(when.times)
    elif when is not None and window is not None:  # it may be a stray clock's
        stamps = [store.clock.at(when.times[0], when.dated, window).now] * len(records)
    elif window is not None and (now := store.now) is not None:
        # A time that was far ahead, and has been taken back, may have closed them too soon.
        stamps = [now if now < (x.time or 0) + window else None for x in records]
    counted = Counters()
    problems: dict[Problem, None] = {}
    old: dict[Name, Record] = {}
    new: dict[Name, Record] = {}
    named = named or [None] * len(records)
    reports = zip(records, rewards, stamps, adding, named, strict=True)
    for given, reward, stamp, add, event in reports:
        record = new.get(given.id, given)
        if record.retracted:
            continue
        late = record.closed
        missed = False
        if window is not None and stamp is not None and record.time is not None:
            late = record.time + window < stamp
            if given.closed and not (late or (settings.keep_log and record.rows)):
                late = missed = True
        was_late = None if event is None else events.was_late(record, event, reward)
        if was_late is None and record.reward is not None and not add:
            _check_same(record, reward)
            was_late = record.late
        if was_late is not None:
            if late or not was_late:
                continue
            counted.late -= 1  # the same event has come again, with an earlier time
        record = events.noted(record, event, reward, late)
        if missed:
            problems[_MISSED] = None
        counted.late += late
        counted.on_time += not late
        if late and record.reward is not None:
            if event is not None:
                old[given.id] = given
                new[given.id] = record
            continue
        total = _added(record.reward, reward) if record.reward and not record.late else reward
        counted.amended += given.closed and not late
        # A late addition leaves the decision open, since earlier ones may be on their way.
        closed = record.closed or window is None or (late and not add)
        counted.pending -= closed and not record.closed
        old[given.id] = given
        new[given.id] = record.answered(total, late, closed)
    return Answers(list(old.values()), list(new.values()), counted, list(problems))


def _are_all_new(records: list[Record]) -> bool:
    """Tell whether the decisions are all open, and none is listed twice."""
    return len({record.id for record in records if not record.closed}) == len(records)


def _check_same(record: Record, reward: bytes) -> None:
    known, given = (
        [None if x == UNSEEN else x for x in as_numbers(own)]
        for own in (record.reward or b"", reward)
    )
    if record.reward != reward and known != given:
        raise ValueError(
            f"The decision {given_id(record)!r} already has the reward {known}, but got "
            f"{given}. A reward cannot be changed; report each once it is final, or "
            "add to it inside a window with add=True."
        )


def _added(known: bytes, more: bytes) -> bytes:
    """Add two rewards, in which NaN marks a part that was not reported, and `UNSEEN` a row."""
    both = np.stack([np.frombuffer(known), np.frombuffer(more)])
    unseen = both == UNSEEN
    both[unseen] = np.nan
    total = np.nansum(both, 0)
    total[np.abs(total) < 1e-12 * np.nansum(np.abs(both), 0)] = 0.0  # a refund of 0.1 + 0.2
    total = np.where(np.isnan(both).all(0), np.nan, total + 0.0)
    return np.where(unseen.all(0), UNSEEN, total).tobytes()
