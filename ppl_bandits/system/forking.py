"""Refuses to compute in a process that was forked after JAX had started, where it would hang."""

import contextlib
import os
import pathlib
from collections.abc import Callable

_PROCESS = pathlib.Path("/proc/self")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_XLA_THREAD = b"tf_"  # how the name of each one begins

_forks: list[None] = []
_calls: set[None] = set()


def watch(has_started: Callable[[], bool]) -> None:
    """Notice any fork after a call of the library, or after JAX `has_started` for any code.

    Call it on import. A fork before then is noticed only on Linux.
    """

    def note() -> None:
        if _calls or has_started():
            _forks.append(None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=note)
    if has_started() and _lost_its_threads():
        _forks.append(None)


def _lost_its_threads() -> bool:
    """Tell whether this process is a fork without XLA's threads, which stay with the parent."""
    try:
        # The flags are the seventh field after the program's name, which may hold spaces.
        flags = int((_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[6])
        threads = list((_PROCESS / "task").iterdir())
    except (OSError, IndexError, ValueError):
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC) and not any(map(_is_of_xla, threads))


def _is_of_xla(thread: pathlib.Path) -> bool:
    with contextlib.suppress(OSError):  # it may have ended since it was listed
        return (thread / "comm").read_bytes().startswith(_XLA_THREAD)
    return False


def is_forked() -> bool:
    """Tell whether an ancestor of this process had computed before it forked."""
    return bool(_forks)


def check() -> None:
    """Raise in such a process. Call it before JAX computes."""
    if _forks:
        raise RuntimeError(
            "This process was forked from one in which ppl_bandits or other JAX code had already "
            "computed, and JAX would hang here. Create each agent and each JAX array after the "
            "fork, and none before it: turn off the server's preloading, or use "
            "multiprocessing.get_context('spawn'). With store=, the workers then share one "
            "experiment."
        )
    _calls.add(None)  # an agent may hold a thread or a connection before it needs JAX
