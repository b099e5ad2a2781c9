"""A store in a database, which any number of processes share."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.experiment import Books, Contents, Counters, Experiment
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.settings import SHARED, Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store import cells, parts, queries, schema
from ppl_bandits.agent.store.base import DecisionStore, OutdatedError, StoreError, SwitchedError
from ppl_bandits.agent.store.database import Database, Row
from ppl_bandits.agent.store.vocabulary import Entry, Vocabulary, entries_of
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.levels import Additions
from ppl_bandits.policies.base import Policy
from ppl_bandits.types import Name

_T = TypeVar("_T")
_AT_ONCE = 2000  # keys in a query, or rows in an insert
_PRUNED_EVERY = 1000  # decisions, where there is no log


class _Published(NamedTuple):
    """A snapshot, its place in the order of snapshots, and that of its last revision."""

    snapshot: Snapshot
    parts: parts.Parts
    version: int
    revision: int


def _chunks(items: Iterable[_T]) -> Iterator[list[_T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, _AT_ONCE)), [])


@contextlib.contextmanager
def connected(location: object) -> Iterator[Database]:
    """Open a database for a store to keep, and close it again only if that fails."""
    database = Database(location)
    try:
        yield database
    except BaseException:
        database.close()
        raise


class SqlStore(DecisionStore):
    """One process's view of an experiment. `create` or `join` makes it."""

    shared = True

    def __init__(
        self, database: Database, name: str, number: int, joined: int, settings: Settings
    ) -> None:
        self.database = database
        self.name = name
        self.settings = settings
        self.address = (database.url, name)
        self.counters = Counters()
        self.clock = Clock()
        self.vocabulary = Vocabulary()
        self._own = {"e": number}
        self._shard = joined % schema.SHARDS  # so that writers seldom wait on one row of counters
        self._published: _Published
        self._adopting = threading.Lock()
        self._refused: dict[int, str] = {}
        """The last revision that has another policy, with the error that it gave."""
        self._pruned_at = 0
        self._latest_time: float | None = None

    @property
    def now(self) -> float | None:
        """The latest time that this process or any other has trusted."""
        return max((x for x in (self.clock.now, self._latest_time) if x is not None), default=None)

    def _is_apart(self, clock: Clock) -> bool:
        """Tell whether rows would weigh much otherwise by a clock than by the shared one."""
        settings = self.settings
        reach = settings.half_life or (settings.window if settings.delay else None)
        if reach is None or clock.now is None:
            return False
        return self._latest_time is None or abs(clock.now - self._latest_time) > reach

    def move_clock(self, clock: Clock) -> None:
        """Take the clock. After a jump all processes follow it, so none keeps a wrong time."""
        if self._is_apart(clock):
            moved = self._own | {"at": clock.now, "is_dated": int(bool(clock.dated))}
            self.database.write(lambda connection: connection.execute(queries.SET_CLOCK, moved))
            self._latest_time = clock.now
        self.clock = clock

    @classmethod
    def create(cls, database: Database, name: str, experiment: Experiment) -> "SqlStore | None":
        """Start an experiment with these contents, or return None if it exists."""
        settings, snapshot, counters, clock, contents, levels, books = experiment
        pieces = parts.cut(snapshot, None)
        shared = json.dumps({option: getattr(settings, option) for option in (*SHARED, "units")})

        def work(connection: sa.Connection) -> SqlStore:
            first = {"joined": 0, "version": 1, "revision": 1, "pruned": 0}
            insert = schema.experiments.insert().values(name=name, settings=shared, **first)
            number = connection.execute(insert.returning(schema.experiments.c.number)).scalar_one()
            store = cls(database, name, number, 0, settings)
            store.clock = clock
            own = {"experiment": number}
            shards = [own | vars(Counters()) | {"shard": n} for n in range(schema.SHARDS)]
            connection.execute(schema.counters.insert(), shards)
            store._count(connection, counters)
            store._enter(connection, books)
            store._write_parts(connection, pieces, {}, 1)
            store._insert_levels(connection, entries_of(levels), 0)
            store._insert(connection, contents.forgotten, learnt_in=0, key=None)
            store._insert(connection, contents.learnt, learnt_in=0)
            store._insert(connection, contents.unlearnt)
            for past in contents.learnt_past:
                connection.execute(queries.ADD_PAST, store._past_cells(past, learnt=True))
            for past in contents.unlearnt_past:
                connection.execute(queries.ADD_PAST, store._past_cells(past, learnt=False))
            return store

        try:
            store = database.write(work)
        except OutdatedError:
            return None
        store.counters = dataclasses.replace(counters)
        store.vocabulary = Vocabulary(levels)
        store._take(_Published(snapshot, pieces, 1, 1))
        return store

    @classmethod
    def join(
        cls, database: Database, name: str, settings: Settings, policy: Policy
    ) -> "SqlStore | None":
        """Join an experiment with a random stream of one's own, or return None if there is none."""
        row = database.write(lambda c: c.execute(queries.JOIN, {"wanted": name}).one_or_none())
        if row is None:
            return None
        settings = settings.joining(json.loads(row.settings), row.joined)
        store = cls(database, name, row.number, row.joined, settings)
        store.rejoin(policy)
        return store

    def rejoin(self, policy: Policy) -> None:
        """Take the newest snapshot afresh, or raise `ValueError` unless it has this policy."""
        with self._adopting:
            self._take(self._newest(policy, None))
            self._refused = {}
        self.refresh()

    def _take(self, published: _Published) -> None:
        self._published = published
        self.snapshot = published.snapshot

    def _newest(self, policy: Policy, old: _Published | None) -> _Published:
        """Read the parts that have changed since `old`. One query sees one version of them."""
        since = {"since": old.version if old else 0}
        rows = self.database.read(queries.PARTS, self._own | since)
        if old and not rows:  # the database has been restored from a backup
            return self._newest(policy, None)
        version = rows[0].newest
        revision = rows[0].revision
        pieces = old.parts if old and old.revision == revision else {}
        pieces = pieces | {row.part: bytes(row.content) for row in rows}
        known = (old.snapshot, old.parts) if old else None
        return _Published(
            parts.joined(pieces, policy, self.settings, known), pieces, version, revision
        )

    def refresh(
        self, quickly: bool = False, ahead: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Catch up with other processes."""
        head = self._head()
        counted = Counters(*(int(getattr(head, name)) for name in vars(self.counters)))
        # Another thread may have counted a decision since, whose random numbers are used up.
        counted.decisions = max(counted.decisions, self.counters.decisions)
        self.counters = counted
        self._latest_time = head.now
        if head.dated is not None and (self.clock.dated is None or self._is_apart(self.clock)):
            self.clock = Clock(head.now, bool(head.dated), head.leap)
        known = self._published
        if head.revision == known.revision and (quickly or head.version == known.version):
            return
        if refusal := self._refused.get(head.revision):
            raise SwitchedError(refusal)
        with self._adopting:
            if (old := self._published) is not known and old.version >= head.version:
                return
            try:
                new = self._newest(old.snapshot.setup.policy, old)
            except ValueError as error:
                refusal = (
                    f"Another process has given the experiment {self.name!r} a different policy. "
                    f"Pass that policy to switch(), or to a new agent. {error}"
                )
                self._refused = {head.revision: refusal}
                raise SwitchedError(refusal) from error
            if ahead and new.snapshot.program is not old.snapshot.program:
                ahead(new.snapshot)
            self._take(new)

    def _head(self) -> Row:
        """Return the experiment's counters, and catch up with its levels."""
        known = self.vocabulary.count
        for head in self.database.read(queries.HEAD, self._own):
            count = 0 if head.level is None else head.level + 1
            if count != known:
                # With fewer, the database has been restored from a backup.
                vocabulary = self.vocabulary if count > known else Vocabulary()
                self._read_levels(vocabulary, self.database.read)
                self.vocabulary = vocabulary
            return head
        raise StoreError(
            f"The experiment {self.name!r} is no longer in the store {self.database}. Restore it, "
            "or create a new agent."
        )

    def _read_levels(self, vocabulary: Vocabulary, run: Callable[..., Iterable[Row]]) -> None:
        first = vocabulary.count
        rows = run(queries.LEVELS, self._own | {"first": first})
        vocabulary.extend([json.loads(row.entry) for row in rows], first)

    def _insert_levels(self, connection: sa.Connection, entries: list[Entry], first: int) -> None:
        own = {"experiment": self._own["e"]}
        for chunk in _chunks(enumerate(entries, first)):
            rows = [own | {"number": n, "entry": json.dumps(entry)} for n, entry in chunk]
            connection.execute(queries.ADD_LEVELS, rows)

    def add_levels(self, additions: Additions) -> None:
        """Give new levels their codes, and raise `OutdatedError` if those are not the call's."""
        vocabulary = self.vocabulary

        def work(connection: sa.Connection) -> tuple[bool, list[Entry], int]:
            connection.execute(queries.LOCK, self._own)  # so that workers add levels in turn
            self._read_levels(vocabulary, connection.execute)
            entries = vocabulary.unknown(additions)
            self._insert_levels(connection, entries, vocabulary.count)
            return vocabulary.has_free(additions), entries, vocabulary.count

        free, entries, first = self.database.write(work)
        vocabulary.extend(entries, first)
        if not free:
            raise OutdatedError

    def _count(self, connection: sa.Connection, more: Counters) -> None:
        now, dated, leap = self.clock
        values = {f"more_{name}": x for name, x in vars(more).items()}
        values |= {"at": now, "ahead": leap, "is_dated": dated if dated is None else int(dated)}
        connection.execute(queries.COUNT, self._own | values | {"own_shard": self._shard})

    def _counted(self, work: Callable[[sa.Connection], Counters]) -> Counters:
        """Change some decisions, and the counters with them."""

        def both(connection: sa.Connection) -> Counters:
            if (more := work(connection)) != Counters():
                self._count(connection, more)
            return more

        made = self.counters.decisions
        more = self.database.write(both)
        counters = dataclasses.replace(self.counters)  # other threads see them before or after
        # A refresh on another thread may have counted these decisions already.
        made = max(made + more.decisions, counters.decisions)
        counters.add(more)
        counters.decisions = made
        self.counters = counters
        return more

    def find(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Return the decision that each id names, if there is one."""
        keys = [cells.key_of(id) for id in ids]
        found = dict[str, Record]()
        for chunk in _chunks(keys):
            rows = self.database.read(queries.FIND, self._own | {"keys": chunk})
            found |= {row.key: cells.to_record(row) for row in rows}
            if rows and rows[0].revision != self._published.revision:  # it may be of a new arm
                raise OutdatedError
        return [found.get(key) for key in keys]

    def _insert(
        self, connection: sa.Connection, records: list[Record], **stage: int | None
    ) -> None:
        own = {"experiment": self._own["e"], **stage}
        for chunk in _chunks(records):
            rows = [cells.of_record(record, self.settings.window) | own for record in chunk]
            connection.execute(queries.ADD, rows)

    def count_kept(self) -> int:
        """Return how many decisions it holds, of any stage."""
        return int(self.database.read(queries.COUNT_KEPT, self._own)[0][0])

    def _rename(self, connection: sa.Connection, replaced: Sequence[tuple[Record, Name]]) -> None:
        connection.execute(queries.LOCK, self._own)  # so that nothing is published meanwhile
        being_learnt = False
        for record, id in replaced:
            old = {"own_key": cells.key_of(record.id), "own_step": record.step}
            new = {"key": cells.key_of(id), "id": json.dumps(id)}
            stage = connection.execute(queries.RENAME, self._own | old | new).one_or_none()
            if stage is None:
                raise OutdatedError
            being_learnt |= stage.closed and stage.learnt_in is None
        if being_learnt:  # by its old id, which is about to name another decision
            for statement in queries.OUTDATE:
                connection.execute(statement, self._own)

    def add(
        self,
        records: list[Record],
        replaced: Sequence[tuple[Record, Name]] = (),
        entry: Books | None = None,
    ) -> None:
        """Open decisions, or raise `OutdatedError` if an id is taken."""

        def work(connection: sa.Connection) -> Counters:
            if replaced:
                self._rename(connection, replaced)
            self._insert(connection, records)
            if entry is not None:
                self._enter(connection, entry)
            return Counters(decisions=len(records), pending=len(records))

        self._counted(work)

    def _enter(self, connection: sa.Connection, entry: Books) -> None:
        own = self._own | {"own_shard": self._shard}
        connection.execute(queries.ENTER, own | cells.of_books(entry))

    def books(self) -> Books:
        """Return the books of all the decisions that any process has made."""
        shards = map(cells.to_books, self.database.read(queries.BOOKS, self._own))
        return functools.reduce(Books.joined, shards, Books())

    def answer(self, old: list[Record], new: list[Record], counted: Counters) -> None:
        """Give decisions their rewards, or raise `OutdatedError` if any has changed."""
        rows = [
            self._own
            | {"was_reward": before.reward, "was_late": before.late, "was_closed": before.closed}
            | {"reward": record.reward, "late": record.late, "closed": record.closed}
            | {"slots": json.dumps(record.counted_slots())}
            | {"own_key": cells.key_of(record.id), "own_step": record.step}
            for before, record in zip(old, new, strict=True)
        ]

        def work(connection: sa.Connection) -> Counters:
            if rows and connection.execute(queries.ANSWER, rows).rowcount != len(rows):
                raise OutdatedError
            return counted

        self._counted(work)

    def count_ended(self, now: float) -> int:
        """Return how many decisions `close_ended` would close."""
        return int(self.database.read(queries.COUNT_ENDED, self._own | {"at": now})[0][0])

    def close_ended(self, now: float) -> int:
        """Close the decisions whose window has ended, and return their number."""

        def work(connection: sa.Connection) -> Counters:
            closed = connection.execute(queries.CLOSE_ENDED, self._own | {"at": now}).rowcount
            return Counters(pending=-closed)

        return -self._counted(work).pending

    def _past_cells(self, past: PastRows, *, learnt: bool) -> dict[str, object]:
        own = {"experiment": self._own["e"], "learnt_in": 0 if learnt else None}
        return cells.of_past(past) | own

    def add_past(self, past: PastRows) -> None:
        """Take past rows to be learnt, or raise `OutdatedError` if their id is taken."""
        row = self._past_cells(past, learnt=not past.data)
        self.database.write(lambda connection: connection.execute(queries.ADD_PAST, row))

    def past_digest(self, id: Name) -> str | None:
        """Return the hash of the past rows that have this id, if there are any."""
        rows = self.database.read(queries.DIGEST, self._own | {"own_key": cells.key_of(id)})
        return rows[0].digest if rows else None

    def _base(self, snapshot: Snapshot) -> _Published:
        published = self._published
        if published.snapshot is not snapshot:
            raise OutdatedError
        return published

    def ready(self, snapshot: Snapshot, fewest: int) -> tuple[list[Record], list[PastRows]]:
        """Return the closed decisions to learn, if they have `fewest` rows; and the past rows."""
        version = self._base(snapshot).version
        read = self.database.read
        (waiting,) = read(queries.WAITING, self._own)
        if waiting.version != version:
            raise OutdatedError
        decisions = read(queries.READY, self._own) if (waiting.size or 0) >= fewest else []
        past = read(queries.READY_PAST, self._own) if waiting.past else []
        if any(rows[0].version != version for rows in (decisions, past) if rows):
            raise OutdatedError
        return list(map(cells.to_record, decisions)), list(map(cells.to_past, past))

    def _write_parts(
        self, connection: sa.Connection, new: parts.Parts, old: parts.Parts, version: int
    ) -> None:
        """Write the parts that differ. With no `old` ones, replace them all."""
        if not old:
            connection.execute(queries.DROP_PARTS, self._own)
        changed = {name: x for name, x in new.items() if old.get(name) != x or name == "progress"}
        own = {"experiment": self._own["e"], "version": version}
        if added := [own | {"part": n, "content": x} for n, x in changed.items() if n not in old]:
            connection.execute(schema.parts.insert(), added)
        own = self._own | {"version": version}
        if rows := [own | {"own_part": n, "content": x} for n, x in changed.items() if n in old]:
            connection.execute(queries.CHANGE_PART, rows)

    def publish(
        self, old: Snapshot, new: Snapshot, records: Sequence[Record], past: Sequence[PastRows]
    ) -> None:
        """Replace `old` by `new`, which has also learnt these; or raise `OutdatedError`."""
        base = self._base(old)
        pieces = parts.cut(new, (old, base.parts))
        version = base.version + 1
        own = self._own | {"learnt_in": version}

        def work(connection: sa.Connection) -> None:
            if not connection.execute(queries.ADVANCE, self._own | {"old": base.version}).rowcount:
                raise OutdatedError
            self._write_parts(connection, pieces, base.parts, version)
            for keys in _chunks(cells.key_of(record.id) for record in records):
                connection.execute(queries.MARK, own | {"keys": keys})
            for numbers in _chunks(rows.number for rows in past):
                connection.execute(queries.MARK_PAST, own | {"numbers": numbers})

        with self._adopting:
            self.database.write(work)
            self._take(_Published(new, pieces, version, base.revision))
        if not self.settings.keep_log and new.now >= self._pruned_at + _PRUNED_EVERY:
            self._pruned_at = new.now
            self.prune(self.settings.max_remembered, None)

    def revise(self, old: Snapshot, new: Snapshot) -> None:
        """Replace `old` even if others have learnt since, as a slow revision loses every race."""
        base = self._base(old)
        pieces = parts.cut(new, (old, base.parts))
        since = self._own | {"since": base.version}

        def work(connection: sa.Connection) -> int:
            version: int | None = connection.scalar(queries.REVISE, since | {"old": base.revision})
            if version is None:
                raise OutdatedError
            self._write_parts(connection, pieces, {}, version)
            for undo in queries.UNLEARN:
                connection.execute(undo, since)
            return version

        with self._adopting:
            version = self.database.write(work)
            self._take(_Published(new, pieces, version, version))

    def _as_of(self, query: sa.Executable, published: _Published) -> Sequence[Row]:
        """Read rows whose stage is judged by `published`, which later learning does not change."""
        rows = self.database.read(query, self._own | {"since": published.version})
        if self._head().revision != published.revision:
            raise OutdatedError
        return rows

    def unlearnt(self, snapshot: Snapshot) -> collections.Counter[tuple[int, bool]]:
        """Count the rows of decisions that `snapshot` has not learnt, by slot and `closed`."""
        found = collections.Counter[tuple[int, bool]]()
        for slots, closed, count in self._as_of(queries.UNLEARNT, self._base(snapshot)):
            for slot in json.loads(slots):
                found[slot, bool(closed)] += count
        return found

    def ahead_of(self, snapshot: Snapshot) -> list[Record]:
        """Return the decisions that `snapshot` has not learnt, in order."""
        return list(map(cells.to_record, self._as_of(queries.AHEAD, self._base(snapshot))))

    def latest(self, count: int) -> list[Record]:
        """Return the decisions that were learnt last."""
        rows = self.database.read(queries.LATEST, self._own | {"count": count})
        return list(map(cells.to_record, rows))

    def contents(self) -> tuple[Snapshot, Contents]:
        """Return the newest snapshot, and everything else as it stands to that."""
        published = self._published
        contents = Contents.empty()
        for row in self._as_of(queries.DECISIONS, published):
            known = contents.forgotten if row.key is None else contents.learnt
            stage = known if row.learnt else contents.unlearnt
            stage.append(cells.to_record(row))
        for row in self._as_of(queries.PAST, published):
            stage_of_past = contents.learnt_past if row.learnt else contents.unlearnt_past
            stage_of_past.append(cells.to_past(row))
        return published.snapshot, contents

    def prune(self, keep: int, before: float | None) -> int:
        """Drop the learnt decisions, but for the last `keep` and any not made `before`."""
        return self.database.write(
            lambda connection: queries.prune(
                connection, self._own["e"], keep, before, not self.settings.keep_log
            )
        )

    def close(self) -> None:
        """Let go of the connections."""
        self.database.close()
