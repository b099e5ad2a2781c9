"""Reads an experiment in a database for whoever has not joined it. That loads no JAX."""

import itertools
import json

from ppl_bandits.agent.saving import archive
from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.store.database.exchange import Head
from ppl_bandits.agent.store.database.pool import Row
from ppl_bandits.agent.store.overview import DOUBT_LASTS, Overview, Verdict, counts_by_arm
from ppl_bandits.agent.store.sql import cells, queries
from ppl_bandits.agent.store.sql.link import Link, Transaction
from ppl_bandits.inputs.names import Places


def described(link: Link, transaction: Transaction, *names: str) -> tuple[Row, dict[str, Saved]]:
    """Return the experiment's row, and those of the named parts that its checkpoint has."""
    row = transaction.run(queries.ROW).one_or_none()
    if row is None:
        raise link.gone()
    found = transaction.run(queries.NAMED_PARTS, names=names)
    return row, {x.part: archive.loads(x.content) for x in found}


def active_slots(setup: Saved) -> Places:
    """Return the slot of each active arm of a saved setup."""
    arms = setup["arms"]
    return Places(itertools.compress(zip(arms["names"], itertools.count()), arms["active"]))


def overview(link: Link) -> Overview:
    """Read the row, the small parts of the checkpoint, and what has closed since that."""
    with link.database.at_one_moment() as connection:
        transaction = Transaction(connection, link.number)
        row, saved = described(link, transaction, "setup", "totals", "progress")
        ahead = transaction.run(queries.CLOSED_AHEAD, learnt_to=row.learnt_to).all()
    rows, _, weights, *_ = map(bytes.fromhex, saved["progress"]["recent"])
    recent = PackedBatch(rows=rows, rewards=b"", weights=weights, steps=b"", positions=b"")
    closed = [(json.loads(x.slots), x.times) for x in ahead]
    counts = counts_by_arm(active_slots(saved["setup"]), saved["totals"]["counts"], recent, closed)

    def latest(count: int) -> list[Record]:
        learnt_to = max(row.learnt_to, row.last_owed)  # as far as any worker has come
        found = link.read(queries.LATEST, learnt_to=learnt_to, count=count)
        return list(map(cells.to_record, found))

    return Overview(
        name=link.name,
        counts=counts,
        paused=None if row.paused is None else json.loads(row.paused),
        decisions=row.decisions,
        pending=row.pending,
        on_time=row.on_time,
        late=row.late,
        unlearnt=sum(times for _, times in closed),
        now=row.now,
        dated=bool(row.dated),
        updated=row.updated,
        problems=_problems(row, saved),
        window=json.loads(row.settings)["window"],
        latest=latest,
    )


def mark_of(row: "Head | Row") -> list[float | None]:
    """Return what changes when an experiment has learnt, or has made many more decisions."""
    return [row.version, row.last_owed, row.decisions // DOUBT_LASTS]


def _problems(row: Row, saved: dict[str, Saved]) -> list[str]:
    progress = saved["progress"]
    problems = [sentence for sentence, _ in progress["problems"]]
    if progress["provisional"]:
        pairs, _ = progress["provisional"]
        problems += [sentence for sentence, _ in pairs]
    problems += saved["totals"]["lasting"]
    if row.verdict is not None:
        problems += Verdict(*json.loads(row.verdict)).problems_at(mark_of(row))
    return problems
