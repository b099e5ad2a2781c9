"""A store in PostgreSQL. No setting outlives a transaction, so a pooler may stand in between."""

import json
import re
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from sqlalchemy import exc

from ppl_bandits.agent.store.database import procedure, schema
from ppl_bandits.agent.store.database.dialect import PATIENCE, Dialect, UnknownFateError
from ppl_bandits.agent.store.database.exchange import (
    RECORD,
    Cells,
    Head,
    Order,
    RawRow,
    Reply,
    carry_out,
    values_of,
)

_T = TypeVar("_T")
_LOCKS = 0x70706C5F  # the first key of our advisory locks
_SILENCE = PATIENCE + 1  # so that a server which gives up on a lock is still heard
_ROW_BYTES = 500
_MOST_BYTES = 2**26  # a larger order goes a statement at a time
_BYTES_A_SECOND = 2**20  # at which even a busy server works through a message
_BINARY = [
    place
    for place, column in enumerate(RECORD.split(", "))
    if isinstance(schema.decisions.c[column].type, sa.LargeBinary)
]
_LOG_VIEW = schema.LOG_VIEW.format(
    plays="jsonb_array_elements(d.plain_plays::jsonb) WITH ORDINALITY AS play (cells, place)",
    arm="play.cells ->> 0",
    position="play.place::integer - 1",
    propensity="(play.cells ->> 1)::float8",
    reward="(d.plain_rewards::jsonb ->> (play.place::integer - 1))::float8",
    context="d.plain_context::jsonb",
)
# A worker that is paused inside a transaction must not hold the others up for good.
_BEGIN = f"""
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '{6 * PATIENCE}s';
SELECT set_config('lock_timeout', '{PATIENCE}s', true) WHERE current_setting('lock_timeout') = '0';
"""


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. A paused one keeps its sockets open, so nothing else would."""

    silence: float = _SILENCE

    def wait(self, gen: PQGen[_T], *args: Any, **named: Any) -> _T:
        """Wait as psycopg does, which looks in on its generator ten times a second."""
        return super().wait(self._bounded(gen), *args, **named)

    def _bounded(self, steps: PQGen[_T]) -> PQGen[_T]:
        try:
            waiting_for = next(steps)
            heard = time.monotonic()
            while time.monotonic() < heard + self.silence:
                ready = yield waiting_for
                if ready:
                    heard = time.monotonic()
                waiting_for = steps.send(ready)
        except StopIteration as end:
            result: _T = end.value
            return result
        self.pgconn.finish()
        raise psycopg.OperationalError(f"the server has been silent for {self.silence:g} seconds")


def _connect(_: object, __: object, args: Sequence[Any], named: dict[str, Any]) -> _Connection:
    return _Connection.connect(*args, **named)


def _is_open(connection: _Connection) -> bool:
    """Find out before a write whether the server has hung up, or its fate would be unknown."""
    connection.silence = _SILENCE
    try:
        for _ in range(2):  # the first may only read the server's goodbye
            connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return False
    return True


def _check_out(connection: _Connection, *_: object) -> None:
    if not _is_open(connection):
        raise exc.DisconnectionError


def _as_text(cell: bytes) -> str:
    return f"\\x{cell.hex()}"


_as_json = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode


def _as_bytes(cell: str | None) -> bytes | None:
    return None if cell is None else bytes.fromhex(cell[2:])


def _with_bytes(rows: list[list[Any]]) -> list[list[Any]]:
    for row in rows:
        for place in _BINARY:
            row[place] = _as_bytes(row[place])
    return rows


def _size_of(order: Order) -> int:
    """Return about how many bytes an order's message takes."""
    cells = (x for row in (*order.added, *order.answered) for x in row.values())
    binary = sum(len(x) for x in cells if type(x) is bytes)
    return 2 * binary + _ROW_BYTES * (len(order.added) + len(order.answered) + len(order.keys))


