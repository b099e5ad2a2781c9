"""Takes rows out of an experiment: out of its log by pruning, or out of all by retracting."""

import functools
from collections.abc import Callable

import numpy as np

from ppl_bandits.agent.learning import starting_over
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.saving import saved_pruned
from ppl_bandits.agent.state.experiment import Contents
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.agent.store.base import DecisionStore, Edit
from ppl_bandits.agent.store.plain import plain_id
from ppl_bandits.inputs.containers import is_list_like, listed
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.numerics.batching import take
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import Name

_Selection = tuple[list[int], dict[int, PastRows | None]]
"""The places of some decisions, and what is to be left of some batches, as in an `Edit`."""


def prune(updater: Updater, keep: object, before: object) -> int:
    """Drop the learnt decisions, but for the last `keep` and any not made `before`."""
    if keep is None and before is None:
        raise ValueError("Say which decisions to drop, with keep= or before=.")
    store = updater.store
    spared = 0 if keep is None else check_integer("keep", keep, 0)
    limit = None if before is None else store.reader.read(before, store.settings).time
    now = updater.publisher.progress(store.snapshot)

    def plan(old: Snapshot, contents: Contents) -> Edit:
        learnt = [*contents.forgotten, *contents.learnt]
        in_order = sorted(range(len(learnt)), key=lambda place: learnt[place].step)
        dropped = [
            place
            for place in in_order[: max(len(learnt) - spared, 0)]
            if limit is None or _is_between(learnt[place], -np.inf, limit)
        ]
        gone = [learnt[place] for place in dropped]
        new = starting_over.after_pruning(old, contents, gone, now, store.settings)
        return Edit(new, dropped=dropped)

    dropped = store.edit(plan).dropped
    updater.remind()
    return len(dropped)


def retract(updater: Updater, ids: object, batch: object, between: object) -> int:
    """Unlearn some decisions or past rows, and return how many there were."""
    store = updater.store
    if sum(x is not None for x in (ids, batch, between)) != 1:
        raise ValueError("Say what to retract with one of ids=, batch= and between=.")
    select: Callable[[Snapshot, Contents], _Selection]
    if ids is not None:
        each = [*ids] if isinstance(ids, set | frozenset) else ids
        names = [plain_name(id, "An id") for id in listed("ids", each, None)]
        select = functools.partial(_by_id, names)
    elif batch is not None:
        select = functools.partial(_by_batch, plain_name(batch, "batch"))
    else:
        select = functools.partial(_by_time, *_read_range(store, between))
    count = 0
    # This comes before the contents are read, so that they hold every amendment that it counts.
    now = updater.publisher.progress(store.snapshot)

    def plan(old: Snapshot, contents: Contents) -> Edit:
        nonlocal count
        places, past = select(old, contents)
        records = contents.decisions()
        places = [place for place in places if not records[place].retracted]
        width = old.bound.layout.reward.width if places else 0
        edit = Edit(old, {place: records[place].withdrawn(width) for place in places}, past=past)
        batches = [*contents.learnt_past, *contents.unlearnt_past]
        count = len(places) + sum(_size(batches[n]) - _size(left) for n, left in past.items())
        learnt = len(contents.forgotten) + len(contents.learnt)
        if all(place >= learnt for place in places) and all(
            place >= len(contents.learnt_past) for place in past
        ):
            return edit._replace(snapshot=old._replace(provisional=None))
        new = starting_over.without(old, contents, edit.applied_to(contents), now, store.settings)
        return edit._replace(snapshot=new)

    store.edit(plan)
    updater.remind()
    return count


def _size(past: PastRows | None) -> int:
    return len(past.data[1].row) if past and past.data else 0


def _by_id(ids: list[Name], _: Snapshot, contents: Contents) -> _Selection:
    """Find every decision that an id has had. One read from the view is a number as text."""
    places: dict[Name, list[int]] = {}
    for place, record in enumerate(contents.decisions()):
        places.setdefault(given_id(record), []).append(place)
    if not all(id in places for id in ids):
        places = {plain_id(id): own for id, own in places.items()} | places
    for id in ids:
        if id not in places:
            raise ValueError(
                f"The id {id!r} is unknown, so nothing was retracted. A decision that was pruned "
                "cannot be retracted. For rows that were given to learn, pass batch=."
            )
    return sorted({place for id in ids for place in places[id]}), {}


def _by_batch(id: Name, _: Snapshot, contents: Contents) -> _Selection:
    batches = [*contents.learnt_past, *contents.unlearnt_past]
    for place, past in enumerate(batches):
        if past.id == id:
            return [], {place: None}
    known = [past.id for past in batches if past.id is not None]
    raise ValueError(
        f"The batch {id!r} is unknown. Pass the id that learn was given. The latest are "
        f"{known[-20:]}."
    )


def _read_range(store: DecisionStore, between: object) -> tuple[float, float, bool]:
    """Return a range's start and end, and whether they are dates."""
    ends = listed("between", between) if is_list_like(between) else []
    if len(ends) != 2:
        raise ValueError(f"between must be a pair of times (start, end), but got {between!r}.")
    clock = store.clock
    if clock.dated is None and (evidence := store.snapshot.totals.evidence) is not None:
        clock = clock._replace(dated=evidence.dated)
    (start, end), dated, _ = clock.read_each(ends, store.settings)
    if not start < end:
        raise ValueError(
            f"between takes the times from its start up to, but not including, its end. So the "
            f"end must be later, but got {between!r}."
        )
    return start, end, dated


def _is_between(record: Record, start: float, end: float) -> bool:
    return record.time is not None and start <= record.time < end


def _by_time(
    start: float, end: float, dated: bool, old: Snapshot, contents: Contents
) -> _Selection:
    _, earliest, latest = saved_pruned.extent_of(old)
    if earliest is not None and latest is not None and start <= latest and earliest < end:
        raise ValueError(
            "between reaches back to decisions that have been pruned, and those cannot be "
            "retracted. Start it after the last of them."
        )
    records = contents.decisions()
    timed = any(record.time is not None for record in records)
    places = [place for place, record in enumerate(records) if _is_between(record, start, end)]
    left: dict[int, PastRows | None] = {}
    for place, past in enumerate((*contents.learnt_past, *contents.unlearnt_past)):
        if past.data is None or past.logging.time is None or past.logging.dated != dated:
            continue
        timed = True
        times = past.logging.time[past.data[1].row]
        outside = (times < start) | (end <= times)
        if not outside.all():
            left[place] = past._replace(data=take(past.data, outside) if outside.any() else None)
    if not timed:
        raise ValueError(
            "None of the agent's rows has such a time, so between cannot find any. Retract by "
            "ids= or batch=, and pass time= to choose and learn from now on."
        )
    return places, left
