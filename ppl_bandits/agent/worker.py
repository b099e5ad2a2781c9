"""One process's part in an experiment: its stages, and the locks and retries around each call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from ppl_bandits.agent.errors import OutdatedError, StoreError, SwitchedError
from ppl_bandits.agent.learning import revising
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.reports.health import HealthWatch
from ppl_bandits.agent.serving.chooser import Chooser
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.containers import listed
from ppl_bandits.policies.base import Policy
from ppl_bandits.system import forking
from ppl_bandits.tracing.precision import restore_precision, swap_float64

_R = TypeVar("_R")
_PATIENT_TRIES = 2
_MOST_TRIES = 200


def _kept(argument: object) -> object:
    """Return an argument that can be read twice."""
    return listed("An iterator", argument) if isinstance(argument, Iterator) else argument


class Worker:
    """The stages that work on one store. None of them knows of this class.

    Unless it learns in the background, calls of every kind take one lock.
    """

    def __init__(self, store: DecisionStore, doubts: Doubts) -> None:
        self.store = store
        self.doubts = doubts
        self._background = store.settings.learning == "background"
        serving = store.commits.lock if store.commits else threading.RLock()
        self.updater = Updater(store, threading.RLock() if self._background else serving)
        self.chooser = Chooser(self.updater, doubts)
        self.watch = HealthWatch(self.updater, doubts)
        self.learning = self.updater.publisher.lock
        self._locks: dict[str, AbstractContextManager[object]] = {
            "choosing": store.commits or serving,
            "observing": store.commits or serving,
            "steering": serving,
            "reporting": threading.RLock() if self._background else serving,
            "glancing": threading.RLock() if self._background else serving,
            "learning": self.learning,
        }
        self._may_repeat = store.shared or self._background
        self.closed = False

    def call(
        self, kind: str, work: Callable[..., _R], args: Sequence[object], named: dict[str, object]
    ) -> _R:
        """Do the work of a public method under a lock, again if another process got there first.

        Warnings come once it has taken effect.
        """
        ticket = None
        if self._may_repeat:
            args = list(map(_kept, args))
            named = {name: _kept(x) for name, x in named.items()}
            ticket = self.store.ticket()
        precision = swap_float64(True)
        try:
            with self._locks[kind]:
                unasked = False
                try:
                    unasked = self._begin(ticket, kind)
                    result = work(*args, **named)
                    repeat = False
                except (OutdatedError, SwitchedError):
                    repeat = True
                except ValueError:
                    # The call may be right all the same, as with an arm that another has added.
                    if not unasked:
                        raise
                    repeat = True
                if repeat:
                    result = self._again(functools.partial(work, *args, **named), ticket, kind)
                self.watch.warn_of_news()
                return result
        finally:
            restore_precision(precision)

    def check_open(self) -> None:
        """Raise once it has been closed."""
        if self.closed:
            raise ValueError("The agent has been closed. Create or load a new one.")

    def _begin(self, ticket: object, kind: str, *, again: bool = False) -> bool:
        """Get ready for a try, and tell whether it goes without news of other processes."""
        self.check_open()
        unasked = False
        if self.store.shared:
            quickly = self._background and kind != "learning"
            unasked = self.store.begin(ticket, kind, again=again, quickly=quickly)
        if self.store.shared or self.updater.behind:
            self.updater.catch_up()
        return unasked

    def _again(self, work: Callable[[], _R], ticket: object, kind: str) -> _R:
        for tries in range(_MOST_TRIES):
            # In the end, the lock keeps this process's own thread out of the race.
            patient = tries < _PATIENT_TRIES
            lock = contextlib.nullcontext() if patient else self.learning
            earlier, ticket = ticket, self.store.ticket()
            with lock, contextlib.suppress(OutdatedError):
                self._begin(
                    ticket if tries else earlier, kind if patient else "learning", again=True
                )
                return work()
        raise StoreError(
            f"Other workers got there first {_MOST_TRIES} times, so this call has stored nothing. "
            "Make it again. If that goes on, fewer of them should change the experiment at once."
        )

    def switch(self, policy: Policy, drop_missing: bool) -> None:
        """Give the experiment another policy, or follow a process that has given it this one."""

        def work() -> None:
            revising.switch(self.updater, policy, drop_missing)
            self.watch.forget()

        try:
            self.call("learning", work, (), {})
        except SwitchedError:
            with self.learning:
                self.store.rejoin(policy)
                self.watch.forget()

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
            if self._background:
                self.updater.raise_failure()
                self.updater.publisher.refresh()
                self.updater.publisher.learn(self.store.settings.refit_every, fully=True)
            # This only spares the next worker some updates, which it can make from the rewards.
            with self.learning, contextlib.suppress(OutdatedError, StoreError):
                self.store.checkpoint()
        finally:
            self.store.close()
