"""The tables of a database. docs/deployment.md describes them.

To change a table or what a column holds, raise `VERSION`, and migrate the older ones in `ensure`.
"""

import sqlalchemy as sa

VERSION = 2
SHARDS = 16
COUNTED = ("decisions", "pending", "on_time", "late", "amended")
_CREATING = 0x70706C5F62616E64  # the key of PostgreSQL's lock while the tables change

_metadata = sa.MetaData()
_Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

schema = sa.Table(
    "ppl_bandits_schema", _metadata, sa.Column("version", sa.Integer, primary_key=True)
)
experiments = sa.Table(
    "ppl_bandits_experiments",
    _metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("joined", sa.BigInteger, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("pruned", sa.BigInteger, nullable=False),
)
counters = sa.Table(
    "ppl_bandits_counters",
    _metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("shard", sa.Integer, primary_key=True),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in COUNTED),
    sa.Column("now", sa.Double),
    sa.Column("dated", sa.Integer),
    sa.Column("leap", sa.Double),
    sa.Column("period", sa.BigInteger),
    sa.Column("overspent", sa.Double),
    sa.Column("survey", sa.LargeBinary),
)
parts = sa.Table(
    "ppl_bandits_snapshots",
    _metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("part", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)
decisions = sa.Table(
    "ppl_bandits_decisions",
    _metadata,
    sa.Column("number", _Number, primary_key=True),
    sa.Column("experiment", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("learnt_in", sa.BigInteger),
    sa.Column("closed", sa.Boolean, nullable=False),
    sa.Column("deadline", sa.Double),
    sa.Column("slots", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("time", sa.Double),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("late", sa.Boolean, nullable=False),
    sa.Column("reward", sa.LargeBinary),
    sa.Column("kinds", sa.Text, nullable=False),
    sa.Column("rows", sa.LargeBinary, nullable=False),
    sa.Column("offered_arms", sa.LargeBinary),
    sa.Column("offered_features", sa.LargeBinary),
    sa.Column("tally", sa.LargeBinary),
    sa.Column("held_out", sa.Boolean),
    sa.Column("charged", sa.LargeBinary),
    sa.UniqueConstraint("key", "experiment"),
    sa.Index("ppl_bandits_decisions_by_stage", "experiment", "learnt_in", "closed", "deadline"),
)
past = sa.Table(
    "ppl_bandits_past",
    _metadata,
    sa.Column("number", _Number, primary_key=True),
    sa.Column("experiment", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("learnt_in", sa.BigInteger),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary),
    sa.UniqueConstraint("key", "experiment"),
    sa.Index("ppl_bandits_past_by_stage", "experiment", "learnt_in"),
)
levels = sa.Table(
    "ppl_bandits_levels",
    _metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("entry", sa.Text, nullable=False),
)


def ensure(connection: sa.Connection) -> None:
    """Create the tables or migrate them, unless that is done; refuse those of a newer release."""
    version = _version(connection)
    if version is None or version < VERSION:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATING)))
        version = _version(connection)  # another process may have held the lock
    if version is None:
        _metadata.create_all(connection)
        connection.execute(schema.insert().values(version=VERSION))
    elif version == 1:
        of_books = counters.c["period", "overspent", "survey"]
        for column in (*decisions.c["tally", "held_out", "charged"], *of_books):
            added = sa.schema.CreateColumn(column).compile(connection)
            connection.exec_driver_sql(f"ALTER TABLE {column.table.name} ADD COLUMN {added}")
        levels.create(connection, checkfirst=True)
        connection.execute(schema.update().values(version=VERSION))
    elif version != VERSION:
        raise ValueError(
            f"The store has schema version {version}, and this release knows up to {VERSION}. "
            "Upgrade ppl_bandits to use it."
        )


def _version(connection: sa.Connection) -> int | None:
    if not sa.inspect(connection).has_table(schema.name):
        return None
    version: int | None = connection.scalar(sa.select(schema.c.version))
    return version
