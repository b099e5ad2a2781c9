"""Progress bars, which appear only on long work."""

import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, Self

from tqdm import std, tqdm

from ppl_bandits.system.arguments import check_choice

_QUIET_SECONDS = 3.0  # work shorter than this shows no progress bar
_TICK_SECONDS = 0.5
_EVEN = "{l_bar}{bar}| {elapsed}<{remaining}"
_UNEVEN = "{desc} |{bar}| {n} of {total} stages done, {elapsed}"


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own lock spans processes, and making it settles multiprocessing's start method.
    _lock = std.TqdmDefaultWriteLock.th_lock  # type: ignore[attr-defined]
    monitor_interval = 0
    _first_count = 0.0
    _first_time = 0.0

    def update(self, n: float | None = 1) -> bool | None:
        if n and not self._first_count:
            self._first_count = n
            self._first_time = time.perf_counter()
        return super().update(n or 0)

    @property
    def format_dict(self) -> Any:
        """Judge the time left by the pace since the first step, which had to compile."""
        fields = super().format_dict
        if self._first_count and self.n > self._first_count:
            fields["rate"] = (self.n - self._first_count) / (time.perf_counter() - self._first_time)
        return fields


def bar(
    title: str | None,
    total: int,
    shown: bool,
    items: Iterable[object] | None = None,
    even: bool = True,
) -> Any:
    """Return a tqdm bar. If its steps take an `even` time, it shows how much is left."""
    on_a_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _Bar(
        items,
        desc=title,
        total=total,
        leave=False,
        disable=not shown,
        delay=_QUIET_SECONDS,
        mininterval=0.1 if on_a_terminal else 2.0,  # a log keeps every redraw
        miniters=0,
        smoothing=0,
        bar_format=_EVEN if even else _UNEVEN,
    )


class Progress:
    """A bar over named steps, starting with "reading", whose clock runs during each.

    A step may be one compiled call. A callback from within it would keep it out of JAX's
    persistent cache, so a thread redraws the bar instead.
    """

    def __init__(self, title: str, steps: int, shown: bool, even: bool = False) -> None:
        check_choice("progress", shown, (False, True))
        self._title = title
        self._bar = bar(f"{title}: reading", steps, shown, even=even)
        self._drawing = threading.Lock()
        self._over = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True) if shown else None

    def __enter__(self) -> Self:
        if self._clock:
            self._clock.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        if self._clock:
            self._clock.join()
        self._bar.close()

    def begin(self, step: str, done: int = 1) -> None:
        """Name the step that starts now, after so many more are `done`."""
        with self._drawing:
            self._bar.set_description_str(f"{self._title}: {step}", refresh=False)
            self._bar.update(done)

    def _tick(self) -> None:
        while not self._over.wait(_TICK_SECONDS):
            with self._drawing:
                self._bar.update(0)
