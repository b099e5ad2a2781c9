"""Sends what calls write, on the strength of what their worker knows.

A worker that has been alone does not ask for news before a call. It decides from what it knows, and
its write goes through only if nobody else has written since. Otherwise the same exchange brings
the news, and the call starts again.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ppl_bandits.agent.errors import OutdatedError, StoreError
from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.experiment import Books, Counters
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.store.commits import SharedCommits
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.exchange import Cells, Reply
from ppl_bandits.agent.store.sql import cells, other_cells
from ppl_bandits.agent.store.sql.following import Follower
from ppl_bandits.agent.store.sql.link import Link, Ticket
from ppl_bandits.inputs.containers import NameLike


class Attempt(threading.local):
    """The try at a call that a thread is making."""

    ticket: Ticket | None = None
    news: int | None = None
    """The link's count of news when it began, if it has not asked for any."""
    turn = 0
    """The last one that the link knew when it began."""
    choosing = False
    shares = False
    """Whether its write may wait for those of other threads."""
    clock = Clock()
    """As it was when it began."""
    taken_for_new: Sequence[NameLike] = ()
    """The ids that it has not looked up."""

    @property
    def choice_rests_on(self) -> int | None:
        """Its `news`, if it is a choice."""
        return self.news if self.choosing else None


class Write(NamedTuple):
    """What one call has to store."""

    counted: Counters
    news: int | None
    """If given, the write holds only while the link has had no more news than this."""
    least_turn: int
    renamed: Sequence[Cells] = ()
    added: Sequence[Cells] = ()
    answered: Sequence[Cells] = ()
    closing: Sequence[Record] = ()
    entry: Books | None = None


def _order_of(writes: list[Write], counted: Counters, settings: Settings) -> dict[str, Any]:
    """Return the fields of the one order that makes all these writes."""
    order: dict[str, Any] = {f"more_{name}": x for name, x in vars(counted).items()}
    for field in ("renamed", "added", "answered", "closing"):
        if rows := [row for write in writes for row in getattr(write, field)]:
            order[field] = rows
    order["least_turn"] = max(write.least_turn for write in writes)
    order["closes"] = "closing" in order
    if settings.window is not None and "added" in order:
        order["first_deadline"] = min(row["deadline"] for row in order["added"])
    if entries := [write.entry for write in writes if write.entry is not None]:
        entry = functools.reduce(Books.joined, entries)
        order["own_period"] = entry.period
        order["more_overspent"] = entry.overspent
        order["own_survey"] = other_cells.of_survey(entry.survey)
    return order


class Writer:
    """Makes a worker's exchanges that write."""

    def __init__(
        self, link: Link, follower: Follower, settings: Settings, clock: Callable[[], Clock]
    ) -> None:
        self.attempt = Attempt()
        self.commits = SharedCommits(self._send)
        self.told = Clock()
        """The clock as the database last heard it from this process, or gave it."""
        self.sent = 0
        self.unsent = 0
        """The decisions that it has sent, and those that wait for a commit."""
        self._link = link
        self._follower = follower
        self._settings = settings
        self._clock = clock

    def commit(self, write: Write) -> None:
        """Store a call's decisions or rewards, or raise `OutdatedError`."""
        self.unsent += write.counted.decisions
        if self.attempt.shares:
            self.commits.commit(write)
        else:
            self._send([write])

    def _send(self, writes: list[Write]) -> None:
        counted = Counters()
        for write in writes:
            counted.add(write.counted)
        order = _order_of(writes, counted, self._settings)
        news = min((write.news for write in writes if write.news is not None), default=None)
        self.unsent -= counted.decisions
        try:
            self._write(self._clock(), news, **order)
        except StoreError:  # they may have been stored all the same
            self.sent += counted.decisions
            raise
        self.sent += counted.decisions

    def write_beforehand(self, clock: Clock, **order: Any) -> Reply:
        """Write what a call's time leads to, unless the call is about to be refused."""
        keys = [{"own_key": cells.key_of(id)} for id in self.attempt.taken_for_new]
        return self._write(clock, self.attempt.choice_rests_on, keys=keys or (), **order)

    def _write(self, clock: Clock, news: int | None, **order: Any) -> Reply:
        """Write, and tell the database the time; or raise `OutdatedError`."""
        link = self._link
        told = self.told
        if clock != told or "sets_clock" in order:
            order["own_now"] = clock.now
            order["own_leap"] = clock.leap
            order["own_dated"] = None if clock.dated is None else int(clock.dated)
            if clock.now is not None and told.now is not None and clock.now < told.now:
                order["sets_clock"] = True
        own = self._follower.own
        program = own.snapshot.program
        with link.lock:
            if news not in (None, link.news):
                raise OutdatedError
            reply = link.exchange(
                self.attempt.ticket,
                rise=schema.random_step(),
                known_revision=own.checkpoint.revision,
                known_turn=None if news is None else link.head.turn,
                owes=self._settings.learning == "inline" and bool(program and program.quick),
                **order,
            )
        if not reply.written:
            raise OutdatedError
        self.told = clock
        return reply
