"""What one process knows of an experiment's row and of its latest rewards, from its exchanges."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from ppl_bandits.agent.errors import OutdatedError, StoreError
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.exchange import Head, Order, RawRow, Reply
from ppl_bandits.agent.store.database.pool import Database, Row
from ppl_bandits.agent.store.sql import cells, queries

_T = TypeVar("_T")
_MOST_QUEUED = 2000  # decisions that an exchange brings along; more are read when they are needed
_CALM = 8  # exchanges without news, after which a worker takes itself to be alone


class Closed(NamedTuple):
    """A decision, and the turn in which it closed."""

    turn: int
    record: Record


class Ticket(NamedTuple):
    """How many exchanges had begun, and how many had failed, when a call arrived."""

    begun: int
    failed: int


def _closed(rows: Sequence[RawRow]) -> list[Closed]:
    return [Closed(row[cells.CLOSED_IN], cells.to_record(row)) for row in rows]


class Link:
    """A process's exchanges with one experiment, which take place one at a time."""

    def __init__(self, database: Database, number: int, name: str) -> None:
        self.database = database
        self.number = number
        self.name = name
        self.lock = threading.RLock()
        self.head: Head
        self._turn: int | None = None
        self.news = 0
        """How often it has found that others have written."""
        self._calm = _CALM
        self._begun = 0
        self._answered = 0
        """The number of the last exchange that began, and of the last that succeeded."""
        self._failed = 0
        self._failure = ""
        self.queue: list[Closed] = []
        """The decisions that closed after the shared snapshot, in order and without a gap."""
        self.broken = False
        """Whether the queue is of a history that a restored backup has undone."""
        self._version = 0
        self._learnt_to = 0
        self._overflowed = False

    @property
    def is_contended(self) -> bool:
        """Whether others have written lately."""
        return self._calm < _CALM

    def ticket(self) -> Ticket:
        """Return what tells the exchanges that come after this moment."""
        return Ticket(self._begun, self._failed)

    def is_informed(self, ticket: Ticket) -> bool:
        """Tell whether it knows all that was acknowledged before a ticket was drawn."""
        return self._answered > ticket.begun

    def start_from(self, version: int, learnt_to: int, *, keep_queue: bool = False) -> None:
        """Follow what closes after another shared snapshot."""
        with self.lock:
            self._version = version
            self._learnt_to = learnt_to
            self.queue = [x for x in self.queue if x.turn > learnt_to] if keep_queue else []
            self.broken &= keep_queue
            self._overflowed = False

    @property
    def _last(self) -> int:
        return self.queue[-1].turn if self.queue else self._learnt_to

    def exchange(
        self, ticket: Ticket | None = None, closing: Sequence[Record] = (), **order: Any
    ) -> Reply:
        """Carry out an order with these fields, whose answers close the records `closing`."""
        failed = self._failed if ticket is None else ticket.failed
        with self.lock:
            if failed != self._failed:  # or else each waiting thread would sit out its own timeout
                raise StoreError(self._failure)
            self._begun += 1
            follows = not (self._overflowed or self.broken) and len(self.queue) < _MOST_QUEUED
            most = _MOST_QUEUED if follows else 0
            try:
                reply = self.database.exchange(
                    Order(self.number, self.name, self._version, self._last, most, **order)
                )
            except StoreError as error:
                self._failed += 1
                self._failure = str(error)
                raise
            if (head := reply.head) is None:
                raise self.gone()
            self._answered = self._begun
            self._take(head, order["rise"] if reply.written else 0)
            if not reply.intact:
                self.broken = True
            elif follows and head.version == self._version:
                self._overflowed = len(reply.closed) == most
                if reply.closed and not self._overflowed:
                    self.queue += _closed(reply.closed)
                if reply.written and not self._overflowed:
                    self.queue += [Closed(head.turn, record) for record in closing]
            return reply

    def gone(self) -> StoreError:
        """Return the error for an experiment that has left its database."""
        return StoreError(
            f"The experiment {self.name!r} is no longer in the store {self.database}. Restore it, "
            "or create a new agent."
        )

    def _take(self, head: Head, own_rise: int) -> None:
        if self._turn in (head.turn - own_rise, None):
            self._calm += 1
        else:
            self._calm = 0
            self.news += 1
        self._turn = head.turn
        self.head = head

    def closed_after(self, turn: int) -> tuple[list[Closed], Head]:
        """Return all the decisions that closed after a turn, as of the head that comes second."""
        while True:
            with self.lock:
                head = self.head
                last = self._last
                if self.broken or head.version != self._version:
                    raise OutdatedError
                if last >= head.last_closed:
                    return [x for x in self.queue if x.turn > turn], head
            # There may be a great many, so callers on other threads are not kept waiting.
            missing = _closed(self.read(queries.CLOSED, since=last, until=head.last_closed))
            with self.lock:
                if self._last == last and self._version == head.version:
                    self.queue += missing
                    self._overflowed = False
                    return [x for x in self.queue if x.turn > turn], head

    def read(self, query: sa.Executable, **values: object) -> Sequence[Row]:
        """Return the rows of a query about the experiment."""
        return self.database.read(query, {"e": self.number, **values})

    def write(self, work: Callable[["Transaction"], _T], *, long: bool = False) -> _T:
        """Do some work in a transaction. Those on one experiment run one after the other."""
        last: list[Transaction] = []

        def begun(connection: sa.Connection) -> _T:
            last[:] = [Transaction(connection, self.number)]
            return work(last[0])

        result = self.database.write(begun, self.number, long=long)
        with self.lock:
            (done,) = last
            if done.head is not None and (self._turn is None or done.head.turn > self._turn):
                self._take(done.head, done.rise)
        return result


class Transaction:
    """Runs statements on one experiment."""

    def __init__(self, connection: sa.Connection, number: int) -> None:
        self._connection = connection
        self.number = number
        self.rise = schema.random_step()
        self.head: Head | None = None

    def run(self, statement: sa.Executable, **values: object) -> "sa.CursorResult[Any]":
        """Run a statement once."""
        return self._connection.execute(statement, {"e": self.number, **values})

    def run_each(self, statement: sa.Executable, each: Sequence[Mapping[str, object]]) -> None:
        """Run a statement for each set of values."""
        own = {"experiment" if isinstance(statement, sa.Insert) else "e": self.number}
        if each:
            self._connection.execute(statement, [{**own, **values} for values in each])

    def take_turn(self, *marks: str, more_pending: int = 0, **columns: object) -> Head:
        """Change the experiment's row, and set the columns `marks` to the turn.

        Every other worker's next call waits from here to the commit, so it should come late.
        """
        statement = queries.TAKE_TURN
        if marks:
            statement = statement.values(dict.fromkeys(marks, queries.NEXT_TURN))
        row = self.run(
            statement, rise=self.rise, more_pending=more_pending, **columns
        ).one_or_none()
        if row is None:
            raise OutdatedError
        self.head = Head._make(row)
        return self.head
