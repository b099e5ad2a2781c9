"""Keeps a spreadsheet from running a log's text as a formula, and undoes that for `read_log`.

Such text gets an apostrophe. So does text that would look as if it had got one, which is why each
can be restored. A table that has any says so by a column, and no other table is touched.
"""

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ppl_bandits.inputs.names import loose
from ppl_bandits.system.lazy import pd

MARK_COLUMN = "apostrophes_added"
# A spreadsheet may trim a cell first, and some also take the wide forms of the signs.
_FORMULA = r"'*\s*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]"
_needs_one = re.compile(_FORMULA).match
_has_one = re.compile(f"'{_FORMULA}").match


def _guarded(cell: Hashable) -> Hashable:
    return f"'{cell}" if isinstance(cell, str) and _needs_one(cell) else cell


def _restored(cell: Hashable) -> Hashable:
    return cell[1:] if isinstance(cell, str) and _has_one(cell) else cell


def _with_cells(table: pd.DataFrame, change: Callable[[Hashable], Hashable]) -> pd.DataFrame:
    """Change the cells that can hold text. If none changes, the same table comes back."""
    result = table
    for place, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "OU":
            continue
        cells = column.tolist()
        changed = list(map(change, cells))
        if any(new is not old for new, old in zip(changed, cells, strict=True)):
            result = result.copy(deep=False)
            result.isetitem(place, np.fromiter(changed, object))
    return result


def guarded(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table in which no cell and no column's name starts like a formula."""
    header = list(map(_guarded, table.columns))
    safe = _with_cells(table, _guarded)
    if safe is table and header == list(table.columns):
        return table
    # As in `to_frame`, an input gives way to a column of the log's own.
    header = [f"context_{name}" if _is_marked([name]) else name for name in header]
    return safe.set_axis(header, axis=1).assign(**{MARK_COLUMN: True})


def _is_marked(header: Sequence[Hashable]) -> bool:
    return loose(MARK_COLUMN) in map(loose, header)  # as any column is found


def restored_header(header: Sequence[Hashable]) -> list[Hashable]:
    """Return the names that a table's columns had before any `guarded`."""
    return list(map(_restored, header)) if _is_marked(header) else list(header)


def restored_cells(table: pd.DataFrame, header: Sequence[Hashable]) -> pd.DataFrame:
    """Do the same for some columns of a table with this header."""
    return _with_cells(table, _restored) if _is_marked(header) else table
