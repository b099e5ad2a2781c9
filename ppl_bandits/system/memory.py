"""How much memory this process could take before it is refused more, or killed."""

import contextlib
import math
import os
import pathlib
import re
from collections.abc import Iterator

_CONTROL_GROUPS = pathlib.Path("/sys/fs/cgroup")


def room() -> float:
    """Return the bytes that the process may hold in all, or infinity where that cannot be read.

    It is the least of the machine's memory, a container's limit, and what `ulimit` leaves. What
    other processes hold is left out, so that a request gets the same answer every time.
    """
    return min([*_of_machine(), *_of_container(), *_of_process()], default=math.inf)


def gigabytes(size: float) -> str:
    """Write a number of bytes for a message."""
    return f"{size / 2**30:,.1f} GB"


def _of_machine() -> Iterator[int]:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows has no `sysconf`
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _of_container() -> Iterator[int]:
    """Yield the limit of each control group that holds the process, in either version of them."""
    groups = [pathlib.PurePosixPath()]
    for path in re.findall(r"^\d+:(?:memory)?:/(.*)$", _text("/proc/self/cgroup"), re.MULTILINE):
        own = pathlib.PurePosixPath(path)
        groups += [own, *own.parents]
    for group in groups:
        newer = _CONTROL_GROUPS / group / "memory.max"
        older = _CONTROL_GROUPS / "memory" / group / "memory.limit_in_bytes"
        yield from (int(limit) for limit in map(_text, (newer, older)) if limit.isdigit())


def _of_process() -> Iterator[int]:
    """Yield each limit on mappings, less what is mapped and not in use."""
    limits = _text("/proc/self/limits")
    status = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", _text("/proc/self/status")))
    for name, mapped in (("address space", "VmSize"), ("data size", "VmData")):
        if limit := re.search(rf"Max {name}\s+(\d+)", limits):
            idle = int(status.get(mapped, 0)) - int(status.get("VmRSS", 0))
            yield int(limit[1]) - 1024 * max(idle, 0)


def _text(path: str | pathlib.Path) -> str:
    with contextlib.suppress(OSError):
        return pathlib.Path(path).read_text().strip()
    return ""
