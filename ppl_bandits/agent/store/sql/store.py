"""A store in a database, which any number of processes share."""

import collections
import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.experiment import Books, Contents, Counters, Experiment
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore, Edit
from ppl_bandits.agent.store.commits import SharedCommits
from ppl_bandits.agent.store.database.pool import Database, Row
from ppl_bandits.agent.store.overview import Overview, Verdict
from ppl_bandits.agent.store.pages import Reader
from ppl_bandits.agent.store.plain import PlainCells
from ppl_bandits.agent.store.sql import (
    cells,
    contents,
    migration,
    other_cells,
    paging,
    queries,
    without_model,
)
from ppl_bandits.agent.store.sql.contents import Stored
from ppl_bandits.agent.store.sql.following import Follower, Own
from ppl_bandits.agent.store.sql.levels import SharedLevels
from ppl_bandits.agent.store.sql.link import Link, Ticket, Transaction
from ppl_bandits.agent.store.sql.writing import Write, Writer
from ppl_bandits.agent.store.vocabulary import Vocabulary
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.levels import Additions
from ppl_bandits.policies.base import Policy
from ppl_bandits.types import Name

_MOST_REMEMBERED = 20_000  # of a worker's own open decisions, whose rewards then need no lookup


class SqlStore(DecisionStore):
    """One process's view of an experiment. `create` or `join` makes it."""

    shared = True
    commits: SharedCommits[Write]

    def __init__(
        self, database: Database, name: str, number: int, joined: int, settings: Settings
    ) -> None:
        self.settings = settings
        self.address = (database.address, name)
        self.clock = Clock()
        self._link = Link(database, number, name)
        self._levels = SharedLevels(self._link)
        self._follower = Follower(self._link, settings, joined)
        self._writer = Writer(self._link, self._follower, settings, lambda: self.clock)
        self._attempt = self._writer.attempt
        self.commits = self._writer.commits
        self._drawn_before = 0
        self._unanswered: dict[NameLike, Record] = {}
        self._described: tuple[tuple[object, ...], PlainCells] | None = None
        self._verdict: str | None = None
        """The cell that this worker last wrote there."""
        self._closed = False

    @classmethod
    def create(cls, database: Database, name: str, experiment: Experiment) -> "SqlStore | None":
        """Start an experiment with these contents, or return None if it exists."""
        work = functools.partial(contents.create, name=name, experiment=experiment)
        if (created := database.write(work, migration.LOCK)) is None:
            return None
        number, checkpoint = created
        store = cls(database, name, number, 0, experiment.settings)
        store._follower.start(checkpoint)
        store.refresh()
        store._drawn_before = store.counters.decisions
        return store

    @classmethod
    def join(
        cls, database: Database, name: str, settings: Settings, policy: Policy
    ) -> "SqlStore | None":
        """Join an experiment with a random stream of one's own, or return None if there is none."""
        wanted = {"wanted": name}
        row = database.write(lambda c: c.execute(queries.JOIN, wanted).one_or_none(), lock=-1)
        if row is None:
            return None
        settings = settings.joining(json.loads(row.settings), row.joined)
        store = cls(database, name, row.number, row.joined, settings)
        store.rejoin(policy)
        store._drawn_before = store.counters.decisions
        return store

    @property
    def snapshot(self) -> Snapshot:
        """The worker's own."""
        return self._follower.own.snapshot

    @property
    def vocabulary(self) -> Vocabulary:
        """The levels that this worker knows."""
        return self._levels.vocabulary

    @property
    def owes(self) -> bool:
        """Whether another worker has learnt rewards that are in no checkpoint."""
        return self._link.head.last_owed > self._follower.own.learnt_to

    @property
    def now(self) -> float | None:
        """The latest time that this process or any other has trusted."""
        return max(
            (x for x in (self.clock.now, self._link.head.now) if x is not None), default=None
        )

    @property
    def counters(self) -> Counters:
        """With the decisions that wait for a commit, whose steps are taken."""
        head = self._link.head
        unsent = self._writer.unsent
        return Counters(
            head.decisions + unsent, head.pending + unsent, head.on_time, head.late, head.amended
        )

    @property
    def drawn(self) -> int:
        """Only its own count, so that draws which are made ahead serve as many as in memory."""
        return self._drawn_before + self._writer.sent + self._writer.unsent

    @property
    def can_skip_checks(self) -> bool:
        """Whether other workers are learning the same rewards, and no checkpoint is due."""
        return self._link.is_contended and self._follower.has_time

    def keeps_all(self) -> bool:
        """Tell whether every decision that has been stored is still there to be learnt again."""
        return self.settings.keep_log and self._link.head.decisions <= self.count_kept()

    def experiment(self) -> Experiment:
        """Return all that another store would need, without decisions that wait for a commit."""
        experiment = super().experiment()
        steps = (record.step for record in experiment.contents.decisions())
        made = max(self._link.head.decisions, max(steps, default=0))
        return experiment._replace(counters=dataclasses.replace(self.counters, decisions=made))

    def check_not_at(self, path: object) -> None:
        """Raise if writing a file there would destroy the store."""
        address = self._link.database.address
        if isinstance(path, str | os.PathLike) and address.is_at(path):
            raise ValueError(
                f"{address} is the agent's store, which this would destroy. Save elsewhere."
            )

    def ticket(self) -> Ticket:
        """Return what marks the moment at which a call has arrived."""
        return self._link.ticket()

    def begin(self, ticket: Any, kind: str, *, again: bool, quickly: bool) -> bool:
        """Get ready for a try at a call, and tell whether that goes without asking for news."""
        link = self._link
        attempt = self._attempt
        if again:  # or else a stray time, told twice, would confirm itself
            self.clock = attempt.clock
        attempt.ticket = ticket
        attempt.clock = self.clock
        attempt.taken_for_new = ()
        attempt.choosing = kind == "choosing"
        attempt.shares = not again and kind in ("choosing", "observing")
        # Among busy workers, a choice that was made unasked would nearly always be made in vain.
        needs_news = attempt.choosing or self.settings.span is not None
        unasked = attempt.shares and not (needs_news and link.is_contended)
        if not (unasked or link.is_informed(ticket)):
            link.exchange(ticket)
        attempt.news = link.news if unasked else None
        attempt.turn = link.head.turn
        self._follow(quickly)
        return unasked

    def refresh(
        self, quickly: bool = False, ahead: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Catch up with other processes."""
        self._link.exchange()
        self._follow(quickly, ahead)

    def _follow(self, quickly: bool, ahead: Callable[[Snapshot], None] | None = None) -> None:
        self._follower.follow(quickly, ahead)
        self._levels.follow()
        head = self._link.head
        self.paused = None if head.paused is None else json.loads(head.paused)
        if head.dated is not None and (self.clock.dated is None or self._is_apart(self.clock)):
            self.clock = self._writer.told = Clock(head.now, bool(head.dated), head.leap)

    def rejoin(self, policy: Policy) -> None:
        """Take the newest snapshot afresh, or raise `ValueError` unless it has this policy."""
        self._follower.rejoin(policy)
        self.refresh()

    def _is_apart(self, clock: Clock) -> bool:
        """Tell whether rows would weigh much otherwise by a clock than by the shared one."""
        settings = self.settings
        reach = settings.half_life or (settings.window if settings.delay else None)
        if reach is None or clock.now is None:
            return False
        shared = self._link.head.now
        return shared is None or abs(clock.now - shared) > reach

    def move_clock(self, clock: Clock) -> None:
        """Take the clock. After a jump all processes follow it, so none keeps a wrong time."""
        if self._is_apart(clock):
            self._writer.write_beforehand(clock, sets_clock=True)
        self.clock = clock

    def _plain(self) -> PlainCells:
        snapshot = self.snapshot
        levels = self.vocabulary.levels
        sources = snapshot.setup, snapshot.program, levels
        known = self._described
        if known is None or any(x is not y for x, y in zip(known[0], sources, strict=True)):
            known = self._described = sources, contents.plain_cells(snapshot, self.settings, levels)
        return known[1]

    def add_levels(self, additions: Additions) -> None:
        """Give new levels their codes, and raise `OutdatedError` if those are not the call's."""
        self._check_ids_are_new()
        self._levels.add(additions)

    def _check_ids_are_new(self) -> None:
        """Look up the ids that were taken for new, before a change that no refusal may leave."""
        if (ids := self._attempt.taken_for_new) and any(self.find(ids)):
            raise OutdatedError

    def find(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Return the decision that each id names, if there is one."""
        attempt = self._attempt
        # An answer is stored only if its decision has not changed, so a copy will do for it.
        if attempt.shares and not attempt.choosing and all(id in self._unanswered for id in ids):
            return [self._unanswered[id] for id in ids]
        keys = [cells.key_of(id) for id in ids]
        link = self._link
        reply = link.exchange(attempt.ticket, keys=[{"own_key": key} for key in set(keys)])
        revised = link.head.revision != self._follower.own.checkpoint.revision  # as for a new arm
        if revised or attempt.choice_rests_on not in (None, link.news):
            raise OutdatedError
        found = {cells.key_of(x.id): x for x in map(cells.to_record, reply.found)}
        return [found.get(key) for key in keys]

    def find_taken(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Take the ids of a first try to be new, unless visitors may return."""
        if self._attempt.shares and not self.settings.sticky:
            self._attempt.taken_for_new = ids
            return [None] * len(ids)
        return self.find(ids)

    def count_kept(self) -> int:
        """Return how many decisions it holds, of any stage."""
        return int(self._link.read(queries.COUNT_KEPT)[0][0])

    def add(
        self,
        records: list[Record],
        replaced: Sequence[tuple[Record, Name]] = (),
        entry: Books | None = None,
    ) -> None:
        """Open decisions, or raise `OutdatedError` if an id is taken."""
        plain = self._plain()
        write = Write(
            counted=Counters(decisions=len(records), pending=len(records)),
            news=self._attempt.news,
            least_turn=self._attempt.turn,
            renamed=[cells.of_renaming(record, id) for record, id in replaced],
            added=[cells.of_new(record, self.settings.window, plain) for record in records],
            entry=entry,
        )
        self._writer.commit(write)
        unanswered = self._unanswered
        unanswered |= {record.id: record._replace(offered=None) for record in records}
        if len(unanswered) > _MOST_REMEMBERED:
            newer = itertools.islice(
                unanswered.items(), len(unanswered) - _MOST_REMEMBERED // 2, None
            )
            self._unanswered = dict(newer)

    def books(self) -> Books:
        """Return the books of all the decisions that any process has made."""
        return other_cells.to_books(self._link.head)

    def answer(
        self, old: list[Record], new: list[Record], counted: Counters, *, timed: bool = False
    ) -> None:
        """Give decisions their rewards, or raise `OutdatedError` if any has changed."""
        plain = self._plain()
        pairs = list(zip(old, new, strict=True))
        for record in old:
            self._unanswered.pop(record.id, None)
        by_the_clock = timed or self.settings.span is not None
        write = Write(
            counted=counted,
            news=self._attempt.news if by_the_clock else None,
            least_turn=self._attempt.turn,
            answered=[cells.of_answer(before, record, plain) for before, record in pairs],
            closing=[record for before, record in pairs if record.closed and not before.closed],
        )
        self._writer.commit(write)

    def count_ended(self, now: float) -> int:
        """Return how many decisions `close_ended` would close."""
        return int(self._link.read(queries.COUNT_ENDED, at=now)[0][0])

    def close_ended(self, now: float) -> int:
        """Close the decisions whose window has ended, and return their number."""
        deadline = self._link.head.deadline
        if deadline is None or now < deadline:
            return 0
        return self._writer.write_beforehand(self.clock, close_by=now).ended

    def add_past(self, past: PastRows) -> None:
        """Take past rows to be learnt, or raise `OutdatedError` if their id is taken."""
        row = other_cells.of_past(past)
        revision = self._follower.own.checkpoint.revision

        def work(transaction: Transaction) -> None:
            if past.id is not None and transaction.run(queries.DIGEST, own_key=row["key"]).all():
                raise OutdatedError
            head = transaction.take_turn(*["last_past"] if past.data else [])
            if head.revision != revision:
                raise OutdatedError
            closed_in = head.turn if past.data else 0
            transaction.run_each(queries.ADD_PAST, [row | {"closed_in": closed_in}])

        self._link.write(work)

    def past_digest(self, id: Name) -> str | None:
        """Return the hash of the past rows that have this id, if there are any."""
        rows = self._link.read(queries.DIGEST, own_key=cells.key_of(id))
        return rows[0].digest if rows else None

    def pause(self, arm: Name | None) -> None:
        """Have every decision of every worker play this arm, or with None no longer."""
        paused = None if arm is None else json.dumps(arm)
        revision = self._follower.own.checkpoint.revision

        def work(transaction: Transaction) -> None:
            if transaction.take_turn(paused=paused).revision != revision:  # the arm may have gone
                raise OutdatedError

        self._link.write(work)
        self.paused = arm

    def overview(self) -> Overview:
        """Return the experiment as the database has it."""
        return without_model.overview(self._link)

    def note_verdict(self, problems: list[str]) -> None:
        """Write problems into the experiment's row, or remove them unless another's are there.

        No decision depends on them, so this takes no turn, and costs other workers no second try.
        """
        link = self._link
        verdict = None
        statement, values = queries.DROP_VERDICT, {"own": self._verdict}
        if problems:
            verdict = json.dumps(Verdict(problems, time.time(), without_model.mark_of(link.head)))
            statement, values = queries.SET, {"verdict": verdict}
        link.database.write(lambda c: c.execute(statement, {"e": link.number, **values}), lock=-1)
        self._verdict = verdict

    def ready(self, snapshot: Snapshot, fewest: int) -> tuple[list[Record], list[PastRows]]:
        """Return the closed decisions to learn, if they have `fewest` rows; and the past rows."""
        return self._follower.ready(snapshot, fewest)

    def publish(
        self,
        old: Snapshot,
        new: Snapshot,
        records: Sequence[Record],
        past: Sequence[PastRows],
        *,
        quick: bool = False,
    ) -> None:
        """Replace `old` by `new`, which has also learnt these; or raise `OutdatedError`."""
        self._follower.publish(old, new, records, past, quick)

    def checkpoint(self) -> None:
        """Share the snapshot, if quick updates have left it ahead of the shared one."""
        self._follower.checkpoint()

    def revise(self, old: Snapshot, new: Snapshot) -> None:
        """Replace `old` even if others have learnt since, as a slow revision loses every race."""
        self._check_ids_are_new()
        self._follower.revise(old, new)

    def _check_unrevised(self, own: Own) -> None:
        """Raise unless rows that have just been read can be judged by a snapshot."""
        link = self._link
        link.exchange()
        if link.head.revision != own.checkpoint.revision:
            raise OutdatedError

    def _read_as_of(self, query: sa.Executable, snapshot: Snapshot) -> Sequence[Row]:
        own = self._follower.standing(snapshot)
        rows = self._link.read(query, learnt_to=own.learnt_to)
        self._check_unrevised(own)
        return rows

    def unlearnt(self, snapshot: Snapshot) -> collections.Counter[tuple[int, bool]]:
        """Count the rows of decisions that `snapshot` has not learnt, by slot and `closed`."""
        found = collections.Counter[tuple[int, bool]]()
        for slots, closed, count in self._read_as_of(queries.UNLEARNT, snapshot):
            for slot in json.loads(slots):
                found[slot, bool(closed)] += count
        return found

    def ahead_of(self, snapshot: Snapshot) -> list[Record]:
        """Return the decisions that `snapshot` has not learnt, in order."""
        return list(map(cells.to_record, self._read_as_of(queries.AHEAD, snapshot)))

    def read_ahead_of(self, snapshot: Snapshot, reader: Reader) -> None:
        """Show a reader the same decisions, in any order."""
        own = self._follower.standing(snapshot)
        paging.read(self._link, queries.PAGES_AHEAD, reader, learnt_to=own.learnt_to)
        self._check_unrevised(own)

    def read_all(self, reader: Reader) -> None:
        """Show a reader all the decisions of one moment, under no lock."""
        paging.read(self._link, queries.PAGES, reader)

    def latest(self, count: int) -> list[Record]:
        """Return the decisions that were learnt last."""
        rows = self._link.read(queries.LATEST, learnt_to=self._follower.own.learnt_to, count=count)
        return list(map(cells.to_record, rows))

    def _read_contents(self) -> tuple[Own, Stored]:
        own = self._follower.own
        stored = contents.read(self._link, own.learnt_to)
        self._check_unrevised(own)
        return own, stored

    def contents(self) -> tuple[Snapshot, Contents]:
        """Return the newest snapshot, and everything else as it stands to that."""
        own, stored = self._read_contents()
        return own.snapshot, stored.contents

    def edit(self, plan: Callable[[Snapshot, Contents], Edit]) -> Edit:
        """Make the changes that `plan` finds for the `contents`, or raise `OutdatedError`."""
        own, stored = self._read_contents()
        edit = plan(own.snapshot, stored.contents)
        if edit.withdrawn or edit.dropped or edit.past:
            apply = functools.partial(
                contents.apply, edit=edit, stored=stored, learnt_to=own.learnt_to
            )
            plain = self._plain() if edit.withdrawn else None
            self._follower.revise(
                own.snapshot, edit.snapshot, functools.partial(apply, plain=plain)
            )
        return edit

    def close(self) -> None:
        """Let go of the connections."""
        if not self._closed:
            self._closed = True
            self._link.database.close()
