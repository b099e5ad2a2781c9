"""What an agent's choices return, made from their records."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import ARM_AND_PROPENSITY
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.sticky_ids import issued
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, Name

_rows = operator.attrgetter("rows")


class Decision(NamedTuple):
    """One arm that an agent chose.

    Attributes
    ----------
    id
        What to pass to `observe` with the reward.
    arm
        The name of the arm.
    propensity
        The probability with which it was chosen, or None with propensities off.
    """

    id: Name
    arm: Name
    propensity: float | None


class Slate(NamedTuple):
    """Several arms that an agent chose together.

    Attributes
    ----------
    id
        What to pass to `observe` with the rewards.
    arms
        The names of the arms, in the order in which to show them.
    propensities
        The probability of each arm being in its position, or None with propensities off.
    """

    id: Name
    arms: list[Name]
    propensities: list[float] | None


class Point(NamedTuple):
    """An arm, and the point of a convex set to play it with.

    Attributes
    ----------
    id
        What to pass to `observe` with the reward.
    arm
        The name of the arm.
    features
        The point that was chosen.
    """

    id: Name
    arm: Name
    features: Floats


def as_decision(record: Record, snapshot: Snapshot, sticky: bool) -> Decision:
    """Return what `choose` tells of a record."""
    slot, propensity = ARM_AND_PROPENSITY.unpack_from(record.rows)
    arm = snapshot.setup.arms.names[slot]
    id = issued(record) if sticky else record.id
    return tuple.__new__(Decision, (id, arm, None if math.isnan(propensity) else propensity))


def as_slate(record: Record, snapshot: Snapshot, sticky: bool) -> Slate:
    """Return what `choose_slate` tells of a record."""
    arms = [snapshot.setup.arms.names[slot] for slot in record.slots()]
    propensities = snapshot.bound.layout.propensities(record.rows)
    id = issued(record) if sticky else record.id
    return Slate(id, arms, None if np.isnan(propensities).any() else propensities.tolist())


def as_point(record: Record, snapshot: Snapshot, sticky: bool) -> Point:
    """Return what `choose_point` tells of a record."""
    layout = snapshot.bound.layout
    (slot,), _, _, (point,) = layout.row.unpack(layout.words(record.rows), record.kinds)
    id = issued(record) if sticky else record.id
    return Point(id, snapshot.setup.arms.names[slot], point)


def as_frame(
    records: list[Record], snapshot: Snapshot, index: pd.Index | None, *, numbered: bool
) -> pd.DataFrame:
    """Return single decisions as a table. `numbered` ones have ids that count up by one."""
    layout = snapshot.bound.layout
    rows = b"".join(map(_rows, records))
    ids = np.arange(len(records)) + int(records[0].id) if numbered else [r.id for r in records]
    arms = snapshot.setup.arms.by_slot.take(layout.slots(rows))
    table = pd.DataFrame({0: ids, 1: arms, 2: layout.propensities(rows)}, index, copy=False)
    table.columns = _decision_columns().view()  # building text labels costs more than the rest
    return table


def as_slates_frame(
    records: list[Record], snapshot: Snapshot, index: pd.Index | None
) -> pd.DataFrame:
    """Return slates of one size as a table, with a row for each position."""
    layout = snapshot.bound.layout
    size = records[0].size
    rows = b"".join([record.rows for record in records])
    columns = {
        "id": [record.id for record in records for _ in range(size)],
        "position": np.tile(np.arange(size), len(records)),
        "arm": snapshot.setup.arms.by_slot.take(layout.slots(rows)),
        "propensity": layout.propensities(rows),
    }
    return pd.DataFrame(columns, None if index is None else index.repeat(size))


@functools.cache
def _decision_columns() -> pd.Index:
    return pd.Index(["id", "arm", "propensity"])
