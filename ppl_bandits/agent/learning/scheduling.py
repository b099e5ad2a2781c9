"""Decides when what has arrived is learnt: within the call, on a thread, or only if asked."""

import atexit
import threading
import time

import jax

from ppl_bandits.agent.errors import OutdatedError, StoreError, SwitchedError
from ppl_bandits.agent.learning.publishing import Publisher, Trial
from ppl_bandits.agent.store.base import DecisionStore

_POLL = 0.2  # seconds between a thread's looks at a store that others write to
# After each update, a thread rests for some times as long, within these seconds. So it gathers
# rewards, and leaves the callers most of the time.
_REST = 4
_SHORTEST_REST = 0.005
_LONGEST_REST = 0.1
_BACK_OFF = 1.0  # after a failure


class Updater:
    """Has a process's `publisher` learn, in the way that the agent's `learning` says."""

    def __init__(self, store: DecisionStore, lock: "threading.RLock") -> None:
        self.store = store
        self.settings = settings = store.settings
        self.publisher = Publisher(store, lock)
        self.publisher.rebuild_evidence()
        self._inline = settings.learning == "inline"
        self._background = settings.learning == "background"
        self.at_once = self._inline and settings.span is None and settings.refit_every == 1
        """Whether each reward is learnt in the call that brings it."""
        self.behind = False
        """Whether an inline update was cut short."""
        self.failure: Exception | None = None
        """What last kept it from learning, where no call could be told."""
        self._wanted = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ppl_bandits updater", daemon=True)
        if self._background:
            atexit.register(self.close)  # Python must not end under a thread that computes
            self._wanted.set()
            self._thread.start()

    def prompt(self, trial: Trial | None = None) -> None:
        """Have what has arrived learnt."""
        if self._inline:
            try:
                self.behind = False
                self.publisher.learn(self.settings.refit_every, trial=trial)
                self.failure = None
            except StoreError as error:  # what had arrived is stored, so the call has not failed
                self.postpone(error)
            except KeyboardInterrupt:
                self.behind = True
                raise
        elif self._background:
            self._wanted.set()

    def after_storing(self, trial: Trial | None = None) -> None:
        """Do the same for a call that has stored something, and so may no longer fail."""
        try:
            self.prompt(trial)
        except Exception as error:
            self.postpone(error)

    def postpone(self, failure: Exception) -> None:
        """Note why a call could not learn what it has stored.

        After trouble with the store, the next call tries again. After any other failure, the next
        reward does, so that choices go on meanwhile.
        """
        if not isinstance(failure, OutdatedError):
            self.failure = failure
        if isinstance(failure, StoreError | OutdatedError):
            self.remind()

    @property
    def is_stuck(self) -> bool:
        """Whether learning within calls has failed, and not for want of the store."""
        passing = isinstance(self.failure, StoreError | SwitchedError | None)
        return not (passing or self._background)

    def catch_up(self) -> None:
        """Learn what an earlier call could not, and what other workers hold to be learnt."""
        store = self.store
        if self.behind:
            if self.failure and self.settings.window and store.clock.now is not None:
                store.close_ended(store.clock.now)
            self.prompt()
        elif store.owes and not (self._background or self.is_stuck):
            try:
                self.publisher.follow()
            except (StoreError, SwitchedError):
                raise
            except Exception as error:
                self.failure = error

    def remind(self) -> None:
        """Have the next call, or the thread, look for something to learn."""
        self.behind = self._inline
        self._wanted.set()

    def settle(self) -> None:
        """Before a report, have an agent that learns inline allow for all that it has been told."""
        self.publisher.rebuild_evidence()
        if self._inline and self.settings.span is not None:
            self.publisher.learn(self.settings.refit_every, fully=True)

    def raise_failure(self) -> None:
        """Forget any failure, for `update` to try again. One on the thread is raised, once."""
        failure = self.failure
        self.failure = None
        if self._background and failure is not None and not isinstance(failure, StoreError):
            raise failure

    def _run(self) -> None:
        with jax.enable_x64(True):
            while not self._stopped.is_set():
                self._wanted.wait(_POLL if self.store.shared or self.failure else None)
                self._wanted.clear()
                began = time.monotonic()
                try:
                    with self.publisher.lock:
                        if not self._stopped.is_set():
                            self.publisher.refresh()
                            self.publisher.learn(self.settings.refit_every)
                    if isinstance(self.failure, StoreError | SwitchedError):
                        self.failure = None
                    rest = _REST * (time.monotonic() - began)
                    self._stopped.wait(min(max(rest, _SHORTEST_REST), _LONGEST_REST))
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
