"""Connects to SQLite or PostgreSQL, and says plainly when that fails."""

import contextlib
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.engine.interfaces import DBAPIConnection

from ppl_bandits.agent.store import schema
from ppl_bandits.agent.store.base import OutdatedError, StoreError

_T = TypeVar("_T")
Row: TypeAlias = "sa.Row[*tuple[Any, ...]]"
"""A row of a result, whose columns follow its query."""
_PATIENCE = 10  # seconds to wait for a lock, or for a server
_DEADLOCK = "40P01"
_NOT_A_URL = (
    "store is not a valid URL. Write it as postgresql://user:password@host/database, or give the "
    "plain path of an SQLite file."
)
_DEFAULTS = {
    "sqlite": {"timeout": _PATIENCE},
    "postgresql": {
        "connect_timeout": _PATIENCE,
        "tcp_user_timeout": 1000 * _PATIENCE,
        "keepalives_idle": _PATIENCE,
    },
}


def _url(location: object) -> sa.URL:
    if isinstance(location, str) and re.search(r"://|^(sqlite|postgres)[\w+]*:", location):
        try:
            location = sa.make_url(location)
        except (exc.ArgumentError, ValueError):
            raise ValueError(_NOT_A_URL) from None
    elif isinstance(location, str | os.PathLike) and (path := os.fspath(location)):
        location = sa.URL.create("sqlite", database=path)
    if not isinstance(location, sa.URL):
        raise ValueError(f"store must be a path or an SQLAlchemy URL, but got {location!r}.")
    if location.drivername in ("postgres", "postgresql"):
        location = location.set(drivername="postgresql+psycopg")
    url: sa.URL = location
    if url.get_backend_name() not in _DEFAULTS:
        raise ValueError(f"A store can be SQLite or PostgreSQL, but got {url.drivername!r}.")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise ValueError("An SQLite store needs a file. To live in memory, leave store out.")
        if "uri" not in url.query:
            url = url.set(database=os.path.abspath(os.path.expanduser(str(url.database))))
            if not (url.host or os.path.isdir(folder := os.path.dirname(str(url.database)))):
                raise StoreError(f"The store's folder {folder} does not exist. Create it first.")
    return url


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    """Let readers go on beside a writer, and have a commit survive the death of its process."""
    ends = time.monotonic() + connection.execute("PRAGMA busy_timeout").fetchone()[0] / 1000
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:  # a change of mode does not wait for a lock
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > ends:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous=NORMAL")


def _set_up_postgresql(connection: DBAPIConnection, _: object) -> None:
    """Bound each wait for a lock, unless the server or the URL does."""
    connection.cursor().execute(
        f"SELECT set_config('lock_timeout', '{_PATIENCE}s', false) "
        "WHERE current_setting('lock_timeout') = '0'"
    )
    connection.commit()


class Database:
    """A pool of connections to a database that has our tables."""

    def __init__(self, location: object) -> None:
        self.url = _url(location)
        kind = self.url.get_backend_name()
        defaults = {k: x for k, x in _DEFAULTS[kind].items() if k not in self.url.query}
        try:
            self._engine = sa.create_engine(self.url, connect_args=defaults, hide_parameters=True)
        except exc.ArgumentError:  # an unknown driver, or a host in an SQLite URL
            raise ValueError(_NOT_A_URL) from None
        except ImportError as error:
            raise ImportError(
                f"The store's driver is not installed: {error}. For PostgreSQL, run "
                "pip install 'ppl-bandits[postgres]'."
            ) from error
        sqlite = kind == "sqlite"
        sa.event.listen(self._engine, "connect", _set_up_sqlite if sqlite else _set_up_postgresql)
        # Python's SQLite driver starts no transaction for a query in any case.
        self._reader = (
            self._engine if sqlite else self._engine.execution_options(isolation_level="AUTOCOMMIT")
        )
        try:
            self.write(schema.ensure)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        hidden = self.url.difference_update_query(["password", "sslpassword"])
        sqlite = self.url.get_backend_name() == "sqlite"
        return str(self.url.database) if sqlite else hidden.render_as_string(hide_password=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exc.IntegrityError as error:
            raise OutdatedError from error
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = " ".join(str(getattr(error, "orig", error)).split()).rstrip(".")
            raise StoreError(
                f"The store {self} cannot be used: {cause}. Check that the database is running, "
                "has room and is not locked by another program, and make the call again. Nothing "
                "that was acknowledged is lost, and a reward that is sent twice counts once."
            ) from error

    def read(
        self, query: sa.Executable, values: Mapping[str, object] | None = None
    ) -> Sequence[Row]:
        """Return the rows of one query, on a new connection if the server dropped the last."""
        with self._explained():
            try:
                with self._reader.connect() as connection:
                    return connection.execute(query, values).all()
            except exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            with self._reader.connect() as connection:
                return connection.execute(query, values).all()

    def write(self, work: Callable[[sa.Connection], _T]) -> _T:
        """Do `work` in one transaction, again if the server ends it to break a deadlock."""
        with self._explained():
            while True:
                try:
                    with self._engine.begin() as connection:
                        return work(connection)
                except exc.DBAPIError as error:
                    if getattr(error.orig, "sqlstate", None) != _DEADLOCK:
                        raise

    def close(self) -> None:
        """Close the connections."""
        self._engine.dispose()
