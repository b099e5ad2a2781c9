"""The levels that an experiment's open columns have met.

They only ever grow, and are no part of a snapshot, so that a new one costs the same however many
there are. A snapshot knows only how many places its model has for each column.
"""

import threading
from collections.abc import Hashable, Iterable

from ppl_bandits.agent.state.snapshot import Setup, Snapshot
from ppl_bandits.inputs.levels import Additions, Categories, Draft, Level, Levels, Settled
from ppl_bandits.modeling.derived.learnt_prior import inherited_levels

Entry = tuple[Hashable, Level]
"""A column and one of its levels."""


def entries_of(levels: Categories) -> list[Entry]:
    """List the levels of some columns, each column's in the order of their codes."""
    return [(column, level) for column, own in levels.items() for level in own]


class Vocabulary:
    """Each open column's levels. The entries are numbered in the order in which they came."""

    def __init__(self, levels: Categories | None = None) -> None:
        self._levels: Categories = {}
        self._lock = threading.Lock()
        self.count = 0
        self.extend(entries_of(levels or {}), 0)

    @property
    def levels(self) -> Categories:
        """Each column's levels, which grow in place. A new column makes a new dict."""
        return self._levels

    def extend(self, entries: Iterable[Entry], first: int) -> None:
        """Take entries that are numbered from `first`. Another thread may have taken some."""
        with self._lock:
            for number, (column, level) in enumerate(entries, first):
                if number < self.count:
                    continue
                if column not in self._levels:
                    levels = Levels(open=True)
                    levels.admit([level])  # before any other thread can see it
                    self._levels = self._levels | {column: levels}
                self._levels[column].admit([level])
                self.count += 1

    def unknown(self, additions: Additions) -> list[Entry]:
        """Return those of a call's new levels that have not come meanwhile."""
        return [
            (column, level)
            for column, (_, new) in additions.items()
            for level in new
            if column not in self._levels or level not in self._levels[column].codes
        ]

    def has_free(self, additions: Additions) -> bool:
        """Tell whether the codes that a call gave its new levels are still the next ones."""
        return all(len(self._levels.get(c, ())) == first for c, (first, _) in additions.items())

    def sizes(self, setup: Setup) -> dict[Hashable, int]:
        """Return the number of levels of each open column."""
        return {c: len(self._levels.get(c, ())) for c, x in setup.categories.items() if x.open}

    def draft(self, snapshot: Snapshot) -> Draft:
        """Return the levels to read a call's inputs with."""
        setup = snapshot.setup
        known = setup.categories
        if self._levels:
            known = {column: self._levels.get(column, x) for column, x in known.items()}
        if snapshot.program is not None:
            return Settled(known, snapshot.program.blank_columns)
        return Draft(known, inherited_levels(getattr(setup.policy, "model", None)))

    def copy(self) -> Categories:
        """Return the levels of the open columns as they are now."""
        with self._lock:
            return {column: Levels(own, open=True) for column, own in self._levels.items()}

    def with_closed(self, setup: Setup) -> Categories:
        """Return a copy of the levels of all of a setup's columns."""
        own = self.copy()
        return {
            c: own.get(c) or Levels(x, x.ordered, open=x.open) for c, x in setup.categories.items()
        }
