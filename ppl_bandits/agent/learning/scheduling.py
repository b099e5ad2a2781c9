"""Learns what a store holds, and publishes the next snapshot: at once, on a thread, or if asked."""

import atexit
import math
import threading
import time
from collections.abc import Callable

import jax
import numpy as np

from ppl_bandits.agent.learning import next_snapshot as learning
from ppl_bandits.agent.learning import open_decisions as provisional
from ppl_bandits.agent.learning import starting_over as relearning
from ppl_bandits.agent.state.preparing import default_reward
from ppl_bandits.agent.state.records import PastRows, Record, batch_of, filled
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Snapshot
from ppl_bandits.agent.store.base import DecisionStore, OutdatedError, StoreError, SwitchedError
from ppl_bandits.policies.base import Task

_POLL = 0.2  # seconds between a thread's looks at a store that others write to
_REST = 0.005  # after each update, so that a thread gathers rewards and leaves the callers time
_BACK_OFF = 1.0  # after a failure
_RELEARNT_FOR_EACH = 1000  # rows, at most, for each reward that changes a closed decision
_FADES_AFTER, _FADES_FULLY = 0.01, 1e-4  # half-lives without an update


class Updater:
    """The only maker of snapshots in its process."""

    def __init__(self, store: DecisionStore, settings: Settings, lock: threading.RLock) -> None:
        self._store = store
        self._settings = settings
        self.lock = lock
        self._inline = settings.learning == "inline"
        self._background = settings.learning == "background"
        self._in_place = not (store.shared or self._background or settings.delay)
        self._timed = settings.span is not None
        self._tried: tuple[Snapshot, list[Record], Snapshot] | None = None
        self.behind = False
        """Whether an inline update was cut short."""
        self.failure: Exception | None = None
        """What last kept it from learning, where no call could be told."""
        self._expected: dict[object, tuple[Task, Callable[[Snapshot], object]]] = {}
        self._wanted = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ppl_bandits updater", daemon=True)
        if self._background:
            atexit.register(self.close)  # Python must not end under a thread that computes
            self._wanted.set()
            self._thread.start()

    def check(self, records: list[Record]) -> None:
        """Raise unless the policy can learn from the rewards of these decisions.

        An update checks its rows too. So where the same one is about to be made, it is made now.
        """
        snapshot = self._store.snapshot
        settings = self._settings
        program = snapshot.bound
        batch = batch_of(records, program.layout, None)
        at_once = self._inline and not self._timed and settings.refit_every == 1
        if at_once and program.quick and not program.kernels.large:
            new = snapshot.updated(batch, settings.seed, self._store.counters.decisions)
            if new is not None:
                self._tried = snapshot, records, new.with_recent(batch)
                return
        if self._timed:  # a part that has not come yet may be the default, or anything possible
            parts = batch.rewards
            usual = default_reward(program, settings)
            batch = batch._replace(rewards=filled(parts, usual) if usual else parts)
            if batch.rewards != parts:
                other = batch._replace(rewards=filled(parts, program.padding.rewards))
                excused = program.input_errors(batch).keys() - program.input_errors(other).keys()
                batch = batch.weighted(
                    np.isin(range(batch.size), [*excused], invert=True).astype(float)
                )
        learning.check_rewards(program, records, batch)

    def prompt(self) -> None:
        """Have what has arrived learnt, in the way that the agent's `learning` says."""
        if self._inline:
            try:
                self.behind = False
                self.learn(self._settings.refit_every)
                self.failure = None
            except StoreError as error:  # what had arrived is stored, so the call has not failed
                self.behind = True
                self.failure = error
            except KeyboardInterrupt:
                self.behind = True
                raise
        elif self._background:
            self._wanted.set()

    def remind(self) -> None:
        """Have the next call, or the thread, look for something to learn."""
        self.behind = self._inline
        self._wanted.set()

    def learn(self, fewest: int, fully: bool = False) -> None:
        """Learn all past rows, and the closed decisions if they have `fewest` rows.

        What follows the clock is brought up to date if it has changed enough, or else `fully`.
        """
        with self.lock:
            self._learn_closed(fewest)
            while self._timed and self._store.snapshot.program is not None:
                try:
                    self._follow_the_clock(fully)
                    return
                except OutdatedError:
                    self._store.refresh(ahead=self._rehearse)
                    if not fully:  # whoever got there first does the same
                        return

    def settle(self) -> None:
        """Before a report, have an agent that learns inline allow for all that it has been told."""
        if self._inline and self._timed:
            self.learn(self._settings.refit_every, fully=True)

    def _learn_closed(self, fewest: int) -> None:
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
                if store.shared:
                    names = {record.id for record in records} | {(rows.number,) for rows in past}
                    owed = names if owed is None else owed & names
                    if not owed:
                        return
                if records or past:
                    self._publish(old, self._learnt(old, records, past), records, past)
                return
            except OutdatedError:
                store.refresh(ahead=self._rehearse)

    def progress(self, snapshot: Snapshot) -> Progress:
        """Return how far the experiment has come.

        Time does not go back, unless a decision has been made at a far earlier one.
        """
        store = self._store
        ahead = snapshot.provisional
        if not self._timed:
            return store.progress(math.nan)
        now = store.now
        reached = ahead.progress.time if ahead else snapshot.time
        if now is not None and reached is not None and now < reached:
            made = max(snapshot.now, ahead.progress.decisions if ahead else 0)
            wrong = store.counters.decisions > made and now < reached - (self._settings.span or 0)
            now = now if wrong else reached
        return store.progress(next(x for x in (now, reached, math.nan) if x is not None))

    def _follow_the_clock(self, fully: bool) -> None:
        """Learn rewards that changed closed decisions, fade the rows, and weigh the open ones."""
        store = self._store
        settings = self._settings
        old = store.snapshot
        now = self.progress(store.snapshot)
        changes = now.amended - old.amended
        if changes > 0 and (fully or changes * _RELEARNT_FOR_EACH >= old.totals.counts.sum()):
            old, contents = store.contents()
            store.revise(old, relearning.amended(old, contents, now, settings))
            self._learn_closed(settings.refit_every)
        old = store.snapshot
        if settings.half_life is not None and not math.isnan(now.time):
            passed = math.inf if old.time is None else abs(now.time - old.time)
            if passed > settings.half_life * (_FADES_FULLY if fully else _FADES_AFTER):
                self._publish(old, self._learnt(old, [], []), [], [])
        old = store.snapshot
        if settings.delay is not None and provisional.is_stale(old, now, settings, fully):
            self._weigh_open(old, now)

    def _weigh_open(self, old: Snapshot, now: Progress) -> None:
        """Publish a new provisional state, even if others have learnt closed decisions meanwhile.

        It holds those decisions already. It takes long to make, and would lose every race.
        """
        store = self._store
        records = self._store.ahead_of(old)
        if (roomy := old.with_room(provisional.padded_size(records))) is not old:
            self._publish(old, roomy, [], [])
            old = store.snapshot
        ahead = provisional.of_open(old, records, now, self._settings)
        first = old
        while True:
            try:
                return self._publish(old, old._replace(provisional=ahead), [], [])
            except OutdatedError:
                store.refresh(ahead=self._rehearse)
                old = store.snapshot
                if old.program is not first.program or old.amended != first.amended:
                    raise

    def _learnt(self, old: Snapshot, records: list[Record], past: list[PastRows]) -> Snapshot:
        tried = self._tried
        self._tried = None
        if tried is not None and tried[0] is old and tried[1] == records and not past:
            return tried[2]
        now = self.progress(old)
        new = learning.learnt(old, records, past, now, self._settings, self._in_place)
        return new._replace(provisional=None) if past else new

    def _publish(
        self, old: Snapshot, new: Snapshot, records: list[Record], past: list[PastRows]
    ) -> None:
        try:
            new = new.refitted(self._settings.seed)
            new = learning.watched(new)
        except BaseException:
            if self._in_place:  # `old` may be used up, so the rows are kept and the refit stays due
                self._store.publish(old, new, records, past)
            raise
        if self._background and new.program is not old.program:
            self._rehearse(new)
        self._store.publish(old, new, records, past)

    def expect(self, kind: object, snapshot: Snapshot, call: Callable[[Snapshot], object]) -> None:
        """Note a compiled call that choosers make, for the thread to compile ahead of them."""
        self._expected[kind] = snapshot.bound.task, call

    def _rehearse(self, snapshot: Snapshot) -> None:
        """Make those calls on a snapshot whose history has outgrown its arrays."""
        for task, call in list(self._expected.values()):
            if task is snapshot.bound.task:
                call(snapshot)

    def raise_failure(self) -> None:
        """Raise what went wrong on the thread, once."""
        failure = self.failure
        self.failure = None
        if failure is not None and not isinstance(failure, StoreError):
            raise failure

    def _run(self) -> None:
        with jax.enable_x64(True):
            while not self._stopped.is_set():
                self._wanted.wait(_POLL if self._store.shared or self.failure else None)
                self._wanted.clear()
                try:
                    with self.lock:
                        if not self._stopped.is_set():
                            self._store.refresh(ahead=self._rehearse)
                            self.learn(self._settings.refit_every)
                    if isinstance(self.failure, StoreError | SwitchedError):
                        self.failure = None
                    time.sleep(_REST)
                except Exception as error:
                    self.failure = error
                    self._stopped.wait(_BACK_OFF)
        atexit.unregister(self.close)

    def stop(self) -> None:
        """Tell the thread to end after the update that it is making."""
        self._stopped.set()
        self._wanted.set()

    def close(self) -> None:
        """End the thread, and wait for it."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
