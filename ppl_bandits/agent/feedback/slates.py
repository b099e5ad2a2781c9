"""Reads the rewards of many slates, which come a slate at a time, or a position at a time."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent.feedback import reading
from ppl_bandits.agent.state.clock import Stamps
from ppl_bandits.agent.state.records import Record, are_single
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.containers import NameLike, is_list_like, listed
from ppl_bandits.inputs.labels import labels_of
from ppl_bandits.system.lazy import pd


def are_meant(store: DecisionStore, records: list[Record], rewards: Any) -> bool:
    """Tell whether rewards are those of slates. A solver's may all happen to have one arm."""
    if not are_single(records):
        return any(record.size > 1 or record.is_empty for record in records)
    if not (records and isinstance(rewards, list | tuple | dict) and rewards):
        return False
    first = next(iter(rewards.values() if isinstance(rewards, dict) else rewards))
    if not (is_list_like(first) and len(first) == 1) or isinstance(first, Mapping):
        return False
    form = store.snapshot.bound.example.reward
    by_part = isinstance(rewards, dict) and isinstance(form, dict)
    return not by_part and all(x.ndim == 1 for x in jax.tree.leaves(form))


def of_many(
    store: DecisionStore,
    given: object,
    ids: list[NameLike],
    records: list[Record],
    rewards: object,
    when: Stamps | None,
    add: bool,
) -> tuple[list[Record], list[bytes], Stamps | None]:
    """Return the decisions that the `ids` name, with the reward and any time of each."""
    program = store.snapshot.bound
    whole = program.layout.slate_size
    listings = collections.Counter(record.id for record in records)
    by_position = all(listings[record.id] == record.size for record in records)
    by_position &= not are_single(records)
    if whole:
        rows = reading.of_many(store, given, ids, rewards, add)
        read = [row * whole for row in rows]
        # A repeat counts once, so only additions have to tell positions from events.
        if not (by_position and add):
            return records, read, when
        raise ValueError(
            "Each id stands once for each position, so add=True would add a slate's reward that "
            "many times. Pass one row of each slate, or add to it in separate calls."
        )
    if not by_position:
        each = _for_each_id(reading.in_order_of_ids(program, given, ids, rewards))
        if len(each) != len(ids):
            raise ValueError(f"Give one reward for each id, but got {len(each)} for {len(ids)}.")
        pairs = zip(records, each, strict=True)
        return records, [reading.of_one(store, record, own, add) for record, own in pairs], when

    runs = _runs(records)
    _check_not_reordered(given, records, runs)
    rows = reading.of_many(store, given, ids, rewards, add, in_slates=True)
    if when is not None and when.each:  # a slate's rewards are whole with the last of them
        when = when._replace(times=[max(when.times[run]) for run in runs])
    return [records[run.start] for run in runs], [b"".join(rows[run]) for run in runs], when


def _for_each_id(rewards: Any) -> list[Any]:
    """List the rewards of each decision, given so or as columns of their parts."""
    if isinstance(rewards, pd.DataFrame):
        return [row for _, row in rewards.iterrows()]
    if not isinstance(rewards, Mapping):
        return listed("rewards", rewards, None)
    columns = {name: listed(f"rewards[{name!r}]", x, None) for name, x in rewards.items()}
    if len({*map(len, columns.values())}) > 1:
        raise ValueError("The parts of rewards differ in length. Give each an entry for each id.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _check_not_reordered(given: object, records: list[Record], runs: list[slice]) -> None:
    """Raise if the row numbers of a table show that a slate's rows have been sorted anew."""
    labels = labels_of(given)
    if labels is None or labels.dtype.kind not in "iu":
        return
    falls = np.diff(labels.to_numpy(np.int64)) < 0
    falls[[run.start - 1 for run in runs[1:]]] = False
    if falls.any():
        raise ValueError(
            f"The rows of the slate {given_id(records[falls.argmax()])!r} have their labels out of "
            "order, so they may not be in the order of its positions. Sort them by id and "
            "position, with ignore_index=True."
        )


def _runs(records: list[Record]) -> list[slice]:
    """Return the rows of each decision, or raise unless they lie together."""
    runs = []
    start = 0
    while start < len(records):
        record = records[start]
        run = slice(start, start + record.size)
        if any(other.id != record.id for other in records[run]):
            raise ValueError(
                f"The rows of the slate {given_id(record)!r} lie apart, so they may not be in the "
                "order of its positions. Sort them by id and position."
            )
        runs.append(run)
        start = run.stop
    return runs
