"""One process's part in an experiment."""

import collections
import contextlib
import secrets
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ppl_bandits.agent.feedback.matching import answers
from ppl_bandits.agent.learning import starting_over as relearning
from ppl_bandits.agent.learning.next_snapshot import widened
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.clock import STRAY, Stamps
from ppl_bandits.agent.state.compiled.choosing import COUNTERS
from ppl_bandits.agent.state.packed_rows import as_numbers
from ppl_bandits.agent.state.records import Record, rows_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore, OutdatedError, StoreError
from ppl_bandits.checking.report import ModelWarning
from ppl_bandits.inputs.containers import listed
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import InferenceWarning, Problem
from ppl_bandits.system import forking

_R = TypeVar("_R")
_PATIENT_TRIES = 2
_DOUBT_LASTS = 1000  # decisions after one that was made at random for want of a value
_FEWEST_ANSWERS = 20
_LATEST_ANSWERS = 200
_ALIKE = 0.9
_MISFIT = "ModelWarning"
_LATE = (
    "Over a tenth of rewards arrived after their window had closed, so the default reward was "
    "learnt in their place. Lengthen the window."
)
_ONLY_SUCCESSES = (
    "Most decisions have had no reward, and nearly all the rewards that came are alike. If only "
    "conversions are reported, every rate is learnt far too high. Observe the zeros too, or set "
    "window= so that a decision without a reward counts as 0."
)


def unused_id() -> int:
    """Return a number from which to count ids that no other life of an agent has given out.

    It is random, and has at most 15 digits, so that a float or a spreadsheet keeps it.
    """
    return 10**12 + secrets.randbelow(10**15 - 2 * 10**12)


def _kept(argument: object) -> object:
    """Return an argument that can be read twice."""
    return listed("An iterator", argument) if isinstance(argument, Iterator) else argument


