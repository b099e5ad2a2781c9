"""Watches the process's memory mappings, of which Linux allows 65,530 by default.

XLA maps each kernel of a compiled program on its own, so one fit takes hundreds of mappings, and
JAX's caches keep them. A compilation that finds none left ends in a segmentation fault.
"""

import contextlib
import math
import pathlib
import time

_SECONDS_APART = 3.0  # a count takes up to 30 ms


def in_use() -> int:
    """Return the number of mappings that the process holds, or 0 where it cannot be read."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


def allowed() -> float:
    """Return the most mappings that a process may hold."""
    with contextlib.suppress(OSError, ValueError):
        return int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
    return math.inf


class Gauge:
    """Tells when a `share` of the mappings that were free at its last `reset` has been taken."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._kept = 0
        self._looked = -math.inf

    def is_high(self, now: bool = False) -> bool:
        """Count the mappings, unless that was done a moment ago and is not asked for `now`."""
        if not now and time.monotonic() - self._looked < _SECONDS_APART:
            return False
        self._looked = time.monotonic()
        return in_use() - self._kept > self._share * (allowed() - self._kept)

    def reset(self) -> None:
        """Take the mappings now in use as ones that cannot be freed."""
        self._kept = in_use()
