"""Keeps records that can be in no cycle out of the sight of Python's cycle collector.

The collector does that by itself for plain tuples, but not for named ones. So every hundred
thousand that stay alive set off a search of the whole heap, which JAX has made large.
"""

import collections
import ctypes
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

_T = TypeVar("_T", bound=tuple[Any, ...])
_untrack = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def untracked_tuples(kind: type[_T], rows: Iterable[tuple[object, ...]]) -> list[_T]:
    """Make a named tuple of each row. No field may lead back to its tuple, or both would leak."""
    made: list[_T] = list(map(tuple.__new__, itertools.repeat(kind), rows))
    addresses = map(id, made)  # which ctypes passes quicker than objects
    collections.deque(map(_untrack, addresses), maxlen=0)
    return made
