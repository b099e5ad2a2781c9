"""One experiment in one worker: its lanes of requests, and the rounds that nobody asks for."""

import asyncio
import contextlib
import math
import time

import ppl_bandits as pb
from ppl_bandits.service.http import clock
from ppl_bandits.service.http.batches import Batches, Question, Tick
from ppl_bandits.service.http.lanes import Lane
from ppl_bandits.service.http.metrics import Counts
from ppl_bandits.service.http.overview import overview
from ppl_bandits.service.http.refusals import Refusal, log, refusal_of

_TICK = 1.0  # seconds between the closings of windows
_CHECK_UP = 10.0  # and between looks at the health, unless those are slow
_SLOWEST_CHECK_UP = 60.0
_REMEMBERED = 60.0  # seconds for which a failure counts, and is not logged again


class Desk:
    """Serves an agent. Decisions, summaries and metrics each have a thread of their own."""

    def __init__(self, name: str, agent: "pb.Agent") -> None:
        self.name = name
        self._agent = agent
        self._clock = clock.Clock(agent)
        self._prepare()
        self.is_sticky = agent.options["sticky"]
        self.is_up = True
        """Whether the last tick reached the store, and found the agent's policy there."""
        self.waiting = 0
        """How many requests have been let in, and not answered yet."""
        self._failed_at = -math.inf
        self._logged_at = -math.inf
        batches = Batches(agent, self._clock, Counts(name, agent.arms), self._note_failure)
        self.calls = Lane[Question](batches.answer, "calls")
        self.summaries = Lane[str | None](self._summaries, "summaries")
        self.statuses = Lane[None](lambda asked: [agent.status] * len(asked), "statuses")
        self._rounds: list[asyncio.Task[None]] = []

    @property
    def is_serving(self) -> bool:
        """Whether no call has found it unavailable lately. A locked store can still be read."""
        return self.is_up and time.monotonic() > self._failed_at + _REMEMBERED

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

    def open(self) -> None:
        """Start the rounds, on the running event loop."""
        self._rounds = [asyncio.create_task(work) for work in (self._tick(), self._check_up())]

    async def _tick(self) -> None:
        """Close windows. A tick waits its turn, so it closes none on a reward that has arrived."""
        while True:
            await asyncio.sleep(_TICK)
            try:
                await self.calls.ask(Tick(clock.now()))
            except Refusal:
                self.is_up = False
                continue
            if not self.is_up:
                log.warning("%r is being served again.", self.name)
            self.is_up = True

    async def _check_up(self) -> None:
        """Read the health, which notes it in the store for `status` and the other workers."""
        took = 0.0
        while True:
            await asyncio.sleep(min(_CHECK_UP + 10 * took, _SLOWEST_CHECK_UP))
            began = time.monotonic()
            try:
                await asyncio.to_thread(lambda: self._agent.health)
            except Exception:
                log.exception("The health of %r could not be read.", self.name)
            took = time.monotonic() - began

    def _note_failure(self, error: Exception | None) -> None:
        """Take the error for which a call found the agent unavailable, or None after a success."""
        if error is None:
            self._failed_at = -math.inf
            return
        self._failed_at = time.monotonic()
        if self._failed_at > self._logged_at + _REMEMBERED:
            self._logged_at = self._failed_at
            log.error("%r: %s", self.name, error)

    def close(self) -> None:
        """Finish what is under way, learn what has arrived, and let go of the store."""
        for task in self._rounds:
            task.cancel()
        for lane in (self.calls, self.summaries, self.statuses):
            lane.close()
        try:
            self._agent.close()
        except Exception as error:  # the rewards are in the store, for the next worker to learn
            log.error("%r has not learnt its last rewards: %s", self.name, error)
