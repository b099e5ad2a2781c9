"""Reads a log's positions, and the columns that say which rows were one slate."""

from collections.abc import Hashable, Sequence

import numpy as np

from ppl_bandits.inputs.names import loose
from ppl_bandits.inputs.positions import MOST_POSITIONS
from ppl_bandits.logs import cells
from ppl_bandits.logs.notes import SlateNotes
from ppl_bandits.logs.slates import SIZE_COLUMN, Slates, sizes_shown, slate_numbers
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import HostArray, Integers

POSITION = "position"
SLATE_COLUMNS: list[Hashable] = [
    POSITION,
    SIZE_COLUMN,
    "id",
    "context_position",
    "features_position",
]
"""Those that are read wherever a table has them."""


def unread_position(header: Sequence[Hashable], wanted: Sequence[Hashable]) -> str | None:
    """Return the table's column of positions, if the call has given it no part."""
    if POSITION in map(loose, wanted):
        return None
    return next((str(name) for name in header if loose(name) == POSITION), None)


def position_column(
    name: str | None, table: pd.DataFrame, others: pd.DataFrame, notes: SlateNotes | None
) -> pd.Series | None:
    """Return the column that the call names, or else the one that `to_frame` wrote."""
    if name is not None:
        return table[name]
    return None if notes is None else others.get(POSITION, table.get(POSITION))


def shadowed_input(others: pd.DataFrame, **inputs: Sequence[Hashable]) -> dict[Hashable, str]:
    """Return the column in which `to_frame` wrote an input that is itself called "position"."""
    for kind, names in inputs.items():
        if POSITION in names and (label := f"{kind}_{POSITION}") in others:
            return {POSITION: label}
    return {}


def read_positions(
    column: pd.Series, mark: str, first: int | None, notes: SlateNotes | None
) -> Integers:
    """Return positions from 0, of a column that counts from `first`, or else as it seems to."""
    written = cells.whole_numbers(column, mark, "a position")
    if (bad := written >= MOST_POSITIONS).any():
        cells.refuse(column, bad, f"a position must be under {MOST_POSITIONS:,}. Correct it.")
    if first is None:
        # What `to_frame` wrote counts from 0, unless someone has since added 1.
        as_written = notes is not None and written.max() <= notes.last
        first = int(written.all() and not as_written)
    if (bad := written < first).any():
        cells.refuse(column, bad, "positions count from 1. Correct it, or pass first_position=0.")
    return written.astype(np.int64) - first


def read_slates(
    position: Integers,
    named: pd.Series | None,
    others: pd.DataFrame,
    notes: SlateNotes | None,
    *,
    occasion: Sequence[HostArray],
    offered: Integers,
    mark: str,
) -> Slates:
    """Return the rows' slates. `others` holds any of `SLATE_COLUMNS` that have no other part."""
    if named is not None and (empty := cells.gaps(named)).any():
        cells.refuse(named, empty, "every row needs its slate. Correct it, or drop the row.")
    ids = others.get("id")
    if ids is not None and not cells.is_typed(ids):
        ids = ids.astype(str)  # a column that was not asked for may hold anything, such as lists
    number = slate_numbers(
        position,
        named=None if named is None else cells.distinct(named)[0],
        ids=None if ids is None else ids.to_numpy(),
        occasion=occasion,
    )
    notes = notes or SlateNotes(last=0)
    stated = True
    if SIZE_COLUMN in others:
        size = _sizes(others[SIZE_COLUMN], position, mark)
    elif notes.size > position.max():
        size = np.full(len(position), notes.size)
    else:
        size = sizes_shown(position, number, offered)
        stated = False
    return Slates(number, size, stated=stated, whole=notes.whole, solved=notes.solved)


def _sizes(column: pd.Series, position: Integers, mark: str) -> Integers:
    size = cells.whole_numbers(column, mark, "a slate's size")
    if (bad := (size <= position) | (size > MOST_POSITIONS)).any():
        fault = (
            "it must be how many positions the row's slate had. Correct it, or drop this column."
        )
        cells.refuse(column, bad, fault)
    return size.astype(np.int64)
