"""Creates an experiment in a database, or joins one."""

import contextlib
from collections.abc import Callable, Iterator

from ppl_bandits.agent.state.experiment import Experiment
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.store.database.pool import Database
from ppl_bandits.agent.store.sql import migration, queries
from ppl_bandits.agent.store.sql.store import SqlStore
from ppl_bandits.policies.base import Policy


@contextlib.contextmanager
def connected(location: object) -> Iterator[Database]:
    """Open a database for a store to keep, and close it again only if that fails."""
    database = Database.open(location)
    try:
        yield database
    except BaseException:
        database.close()
        raise


def joined(database: Database, name: str, settings: Settings, policy: Policy) -> SqlStore:
    """Join an experiment, or raise if there is none."""
    names = []
    if database.address.may_exist and migration.ensure(database, create=False):
        if store := SqlStore.join(database, name, settings, policy):
            return store
        names = [row.name for row in database.read(queries.NAMES)]
    raise ValueError(
        f"The store {database} has no experiment {name!r}. It has {names[:20] or 'none'}. Check "
        "store and name, or pass arms to create it."
    )


def joined_or_created(
    database: Database, name: str, settings: Settings, policy: Policy, new: Callable[[], Experiment]
) -> tuple[SqlStore, bool]:
    """Return the store of an experiment, and whether it was there already."""
    migration.ensure(database, create=True)
    if store := SqlStore.join(database, name, settings, policy):
        return store, True
    if store := SqlStore.create(database, name, new()):
        return store, False
    return joined(database, name, settings, policy), True  # another worker has just created it


def created(database: Database, name: str, experiment: Experiment) -> SqlStore:
    """Create an experiment from a file's contents, or raise if its name is taken."""
    migration.ensure(database, create=True)
    if store := SqlStore.create(database, name, experiment):
        return store
    raise ValueError(
        f"The store already has an experiment {name!r}, which a load would overwrite. Join it "
        "with pb.Agent(policy, store=, name=), or load under another name."
    )
