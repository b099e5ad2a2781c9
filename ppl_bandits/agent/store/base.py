"""The interface of a store."""

import abc
import collections
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.experiment import Books, Contents, Counters, Experiment
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Snapshot
from ppl_bandits.agent.store import pages
from ppl_bandits.agent.store.commits import SharedCommits
from ppl_bandits.agent.store.overview import Overview
from ppl_bandits.agent.store.vocabulary import Vocabulary
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.levels import Additions
from ppl_bandits.policies.base import Policy
from ppl_bandits.types import Name

if TYPE_CHECKING:
    from sqlalchemy import URL

    Location = str | os.PathLike[str] | URL
    """The path of an SQLite file, or a database's URL. SQLAlchemy is loaded only to open one."""


class Edit(NamedTuple):
    """A snapshot, and the changes to a store's contents that have to come with it.

    Decisions are given by their places in `Contents.decisions`, and batches by theirs among the
    learnt and then the unlearnt ones.
    """

    snapshot: Snapshot
    withdrawn: Mapping[int, Record] = {}
    dropped: Sequence[int] = ()
    past: Mapping[int, PastRows | None] = {}
    """What is left of some batches, or None if even the id is to go."""

    def applied_to(self, contents: Contents) -> Contents:
        """Return the contents with these changes. An open decision that goes counts as learnt."""
        gone = set(self.dropped)
        new = Contents.empty()
        place = 0
        for stage, own in zip(contents[:3], new[:3], strict=True):
            for record in stage:
                if place in self.withdrawn:
                    home = own if record.closed else new.learnt
                    home.append(self.withdrawn[place])
                elif place not in gone:
                    own.append(record)
                place += 1
        learnt = len(contents.learnt_past)
        for place, past in enumerate((*contents.learnt_past, *contents.unlearnt_past)):
            if (left := self.past.get(place, past)) is not None:
                waits = place >= learnt and left.data is not None
                (new.unlearnt_past if waits else new.learnt_past).append(left)
        return new