class _Session:
    """An `exchange.Session`."""

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    @staticmethod
    def _translated(statement: str) -> str:
        return re.sub(r":(\w+)", r"%(\1)s", statement)

    def rows(self, statement: str, values: Cells) -> Sequence[RawRow]:
        return self._connection.execute(self._translated(statement), values).fetchall()

    def change(self, statement: str, each: Sequence[Cells]) -> int:
        with self._connection.cursor() as cursor:
            cursor.executemany(self._translated(statement), each)
            return cursor.rowcount

    def begin(self, experiment: int) -> None:
        self._connection.execute(_BEGIN)
        lock = "SELECT 1 FROM ppl_bandits_experiments WHERE number = %s FOR NO KEY UPDATE"
        self._connection.execute(lock, [experiment])

    def end(self, *, keep: bool) -> None:
        if not keep:
            self._connection.rollback()
            return
        try:
            self._connection.commit()
        except psycopg.Error as error:
            raise UnknownFateError from error


class Postgres(Dialect):
    """A pool of connections to one database."""

    errors = psycopg.Error

    def __init__(self, url: sa.URL) -> None:
        defaults = {
            "connect_timeout": PATIENCE,
            "tcp_user_timeout": 1000 * PATIENCE,
            "keepalives_idle": PATIENCE,
        }
        arguments = {name: x for name, x in defaults.items() if name not in url.query}
        self.engine = sa.create_engine(
            url,
            # A pooler would not know a prepared statement on the next connection that it lends.
            connect_args={**arguments, "prepare_threshold": None, "client_encoding": "utf8"},
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            pool_timeout=PATIENCE,
            use_native_hstore=False,
        )
        sa.event.listen(self.engine, "do_connect", _connect)
        sa.event.listen(self.engine, "checkout", _check_out)
        self._checked = False

    def check(self, *, create: bool) -> None:
        """Raise unless the database can hold any name."""
        if self._checked:
            return
        with self.engine.connect() as connection:
            encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise ValueError(
                f"The store's database has the encoding {encoding}, which cannot hold every name. "
                "Create one with ENCODING 'UTF8'."
            )
        self._checked = True

    def is_sound(self, connection: _Connection) -> bool:
        """Tell whether the server has not closed a connection."""
        return _is_open(connection)

    def create_routines(self, connection: sa.Connection) -> None:
        """Create the view and the procedure."""
        connection.exec_driver_sql(_LOG_VIEW)
        connection.exec_driver_sql(procedure.CREATE)

    def failing(self, message: str) -> str:
        """Return a setting whose name is the message, and so is quoted in an error."""
        return f"current_setting('{message}')::integer"

    def begin(self, connection: sa.Connection, lock: int) -> None:
        """Start a transaction that runs after any other with this `lock`."""
        connection.exec_driver_sql(f"{_BEGIN} SELECT pg_advisory_xact_lock({_LOCKS}, {lock:d})")

    def begin_reading(self, connection: sa.Connection) -> None:
        """Start a transaction whose queries all see one moment."""
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def wait_long(self, connection: sa.Connection, seconds: float) -> None:
        """Let a connection wait so long for the server, until it goes back to the pool."""
        own = connection.connection.driver_connection
        assert isinstance(own, _Connection)
        own.silence = seconds

    def exchange(self, connection: _Connection, order: Order) -> Reply:
        """Call the procedure, unless the order is too large for one message."""
        size = _size_of(order)
        if size > _MOST_BYTES:
            return carry_out(_Session(connection), order)
        connection.silence += size // _BYTES_A_SECOND
        message = _as_json({name: x for name, x in values_of(order).items() if x not in (None, ())})
        try:
            (row,) = connection.execute("CALL ppl_bandits_exchange(%s)", [message]).fetchall()
        except psycopg.Error as error:
            if order.rise and connection.closed:
                raise UnknownFateError from error
            raise
        if not (reply := json.loads(row[0])):
            return Reply(None)
        head, found, written, ended, intact, closed = reply
        head = Head(**head | {"survey": _as_bytes(head["survey"])})
        return Reply(head, _with_bytes(found), written, ended, intact, _with_bytes(closed))

    def is_deadlock(self, error: BaseException) -> bool:
        """Tell whether the server undid a transaction that can simply be run again."""
        return isinstance(error, psycopg.errors.DeadlockDetected)

    def is_lock_timeout(self, error: BaseException) -> bool:
        """Tell whether an error comes from waiting too long for a lock."""
        return isinstance(error, psycopg.errors.LockNotAvailable)
