"""Reads and writes the snapshot that an experiment's workers share, a changed part at a time."""

from typing import NamedTuple

from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store import parts
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.sql import queries
from ppl_bandits.agent.store.sql.link import Link, Transaction
from ppl_bandits.policies.base import Policy


class Checkpoint(NamedTuple):
    """A snapshot as the database holds it."""

    snapshot: Snapshot
    parts: parts.Parts
    versions: dict[str, int]
    """The version that wrote each part."""
    version: int
    revision: int
    learnt_to: int


def newest(link: Link, policy: Policy, settings: Settings, old: Checkpoint | None) -> Checkpoint:
    """Read the parts that have changed since `old`, or raise `ValueError` for another policy."""
    rows = link.read(queries.PARTS, since=old.version if old else 0)
    pieces: parts.Parts = {}
    versions: dict[str, int] = {}
    if old and rows and old.revision == rows[0].revision:
        pieces = dict(old.parts)
        versions = dict(old.versions)
    versions |= {row.part: row.version for row in rows}
    if not rows or sum(x % queries.VERSIONS_BELOW for x in versions.values()) != rows[0].total:
        # A backup has been restored, so the parts that have not changed may not be those known.
        if not (rows := link.read(queries.PARTS, since=0)):
            raise link.gone()
        pieces = {}
        versions = {row.part: row.version for row in rows}
    pieces |= {row.part: row.content for row in rows}
    known = (old.snapshot, old.parts) if old else None
    snapshot = parts.joined(pieces, policy, settings, known)
    return Checkpoint(
        snapshot, pieces, versions, rows[0].newest, rows[0].revision, rows[0].learnt_to
    )


def write(
    transaction: Transaction, pieces: parts.Parts, old: Checkpoint | None, version: int
) -> dict[str, int]:
    """Write the parts that differ from `old`, or else replace all. Return each one's version."""
    if old is None:
        transaction.run(queries.DROP_PARTS)
    before = old.parts if old else {}
    changed = {name: x for name, x in pieces.items() if before.get(name) != x or name == "progress"}
    added = [{"part": n, "content": x} for n, x in changed.items() if n not in before]
    replaced = [{"own_part": n, "content": x} for n, x in changed.items() if n in before]
    for statement, rows in ((schema.parts.insert(), added), (queries.CHANGE_PART, replaced)):
        transaction.run_each(statement, [row | {"version": version} for row in rows])
    return (old.versions if old else {}) | dict.fromkeys(changed, version)
