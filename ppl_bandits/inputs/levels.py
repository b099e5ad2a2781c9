"""The levels of a column: closed ones, which are declared, and open ones, which come as they do."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ppl_bandits.inputs.names import Places, normal_form, plain_name, plain_names, sorted_names
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Name

OPEN = "open"
MAX_LEVELS = 2**20
"""The most levels of an open column."""

Level = Name | None
"""None is the level of an open column's missing cells."""


class Levels(list[Any]):
    """The levels of a column, in the order of their codes.

    `ordered` ones are a ranking. `open` ones may be joined by others, and never lose their codes.
    """

    open = False  # as in a pickle from before there were open ones

    def __init__(
        self, levels: Iterable[Level] = (), ordered: bool = False, *, open: bool = False
    ) -> None:
        super().__init__(levels)
        self.ordered = ordered
        self.open = open

    @classmethod
    def of(cls, column: Hashable, levels: object) -> "Levels":
        """Check a list of levels, those of a pandas categorical type, or the word "open"."""
        if isinstance(levels, Levels) and levels.open:
            return cls(levels, open=True)
        if isinstance(levels, str):
            if levels != OPEN:
                raise ValueError(
                    f"The levels of {column!r} must be a list, or {OPEN!r}, but got {levels!r}."
                )
            return cls(open=True)
        names = levels.categories if isinstance(levels, pd.CategoricalDtype) else levels
        ordered = bool(getattr(levels, "ordered", False))
        return cls(plain_names(names, f"the levels of {column!r}"), ordered)

    @functools.cached_property
    def codes(self) -> Places:
        """The code of each level."""
        return Places.of(self)

    def admit(self, levels: Iterable[Level]) -> None:
        """Give the next codes to those of some levels that an open column does not have."""
        codes = self.codes
        for level in levels:
            if level not in codes:
                self.append(level)  # first, so that another thread finds a level for every code
                codes[level] = len(self) - 1


Categories = dict[Hashable, Levels]
Additions = Mapping[Hashable, tuple[int, Levels]]
"""For each open column, the first code that a call took to be free, and the levels from there."""


class Draft(Categories):
    """Levels as one call reads them.

    The new levels of an open column wait in `new`, so a query or a refused call adds none, and no
    call has to copy those that are known. Those may grow meanwhile, which the draft ignores.
    """

    def __init__(
        self,
        known: Mapping[Hashable, Levels],
        inherited: Mapping[Hashable, Sequence[Level]] | None = None,
    ) -> None:
        """Start a column that opens here with any levels that it has `inherited`."""
        super().__init__(known)
        self._inherited = inherited or {}
        self._counts: dict[Hashable, int] = {}
        self.new: Categories = {}
        self.reach: dict[Hashable, int] = {}
        """For each open column, how many places the codes that were given out need."""
        self.has_gaps = False
        """Whether a number was missing."""

    def note_gap(self) -> None:
        """Remember that a number was missing."""
        self.has_gaps = True

    def _count_known(self, column: Hashable) -> int:
        return self._counts.setdefault(column, len(self[column]))

    def size(self, column: Hashable) -> int:
        """Return the number of a column's levels, with the new ones."""
        return self._count_known(column) + len(self.new.get(column, ()))

    def coded(self, label: str, column: Hashable, cells: list[object]) -> list[int]:
        """Return the codes of an open column's cells. Its new levels follow in sorted order."""
        count = self._count_known(column)
        known = self[column].codes
        code_of = {}
        unknown = {}
        for cell in _distinct(label, cells):
            code = known.get(cell, count)
            if code >= count:
                level = as_level(label, cell)
                code = known.get(level, count)
                if code >= count:
                    unknown[cell] = level
            code_of[cell] = code
        if unknown:
            new = self._admitted(label, column, set(unknown.values()))
            code_of |= {cell: count + new.codes[level] for cell, level in unknown.items()}
        self.reach[column] = max(self.reach.get(column, 0), max(code_of.values(), default=-1) + 1)
        return list(map(code_of.__getitem__, cells))

    def _admitted(self, label: str, column: Hashable, levels: set[Level]) -> Levels:
        count = self._count_known(column)
        if column not in self.new:
            self.new[column] = Levels(() if count else self._inherited.get(column, ()), open=True)
        new = self.new[column]
        check_count(label, count + len(new) + len(levels.difference(new)))
        new.admit(sorted_levels(levels))
        return new

    def merge_new(self, column: Hashable) -> int:
        """Let the first of a column's new levels stand for them all, and return its code."""
        count = self._count_known(column)
        self.new[column] = Levels(self.new[column][:1], open=True)
        self.reach[column] = count + 1
        return count

    def additions(self) -> Additions:
        """Return the new levels, for whatever keeps the known ones."""
        return {column: (self._counts[column], new) for column, new in self.new.items()}

    def whole(self) -> Categories:
        """Return all the levels, with a copy of those of each open column."""

        def joined(column: Hashable) -> Levels:
            known = self[column][: self._count_known(column)]
            return Levels([*known, *self.new.get(column, ())], open=True)

        return {column: joined(column) if x.open else x for column, x in self.items()}


