"""A store in an SQLite file."""

import os
import pathlib
import sqlite3
import threading
import time
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import exc

from ppl_bandits.agent.errors import StoreError
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.dialect import PATIENCE, Dialect, UnknownFateError
from ppl_bandits.agent.store.database.exchange import Cells, Order, RawRow, Reply, carry_out

_SHORTEST_WAIT = 5e-5  # seconds
_OWN_FIRST_WAIT = 1e-3  # SQLite's
_CROWDED_FOR = 200
LEAST_VERSION = (3, 35)  # which brought RETURNING and DROP COLUMN

_LOG_VIEW = schema.LOG_VIEW.format(
    plays="json_each(d.plain_plays) AS play",
    arm="CAST(json_extract(play.value, '$[0]') AS TEXT)",
    position="play.key",
    propensity="json_extract(play.value, '$[1]')",
    reward="json_extract(d.plain_rewards, '$[' || play.key || ']')",
    context="d.plain_context",
)


class _Connection(sqlite3.Connection):
    file: tuple[int, int] | None = None
    """The identity of the file that it has open."""
    patience = 0
    """The milliseconds for which it waits for a lock."""
    crowded = 0
    """For how many more writes it expects to meet other writers."""


def _when_free(connection: _Connection, statement: str) -> None:
    """Run a statement once its lock is free.

    SQLite's own waits start at a millisecond and grow to a hundred, while a commit takes far less.
    """
    began = time.monotonic()
    while True:
        try:
            connection.execute(statement)
            return
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - began
            if not _is_busy(error) or 1000 * waited > connection.patience:
                raise
            time.sleep(_SHORTEST_WAIT + waited / 20)


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY  # of any kind


def _set_up(connection: _Connection, _: object) -> None:
    """Let readers go on beside a writer, and have a commit survive a power cut."""
    connection.patience = connection.execute("PRAGMA busy_timeout").fetchone()[0]
    _when_free(connection, "PRAGMA journal_mode=WAL")  # which does not wait by itself
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA fullfsync=ON")  # on macOS, a plain sync stops at the disk's cache
    connection.file = _identity(connection.execute("PRAGMA database_list").fetchone()[2])


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def lacks_tables(url: sa.URL) -> bool:
    """Tell whether a file is not a store. A pool's connection would switch it to WAL mode."""
    if "uri" not in url.query:
        url = url.set(database=pathlib.Path(str(url.database)).as_uri())
    # This mode creates no file, and unlike "ro" it leaves no journal behind.
    url = url.update_query_dict({"uri": "true", "mode": "rw"})
    try:
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            return not sa.inspect(connection).has_table(schema.schema.name)
    except exc.DBAPIError as error:
        code = getattr(error.orig, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_CANTOPEN:
            raise StoreError(
                "The store's file cannot be opened. Check that its path names a file, and that "
                "you may write to it and to its folder."
            ) from None
        return code == sqlite3.SQLITE_NOTADB  # the pool will tell of any other trouble


class _Session:
    """An `exchange.Session`."""

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def rows(self, statement: str, values: Cells) -> Sequence[RawRow]:
        return self._connection.execute(statement, values).fetchall()

    def change(self, statement: str, each: Sequence[Cells]) -> int:
        return self._connection.executemany(statement, each).rowcount

    def begin(self, experiment: int) -> None:
        connection = self._connection
        if not connection.crowded:  # then the two pragmas would be in vain
            began = time.monotonic()
            connection.execute("BEGIN IMMEDIATE")
            if time.monotonic() - began > _OWN_FIRST_WAIT:
                connection.crowded = _CROWDED_FOR
            return
        connection.crowded -= 1
        connection.execute("PRAGMA busy_timeout=0")
        try:
            _when_free(connection, "BEGIN IMMEDIATE")
        finally:
            connection.execute(f"PRAGMA busy_timeout={connection.patience}")

    def end(self, *, keep: bool) -> None:
        try:
            self._connection.execute("COMMIT" if keep else "ROLLBACK")
        except sqlite3.Error as error:
            if keep:
                raise UnknownFateError from error
            raise


class Sqlite(Dialect):
    """One file, which is watched in case another takes its place."""

    errors = sqlite3.Error

    def __init__(self, url: sa.URL) -> None:
        if sqlite3.sqlite_version_info < LEAST_VERSION:
            raise StoreError(
                f"A store needs SQLite {'.'.join(map(str, LEAST_VERSION))} or newer, but this "
                f"Python has {sqlite3.sqlite_version}. Use a newer build of Python, or PostgreSQL."
            )
        arguments = {"isolation_level": None, "timeout": PATIENCE, "factory": _Connection}
        self.engine = sa.create_engine(
            url,
            connect_args={name: x for name, x in arguments.items() if name not in url.query},
            hide_parameters=True,
            pool_timeout=PATIENCE,
        )
        sa.event.listen(self.engine, "connect", _set_up)
        self._path = None if "uri" in url.query else url.database
        self._checking = threading.Lock()
        self._file: tuple[int, int] | None = None
        self._journal: tuple[int, int] | None = None

    def check(self, *, create: bool) -> None:
        """Raise unless the file is there, or may be made; and follow one that has replaced it."""
        if self._path is not None:
            with self._checking:
                self._check(self._path, create)

    def _check(self, path: str, create: bool) -> None:
        file = _identity(path)
        if file is not None and file == self._file:
            return
        if not os.path.isdir(folder := os.path.dirname(path)):
            raise StoreError(f"The store's folder {folder} does not exist. Create it first.")
        if file is None and not create:
            raise StoreError(f"The store {path} does not exist. Check its path, or restore it.")
        if self._journal is not None and _identity(f"{path}-wal") == self._journal and file:
            raise StoreError(
                f"The store {path} has been replaced, but the journal of the old file is "
                "still there, and would damage the new one. Delete the files beside it that end in "
                "-wal and -shm. Next time, restore it with SQLite's own .restore."
            )
        self.engine.dispose()  # its connections would go on writing to a file that has no name
        with self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA schema_version")  # which opens the journal
        self._file = _identity(path)
        self._journal = _identity(f"{path}-wal")

    def is_sound(self, connection: _Connection) -> bool:
        """Tell whether the file that a connection has open still has the store's name."""
        return self._path is None or connection.file == _identity(self._path)

    def create_routines(self, connection: sa.Connection) -> None:
        """Create the view."""
        connection.exec_driver_sql(_LOG_VIEW)

    def failing(self, message: str) -> str:
        """Return a JSON path that is the message, and so is quoted in an error."""
        return f"json_extract('{{}}', '{message}')"

    def begin(self, connection: sa.Connection, lock: int) -> None:
        """Take the file's one lock."""
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_reading(self, connection: sa.Connection) -> None:
        """Start a transaction whose queries all see one moment."""
        connection.exec_driver_sql("BEGIN")

    def exchange(self, connection: _Connection, order: Order) -> Reply:
        """Run the statements in turn, which costs little without a server."""
        return carry_out(_Session(connection), order)

    def is_deadlock(self, error: BaseException) -> bool:
        """Say no, since there is only one lock."""
        return False

    def is_lock_timeout(self, error: BaseException) -> bool:
        """Tell whether an error comes from waiting too long for the lock."""
        return _is_busy(error)
