"""Writes, reads and edits the whole of an experiment's contents in a database."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.state.experiment import Contents, Experiment
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.settings import SHARED, Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store import joining, parts
from ppl_bandits.agent.store.base import Edit
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.plain import PlainCells
from ppl_bandits.agent.store.sql import cells, checkpoints, levels, other_cells, queries
from ppl_bandits.agent.store.sql.checkpoints import Checkpoint
from ppl_bandits.agent.store.sql.link import Link, Transaction
from ppl_bandits.agent.store.vocabulary import entries_of
from ppl_bandits.inputs.levels import Categories

_T = TypeVar("_T")
_AT_ONCE = 2000  # rows in a statement


def _chunks(items: Iterable[_T]) -> Iterator[list[_T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, _AT_ONCE)), [])


def shared_settings(settings: Settings) -> str:
    """Return the options that belong to an experiment, as its row holds them."""
    return json.dumps({option: getattr(settings, option) for option in (*SHARED, "units")})


def plain_cells(snapshot: Snapshot, settings: Settings, open_levels: Categories) -> PlainCells:
    """Return what describes a snapshot's decisions for the view."""
    setup = snapshot.setup
    default = None if settings.window is None else settings.default_reward
    categories = setup.categories | open_levels
    return PlainCells(snapshot.bound.example, setup.arms.names, categories, default)


def create(
    connection: sa.Connection, name: str, experiment: Experiment
) -> tuple[int, Checkpoint] | None:
    """Write a new experiment, and return its number; or None if the name is taken."""
    settings, snapshot, counters, clock, contents, open_levels, books, paused = experiment
    if connection.scalar(queries.NAMED, {"wanted": name}) is not None:
        return None
    version = schema.random_step()
    turn = schema.random_step()  # in which all closed that is still to be learnt
    entries = entries_of(open_levels)
    open_times = [r.time for r in contents.unlearnt if not (r.closed or r.time is None)]
    insert = schema.experiments.insert().values(
        name=name,
        settings=shared_settings(settings),
        policy=joining.options_of(snapshot.setup.policy),
        paused=None if paused is None else json.dumps(paused),
        joined=0,
        updated=time.time(),
        version=version,
        revision=version,
        turn=turn,
        last_closed=turn if any(record.closed for record in contents.unlearnt) else 0,
        last_past=turn if contents.unlearnt_past else 0,
        last_level=turn if entries else 0,
        deadline=min(open_times) + settings.window if open_times and settings.window else None,
        now=clock.now,
        dated=None if clock.dated is None else int(clock.dated),
        leap=clock.leap,
        period=books.period,
        overspent=books.overspent,
        survey=other_cells.of_survey(books.survey),
        **vars(counters),
    )
    number = connection.execute(insert.returning(schema.experiments.c.number)).scalar_one()
    transaction = Transaction(connection, number)
    pieces = parts.cut(snapshot, None)
    versions = checkpoints.write(transaction, pieces, None, version)
    levels.insert(transaction, entries, 0, turn)
    if contents.decisions():
        plain = plain_cells(snapshot, settings, open_levels)

        def insert_all(records: list[Record], closed_in: int, **others: None) -> None:
            for chunk in _chunks(records):
                rows = [
                    cells.of_new(record, settings.window, plain)
                    | cells.of_outcome(record, plain)
                    | {"closed_in": closed_in if record.closed else None}
                    | {"retracted": record.retracted, **others}
                    for record in chunk
                ]
                transaction.run_each(queries.ADD, rows)

        insert_all(contents.forgotten, closed_in=0, key=None)
        insert_all(contents.learnt, closed_in=0)
        insert_all(contents.unlearnt, closed_in=turn)
    for stage, closed_in in ((contents.learnt_past, 0), (contents.unlearnt_past, turn)):
        for past in stage:
            transaction.run_each(
                queries.ADD_PAST, [other_cells.of_past(past) | {"closed_in": closed_in}]
            )
    return number, Checkpoint(snapshot, pieces, versions, version, version, learnt_to=0)


class Stored(NamedTuple):
    """Contents, and the numbers of the rows of their `decisions`."""

    contents: Contents
    numbers: list[int]


def read(link: Link, learnt_to: int) -> Stored:
    """Return the contents, as they stand to a snapshot that has learnt to this turn."""
    contents = Contents.empty()
    numbers: list[list[int]] = [[], [], []]
    own = {"e": link.number}
    for *row, gaps, features, key, number in link.database.read(queries.DECISIONS, own, long=True):
        closed_in = row[cells.CLOSED_IN]
        stage = 2 if closed_in is None or closed_in > learnt_to else int(key is not None)
        contents[:3][stage].append(cells.to_record(row, cells.to_offer(gaps, features)))
        numbers[stage].append(number)
    for past in link.database.read(queries.PAST, own, long=True):
        learnt = past.closed_in <= learnt_to
        (contents.learnt_past if learnt else contents.unlearnt_past).append(
            other_cells.to_past(past)
        )
    return Stored(contents, list(itertools.chain(*numbers)))


def apply(
    transaction: Transaction, edit: Edit, stored: Stored, plain: PlainCells | None, learnt_to: int
) -> int:
    """Make an edit's changes to the rows, and return how many open decisions that closes."""
    contents, numbers = stored
    records = contents.decisions()
    for places in _chunks(edit.dropped):
        expected = {numbers[n]: (records[n].reward, records[n].late) for n in places}
        dropped = transaction.run(queries.DROP, numbers=list(expected))
        if {row.number: (row.reward, row.late) for row in dropped} != expected:
            raise OutdatedError  # one has been amended, and the snapshot has it as it was
    closed = 0
    for places in _chunks(edit.withdrawn):
        assert plain is not None
        own = [numbers[place] for place in places]
        closed += transaction.run(queries.CLOSE, numbers=own, closed_in=learnt_to).rowcount
        rows = [
            cells.of_outcome(edit.withdrawn[place], plain)
            | {"retracted": True, "own_number": numbers[place]}
            for place in places
        ]
        transaction.run_each(queries.CHANGE, rows)
    batches = [*contents.learnt_past, *contents.unlearnt_past]
    for place, left in edit.past.items():
        number = batches[place].number
        if left is None:
            transaction.run(queries.DROP_PAST, own_number=number)
        else:
            transaction.run(
                queries.CHANGE_PAST, own_number=number, data=other_cells.of_past(left)["data"]
            )
    return closed