class Settled(Draft):
    """The levels of inputs that a model has been read for, so that any other column is amounts."""


def _distinct(label: str, cells: list[object]) -> dict[object, None]:
    try:
        return dict.fromkeys(cells)
    except TypeError as error:
        raise ValueError(f"The rows of {label} differ in length. Pad them to one shape.") from error


def is_missing(cell: object) -> bool:
    """Tell whether a cell is None, NaN, one of pandas' gaps, or blank text."""
    if isinstance(cell, str):
        return not cell.strip()
    if cell is None or isinstance(cell, int | float):
        return cell is None or cell != cell
    return pd.isna(cell) is True


def as_level(label: str, cell: object) -> Level:
    """Return the one form in which an open column keeps a cell, so that 7.0 is 7."""
    if is_missing(cell):
        return None
    name = plain_name(cell, f"Each value of {label}")
    if isinstance(name, str):
        return str(normal_form(name))
    if isinstance(name, float) and math.isinf(name):
        raise ValueError(
            f"{label} must be finite, but holds {name}. Correct it, or leave it empty."
        )
    return int(name) if isinstance(name, float) and name.is_integer() else name


def sorted_levels(levels: set[Level]) -> list[Level]:
    """Sort levels, with that of missing cells last."""
    present: list[Level] = [*sorted_names(level for level in levels if level is not None)]
    return [*present, None] if None in levels else present


def check_count(label: str, count: int) -> None:
    """Refuse an open column with too many levels."""
    if count > MAX_LEVELS:
        raise ValueError(
            f"{label} would have {count:,} levels, past the limit of {MAX_LEVELS:,} for an open "
            "column. If each row has its own, as with an id or a timestamp, there is nothing to "
            "learn from it, so leave it out. If not, group the levels, or use pb.hash_features."
        )


def check_categories(categories: object) -> Categories:
    """Return a copy of a user's declared levels."""
    if not isinstance(categories, Mapping | None):
        raise ValueError(f"categories must map columns to their levels, but got {categories!r}.")
    return {column: Levels.of(column, levels) for column, levels in (categories or {}).items()}


def each_level_apart(column: Hashable) -> tuple[Hashable, int]:
    """Return the entry among level counts which says that an open column's few may become more."""
    return (OPEN, column), 0


def level_counts(
    categories: Categories, capacities: Mapping[Hashable, int] | None = None
) -> tuple[tuple[Hashable, int], ...]:
    """Return the number of levels of each column but the rankings, which take three levels.

    An open column has its number among any `capacities`.
    """
    counts = []
    for column, levels in categories.items():
        count = len(levels)
        if levels.open:
            count = (capacities or {}).get(column, max(count, 1))
        if not levels.ordered or count < 3:
            counts.append((column, count))
        if levels.open and count < 3:
            counts.append(each_level_apart(column))
    return tuple(counts)
