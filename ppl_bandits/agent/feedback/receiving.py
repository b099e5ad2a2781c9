"""The path of a reward: it is read, matched with its decision, vetted, stored and then learnt.

Each step returns its result to the functions here, and none calls an earlier one.
"""

import contextlib

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.feedback import events, matching, reading, slates, vetting
from ppl_bandits.agent.feedback.events import Event
from ppl_bandits.agent.feedback.windows import pass_time
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.clock import Moment, Stamps
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.records import Record
from ppl_bandits.inputs.containers import is_list_like, listed


def observe(
    updater: Updater,
    doubts: Doubts,
    id: object,
    reward: object,
    time: object,
    add: object,
    event: object,
) -> None:
    """Take the reward of one decision."""
    store = updater.store
    adding = add is not False and reading.check_adding(store, add)
    records = reading.decisions(store, [id])
    when = None
    if time is not None:
        when = store.clock.read_one(time, store.settings)
        records = matching.in_force(store, records, when)
    rewards = [reading.of_one(store, records[0], reward, adding)]
    named = None if event is None else [events.read_one(event)]
    _receive(updater, doubts, records, rewards, when, [adding], named)


def observe_many(
    updater: Updater,
    doubts: Doubts,
    ids: object,
    rewards: object,
    time: object,
    add: object,
    names: object,
) -> None:
    """Take one reward for each id."""
    store = updater.store
    each = listed("ids", ids, None)
    records = reading.decisions(store, each)
    when = reading.times_of_many(store, ids, each, time)
    named = None if names is None else events.read_many(ids, each, names)
    if is_list_like(add):
        read, adding = reading.of_each(store, ids, each, records, rewards, add)
    else:
        all_add = reading.check_adding(store, add)
        if slates.are_meant(store, records, rewards):
            records, read, when = slates.of_many(store, ids, each, records, rewards, when, all_add)
            if named and len(named) > len(records):
                named = events.of_slates(named, records)
        else:
            read = reading.of_many(store, ids, each, rewards, all_add)
        adding = [all_add] * len(records)
    if when is not None:
        records = matching.in_force(store, records, when)
    _receive(updater, doubts, records, read, when, adding, named)


def _receive(
    updater: Updater,
    doubts: Doubts,
    records: list[Record],
    rewards: list[bytes],
    when: Stamps | None,
    adding: list[bool],
    named: list[Event] | None,
) -> None:
    """Take a reward for each decision, unless one of them is wrong."""
    store = updater.store
    if named and store.settings.sticky:
        records = [events.owner_of(store, *pair) for pair in zip(records, named, strict=True)]
    old, new, counted, problems = matching.answers(store, records, rewards, when, adding, named)

    with_rows = [record for record in new if record.rows]
    trial = vetting.vet(updater, with_rows) if with_rows else None

    if new or counted.late:
        store.answer(old, new, counted, timed=when is not None)
    # The rewards are stored. From here on, a failure is for the health and the next call.
    doubts.noticed += problems
    due = bool(counted.pending or counted.amended or (new and store.settings.delay))
    due |= len(new) < len(records)  # a repeat, whose first call may not have lived to learn it
    if when is not None and when.times:
        try:
            due |= pass_time(updater, doubts, Moment(max(when.times), when.dated), event=True)
        except Exception as error:
            updater.postpone(error)
            return

    if due:
        updater.after_storing(trial)


def update(updater: Updater, doubts: Doubts, time: object, wait: bool) -> None:
    """Close the windows that have ended by any `time`, and with `wait` learn all that has come."""
    store = updater.store
    when = None if time is None else store.reader.read(time, store.settings)
    if wait:
        updater.raise_failure()
    if when is not None and pass_time(updater, doubts, when, confirmed=True):
        updater.prompt()
    if not wait:
        return
    store.refresh()
    updater.publisher.learn(1, fully=True)
    with contextlib.suppress(OutdatedError):  # another worker has just written one
        store.checkpoint()
