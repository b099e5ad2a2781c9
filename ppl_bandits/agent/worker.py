"""One process's part in an experiment: its stages, and the locks and retries around each call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax

from ppl_bandits.agent.learning import revising
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.reports.health import HealthWatch
from ppl_bandits.agent.serving.chooser import Chooser
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.store.base import DecisionStore, OutdatedError, SwitchedError
from ppl_bandits.inputs.containers import listed
from ppl_bandits.policies.base import Policy
from ppl_bandits.system import forking

_R = TypeVar("_R")
_PATIENT_TRIES = 2


def _kept(argument: object) -> object:
    """Return an argument that can be read twice."""
    return listed("An iterator", argument) if isinstance(argument, Iterator) else argument


class Worker:
    """The stages that work on one store. None of them knows of this class.

    Unless it learns in the background, all three locks are one.
    """

    def __init__(self, store: DecisionStore, doubts: Doubts) -> None:
        self.store = store
        self.doubts = doubts
        self.updater = Updater(store)
        self.chooser = Chooser(self.updater, doubts)
        self.watch = HealthWatch(self.updater, doubts)
        self._background = store.settings.learning == "background"
        self.serving = self.reporting = self.learning = self.updater.publisher.lock
        if self._background:
            self.serving = threading.RLock()
            self.reporting = threading.RLock()
        self.closed = False

    def call(
        self, lock: str, work: Callable[..., _R], args: Sequence[object], named: dict[str, object]
    ) -> _R:
        """Do the work of a public method under a lock, again if another process got there first.

        Warnings come once it has taken effect.
        """
        if self.store.shared or self._background:
            args = list(map(_kept, args))
            named = {name: _kept(x) for name, x in named.items()}
        with getattr(self, lock), jax.enable_x64(True):
            try:
                self._catch_up(newest=lock == "learning")
                result = work(*args, **named)
            except OutdatedError:
                result = self._again(functools.partial(work, *args, **named))
            self.watch.warn_of_news()
            return result

    def _catch_up(self, *, newest: bool) -> None:
        if self.closed:
            raise ValueError("The agent has been closed. Create or load a new one.")
        if self.store.shared:
            self.store.refresh(quickly=self._background and not newest)
        if self.updater.behind:
            self.updater.prompt()

    def _again(self, work: Callable[[], _R]) -> _R:
        for _ in range(_PATIENT_TRIES):
            with contextlib.suppress(OutdatedError):
                self._catch_up(newest=False)
                return work()
        with self.learning:  # which keeps this process's own thread out of the race
            while True:
                with contextlib.suppress(OutdatedError):
                    self._catch_up(newest=True)
                    return work()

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
                self.updater.publisher.learn(self.store.settings.refit_every, fully=True)
        finally:
            self.store.close()
