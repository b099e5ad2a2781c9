"""Reads an experiment's log from a database, with the legend that its checkpoint holds."""

import json
from typing import Any

import numpy as np

from ppl_bandits.agent.reports.log_parts import Reading
from ppl_bandits.agent.reports.log_table import Legend, as_log
from ppl_bandits.agent.saving.archive import as_table
from ppl_bandits.agent.saving.saved_inputs import batch_in, categories_in
from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.agent.store.sql import paging, queries
from ppl_bandits.agent.store.sql.link import Link, Transaction
from ppl_bandits.agent.store.sql.without_model import described
from ppl_bandits.inputs.levels import Categories, Levels
from ppl_bandits.logs.log import Log
from ppl_bandits.system import trees
from ppl_bandits.types import Columns


def stored_log(link: Link) -> Log:
    """Return what `Agent.log` would."""
    if not all(json.loads(row.settings)["keep_log"] for row in link.read(queries.DESCRIPTION)):
        raise ValueError(
            f"The experiment {link.name!r} keeps no log, since it was created with keep_log=False."
        )
    reading = Reading()
    paging.read(link, queries.PAGES, reading.read)
    # The legend comes second, so it knows all the arms, levels and types that the decisions have.
    return as_log(reading, _legend(link), site=None)


def _legend(link: Link) -> Legend:
    with link.database.at_one_moment() as connection:
        transaction = Transaction(connection, link.number)
        row, saved = described(link, transaction, "setup", "policy")
        entries = [json.loads(x.entry) for x in transaction.run(queries.LEVELS, first=0)]
    settings = json.loads(row.settings)
    setup = saved["setup"]
    layout = None
    default = b""
    if "policy" in saved:
        example = batch_in(saved["policy"]["example"])
        layout = Layout(example)
        if settings["window"] is not None:
            default = _words(settings["default_reward"], example.reward)
    return Legend(
        names=setup["arms"]["names"],
        features=as_table(setup["arms"]["features"]),
        categories=categories_in(setup) | _open_levels(entries),
        columns=setup["columns"],
        layout=layout,
        whole_slates=bool(setup.get("slate_size")),
        default_reward=default,
        has_holdout=bool(settings.get("holdout")),
        dated=bool(row.dated),
    )


def _open_levels(entries: list[list[Any]]) -> Categories:
    levels = {column: Levels(open=True) for column in {column for column, _ in entries}}
    for column, level in entries:
        levels[column].admit([level])
    return levels


def _words(default: Any, form: Columns) -> bytes:
    """Pack a default reward, which the agent has checked against the `form` of its rewards."""
    if isinstance(form, dict) and not isinstance(default, dict):
        default = dict.fromkeys(form, default)
    return b"".join(np.asarray(x, float).tobytes() for x in trees.leaves(default))
