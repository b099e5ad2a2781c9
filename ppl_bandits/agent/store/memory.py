"""A store that lives and ends with its process."""

import collections
import copy
import heapq
import itertools
import math
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Sequence, Set
from typing import cast

import numpy as np

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.state.experiment import Books, Contents, Counters, Experiment
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.records import PastRows, Record, by_step
from ppl_bandits.agent.state.settings import DEFAULT_NAME
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.agent.store import pages
from ppl_bandits.agent.store.base import DecisionStore, Edit
from ppl_bandits.agent.store.overview import Overview, Verdict, counts_by_arm
from ppl_bandits.agent.store.vocabulary import Vocabulary
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.levels import Additions
from ppl_bandits.types import Name


class MemoryStore(DecisionStore):
    """Knows the ids of all unlearnt decisions, and of the last `max_remembered` learnt ones."""

    shared = False

    def __init__(self, experiment: Experiment) -> None:
        self.settings = settings = experiment.settings
        self._snapshot = experiment.snapshot
        self._counters = experiment.counters
        self.clock = experiment.clock
        self._vocabulary = Vocabulary(experiment.levels)
        self._books = experiment.books
        self.paused = experiment.paused
        self._updated = time.time()
        self._verdict = Verdict([], 0.0, [])
        self._lock = threading.Lock()
        for_good = settings.sticky and settings.keep_log
        self._remembered = math.inf if for_good else settings.max_remembered
        self._fill(experiment.contents)

    @property
    def snapshot(self) -> Snapshot:
        """The newest."""
        return self._snapshot

    @property
    def counters(self) -> Counters:
        """How much has happened."""
        return self._counters

    @property
    def vocabulary(self) -> Vocabulary:
        """The levels of the open columns."""
        return self._vocabulary

    def _fill(self, contents: Contents) -> None:
        self._forgotten = list[Record]()
        self._packed = list[bytes]()
        """Full pages of forgotten decisions, pickled. So they take a third of the memory."""
        for record in contents.forgotten:
            self._forget(record)
        self._known: dict[NameLike, Record] = {
            record.id: record for record in (*contents.learnt, *contents.unlearnt)
        }
        self._shares_steps = len(set(map(by_step, self._known.values()))) < len(self._known)
        """Whether some have the same step, as decisions that several workers made may have."""
        self._learnt = collections.deque(record.id for record in contents.learnt)
        self._renamed: dict[Name, list[Name]] = {}
        """The ids that the first entries of an id in `_learnt` have now, which spares a search."""
        self._ready_renamed = False
        """Whether a decision that `ready` returned may have another id by now."""
        self._ready = {record.id: record.size for record in contents.unlearnt if record.closed}
        self._ready_rows = sum(self._ready.values())
        self._deadlines: list[tuple[float, int, bool, Name]] = []
        """With a window, a heap of the open decisions, and of some that have closed early.

        The flag keeps an id that is text from being compared with one that is a number.
        """
        self._watch([record for record in contents.unlearnt if not record.closed])
        self._learnt_past = list(contents.learnt_past)
        self._past = list(contents.unlearnt_past)
        self._digests = {past.id: past.digest for past in (*self._learnt_past, *self._past)}

    def _watch(self, records: list[Record]) -> None:
        if (window := self.settings.window) is not None:
            for record in records:
                assert record.time is not None
                entry = record.time + window, record.step, isinstance(record.id, str), record.id
                heapq.heappush(self._deadlines, entry)

    def find(self, ids: Sequence[NameLike]) -> list[Record | None]:
        """Return the decision that each id names, if there is one."""
        return list(map(self._known.get, ids))

    def count_kept(self) -> int:
        """Return how many decisions it holds, of any stage."""
        with self._lock:
            return len(self._known) + len(self._forgotten) + pages.SIZE * len(self._packed)

    def add_levels(self, additions: Additions) -> None:
        """Give new levels their codes, and raise `OutdatedError` if those are not the call's."""
        vocabulary = self._vocabulary
        with self._lock:
            free = vocabulary.has_free(additions)
            vocabulary.extend(vocabulary.unknown(additions), vocabulary.count)
        if not free:
            raise OutdatedError

    def add(
        self,
        records: list[Record],
        replaced: Sequence[tuple[Record, Name]] = (),
        entry: Books | None = None,
    ) -> None:
        """Open decisions, or raise `OutdatedError` if an id is taken."""
        if len(records) == 1 and not replaced and entry is None:  # as in a plain round
            with self._lock:
                if self._known.setdefault(records[0].id, records[0]) is not records[0]:
                    raise OutdatedError
                self._watch(records)
                self._counters.decisions += 1
                self._counters.pending += 1
            return
        new: dict[NameLike, Record] = {record.id: record for record in records}
        with self._lock:
            if replaced:
                self._rename(replaced, new.keys())
            elif not self._known.keys().isdisjoint(new):
                raise OutdatedError
            self._known |= new
            self._watch(records)
            self._counters.decisions += len(new)
            self._counters.pending += len(new)
            if entry is not None:
                self._books = self._books.joined(entry)

    def books(self) -> Books:
        """Return the books of all the decisions."""
        return self._books

    def _rename(self, replaced: Sequence[tuple[Record, Name]], wanted: Set[NameLike]) -> None:
        """Give decisions other ids, unless that leaves one of the `wanted` ids taken."""
        known = self._known
        gone = any(x.id not in known or known[x.id].step != x.step for x, _ in replaced)
        if gone or sum(id in known for id in wanted) > len(replaced):
            raise OutdatedError
        for found, id in replaced:
            record = known.pop(found.id)  # which may have closed since it was found
            known[id] = renamed = record._replace(id=id)
            if not record.closed:
                self._watch([renamed])
            elif record.id in self._ready:
                self._ready[id] = self._ready.pop(record.id)
                self._ready_renamed = True
            else:
                self._renamed.setdefault(record.id, []).append(id)

    def _present_id(self, entry: Name) -> Name:
        """Return the id that an entry of `_learnt` has now. Ask once for each, in their order."""
        if entry not in self._renamed:
            return entry
        id, *later = self._renamed.pop(entry)
        if later:
            self._renamed[entry] = later
        return id

    def _learnt_ids(self) -> collections.deque[Name]:
        if self._renamed:
            self._learnt = collections.deque(map(self._present_id, self._learnt))
        return self._learnt

    def answer(
        self, old: list[Record], new: list[Record], counted: Counters, *, timed: bool = False
    ) -> None:
        """Give decisions their rewards, or raise `OutdatedError` if any has changed."""
        known = self._known
        with self._lock:
            for record in old:
                if known.get(record.id) is not record:
                    raise OutdatedError
            for record in new:
                if record.closed and not known[record.id].closed:
                    self._close(record)
                known[record.id] = record
            self._counters.add(counted)

    def _close(self, record: Record) -> None:
        self._ready[record.id] = record.size
        self._ready_rows += record.size

    def _open(self, step: int, id: Name) -> Record | None:
        record = self._known.get(id)
        return record if record and record.step == step and not record.closed else None

    def count_ended(self, now: float) -> int:
        """Return how many decisions `close_ended` would close."""
        with self._lock:
            count = 0
            places = [0]
            while places:  # a walk down the heap visits only the entries that have ended
                place = places.pop()
                if place < len(self._deadlines) and self._deadlines[place][0] <= now:
                    _, step, _, id = self._deadlines[place]
                    count += self._open(step, id) is not None
                    places += (2 * place + 1, 2 * place + 2)
            return count

    def close_ended(self, now: float) -> int:
        """Close the decisions whose window has ended, and return their number."""
        with self._lock:
            before = self._counters.pending
            while self._deadlines and self._deadlines[0][0] <= now:
                _, step, _, id = heapq.heappop(self._deadlines)
                if record := self._open(step, id):
                    self._known[record.id] = record._replace(closed=True)
                    self._close(record)
                    self._counters.pending -= 1
            return before - self._counters.pending

    def add_past(self, past: PastRows) -> None:
        """Take past rows to be learnt, or raise `OutdatedError` if their id is taken."""
        with self._lock:
            if past.id is not None and past.id in self._digests:
                raise OutdatedError
            self._digests[past.id] = past.digest
            (self._past if past.data else self._learnt_past).append(past)

    def past_digest(self, id: Name) -> str | None:
        """Return the hash of the past rows that have this id, if there are any."""
        return self._digests.get(id)

    def ready(self, snapshot: Snapshot, fewest: int) -> tuple[list[Record], list[PastRows]]:
        """Return the closed decisions to learn, if they have `fewest` rows; and the past rows."""
        with self._lock:
            self._ready_renamed = False
            ids = self._ready if self._ready_rows >= fewest else ()
            if len(ids) == 1:  # as in a plain round
                (id,) = ids
                return [self._known[id]], self._past[:]
            return sorted(map(self._known.__getitem__, ids), key=by_step), self._past[:]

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
        known = self._known
        settings = self.settings
        with self._lock:
            if old is not self._snapshot or (records and self._ready_renamed):
                raise OutdatedError
            self._snapshot = new
            self._updated = time.time()
            for record in records:
                id = record.id
                self._ready_rows -= self._ready.pop(id)
                self._learnt.append(id)
                if not (settings.keep_log or settings.sticky or record.reward is None):
                    known[id] = record._replace(rows=b"")
            while len(self._learnt) > self._remembered:
                self._forget(known.pop(self._present_id(self._learnt.popleft())))
            for rows in past:
                del self._past[0]
                if settings.keep_log:
                    self._learnt_past.append(rows)
                elif rows.id is not None:  # so that the batch is still recognised
                    self._learnt_past.append(rows._replace(data=None))

    def _forget(self, record: Record) -> None:
        if self.settings.keep_log:
            self._forgotten.append(record)
            if len(self._forgotten) >= pages.SIZE:
                self._packed.append(pickle.dumps(pages.page_of(self._forgotten, Record._fields)))
                self._forgotten = []

    def _unlearnt(self) -> list[Record]:
        return [r for id, r in self._known.items() if not r.closed or id in self._ready]

    def unlearnt(self, snapshot: Snapshot) -> collections.Counter[tuple[int, bool]]:
        """Count the rows of decisions that `snapshot` has not learnt, by slot and `closed`."""
        with self._lock:
            if snapshot is not self._snapshot:
                raise OutdatedError
            records = self._unlearnt() if self._counters.pending or self._ready else []
        return collections.Counter((slot, r.closed) for r in records for slot in r.counted_slots())

    def ahead_of(self, snapshot: Snapshot) -> list[Record]:
        """Return the decisions that `snapshot` has not learnt, in order."""
        with self._lock:
            if self.settings.window is None:
                records = self._unlearnt() if self._counters.pending or self._ready else []
            else:
                known = self._known
                records = [  # as `_open` finds them, whose calls would double the time
                    record
                    for _, step, _, id in self._deadlines
                    if (record := known.get(id)) and record.step == step and not record.closed
                ]
                records += map(known.__getitem__, self._ready)
        return sorted(records, key=by_step)

    def latest(self, count: int) -> list[Record]:
        """Return the decisions that were learnt last."""
        with self._lock:
            ids = itertools.islice(reversed(self._learnt_ids()), count)
            return [self._known[id] for id in ids]

    def overview(self) -> Overview:
        """Return the experiment as it is."""
        with self._lock:
            snapshot = self._snapshot.serving
            counters = copy.copy(self._counters)
            closed = [self._known[id] for id in self._ready]
        counts = counts_by_arm(
            snapshot.setup.arms.slot_of,
            snapshot.totals.counts,
            PackedBatch.joined(snapshot.recent),
            [(record.counted_slots(), 1) for record in closed],
        )
        problems = [problem.message for problem in (*snapshot.problems, *snapshot.totals.lasting)]
        return Overview(
            name=DEFAULT_NAME,
            counts=counts,
            paused=self.paused,
            decisions=counters.decisions,
            pending=counters.pending,
            on_time=counters.on_time,
            late=counters.late,
            unlearnt=len(closed),
            now=self.clock.now,
            dated=bool(self.clock.dated),
            updated=self._updated,
            problems=problems + self._verdict.problems_at([self._updated]),
            window=self.settings.window,
            latest=self.latest,
        )

    def note_verdict(self, problems: list[str]) -> None:
        """Have the overview show these problems."""
        self._verdict = Verdict(problems, time.time(), [self._updated])

    def _all_forgotten(self) -> list[Record]:
        unpacked = map(pages.records_of, map(pickle.loads, self._packed))
        return [*itertools.chain.from_iterable(unpacked), *self._forgotten]

    def read_all(self, reader: pages.Reader) -> None:
        """Show a reader all the decisions of one moment. Only listing them takes the lock."""
        with self._lock:
            packed = self._packed[:]
            known: Iterable[Record] = self._known.values()
            if self._shares_steps:  # which is slower, but those come in the order of their learning
                known = [*map(self._known.__getitem__, self._learnt_ids()), *self._unlearnt()]
            forgotten = self._forgotten[:]
            # The garbage collector would go through a new list, and does not look into an array.
            remembered = np.fromiter(known, object, len(self._known))
        pages.read_each(map(pickle.loads, packed), reader)
        for records in (forgotten, cast(Sequence[Record], remembered)):
            pages.read_each(pages.pages_of(records, pages.OF_LOG), reader)

    def contents(self) -> tuple[Snapshot, Contents]:
        """Return the newest snapshot, and everything else as it stands to that."""
        with self._lock:
            return self._snapshot, self._contents()

    def _contents(self) -> Contents:
        return Contents(
            forgotten=self._all_forgotten(),
            learnt=[self._known[id] for id in self._learnt_ids()],
            unlearnt=self._unlearnt(),
            learnt_past=self._learnt_past[:],
            unlearnt_past=self._past[:],
        )

    def edit(self, plan: Callable[[Snapshot, Contents], Edit]) -> Edit:
        """Make the changes that `plan` finds for the `contents`, or raise `OutdatedError`."""
        old, planned = self.contents()
        edit = plan(old, planned)
        with self._lock:
            contents = self._contents()
            if old is not self._snapshot:
                raise OutdatedError
            # Beside a thread that learns, decisions may have been made or answered meanwhile.
            records = contents.decisions()
            before = planned.decisions()
            place_of = {_identity(record): place for place, record in enumerate(records)}
            withdrawn = {}
            for record in edit.withdrawn.values():
                place = place_of[_identity(record)]
                withdrawn[place] = record._replace(id=records[place].id)
            if any(records[place].reward != before[place].reward for place in edit.dropped):
                raise OutdatedError
            self._counters.pending -= sum(not records[place].closed for place in withdrawn)
            self._fill(edit._replace(withdrawn=withdrawn).applied_to(contents))
            self._snapshot = edit.snapshot
            self._updated = time.time()
        return edit


def _identity(record: Record) -> tuple[int, Name]:
    """Return what tells a decision from all others, even once a sticky one has been replaced."""
    return record.step, given_id(record)