class Worker:
    """A store, its updater, and what this process has numbered and warned of.

    Unless it learns in the background, all three locks are one.
    """

    def __init__(self, settings: Settings, store: DecisionStore, next_id: int) -> None:
        self.settings = settings
        self.store = store
        self.next_id = next_id
        self.serving = self.reporting = self.learning = threading.RLock()
        if settings.learning == "background":
            self.reporting = threading.RLock()
            self.learning = threading.RLock()
        self.updater = Updater(store, settings, self.learning)
        self.warned: set[str] = set()
        self.doubts: dict[str, int] = {}
        """Problems of decisions, with the count of decisions at which each ends."""
        self.usual: tuple[Any, ...] = ()
        """The chooser's last packing of all the arms."""
        self.closed = False
        self._races = store.shared or settings.learning == "background"
        self._noticed: list[str] = []
        self._next_look = _FEWEST_ANSWERS

    def call(
        self, lock: str, work: Callable[..., _R], args: Sequence[object], named: dict[str, object]
    ) -> _R:
        """Do the work of a public method under a lock, again if another process got there first.

        Warnings come once it has taken effect.
        """
        if self._races:
            args = list(map(_kept, args))
            named = {name: _kept(x) for name, x in named.items()}
        with getattr(self, lock), jax.enable_x64(True):
            try:
                result = self._attempt(work, args, named, lock == "learning")
            except OutdatedError:
                result = self._again(work, args, named)
            self._report()
            return result

    def _attempt(
        self,
        work: Callable[..., _R],
        args: Sequence[object],
        named: dict[str, object],
        newest: bool,
    ) -> _R:
        if self.closed:
            raise ValueError("The agent has been closed. Create or load a new one.")
        if self.store.shared:
            self.store.refresh(quickly=self.settings.learning == "background" and not newest)
        if self.updater.behind:
            self.updater.prompt()
        return work(*args, **named)

    def _again(
        self, work: Callable[..., _R], args: Sequence[object], named: dict[str, object]
    ) -> _R:
        for _ in range(_PATIENT_TRIES):
            with contextlib.suppress(OutdatedError):
                return self._attempt(work, args, named, False)
        with self.learning:  # which keeps this process's own thread out of the race
            while True:
                with contextlib.suppress(OutdatedError):
                    return self._attempt(work, args, named, True)

    def counters(self, snapshot: Snapshot) -> bytes:
        """Return the numbers that fix the next random draws."""
        return COUNTERS.pack(self.settings.seed, self.store.counters.decisions, snapshot.updates)

    def revise(self, old: Snapshot, new: Snapshot) -> None:
        """Publish a snapshot with other arms, inputs or policy, if it is not `old` itself."""
        if new is old:
            return
        with self.learning:
            if old.program and old.program.layout.kinds != new.bound.layout.kinds:
                # This refuses a first fraction in a column whose long whole numbers it would round.
                kept = self.store.contents()[1]
                records = (*kept.forgotten, *kept.learnt, *kept.unlearnt)
                rows_of([record for record in records if record.rows], new.bound.layout)
                for past in kept.learnt_past + kept.unlearnt_past:
                    if past.data:
                        widened(new.bound, past)
            self.store.revise(old, new)
        # What others had learnt meanwhile is to be learnt again, and so are the open decisions.
        if self.store.shared or self.settings.delay:
            self.updater.remind()

    def find(self, ids: Sequence[object]) -> list[Record]:
        """Return the decisions that ids name, or raise."""
        named = [x for x in ids if isinstance(x, str | int | float | np.generic)]
        records: list[Any] = self.store.find(named)
        if len(named) < len(ids) or not all(records):
            known = {id(x) for x, record in zip(named, records, strict=True) if record}
            kept = f"among the last {self.settings.max_remembered:,} to be closed"
            raise ValueError(
                f"The id {next(x for x in ids if id(x) not in known)!r} is unknown. Pass "
                f"decision.id, of a decision that is pending or {kept}. One that was pruned, or "
                "made after the save that this agent was loaded from, is not known."
            )
        return records

    def pass_time(self, time: float, dated: bool, confirmed: bool = False) -> None:
        """Move the clock, and close the windows that have ended."""
        store = self.store
        settings = self.settings
        old = self.store.clock
        store.clock = clock = old.at(time, dated, None if confirmed else settings.span)
        ended = settings.window and clock.now is not None and store.close_ended(clock.now)
        if ended or settings.delay or settings.half_life:
            self.updater.prompt()
        if clock.leap is not None and clock.now == old.now:
            self._noticed.append(STRAY)

    def receive(
        self, records: list[Record], rewards: list[bytes], when: Stamps | None, add: bool
    ) -> None:
        """Take a reward for each decision, unless one of them is wrong."""
        store = self.store
        settings = self.settings
        clock = self.store.clock
        stamps: list[float | None] = [None] * len(records)
        if when is not None and when.each:
            stamps = list(when.times)
        elif when is not None and settings.window is not None:  # it may be a stray clock's
            stamps = [clock.at(when.times[0], when.dated, settings.span).now] * len(records)
        old, new, counted, doubts = answers(records, rewards, stamps, add, settings)
        if checked := [record for record in new if record.rows]:
            self.updater.check(checked)
        if new or counted.late:
            store.answer(old, new, counted)
        self._noticed += doubts
        if when is not None and when.times:  # an event in the past does not turn the clock back
            latest = max(when.times)
            self.pass_time(latest if clock.now is None else max(latest, clock.now), when.dated)
        if counted.pending or counted.amended or (new and settings.delay):
            self.updater.prompt()

    def switch(self, policy: Policy, drop_missing: bool) -> None:
        """Publish a snapshot that has learnt, under `policy`, the rows that the present one has."""
        now = self.updater.progress(self.store.snapshot)
        old, contents = self.store.contents()
        self.revise(
            old, relearning.switched(old, contents, now, self.settings, policy, drop_missing)
        )
        self.forget_warnings()

    def warn(self, messages: Iterable[str]) -> None:
        """Warn once in an agent's life for each cause."""
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                warnings.warn(message, InferenceWarning, stacklevel=5)

    def doubt(self, problems: Iterable[Problem]) -> None:
        """Note the problems of decisions that have just been made."""
        self.doubts |= {p.message: self.store.counters.decisions + _DOUBT_LASTS for p in problems}

    def _report(self) -> None:
        """Warn of whatever has newly gone wrong."""
        snapshot = self.store.snapshot.serving
        counters = self.store.counters
        if self.doubts or snapshot.problems or snapshot.totals.lasting or self._noticed:
            noticed = self._noticed
            self._noticed = []
            latest = (problem.message for problem in snapshot.problems)
            self.warn([*self.doubts, *latest, *snapshot.totals.lasting, *noticed])
        if counters.late >= 10 and 10 * counters.late > counters.late + counters.on_time:
            self.warn([_LATE])
        if counters.pending > counters.on_time >= self._next_look:
            self._next_look = counters.on_time * 5 // 4
            with contextlib.suppress(StoreError):  # the call has taken effect all the same
                self.warn([_ONLY_SUCCESSES] if self._hears_only_of_successes() else [])
        if snapshot.totals.misfit and _MISFIT not in self.warned:
            self.warned.add(_MISFIT)
            message = f"{snapshot.totals.misfit} See agent.check() for the figures."
            warnings.warn(message, ModelWarning, stacklevel=4)

    def forget_warnings(self) -> None:
        """Start afresh, for another policy."""
        self.warned = set()
        self.doubts = {}
        self.updater.failure = None

    def problems(self, snapshot: Snapshot) -> list[Problem]:
        """Return what the last update found, and the earlier doubts that still hold."""
        snapshot = snapshot.serving
        now = self.store.counters.decisions
        others = [*snapshot.totals.lasting, *(m for m, end in self.doubts.items() if now < end)]
        if self._hears_only_of_successes():
            others.append(_ONLY_SUCCESSES)
        if (failure := self.updater.failure) is not None:
            others.append(
                f"Learning has failed, so choices may come from an old posterior: {failure!r}. The "
                "rewards are kept. Call update() for the whole error."
            )
        latest = {problem.message for problem in snapshot.problems}
        return [*snapshot.problems, *(Problem(m) for m in others if m not in latest)]

    def _hears_only_of_successes(self) -> bool:
        """Tell whether the latest rewards skip most decisions, and nearly all have one value."""
        counters = self.store.counters
        if self.settings.window is not None or counters.pending <= counters.on_time:
            return False
        latest = [record for record in self.store.latest(_LATEST_ANSWERS) if record.reward]
        steps = [record.step for record in latest]
        if len(latest) < _FEWEST_ANSWERS:  # the rows that showed it may have been pruned
            return _ONLY_SUCCESSES in self.warned
        if max(steps) - min(steps) < 2 * len(latest):
            return False
        values = collections.Counter(
            x for record in latest for x in enumerate(as_numbers(record.reward or b"")) if x[1]
        )
        return max(values.values(), default=0) >= _ALIKE * len(latest)

    def abandon(self) -> None:
        """Stop the thread and let go of the store, for an agent that was dropped unclosed."""
        if not forking.is_forked():
            self.updater.stop()
            self.store.close()

    def close(self) -> None:
        """Stop the thread, learn what it has not, and let go of the store."""
        if self.closed:
            return
        self.closed = True
        self.updater.close()
        try:
            if self.settings.learning == "background":
                self.updater.raise_failure()
                self.updater.learn(self.settings.refit_every, fully=True)
        finally:
            self.store.close()
