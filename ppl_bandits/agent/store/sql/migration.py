"""Creates a store's tables, or brings those of an earlier release up to date.

Each is one transaction. So a worker that is killed halfway changes nothing, and of several that
start together, one does the work while the others wait.
"""

import functools
import time

import sqlalchemy as sa
from sqlalchemy import exc

from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.pool import Database

LOCK = 0
"""That of the tables themselves. An experiment's own lock is its number."""
_LONGEST_WAIT = 3600  # seconds, for a worker that is migrating a long log


def ensure(database: Database, *, create: bool) -> bool:
    """Give the database this release's tables, and tell whether it has any.

    Unless it may `create` them, a database that has none is left as it is.
    """
    with database.connected(create=create) as connection:
        version = version_of(connection)
    if version is None and not create:
        return False
    ends = time.monotonic() + _LONGEST_WAIT
    while version != schema.VERSION:
        with database.connected(long=version is not None) as connection:
            try:
                database.transaction(connection, functools.partial(_upgrade, database), LOCK)
                return True
            except exc.DBAPIError as error:
                cause = error.orig or error
                # A worker of the old release may hold one table while it waits for another.
                busy = database.dialect.is_lock_timeout(cause) and version is not None
                if time.monotonic() > ends or not (busy or database.dialect.is_deadlock(cause)):
                    raise
    return True


def _upgrade(database: Database, connection: sa.Connection) -> None:
    version = version_of(connection)  # another process may have held the lock
    if version == schema.VERSION:
        return
    if version is None:
        schema.metadata.create_all(connection)
    else:
        from ppl_bandits.agent.store.sql import from_schema_1  # which loads Alembic

        from_schema_1.upgrade(connection, database.dialect)
    database.dialect.create_routines(connection)
    connection.execute(schema.schema.delete())
    connection.execute(schema.schema.insert().values(version=schema.VERSION))


def version_of(connection: sa.Connection) -> int | None:
    """Return that of the database's tables, if it has any; or raise if it is a later one."""
    if not sa.inspect(connection).has_table(schema.schema.name):
        return None
    version: int | None = connection.scalar(sa.select(schema.schema.c.version))
    if version is not None and version > schema.VERSION:
        raise ValueError(
            f"The store has schema version {version}, and this release knows up to "
            f"{schema.VERSION}. Upgrade ppl_bandits to use it."
        )
    return version
