"""Writes a file whole or not at all."""

import contextlib
import glob
import io
import os
import sys
import uuid
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[io.BufferedRandom]:
    """Yield a file to write, which takes the place of `path` if the block raises no error.

    Drafts of the same path that a killed process left behind are removed.
    """
    target = os.path.realpath(path)
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(f"The folder of {os.fspath(path)!r} does not exist. Create it.")
    for left in glob.glob(f"{glob.escape(target)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), _claimed(left):
            os.remove(left)
    while True:
        draft = f"{target}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with open(draft, "x+b") as file, _held(draft):
                if not os.path.exists(draft):  # another save removed it before it was held
                    continue
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(draft, os.stat(target).st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                os.replace(draft, target)
                return
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)


@contextlib.contextmanager
def _claimed(draft: str, wait: bool = False) -> Iterator[None]:
    """Lock a draft, or raise `OSError` if its writer lives. A lock ends with its process."""
    if sys.platform == "win32":  # there an open file cannot be removed
        yield
        return
    with open(draft, "r+b") as file:
        mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
        fcntl.flock(file, mode)
        yield


@contextlib.contextmanager
def _held(draft: str) -> Iterator[None]:
    """Lock one's own draft. On a file system without locks, nobody can claim it either."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_claimed(draft, wait=True))
        yield
