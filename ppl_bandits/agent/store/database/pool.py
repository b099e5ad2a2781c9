"""Gives all of a process's experiments in one database one pool, and says plainly when it fails."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy import exc

from ppl_bandits.agent.errors import StoreError
from ppl_bandits.agent.store.database.address import NOT_A_URL, Address, read_location, scrubbed
from ppl_bandits.agent.store.database.dialect import Dialect, UnknownFateError
from ppl_bandits.agent.store.database.exchange import Order, Reply
from ppl_bandits.agent.store.database.sqlite import Sqlite

_T = TypeVar("_T")
Row: TypeAlias = "sa.Row[*tuple[Any, ...]]"
"""A row of a result, whose columns follow its query."""

_DEADLOCKS = 10  # that a transaction may lose
_LONG = 600.0  # seconds for which a server may be silent over a whole log
_NOTHING_STORED = "This call has stored nothing, and nothing that was acknowledged is lost."
_FATE_UNKNOWN = (
    "It is not known whether this call was stored. A reward that is sent again counts once, and "
    "so does an addition that has an event=."
)


def _dialect_of(url: sa.URL) -> Dialect:
    try:
        if url.get_backend_name() == "sqlite":
            return Sqlite(url)
        from ppl_bandits.agent.store.database.postgres import Postgres  # which loads the driver

        return Postgres(url)
    except exc.ArgumentError:  # an unknown driver, or a port that is no number
        pass
    except ImportError as error:
        raise ImportError(
            f"The store's driver is not installed: {error}. For PostgreSQL, install the extra "
            "'postgres' of ppl-bandits."
        ) from error
    raise ValueError(NOT_A_URL)


class Database:
    """A pool of connections. Each `open` is to be followed by a `close`."""

    _open: dict[sa.URL, "Database"] = {}  # noqa: RUF012
    _opening = threading.RLock()  # which the collector may take again, to close an agent

    def __init__(self, address: Address, url: sa.URL) -> None:
        self.address = address
        self.dialect = _dialect_of(url)
        self._url = url
        self._users = 0
        self._at_hand: list[sa.PoolProxiedConnection] = []
        """The connection of the last exchange. The way through the pool costs as much as one."""
        self._errors = (exc.DBAPIError, exc.TimeoutError, UnknownFateError, self.dialect.errors)

    @classmethod
    def open(cls, location: object) -> "Database":
        """Return the process's pool for a path or a URL."""
        address, url = read_location(location)
        with cls._opening:
            database = cls._open.get(url) or cls(address, url)
            cls._open[url] = database
            database._users += 1
        return database

    def close(self) -> None:
        """Close the connections, if nobody else uses them."""
        with self._opening:
            self._users -= 1
            if not self._users:
                del self._open[self._url]
                self._put_back()
                self.dialect.engine.dispose()

    def _take_at_hand(self) -> sa.PoolProxiedConnection | None:
        try:
            return self._at_hand.pop()
        except IndexError:  # another thread has it
            return None

    def _put_back(self) -> None:
        while lent := self._take_at_hand():
            lent.close()

    def __str__(self) -> str:
        return str(self.address)

    def _fail(self, error: Exception) -> NoReturn:
        """Raise a `StoreError`. The driver's error may hold a secret, so it is not chained."""
        unknown = isinstance(error, UnknownFateError)
        cause = _of_driver(error.__cause__ or error if unknown else error)
        said = " ".join(scrubbed(str(cause), self._url).split()).rstrip(".")
        advice = "Check that the database is running, has room and is not locked by another program"
        if "no password supplied" in said:
            advice = "A pickled agent holds no password, so set PGPASSWORD or put it in the URL"
        raise StoreError(
            f"The store {self} cannot be used: {said}. {advice}, and make the call again. "
            f"{_FATE_UNKNOWN if unknown else _NOTHING_STORED}"
        ) from None

    @contextlib.contextmanager
    def connected(self, *, create: bool = False, long: bool = False) -> Iterator[sa.Connection]:
        """Lend a connection, whose errors become `StoreError`s. `long` statements get more time."""
        try:
            self._put_back()
            self.dialect.check(create=create)
            with self.dialect.engine.connect() as connection:
                if long:
                    self.dialect.wait_long(connection, _LONG)
                yield connection
        except self._errors as error:
            self._fail(error)

    def read(
        self,
        query: sa.Executable,
        values: Mapping[str, object] | None = None,
        *,
        long: bool = False,
    ) -> Sequence[Row]:
        """Return the rows of one query."""
        with self.connected(long=long) as connection:
            return connection.execute(query, values).all()

    @contextlib.contextmanager
    def at_one_moment(self) -> Iterator[sa.Connection]:
        """Lend a connection for several queries, which all see the database as the first does."""
        with self.connected() as connection:
            self.dialect.begin_reading(connection)
            yield connection  # whose return to the pool ends the transaction

    def write(self, work: Callable[[sa.Connection], _T], lock: int, *, long: bool = False) -> _T:
        """Do `work` in one transaction, after any other that has this `lock`."""
        with self.connected(long=long) as connection:
            for _ in range(_DEADLOCKS):
                try:
                    return self.transaction(connection, work, lock)
                except exc.DBAPIError as error:
                    if not self.dialect.is_deadlock(_of_driver(error)):
                        raise
            return self.transaction(connection, work, lock)

    def transaction(
        self, connection: sa.Connection, work: Callable[[sa.Connection], _T], lock: int
    ) -> _T:
        """Do the same once, on a connection, and let the driver's errors through."""
        try:
            self.dialect.begin(connection, lock)
            result = work(connection)
        except BaseException:
            connection.rollback()
            raise
        try:
            connection.commit()
        except exc.DBAPIError as error:
            connection.invalidate()
            raise UnknownFateError from error
        return result

    def exchange(self, order: Order) -> Reply:
        """Carry an order out. It goes to the driver, as SQLAlchemy would double its cost."""
        try:
            for _ in range(_DEADLOCKS):
                try:
                    return self._exchange(order)
                except self.dialect.errors as error:
                    if not self.dialect.is_deadlock(error):
                        raise
            return self._exchange(order)
        except self._errors as error:
            self._fail(error)

    def _exchange(self, order: Order) -> Reply:
        lent = self._take_at_hand()
        if lent is not None and not self.dialect.is_sound(lent.driver_connection):
            lent.invalidate()
            lent = None
        if lent is None:
            self.dialect.check(create=False)
            lent = self.dialect.engine.raw_connection()
        try:
            reply = self.dialect.exchange(lent.driver_connection, order)
        except BaseException:
            lent.invalidate()  # it may be broken, or in the middle of a transaction
            raise
        if self._at_hand or not self._users:
            lent.close()
        else:
            self._at_hand.append(lent)
        return reply


def _of_driver(error: BaseException) -> BaseException:
    return getattr(error, "orig", None) or error
