"""Gathers the requests that arrive together, and has a thread answer them at once."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from ppl_bandits.service.http.refusals import STORE_IS_DOWN, Refusal, refusal_of

_Q = TypeVar("_Q")
MOST_TOGETHER = 128
"""Up to this many, a prepared agent needs no new code."""
_TURNS_TO_ARRIVE = 3  # of the event loop, from a socket to a lane


class Lane(Generic[_Q]):
    """Has one batch under way at a time. No request waits for others that may never come.

    `answer` returns a result or a `Refusal` for each question. An error refuses them all.
    """

    def __init__(self, answer: Callable[[list[_Q]], Sequence[object]], name: str) -> None:
        self._answer = answer
        self._thread = ThreadPoolExecutor(1, name)
        self._waiting: list[tuple[_Q, asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None

    async def ask(self, question: _Q) -> Any:
        """Return the answer, or raise its `Refusal`."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((question, future))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        answer = await future
        if isinstance(answer, Refusal):  # which others may share, so it is not raised itself
            raise Refusal(answer.status, str(answer), answer.code)
        return answer

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while await self._gathered():
            batch = self._waiting[:MOST_TOGETHER]
            del self._waiting[:MOST_TOGETHER]
            questions = [question for question, _ in batch]
            try:
                answers = await loop.run_in_executor(self._thread, self._answer, questions)
            except Exception as error:
                answers = [refusal_of(error)] * len(batch)
            if STORE_IS_DOWN in answers:  # or else each batch would sit out its own timeout
                answers = [*answers, *[STORE_IS_DOWN] * len(self._waiting)]
                batch += self._waiting
                self._waiting = []
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():  # or else its caller has given up
                    future.set_result(answer)
        self._task = None

    async def _gathered(self) -> bool:
        """Let the loop send its answers and read what has arrived. Tell whether anything waits.

        Or else two half batches would take turns, and fight the loop for the interpreter.
        """
        count = -1
        while count < len(self._waiting) < MOST_TOGETHER:
            count = len(self._waiting)
            for _ in range(_TURNS_TO_ARRIVE):
                await asyncio.sleep(0)
        return bool(self._waiting)

    def close(self) -> None:
        """Wait for the batch that is under way."""
        self._thread.shutdown()
