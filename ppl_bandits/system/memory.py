"""How much memory this process could take before it is refused more, or killed."""

import contextlib
import math
import os
import pathlib
import re
from collections.abc import Iterator

_CONTROL_GROUPS = pathlib.Path("/sys/fs/cgroup")


def room() -> float:
    """Return the bytes that the process can still take, or infinity where that cannot be read.

    It is the least of what the machine has free, and what a container and `ulimit` leave.
    """
    held = _sizes("/proc/self/status").get("VmRSS", 0)
    left = [max(limit - held, 0) for limit in (*_limits_of_container(), *_limits_of_process())]
    return min([_free(), *left])


def gigabytes(size: float) -> str:
    """Write a number of bytes for a message."""
    return f"{size / 2**30:,.1f} GB"


def _free() -> float:
    sizes = _sizes("/proc/meminfo")
    if "MemAvailable" in sizes:
        return sizes["MemAvailable"] + sizes.get("SwapFree", 0)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows has no `sysconf`
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def _limits_of_container() -> Iterator[int]:
    """Yield the limit of each control group that holds the process, in either version of them."""
    groups = [pathlib.PurePosixPath()]
    for path in re.findall(r"^\d+:(?:memory)?:/(.*)$", _text("/proc/self/cgroup"), re.MULTILINE):
        own = pathlib.PurePosixPath(path)
        groups += [own, *own.parents]
    for group in groups:
        newer = _CONTROL_GROUPS / group / "memory.max"
        older = _CONTROL_GROUPS / "memory" / group / "memory.limit_in_bytes"
        yield from (int(limit) for limit in map(_text, (newer, older)) if limit.isdigit())


def _limits_of_process() -> Iterator[int]:
    limits = re.findall(r"Max (?:address space|data size)\s+(\d+)", _text("/proc/self/limits"))
    return map(int, limits)


def _sizes(path: str) -> dict[str, int]:
    """Read lines such as "VmRSS: 12 kB", in bytes."""
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", _text(path))}


def _text(path: str | pathlib.Path) -> str:
    with contextlib.suppress(OSError):
        return pathlib.Path(path).read_text().strip()
    return ""
