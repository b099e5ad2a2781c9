"""Opens a store that exists, and finds an experiment in it. It never creates or migrates one."""

import contextlib
from collections.abc import Iterator

from ppl_bandits.agent.store.database import schema, sqlite
from ppl_bandits.agent.store.database.address import read_location
from ppl_bandits.agent.store.database.pool import Database
from ppl_bandits.agent.store.sql import migration, queries
from ppl_bandits.agent.store.sql.link import Link


@contextlib.contextmanager
def opened(location: object) -> Iterator[tuple[Database, int]]:
    """Yield a store's database, and the version of its schema."""
    address, url = read_location(location)
    if not address.may_exist:
        raise ValueError(f"The store {address} does not exist. Check its path.")
    no_store = f"{address} is not a store of ppl_bandits. Pass what your agents get as store=."
    if address.kind == "sqlite" and sqlite.lacks_tables(url):
        raise ValueError(no_store)
    with contextlib.closing(Database.open(url)) as database:
        with database.connected() as connection:
            version = migration.version_of(connection)
        if version is None:
            raise ValueError(no_store)
        yield database, version


def numbers_by_name(database: Database) -> dict[str, int]:
    """Return the experiments, in the order of their creation. Every schema has these columns."""
    return {row.name: row.number for row in database.read(queries.NAMES)}


@contextlib.contextmanager
def linked(location: object, name: object) -> Iterator[Link]:
    """Yield a link to an experiment, which no worker notices."""
    with opened(location) as (database, version):
        if version < schema.VERSION:
            raise ValueError(
                f"The store {database} has the schema of an earlier release, so first stop that "
                "release's workers and open it with this release's pb.Agent, which upgrades it."
            )
        numbers = numbers_by_name(database)
        if not (isinstance(name, str) and name in numbers):
            raise ValueError(
                f"The store {database} has no experiment {name!r}. It has "
                f"{list(numbers)[:20] or 'none'}."
            )
        yield Link(database, numbers[name], name)
