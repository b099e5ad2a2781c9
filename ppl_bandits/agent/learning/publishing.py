"""Learns what a store holds and publishes the next snapshot, again if another gets there first."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.learning import (
    next_snapshot,
    open_decisions,
    present,
    settling,
    starting_over,
)
from ppl_bandits.agent.learning.model_check import watched
from ppl_bandits.agent.state.records import PastRows, Record
from ppl_bandits.agent.state.snapshot import Progress, Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.policies.base import Task
from ppl_bandits.policies.learner import Learner

_RELEARNT_FOR_EACH = 1000  # rows, at most, for each reward that changes a closed decision
_FADES_AFTER = 0.01  # half-lives without an update
_FADES_FULLY = 1e-4  # the same before a report


class Trial(NamedTuple):
    """An update that was made to check some decisions' rewards, and need not be made again."""

    old: Snapshot
    records: list[Record]
    new: Snapshot


def _forgets(snapshot: Snapshot) -> bool:
    policy = snapshot.bound.policy
    return isinstance(policy, Learner) and policy.forgets


class Publisher:
    """Makes a process's updates, one at a time, under a `lock`."""

    def __init__(self, store: DecisionStore, lock: "threading.RLock") -> None:
        self._store = store
        self._settings = settings = store.settings
        self.lock = lock
        self._background = settings.learning == "background"
        self._in_place = not (store.shared or self._background or settings.delay)
        self._timed = settings.span is not None
        self.told_the_present = False
        """Whether a decision or `update` has given this process a time that is yet to count."""
        self._expected: dict[Hashable, tuple[Task, Callable[[Snapshot], object]]] = {}

    def learn(self, fewest: int, *, fully: bool = False, trial: Trial | None = None) -> None:
        """Learn all past rows, and the closed decisions if they have `fewest` rows.

        What follows the clock is brought up to date if it has changed enough, or else `fully`.
        """
        with self.lock:
            if self._settings.half_life is not None:
                old = self._store.snapshot
                self._follow_a_jump(old, self.progress(old).time)
            self._learn_closed(fewest, trial)
            while self._timed and self._store.snapshot.program is not None:
                try:
                    self._follow_the_clock(fully)
                    self.told_the_present = False
                    return
                except OutdatedError:
                    self.refresh()
                    if not fully:  # whoever got there first does the same
                        return

    def follow(self) -> None:
        """Learn the rewards that other workers have learnt for themselves alone."""
        with self.lock:
            self._learn_closed(self._settings.refit_every)

    def _learn_closed(self, fewest: int, trial: Trial | None = None) -> None:
        """If another process publishes first, this goes on until some process has learnt them."""
        store = self._store
        owed = None
        while True:
            try:
                old = store.snapshot
                if old.due:
                    self._publish(old, old, [], [])
                    old = store.snapshot
                records, past = store.ready(old, fewest)
                if self._settings.half_life is not None and store.clock.leap is not None:
                    records = self._not_in_doubt(records, self._settings.half_life)
                if store.shared:
                    names = {record.id for record in records} | {(rows.number,) for rows in past}
                    owed = names if owed is None else owed & names
                    if not owed:
                        return
                if trial and trial.old is old and trial.records == records and not past:
                    self._publish(old, trial.new, records, past)
                elif records or past:
                    self._publish(old, self._learnt(old, records, past), records, past)
                    if past and self._rests_on_a_stray_row(old, past):
                        self._refade(math.nan if store.now is None else store.now, told=False)
                return
            except OutdatedError:
                self.refresh()

    def _not_in_doubt(self, records: list[Record], half_life: float) -> list[Record]:
        """Leave out decisions at a time that is not confirmed yet, since their weight needs it."""
        limit = (self._store.now or 0) + half_life
        return [record for record in records if record.time is None or record.time <= limit]

    def _follow_a_jump(self, old: Snapshot, now: float) -> bool:
        """Weigh the rows anew if time has gone back, or has caught up with rows that were ahead.

        Tell whether `old` has been replaced.
        """
        half_life = self._settings.half_life
        if half_life is None or old.time is None:
            return False
        ahead = old.time + half_life
        if now < old.time - half_life or (now > ahead and old.latest_learnt() > ahead):
            self._refade(now, told=True)
        return self._store.snapshot is not old

    def _rests_on_a_stray_row(self, old: Snapshot, past: list[PastRows]) -> bool:
        """Tell whether rows are far earlier than a present that only about one row vouches for."""
        half_life = self._settings.half_life
        if half_life is None or old.time is None:
            return False
        times, counts = present.dated_rows(past)
        now = self._store.now
        earlier = old.time - half_life
        behind = (now is None or now < earlier) and bool((times < earlier).all())
        return behind and old.held <= 2 * counts.max(initial=1)

    def _refade(self, time: float, *, told: bool) -> None:
        """Learn all the rows again as of a time, if they are still there.

        If a caller has just `told` it, they go on fading from there, even those that are later.
        """
        store = self._store
        while store.keeps_all():
            try:
                now = store.progress(time)  # first, so the contents hold all that it counts
                old, contents = store.contents()
                new = starting_over.refaded(old, contents, now, self._settings)
                if new is not old:
                    store.revise(old, new._replace(time=time) if told else new)
                return
            except OutdatedError:
                self.refresh()

    def rebuild_evidence(self) -> None:
        """Give the experiment its evidence, if an earlier release wrote its totals."""
        store = self._store
        while store.snapshot.totals.evidence is None:
            with self.lock:
                try:
                    old, contents = store.contents()
                    store.revise(old, starting_over.with_evidence(old, contents, self._settings))
                except OutdatedError:
                    self.refresh()

    def progress(self, snapshot: Snapshot) -> Progress:
        """Return how far the experiment has come.

        Time does not go back, unless a decision or `update` has given a far earlier one.
        """
        store = self._store
        ahead = snapshot.provisional
        if not self._timed:
            return store.progress(math.nan)
        now = store.now
        reached = ahead.progress.time if ahead else snapshot.time
        if now is None:
            return store.progress(math.nan if reached is None else reached)
        if reached is not None and now < reached:
            made = max(snapshot.now, ahead.progress.decisions if ahead else 0)
            far_earlier = now < reached - (self._settings.half_life or self._settings.span or 0)
            if not (far_earlier and (self.told_the_present or store.counters.decisions > made)):
                now = reached
        return store.progress(now)

    def _follow_the_clock(self, fully: bool) -> None:
        """Learn rewards that changed closed decisions, fade the rows, and weigh the open ones."""
        store = self._store
        settings = self._settings
        old = store.snapshot
        now = self.progress(store.snapshot)
        changes = now.amended - old.amended
        if changes > 0 and (fully or changes * _RELEARNT_FOR_EACH >= old.totals.counts.sum()):
            old, contents = store.contents()
            store.revise(old, starting_over.amended(old, contents, now, settings))
            self._learn_closed(settings.refit_every)
        old = store.snapshot
        if settings.half_life is not None and not math.isnan(now.time):
            passed = math.inf if old.time is None else abs(now.time - old.time)
            if passed > settings.half_life * (_FADES_FULLY if fully else _FADES_AFTER):
                self._publish(old, self._learnt(old, [], []), [], [])
        old = store.snapshot
        if settings.delay is not None and open_decisions.is_stale(old, now, settings, fully):
            self._weigh_open(old, now)

    def _weigh_open(self, old: Snapshot, now: Progress) -> None:
        """Publish a new provisional state, even if others have learnt closed decisions meanwhile.

        It holds those decisions already. It takes long to make, and would lose every race.
        """
        store = self._store
        rows = open_decisions.rows_ahead_of(old, store)
        if (roomy := old.with_room(open_decisions.rows_needed(rows))) is not old:
            self._publish(old, roomy, [], [])
            old = store.snapshot
        ahead = open_decisions.of_open(old, rows, now, self._settings)
        first = old
        while True:
            try:
                return self._publish(old, old._replace(provisional=ahead), [], [])
            except OutdatedError:
                self.refresh()
                old = store.snapshot
                if old.program is not first.program or old.amended != first.amended:
                    raise

    def _learnt(self, old: Snapshot, records: list[Record], past: list[PastRows]) -> Snapshot:
        now = self.progress(old)
        # Another thread or process may have moved the clock since `learn` began.
        if not self._in_place and self._follow_a_jump(old, now.time):
            raise OutdatedError
        settings = self._settings
        for_good = bool(past and settings.half_life and not self._store.keeps_all())
        new = next_snapshot.learnt(
            old, records, past, now, settings, in_place=self._in_place, for_good=for_good
        )
        if not past:
            return new
        self.told_the_present = False  # they may be later than the clock
        return new._replace(provisional=None)

    def _publish(
        self, old: Snapshot, new: Snapshot, records: list[Record], past: list[PastRows]
    ) -> None:
        quick = bool(records) and new.bound.quick and not new.due
        try:
            new = new.refitted(self._settings.seed)
            if new.bound.budget is not None:
                new = settling.with_surprises(new, records, self._settings)
            # Rows that fade have to be scored while the posterior still holds them.
            if not (quick and self._store.can_skip_checks and not _forgets(new)):
                new = watched(new)
        except BaseException:
            if self._in_place:  # `old` may be used up, so the rows are kept and the refit stays due
                self._store.publish(old, new, records, past)
            raise
        if self._background and new.program is not old.program:
            self._rehearse(new)
        self._store.publish(old, new, records, past, quick=quick)

    def refresh(self) -> None:
        """Take the newest snapshot, once the calls that choosers make are compiled for it."""
        self._store.refresh(ahead=self._rehearse)

    def expect(self, kind: Hashable, task: Task, call: Callable[[Snapshot], object]) -> None:
        """Note a compiled call that choosers make, for the thread to compile ahead of them."""
        self._expected[kind] = task, call

    def _rehearse(self, snapshot: Snapshot) -> None:
        """Make those calls on a snapshot whose history has outgrown its arrays."""
        for task, call in list(self._expected.values()):
            if task is snapshot.bound.task:
                call(snapshot)
