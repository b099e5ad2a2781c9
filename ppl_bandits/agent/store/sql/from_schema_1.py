"""The migration from schema 1 to schema 2."""

import json

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from ppl_bandits.agent.saving import archive, saved_inputs, saved_snapshot
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.dialect import Dialect
from ppl_bandits.agent.store.plain import PlainCells
from ppl_bandits.agent.store.sql import cells
from ppl_bandits.policies.model_free import Uniform

_AT_ONCE = 5000  # decisions
_KEPT = {"number", "name", "settings", "joined", "version", "revision"}
_ADDED = "tally held_out charged events retracted plain_id plain_plays plain_context plain_rewards"
_UPGRADE = "This store has moved to schema 2. Upgrade ppl_bandits on this worker and restart it"

# An old snapshot had learnt the rows whose `learnt_in` was at most its version. So that version
# serves as the turn to which it has learnt, and whatever was waiting closes in the next one.
_STATEMENTS = (
    """UPDATE ppl_bandits_experiments SET
        learnt_to = version, turn = version + 1, version = version + 1, revision = version + 1,
        {counters},
        deadline = (SELECT min(d.deadline) FROM ppl_bandits_decisions AS d
            WHERE d.experiment = ppl_bandits_experiments.number AND NOT d.closed)""",
    """UPDATE ppl_bandits_decisions SET closed_in = (SELECT turn FROM ppl_bandits_experiments AS e
        WHERE e.number = experiment) WHERE closed AND closed_in IS NULL""",
    """UPDATE ppl_bandits_past SET closed_in = (SELECT turn FROM ppl_bandits_experiments AS e
        WHERE e.number = experiment) WHERE closed_in IS NULL""",
    """UPDATE ppl_bandits_experiments SET
        last_closed = (SELECT coalesce(max(closed_in), 0) FROM ppl_bandits_decisions AS d
            WHERE d.experiment = ppl_bandits_experiments.number),
        last_past = (SELECT coalesce(max(closed_in), 0) FROM ppl_bandits_past AS p
            WHERE p.experiment = ppl_bandits_experiments.number)""",
)


def upgrade(connection: sa.Connection, dialect: Dialect) -> None:
    """Change the tables, inside the caller's transaction."""
    change = Operations(MigrationContext.configure(connection))
    for column in schema.experiments.c:
        if column.name not in _KEPT:
            change.add_column(schema.experiments.name, _copy_of(column))
    for column in schema.decisions.c[*_ADDED.split()]:
        change.add_column(schema.decisions.name, _copy_of(column))
    for table in (schema.decisions, schema.past):
        change.alter_column(table.name, "learnt_in", new_column_name="closed_in")
    change.drop_index("ppl_bandits_decisions_by_stage")
    schema.levels.create(connection)

    of_shards = "{0} = (SELECT {1}(c.{0}) FROM ppl_bandits_counters AS c WHERE experiment = number)"
    counters = [of_shards.format(name, "sum") for name in schema.COUNTED]
    counters += [of_shards.format(name, "max") for name in ("now", "dated", "leap")]
    for statement in _STATEMENTS:
        change.execute(statement.format(counters=", ".join(counters)))
    change.drop_column(schema.decisions.name, "closed")
    change.drop_column(schema.experiments.name, "pruned")
    for number, settings in connection.execute(
        sa.select(*schema.experiments.c["number", "settings"])
    ).all():
        _fill_plain_cells(connection, number, json.loads(settings))
    for index in schema.decisions.indexes:
        index.create(connection)

    # A worker of the old release reads its counters first in every call. Now that tells it why not.
    change.drop_table("ppl_bandits_counters")
    names = ("experiment", "shard", *schema.COUNTED, "now", "dated", "leap")
    columns = ", ".join(f"{dialect.failing(_UPGRADE)} AS {name}" for name in names)
    change.execute(f"CREATE VIEW ppl_bandits_counters AS SELECT {columns}")


def _copy_of(column: sa.ColumnElement[object]) -> sa.Column[object]:
    assert isinstance(column, sa.Column)
    default = getattr(column.server_default, "arg", None)
    return sa.Column(column.name, column.type, nullable=column.nullable, server_default=default)


def _fill_plain_cells(connection: sa.Connection, number: int, settings: dict[str, object]) -> None:
    """Give the view an experiment's decisions. Its snapshot describes them without a model."""
    wanted = schema.parts.c.experiment == number, schema.parts.c.part.in_(["setup", "policy"])
    found = connection.execute(sa.select(*schema.parts.c["part", "content"]).where(*wanted))
    saved = {part: archive.loads(content) for part, content in found}
    if "policy" not in saved:  # it has not met its inputs, so it has no decisions
        return
    setup = saved_snapshot.setup_in(saved["setup"], Uniform())
    example = saved_inputs.batch_in(saved["policy"]["example"])
    default = None if settings["window"] is None else settings["default_reward"]
    plain = PlainCells(example, setup.arms.names, setup.categories, default)
    own = schema.decisions.c
    query = sa.select(*cells.RECORD_COLUMNS, own.number).where(own.experiment == number)
    update = schema.decisions.update().where(own.number == sa.bindparam("own_number"))
    last = -1
    while rows := connection.execute(
        query.where(own.number > last).order_by(own.number).limit(_AT_ONCE)
    ).all():
        filled = [plain.of(cells.to_record(row[:-1])) | {"own_number": row[-1]} for row in rows]
        connection.execute(update, filled)
        last = rows[-1][-1]
