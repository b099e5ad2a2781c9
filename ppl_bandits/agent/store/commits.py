"""Lets calls from several threads share one commit."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_W = TypeVar("_W")
_MOST_TOGETHER = 64


@dataclasses.dataclass
class _Batch(Generic[_W]):
    writes: list[_W] = dataclasses.field(default_factory=list)
    done: bool = False
    error: Exception | None = None


class SharedCommits(Generic[_W]):
    """Calls work one at a time under the `lock`. One that writes lets the next in, if any waits.

    The last of them sends all the writes. So a lone call never waits, and no call returns before
    its write is committed.
    """

    def __init__(self, send: Callable[[list[_W]], None]) -> None:
        self.lock = threading.RLock()
        self._send = send
        self._changed = threading.Condition(self.lock)
        self._arriving: list[None] = []  # which threads can change at once, unlike a number
        self._batch = _Batch[_W]()

    def __enter__(self) -> None:
        self._arriving.append(None)
        try:
            self.lock.acquire()
        finally:
            self._arriving.pop()

    def __exit__(self, *_: object) -> None:
        if self._batch.writes:  # they may have waited for this call, which has not joined them
            self._changed.notify()
        self.lock.release()

    def commit(self, write: _W) -> None:
        """Return once a write has been sent, or raise what sending it has raised."""
        batch = self._batch
        batch.writes.append(write)
        while self._arriving and not batch.done and len(batch.writes) < _MOST_TOGETHER:
            self._changed.wait(0.1)  # a thread that is interrupted on its way in tells nobody
        if not batch.done:
            self._batch = _Batch()
            batch.error = InterruptedError("The thread that was storing this call was interrupted.")
            try:
                self._send(batch.writes)
            except Exception as error:
                batch.error = error
                raise
            else:
                batch.error = None
            finally:
                batch.done = True
                self._changed.notify_all()
        elif batch.error is not None:
            raise batch.error
