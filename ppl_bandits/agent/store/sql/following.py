"""Keeps a worker's snapshot in step with its experiment.

A worker makes quick updates for itself, and the others repeat them from the same rewards, which
their exchanges bring along. Now and then, and after any costly update, it shares its snapshot as a
*checkpoint*. So a snapshot is always a checkpoint that has learnt a run of the rewards after it.
"""

import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ppl_bandits.agent.errors import OutdatedError, SwitchedError
from ppl_bandits.agent.state.records import PastRows, Record, by_step
from ppl_bandits.agent.state.settings import SHARED, Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store import joining, parts
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.sql import checkpoints, other_cells, queries
from ppl_bandits.agent.store.sql.checkpoints import Checkpoint
from ppl_bandits.agent.store.sql.link import Closed, Link, Transaction
from ppl_bandits.policies.base import Policy

_UNSHARED = 448  # decisions after which a worker writes a checkpoint,
_STAGGER = 8  # and so many more for each place in the order of joining, so that they do not race
_FORGETS_EVERY = 1000  # decisions, where there is no log


class Own(NamedTuple):
    """A worker's snapshot, the turn to which it has learnt, and the checkpoint before it."""

    snapshot: Snapshot
    learnt_to: int
    checkpoint: Checkpoint


class Follower:
    """Holds a worker's snapshot. `start` or `rejoin` gives it its first."""

    def __init__(self, link: Link, settings: Settings, joined: int) -> None:
        self.own: Own
        self._link = link
        self._settings = settings
        self._most_unshared = _UNSHARED + _STAGGER * (joined % _STAGGER)
        self._lock = threading.RLock()
        self._refused: dict[int, str] = {}
        """The last revision that has another policy, with the error that it gave."""
        self._waiting: list[Closed] = []
        self._last_past = 0
        """What `ready` last found."""
        self._forgot_at = 0

    def start(self, checkpoint: Checkpoint, *, keep_queue: bool = False) -> None:
        """Go on from a checkpoint."""
        self._link.start_from(checkpoint.version, checkpoint.learnt_to, keep_queue=keep_queue)
        self.own = Own(checkpoint.snapshot, checkpoint.learnt_to, checkpoint)

    def rejoin(self, policy: Policy) -> None:
        """Take the checkpoint afresh, or raise `ValueError` unless it has this policy."""
        link = self._link
        with self._lock:
            try:
                checkpoint = checkpoints.newest(link, policy, self._settings, None)
            except ValueError as error:
                raise ValueError(
                    f"The experiment {link.name!r} has another policy. Join with that, and to "
                    f"change it call switch(). {error}"
                ) from error
            if (options := self._options()) is None:  # an earlier release did not note them
                link.write(lambda own: own.take_turn(policy=joining.options_of(policy)))
            else:
                joining.check_options(policy, options)
            self.start(checkpoint)
            self._refused = {}

    def _options(self) -> str | None:
        """Return those of the experiment's policy, or raise if another has taken its name."""
        for settings, options in self._link.read(queries.DESCRIPTION):
            shared = json.loads(settings)
            if all(shared[x] == getattr(self._settings, x) for x in SHARED if x != "sticky"):
                return None if options is None else str(options)
        raise self._link.gone()

    def follow(self, quickly: bool, ahead: Callable[[Snapshot], None] | None) -> None:
        """Take the checkpoint that the head names. `quickly` takes only a revision."""
        link = self._link
        if not self._is_behind(quickly):
            return
        if refusal := self._refused.get(link.head.revision):
            raise SwitchedError(refusal)
        with self._lock:
            if not self._is_behind(quickly):  # another thread has taken it, or has just written it
                return
            old = self.own.checkpoint
            policy = old.snapshot.setup.policy
            try:
                new = checkpoints.newest(link, policy, self._settings, old)
                if new.revision != old.revision and (options := self._options()):
                    joining.check_options(policy, options)
            except ValueError as error:
                refusal = (
                    f"Another process has given the experiment {link.name!r} a different policy. "
                    f"Pass that policy to switch(), or to a new agent. {error}"
                )
                self._refused = {link.head.revision: refusal}
                raise SwitchedError(refusal) from error
            if ahead and new.snapshot.program is not old.snapshot.program:
                ahead(new.snapshot)
            self.start(new)
            link.exchange()  # for the rewards after it

    def _is_behind(self, quickly: bool) -> bool:
        head = self._link.head
        known = self.own.checkpoint
        if head.revision != known.revision:
            return True
        return not quickly and (head.version != known.version or self._link.broken)

    def standing(self, snapshot: Snapshot) -> Own:
        """Return where a snapshot stands, or raise `OutdatedError` if it has been replaced."""
        own = self.own
        if own.snapshot is not snapshot:
            raise OutdatedError
        return own

    def ready(self, snapshot: Snapshot, fewest: int) -> tuple[list[Record], list[PastRows]]:
        """Return the closed decisions to learn, if they have `fewest` rows; and the past rows."""
        since = self.standing(snapshot).learnt_to
        self._waiting, head = self._link.closed_after(since)
        self._last_past = head.last_past
        records = [record for _, record in self._waiting]
        if sum(record.size for record in records) < fewest:
            records = []
        past = []
        if head.last_past > since:
            rows = self._link.read(queries.NEW_PAST, since=since, until=head.last_past)
            past = [rows for rows in map(other_cells.to_past, rows) if rows.data]
        return sorted(records, key=by_step), past

    def publish(
        self,
        old: Snapshot,
        new: Snapshot,
        records: Sequence[Record],
        past: Sequence[PastRows],
        quick: bool,
    ) -> None:
        """Replace `old` by `new`, which has also learnt these; or raise `OutdatedError`."""
        with self._lock:
            own = self.standing(old)
            learnt_to = max(own.learnt_to, self._last_past if past else 0)
            left_out = []
            if records or past:
                learnt = set(map(id, records))
                turns = [turn for turn, record in self._waiting if id(record) in learnt]
                learnt_to = max([learnt_to, *turns])
                passed = (x for x in self._waiting if x.turn <= learnt_to)
                left_out = [x for x in passed if id(x.record) not in learnt]
            own = Own(new, learnt_to, own.checkpoint)
            if quick and not (past or left_out) and self._can_wait(own):
                self.own = own
            else:
                self._share(own, left_out)

    @property
    def has_time(self) -> bool:
        """Whether a quick update need not be shared yet."""
        is_due = len(self._link.queue) >= self._most_unshared
        return not (is_due or self._settings.learning == "background")

    def _can_wait(self, own: Own) -> bool:
        """Tell whether others will repeat an update by themselves, and lose nothing by that."""
        shared = own.checkpoint.snapshot
        new = own.snapshot
        return (
            self.has_time
            and self._link.head.last_owed >= own.learnt_to
            and new.program is shared.program
            # So that the checkpoint tells of the health, for whoever reads it without a model.
            and new.problems == shared.problems
            and new.totals.lasting == shared.totals.lasting
        )

    def checkpoint(self) -> None:
        """Share the snapshot, if it is ahead of the checkpoint."""
        with self._lock:
            if self.own.snapshot is not self.own.checkpoint.snapshot:
                self._share(self.own, [])

    def _share(self, own: Own, left_out: list[Closed]) -> None:
        new, learnt_to, base = own
        pieces = parts.cut(new, (base.snapshot, base.parts))
        version = base.version + schema.random_step()
        forgets = not self._settings.keep_log and new.now >= self._forgot_at + _FORGETS_EVERY

        def work(transaction: Transaction) -> dict[str, int]:
            standing = transaction.run(queries.STANDING, since=learnt_to).one_or_none()
            if standing is None or standing.version != base.version or not standing.holds:
                raise OutdatedError
            versions = checkpoints.write(transaction, pieces, base, version)
            forgot_to = self._forget(transaction, learnt_to) if forgets else 0
            marks = ["last_closed"] if left_out else []
            turn = transaction.take_turn(
                *marks,
                version=version,
                learnt_to=learnt_to,
                forgot_to=max(forgot_to, standing.forgot_to),
                updated=time.time(),
            ).turn
            # What the snapshot has passed over goes to the back of the queue.
            rows = [
                {"was_closed_in": was, "own_step": x.step, "own_rows": x.rows, "closed_in": turn}
                for was, x in left_out
            ]
            transaction.run_each(queries.REQUEUE, rows)
            return versions

        versions = self._link.write(work)
        checkpoint = Checkpoint(new, pieces, versions, version, base.revision, learnt_to)
        self.start(checkpoint, keep_queue=True)
        if forgets:
            self._forgot_at = new.now

    def _forget(self, transaction: Transaction, learnt_to: int) -> int:
        """Drop what an agent without a log need not keep, and return the last turn of that."""
        limits = {"learnt_to": learnt_to, "keep": self._settings.max_remembered}
        last: int | None = transaction.run(queries.LAST_TO_FORGET, **limits).scalar()
        if last is None:
            return 0
        for forget in queries.FORGET:
            transaction.run(forget, forgot_to=last, **limits)
        return last

    def revise(
        self, old: Snapshot, new: Snapshot, also: Callable[[Transaction], int] | None = None
    ) -> None:
        """Replace `old` even if others have learnt since, as a slow revision loses every race.

        Other changes may `also` be made with it, which say how many decisions they have closed.
        """
        _, learnt_to, base = self.standing(old)
        pieces = parts.cut(new, (base.snapshot, base.parts))
        options = joining.options_of(new.setup.policy)

        def work(transaction: Transaction) -> Checkpoint:
            standing = transaction.run(queries.STANDING, since=learnt_to).one_or_none()
            if standing is None or standing.revision != base.revision or not standing.holds:
                raise OutdatedError
            if standing.forgot_to > learnt_to:  # what others have learnt since is not all there
                raise OutdatedError
            version = standing.version + schema.random_step()
            versions = checkpoints.write(transaction, pieces, None, version)
            closed = also(transaction) if also else 0
            head = transaction.take_turn(
                more_pending=-closed,
                version=version,
                revision=version,
                learnt_to=learnt_to,
                policy=options,
                updated=time.time(),
            )
            if head.paused is not None and json.loads(head.paused) not in new.setup.arms.slot_of:
                raise OutdatedError
            # Whatever this undoes, the next call of any worker learns again.
            if standing.learnt_to > max(learnt_to, head.last_owed):
                transaction.run(queries.SET, last_owed=standing.learnt_to)
                transaction.head = head._replace(last_owed=standing.learnt_to)
            return Checkpoint(new, pieces, versions, version, version, learnt_to)

        with self._lock:
            self.start(self._link.write(work, long=also is not None))