class DecisionStore(abc.ABC):
    """One experiment. Each method is atomic, and safe from several threads.

    A decision is open, then closed, then learnt. It becomes learnt only in `publish`, together
    with the snapshot that has learnt it, which is why every reward counts exactly once.
    """

    settings: Settings
    shared: bool
    """Whether other processes may change it."""
    address: tuple[object, str] | None = None
    """If so, the `store` and the `name` with which they can join. It holds no password."""
    commits: SharedCommits[Any] | None = None
    """The way in for calls that may share a commit, if there are commits."""
    clock: Clock
    """This process's own, which a process that joins later starts from."""
    paused: Name | None = None
    """The arm that every decision plays, if an operator has said so."""

    @property
    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """The newest that this process has."""

    @property
    @abc.abstractmethod
    def counters(self) -> Counters:
        """As of the last `refresh`, and of what this process has done since."""

    @property
    @abc.abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The levels of the open columns."""

    @property
    def owes(self) -> bool:
        """Whether another worker has learnt rewards that are in no snapshot which it has shared."""
        return False

    @property
    def drawn(self) -> int:
        """How many decisions have used up this process's own random numbers."""
        return self.counters.decisions

    @property
    def can_skip_checks(self) -> bool:
        """Whether the totals and the model's check can wait for whoever shares a snapshot."""
        return False

    @property
    def now(self) -> float | None:
        """The latest time that this process or any other has trusted."""
        return self.clock.now

    @property
    def reader(self) -> Clock:
        """The clock that reads a caller's time. Until there is one, rows that fade stand in."""
        evidence = self.snapshot.totals.evidence
        if self.clock.dated is None and "half_life" in self.settings.units and evidence:
            return Clock(self.snapshot.time, evidence.dated)
        return self.clock

    def move_clock(self, clock: Clock) -> None:
        """Take the clock as a caller's time has left it."""
        self.clock = clock

    def keeps_all(self) -> bool:
        """Tell whether every decision is still there to be learnt again."""
        return self.settings.keep_log and self.count_kept() >= self.counters.decisions

    def progress(self, time: float) -> Progress:
        """Return how far the experiment has come at this time."""
        counted = self.counters
        answers = counted.on_time + counted.late
        return Progress(counted.decisions, counted.pending, answers, counted.amended, time)

    def experiment(self) -> Experiment:
        """Return all that another store would need to go on from here."""
        snapshot, contents = self.contents()
        self.refresh(quickly=True)  # so that the counters cover those decisions
        levels = self.vocabulary.copy()
        counters = self.counters
        return Experiment(
            self.settings,
            snapshot,
            counters,
            self.clock,
            contents,
            levels,
            self.books(),
            self.paused,
        )

    def check_not_at(self, path: object) -> None:  # noqa: B027
        """Raise if writing a file there would destroy the store."""

    def ticket(self) -> object:
        """Return what marks the moment at which a call has arrived."""
        return None

    def begin(self, ticket: Any, kind: str, *, again: bool, quickly: bool) -> bool:
        """Get ready for a try at a call, and tell whether that goes without asking for news.

        If so, a write that rests on anything outdated raises `OutdatedError`.
        """
        return False

    def refresh(  # noqa: B027
        self, quickly: bool = False, ahead: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Catch up with other processes.

        `quickly` takes a new snapshot only if it is a revision. One whose arrays have new shapes
        is shown to `ahead` before anything else can see it.
        """

    def rejoin(self, policy: Policy) -> None:  # noqa: B027
        """Take the newest snapshot afresh, or raise `ValueError` unless it has this policy."""

    @abc.abstractmethod
    def find(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Return the decision that each id names, if there is one."""

    def find_taken(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Do the same for the ids of new decisions. A store may leave it to `add` to find one."""
        return self.find(ids)

    @abc.abstractmethod
    def count_kept(self) -> int:
        """Return how many decisions it holds, of any stage."""

    @abc.abstractmethod
    def add_levels(self, additions: Additions) -> None:
        """Give new levels their codes, before any row holds those.

        If others have taken the codes that the call gave them, they get the next ones, and this
        raises `OutdatedError`. So the call finds them known when it starts again, however slow.
        """

    @abc.abstractmethod
    def add(
        self,
        records: list[Record],
        replaced: Sequence[tuple[Record, Name]] = (),
        entry: Books | None = None,
    ) -> None:
        """Open decisions, or raise `OutdatedError` if an id is taken.

        First each `replaced` decision gives up its id for the one beside it. Under a budget, the
        books get their `entry`.
        """

    @abc.abstractmethod
    def books(self) -> Books:
        """Return the books of all the decisions that any process has made."""

    @abc.abstractmethod
    def answer(
        self, old: list[Record], new: list[Record], counted: Counters, *, timed: bool = False
    ) -> None:
        """Give decisions their rewards, or raise `OutdatedError` if any has changed.

        `timed` says that the rewards came with times, which were read by the store's clock.
        """

    @abc.abstractmethod
    def count_ended(self, now: float) -> int:
        """Return how many decisions `close_ended` would close."""

    @abc.abstractmethod
    def close_ended(self, now: float) -> int:
        """Close the decisions whose window has ended, and return their number."""

    @abc.abstractmethod
    def add_past(self, past: PastRows) -> None:
        """Take past rows to be learnt, or raise `OutdatedError` if their id is taken."""

    @abc.abstractmethod
    def past_digest(self, id: Name) -> str | None:
        """Return the hash of the past rows that have this id, if there are any."""

    @abc.abstractmethod
    def ready(self, snapshot: Snapshot, fewest: int) -> tuple[list[Record], list[PastRows]]:
        """Return the closed decisions to learn, if they have `fewest` rows; and the past rows.

        Raises `OutdatedError` if there are some, and `snapshot` is not the newest.
        """

    @abc.abstractmethod
    def publish(
        self,
        old: Snapshot,
        new: Snapshot,
        records: Sequence[Record],
        past: Sequence[PastRows],
        *,
        quick: bool = False,
    ) -> None:
        """Replace `old` by `new`, which has also learnt these; or raise `OutdatedError`.

        A `quick` update costs other workers less to repeat than to fetch.
        """

    def checkpoint(self) -> None:  # noqa: B027
        """Share the snapshot, if quick updates have left it ahead of the shared one."""

    def revise(self, old: Snapshot, new: Snapshot) -> None:
        """Replace `old` by one with other arms, inputs or policy; or raise `OutdatedError`.

        What others have only learnt since `old` may be undone, to be learnt again.
        """
        self.publish(old, new, (), ())

    @abc.abstractmethod
    def unlearnt(self, snapshot: Snapshot) -> collections.Counter[tuple[int, bool]]:
        """Count the rows of decisions that `snapshot` has not learnt, by slot and `closed`."""

    @abc.abstractmethod
    def ahead_of(self, snapshot: Snapshot) -> list[Record]:
        """Return the decisions that `snapshot` has not learnt, in order."""

    def read_ahead_of(self, snapshot: Snapshot, reader: pages.Reader) -> None:
        """Show a reader the fields `OF_ROWS` of the same decisions, in any order."""
        pages.read_each(pages.pages_of(self.ahead_of(snapshot), pages.OF_ROWS), reader)

    @abc.abstractmethod
    def read_all(self, reader: pages.Reader) -> None:
        """Show a reader the fields `OF_LOG` of all the decisions of one moment, under no lock."""

    @abc.abstractmethod
    def latest(self, count: int) -> list[Record]:
        """Return the decisions that were learnt last."""

    @abc.abstractmethod
    def contents(self) -> tuple[Snapshot, Contents]:
        """Return the newest snapshot, and everything else as it stands to that."""

    @abc.abstractmethod
    def edit(self, plan: Callable[[Snapshot, Contents], Edit]) -> Edit:
        """Make the changes that `plan` finds for the `contents`, or raise `OutdatedError`."""

    @abc.abstractmethod
    def overview(self) -> Overview:
        """Return the experiment as all its workers share it. It needs no lock and no `refresh`."""

    @abc.abstractmethod
    def note_verdict(self, problems: list[str]) -> None:
        """Have the overview show what this process has found wrong, or with none no longer."""

    def pause(self, arm: Name | None) -> None:
        """Have every decision play this arm, or with None no longer."""
        self.paused = arm

    def close(self) -> None:  # noqa: B027
        """Let go of any connections."""
