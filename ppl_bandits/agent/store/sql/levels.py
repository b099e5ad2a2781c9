"""Has all the workers of an experiment give each level of an open column the same code."""

import json
import threading
from collections.abc import Callable, Sequence

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.pool import Row
from ppl_bandits.agent.store.sql import queries
from ppl_bandits.agent.store.sql.link import Link, Transaction
from ppl_bandits.agent.store.vocabulary import Entry, Vocabulary
from ppl_bandits.inputs.levels import Additions


def insert(transaction: Transaction, entries: list[Entry], first: int, stamp: int) -> None:
    """Write levels that are numbered from `first`."""
    numbered = enumerate(entries, first)
    rows = [{"number": n, "entry": json.dumps(entry), "stamp": stamp} for n, entry in numbered]
    transaction.run_each(queries.ADD_LEVELS, rows)


class SharedLevels:
    """A process's copy of the levels.

    Each level has the random stamp of the write that brought it. If the last one that a process
    knows has another by now, a backup has been restored, and its code may be another level's.
    """

    def __init__(self, link: Link) -> None:
        self.vocabulary = Vocabulary()
        self._link = link
        self._stamp = 0
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Catch up with the head."""
        if self._link.head.last_level != self._stamp:
            with self._lock:
                self._read(lambda first: self._link.read(queries.LEVELS, first=first))

    def _read(self, rows_from: Callable[[int], Sequence[Row]]) -> None:
        vocabulary = self.vocabulary
        first = max(vocabulary.count - 1, 0)
        rows = rows_from(first)
        if vocabulary.count and not (rows and rows[0].stamp == self._stamp):
            vocabulary = Vocabulary()
            first = 0
            rows = rows_from(first)
        vocabulary.extend([json.loads(row.entry) for row in rows], first)
        self.vocabulary = vocabulary
        self._stamp = rows[-1].stamp if rows else 0

    def add(self, additions: Additions) -> None:
        """Give new levels their codes, and raise `OutdatedError` if those are not the call's."""
        before = self.vocabulary

        def work(transaction: Transaction) -> tuple[bool, list[Entry], int]:
            self._read(lambda first: transaction.run(queries.LEVELS, first=first).all())
            vocabulary = self.vocabulary
            stamp = self._stamp
            if entries := vocabulary.unknown(additions):
                stamp += schema.random_step()
                insert(transaction, entries, vocabulary.count, stamp)
                transaction.take_turn(last_level=stamp)
            return vocabulary is before and vocabulary.has_free(additions), entries, stamp

        with self._lock:
            free, entries, self._stamp = self._link.write(work)
            self.vocabulary.extend(entries, self.vocabulary.count)
        if not free:
            raise OutdatedError
