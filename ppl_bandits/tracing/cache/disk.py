"""The folder in which compiled code outlives its process.

An entry is a file, named by its key. Whatever goes wrong with one, it is a miss and never an error.
"""

import contextlib
import hashlib
import os
import pathlib
import re
import stat
import sys
import tempfile
import time
import zlib

import platformdirs

VARIABLE = "PPL_BANDITS_CACHE"
MAX_BYTES = 2**29
"""Past this size, the entries that were used longest ago are removed."""

_SUFFIX = ".program"
# The folder may be one that the user keeps other files in. Only names like these are ours.
_OURS = re.compile(r"[0-9a-f]{64}\.program(\.\w+\.partial)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SECONDS_BETWEEN_TRIMS = 60.0
# For each folder: when this process last measured it, and about how large it is.
_measured: dict[pathlib.Path, tuple[float, int]] = {}


def folder() -> pathlib.Path | None:
    """Return the folder, or None if the cache is off or has no safe place."""
    named = os.environ.get(VARIABLE, "").strip()
    if named.lower() == "off":
        return None
    try:
        default = platformdirs.user_cache_path("ppl_bandits", appauthor=False) / "compiled"
        path = pathlib.Path(named).expanduser() if named else default
        if not (named or path.is_absolute()):  # the user has no home
            return None
        _make_private(path)
        path = path.resolve()
        safe = _is_private(path.stat()) and all(_is_safe_parent(x.stat()) for x in path.parents)
    except (OSError, RuntimeError):
        return None
    return path if safe else None


def _make_private(path: pathlib.Path) -> None:
    """Create a folder and any missing parents, which `mkdir` would leave to the umask."""
    if not path.is_dir():
        if path.parent != path:
            _make_private(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Tell whether only this user can write to a file or a folder, whose code will be run."""
    if sys.platform == "win32":  # there a profile's folders are private, and modes mean nothing
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_safe_parent(status: os.stat_result) -> bool:
    """Tell whether a folder keeps strangers from swapping what is in it, as /tmp does."""
    open_to_all = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
    return sys.platform == "win32" or not open_to_all


def read(key: str) -> bytes | None:
    """Return what was written under a key, if it is still there and whole."""
    place = folder()
    if place is None:
        return None
    path = place / f"{key}{_SUFFIX}"
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            packed = file.read()
    except OSError:
        return None
    if checksum != _checksum(key, packed):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return zlib.decompress(packed)


def write(key: str, content: bytes) -> None:
    """Keep `content` under a key. Other processes see the entry whole or not at all."""
    place = folder()
    if place is None:
        return
    packed = zlib.compress(content, level=1)
    if len(packed) > MAX_BYTES // 8:  # it would push out too many others
        return
    name = f"{key}{_SUFFIX}"
    # Unlike a user's own file, an entry must be private whatever the umask, and needs no sync.
    with contextlib.suppress(OSError):
        descriptor, draft = tempfile.mkstemp(".partial", f"{name}.", place)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, packed) + packed)
            os.replace(draft, place / name)
        finally:
            pathlib.Path(draft).unlink(missing_ok=True)
        _stay_bounded(place, _CHECKSUM_BYTES + len(packed))


def _checksum(key: str, packed: bytes) -> bytes:
    """Cover the key too, so that an entry under another's name is a miss."""
    return hashlib.sha256(key.encode() + packed).digest()


def _stay_bounded(place: pathlib.Path, added: int) -> None:
    """Trim the folder if it may be too large. Listing it for every entry would be slow."""
    now = time.monotonic()
    when, size = _measured.get(place, (now, MAX_BYTES))
    if size + added > MAX_BYTES or now - when > _SECONDS_BETWEEN_TRIMS:
        _measured[place] = now, _trim(place)
    else:
        _measured[place] = when, size + added


def _trim(place: pathlib.Path) -> int:
    """Remove the oldest entries of a folder that is too large, and return its size."""
    entries = []
    for entry in os.scandir(place):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    if total > MAX_BYTES:
        for _, size, path in sorted(entries):
            if total <= 0.75 * MAX_BYTES:
                break
            pathlib.Path(path).unlink(missing_ok=True)
            total -= size
    return total
