"""Remembers the events that a decision has had, so that one which is sent again counts once."""

import json

from ppl_bandits.agent.feedback import reading
from ppl_bandits.agent.state.packed_rows import as_numbers
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.sticky_ids import given_id, id_before
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.containers import NameLike, is_list_like, listed, unwrapped
from ppl_bandits.inputs.levels import is_missing
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.system.lazy import pd

Event = str | None
"""An event's name as text, so that 17, 17.0 and "17" are one; or None for a report without one."""


def read_one(event: object) -> Event:
    """Check the name of an event. An empty cell of a table names none."""
    if is_missing(event):
        return None
    name = plain_name(event, "An event")
    return str(int(name) if isinstance(name, float) and name.is_integer() else name)


def read_many(given: object, ids: list[NameLike], events: object) -> list[Event]:
    """Read an event for each of the `ids`, which were `given` so."""
    events = unwrapped("events", events)
    keyed = isinstance(events, dict)
    if not (keyed or is_list_like(events)):
        raise ValueError(f"events must list an event for each id, but got {events!r}.")
    events = pd.Series(events, dtype=object).rename_axis("key") if keyed else events
    each = listed("events", reading.by_id(given, ids, events, keyed, "events"), None)
    if len(each) != len(ids):
        raise ValueError(f"Give one event for each id, but got {len(each)} for {len(ids)}.")
    return list(map(read_one, each))


def of_slates(rows: list[Event], records: list[Record]) -> list[Event]:
    """Return the event of each slate, given that of each of its positions."""
    each = iter(rows)
    found = []
    for record in records:
        names = {next(each) for _ in range(record.size)} - {None}
        if len(names) > 1:
            raise ValueError(
                f"The rows of the slate {given_id(record)!r} name different events. Report each "
                "event by itself, with the slate's id once and its rewards as a list."
            )
        found.append(names.pop() if names else None)
    return found


def _known(record: Record) -> dict[str, tuple[str, bool]]:
    """Return each event's reward, in hexadecimal, and whether it came too late to count."""
    return json.loads(record.events) if record.events else {}


def owner_of(store: DecisionStore, record: Record, event: Event) -> Record:
    """Return an earlier decision of a sticky visitor that has had this event, or else `record`.

    The visitor may have been given a new decision between a report and its repeat.
    """
    earlier: Record | None = record
    while event is not None and earlier is not None:
        if event in _known(earlier):
            return earlier
        (earlier,) = store.find([id_before(earlier)])
    return record


def was_late(record: Record, event: str, reward: bytes) -> bool | None:
    """Tell whether an event has come before, and if so whether too late; None if it is new."""
    if (before := _known(record).get(event)) is None:
        return None
    known, late = before
    if known != reward.hex():
        raise ValueError(
            f"The event {event!r} of the decision {given_id(record)!r} already has the reward "
            f"{as_numbers(bytes.fromhex(known))}, but got {as_numbers(reward)}. Give each event "
            "its own name, and report a correction as a new event with add=True."
        )
    return late


def noted(record: Record, event: Event, reward: bytes, late: bool) -> Record:
    """Return a decision that remembers this event."""
    if event is None:
        return record
    return record._replace(events=json.dumps(_known(record) | {event: (reward.hex(), late)}))
