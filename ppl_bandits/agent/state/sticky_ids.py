"""Tells apart the decisions that one sticky id has had.

The latest is stored under the id itself, and each earlier one under a name that its successor
gives. The id that a caller gets back equals their own, but also knows which decision it came from.
"""

import json

from ppl_bandits.agent.state.records import Record
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.types import Name

_REPLACED = "\x1freplaced at "


def id_before(successor: Record) -> str:
    """Return the id that a sticky decision is kept under, once this one has taken its own."""
    return f"{_REPLACED}{successor.step} {json.dumps(given_id(successor))}"


def given_id(record: Record) -> Name:
    """Return the id by which the caller knows a decision."""
    return as_given(record.id)


def as_given(stored: Name) -> Name:
    """Do the same, from the id under which a decision is kept."""
    if isinstance(stored, str) and stored.startswith(_REPLACED):
        id: Name = json.loads(stored.removeprefix(_REPLACED).partition(" ")[2])
        return id
    return stored


class Issued:
    """An id as a decision returned it. Callers' pickles hold the names of its subclasses."""

    step: int


class IssuedText(Issued, str):
    """Such an id that is text."""


class IssuedInteger(Issued, int):
    """Such an id that is a whole number."""


def issued(record: Record) -> Name:
    """Return the id of a sticky decision, marked with its step."""
    id: IssuedText | IssuedInteger
    if type(record.id) is str:
        id = IssuedText(record.id)
    elif type(record.id) is int:
        id = IssuedInteger(record.id)
    else:
        return record.id
    id.step = record.step
    return id


def read_id(id: object) -> Name:
    """Return the id that a caller gives a new decision, without any mark of `issued`."""
    if isinstance(id, Issued):
        return int(id) if isinstance(id, int) else str(id)
    if isinstance(id, str) and id.startswith(_REPLACED):
        raise ValueError(f"An id must not begin with {_REPLACED!r}, which the agent's own do.")
    return plain_name(id, "An id")
