"""The path of a reward: it is read, matched with its decision, vetted, stored and then learnt.

Each step returns its result to the functions here, and none calls an earlier one.
"""

from ppl_bandits.agent.feedback import matching, reading, slates, vetting
from ppl_bandits.agent.feedback.windows import pass_time
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.clock import Moment, Stamps
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.records import Record, are_single
from ppl_bandits.inputs.containers import listed


def observe(
    updater: Updater, doubts: Doubts, id: object, reward: object, time: object, add: object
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
    _receive(updater, doubts, records, rewards, when, adding)


def observe_many(
    updater: Updater, doubts: Doubts, ids: object, rewards: object, time: object, add: object
) -> None:
    """Take one reward for each id."""
    store = updater.store
    each = listed("ids", ids, None)
    adding = reading.check_adding(store, add)
    records = reading.decisions(store, each)
    when = reading.times_of_many(store, ids, each, time)
    if not are_single(records) and any(x.size > 1 or x.is_empty for x in records):
        records, read, when = slates.of_many(store, ids, each, records, rewards, when, adding)
    else:
        read = reading.of_many(store, ids, each, rewards, adding)
    if when is not None:
        records = matching.in_force(store, records, when)
    _receive(updater, doubts, records, read, when, adding)


def _receive(
    updater: Updater,
    doubts: Doubts,
    records: list[Record],
    rewards: list[bytes],
    when: Stamps | None,
    add: bool,
) -> None:
    """Take a reward for each decision, unless one of them is wrong."""
    store = updater.store
    old, new, counted, problems = matching.answers(store, records, rewards, when, add)

    with_rows = [record for record in new if record.rows]
    trial = vetting.vet(updater, with_rows) if with_rows else None

    if new or counted.late:
        store.answer(old, new, counted)
    doubts.noticed += problems
    due = bool(counted.pending or counted.amended or (new and store.settings.delay))
    if when is not None and when.times:
        due |= pass_time(updater, doubts, Moment(max(when.times), when.dated), event=True)

    if due:
        updater.prompt(trial)


def update(updater: Updater, doubts: Doubts, time: object) -> None:
    """Close the windows that have ended by any `time`, and learn all that has arrived."""
    store = updater.store
    when = None if time is None else store.reader.read(time, store.settings)
    updater.raise_failure()
    if when is not None and pass_time(updater, doubts, when, confirmed=True):
        updater.prompt()
    store.refresh()
    updater.publisher.learn(1, fully=True)
