"""The tables of a database, and its view. docs/store.md describes them.

To change a table, what a column holds or a statement of `exchange`, raise `VERSION` and add a step
to `migration`.

Each write to an experiment takes a *turn*. Turns and versions rise by random steps, so a number
that a worker remembers does not come again once a backup has been restored.
"""

import secrets

import sqlalchemy as sa

VERSION = 2
COUNTED = ("decisions", "pending", "on_time", "late", "amended")

metadata = sa.MetaData()
_Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def random_step() -> int:
    """Return how far a turn or a version rises. 63 bits last for 500 billion such steps."""
    return 1 + secrets.randbits(24)


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


schema = sa.Table(
    "ppl_bandits_schema", metadata, sa.Column("version", sa.Integer, primary_key=True)
)
experiments = sa.Table(
    "ppl_bandits_experiments",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("joined", sa.BigInteger, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("policy", sa.Text),
    sa.Column("paused", sa.Text),
    *map(_count, ("turn", "learnt_to", "last_closed", "last_past", "last_owed", "last_level")),
    *map(_count, ("forgot_to", *COUNTED)),
    sa.Column("deadline", sa.Double),
    sa.Column("now", sa.Double),
    sa.Column("dated", sa.Integer),
    sa.Column("leap", sa.Double),
    _count("period"),
    sa.Column("overspent", sa.Double, nullable=False, server_default="0"),
    sa.Column("survey", sa.LargeBinary),
    sa.Column("updated", sa.Double),
    sa.Column("verdict", sa.Text),
)
parts = sa.Table(
    "ppl_bandits_snapshots",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("part", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)
decisions = sa.Table(
    "ppl_bandits_decisions",
    metadata,
    sa.Column("number", _Number, primary_key=True),
    sa.Column("experiment", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("closed_in", sa.BigInteger),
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
    sa.Column("held_out", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("charged", sa.LargeBinary),
    sa.Column("events", sa.Text, nullable=False, server_default=""),
    sa.Column("retracted", sa.Boolean, nullable=False, server_default=sa.false()),
    *(sa.Column(f"plain_{name}", sa.Text) for name in ("id", "plays", "context", "rewards")),
    sa.UniqueConstraint("key", "experiment"),
    sa.Index("ppl_bandits_decisions_by_stage", "experiment", "closed_in", "deadline"),
)
past = sa.Table(
    "ppl_bandits_past",
    metadata,
    sa.Column("number", _Number, primary_key=True),
    sa.Column("experiment", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("closed_in", sa.BigInteger),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary),
    sa.UniqueConstraint("key", "experiment"),
    sa.Index("ppl_bandits_past_by_stage", "experiment", "closed_in"),
)
levels = sa.Table(
    "ppl_bandits_levels",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("entry", sa.Text, nullable=False),
    sa.Column("stamp", sa.BigInteger, nullable=False),
)

LOG_VIEW = """
CREATE VIEW ppl_bandits_log AS
SELECT
    e.name AS experiment,
    d.plain_id AS id,
    d.time AS time,
    {arm} AS arm,
    {position} AS position,
    {propensity} AS propensity,
    d.held_out AS holdout,
    CASE WHEN d.closed_in IS NOT NULL OR (d.reward IS NOT NULL AND NOT d.late)
        THEN {reward} END AS reward,
    {context} AS context
FROM ppl_bandits_experiments AS e
JOIN ppl_bandits_decisions AS d ON d.experiment = e.number
CROSS JOIN {plays}
WHERE NOT d.retracted
"""
"""Each kind of database fills in how it reads JSON."""
