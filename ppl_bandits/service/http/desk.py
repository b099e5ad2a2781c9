"""One experiment in one worker: its lanes of requests, and the rounds that nobody asks for."""

import contextlib
import threading
import time
from collections.abc import Callable

import ppl_bandits as pb
from ppl_bandits.service.http import clock
from ppl_bandits.service.http.batches import Batches, Question
from ppl_bandits.service.http.lanes import Lane
from ppl_bandits.service.http.metrics import Counts
from ppl_bandits.service.http.overview import overview
from ppl_bandits.service.http.refusals import log, refusal_of

_TICK = 1.0  # seconds between the closings of windows
_CHECK_UP = 10.0  # and between looks at the health, unless those are slow
_SLOWEST_CHECK_UP = 60.0
_QUIET_FOR = 60.0  # before the log repeats a failure


class Desk:
    """Serves an agent. Decisions, summaries and metrics each have a thread of their own."""

    def __init__(self, name: str, agent: "pb.Agent") -> None:
        self.name = name
        self._agent = agent
        self._clock = clock.Clock(agent)
        self._prepare()
        self.is_sticky = agent.options["sticky"]
        self.is_up = True
        """Whether the last look found the agent and its store able to serve."""
        self.waiting = 0
        """How many requests have been let in, and not answered yet."""
        self._logged_at = -_QUIET_FOR
        batches = Batches(agent, self._clock, Counts(name, agent.arms), self._note_failure)
        self.calls = Lane[Question](batches.answer, "calls")
        self.summaries = Lane[str | None](self._summaries, "summaries")
        self.statuses = Lane[None](lambda asked: [agent.status] * len(asked), "statuses")
        self._stopped = threading.Event()
        self._rounds = [
            threading.Thread(target=self._repeat, args=(work,), daemon=True)
            for work in (self._tick, self._check_up)
        ]
        for thread in self._rounds:
            thread.start()

    def _prepare(self) -> None:
        agent = self._agent
        # With "off", the user has another process that learns.
        learning = "off" if agent.options["learning"] == "off" else "background"
        if not agent.prepare(learning=learning):
            log.warning(
                "The first request for %r will fix its inputs, and wait while it compiles. To "
                "avoid that, call agent.prepare(context) in agents().",
                self.name,
            )
        if agent.options["store"] is None:
            log.warning("%r has no store=, so all that it learns ends with the process.", self.name)
        agent.update(self._clock.told(clock.now()), wait=False)  # however long it has been down
        with contextlib.suppress(ValueError):
            overview(agent, None)  # which compiles too

    def _summaries(self, baselines: list[str | None]) -> list[object]:
        found: dict[str | None, object] = {}
        for baseline in dict.fromkeys(baselines):
            try:
                found[baseline] = overview(self._agent, baseline)
            except ValueError as error:
                found[baseline] = refusal_of(error)
        return [found[baseline] for baseline in baselines]

    def _repeat(self, work: Callable[[], float]) -> None:
        """Do some work, and again after the seconds that it returns, until the desk closes."""
        pause = _TICK
        while not self._stopped.wait(pause):
            try:
                pause = work()
            except Exception as error:
                self.is_up = False
                self._note_failure(error)

    def _tick(self) -> float:
        self._agent.update(self._clock.told(clock.now()), wait=False)
        if not self.is_up:
            log.warning("%r is being served again.", self.name)
        self.is_up = True
        return _TICK

    def _check_up(self) -> float:
        """Read the health, which notes it in the store for `status` and the other workers."""
        began = time.monotonic()
        _ = self._agent.health
        return min(_CHECK_UP + 10 * (time.monotonic() - began), _SLOWEST_CHECK_UP)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, pb.StoreError):
            self.is_up = False
        if time.monotonic() > self._logged_at + _QUIET_FOR:
            self._logged_at = time.monotonic()
            is_expected = isinstance(error, pb.StoreError | pb.UnavailableError)
            log.error("%r: %s", self.name, error, exc_info=None if is_expected else error)

    def close(self) -> None:
        """Finish what is under way, learn what has arrived, and let go of the store."""
        self._stopped.set()
        for lane in (self.calls, self.summaries, self.statuses):
            lane.close()
        for thread in self._rounds:
            thread.join()
        try:
            self._agent.close()
        except Exception as error:  # the rewards are in the store, for the next worker to learn
            log.error("%r has not learnt its last rewards: %s", self.name, error)
