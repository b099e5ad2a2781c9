"""Writes a file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield a path to write, which takes the place of `path` if the block raises no error."""
    target = os.path.realpath(path)
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(f"The folder of {os.fspath(path)!r} does not exist. Create it.")
    draft = f"{target}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(draft, os.stat(target).st_mode)
            yield draft
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
