"""What a process remembers of its proofs and programs, and the key that they are looked up by.

JAX knows a module by its class and fields. That is enough for a library's classes, but a user's
methods may read globals that have changed since. Such code has no key, and is never shared.
"""

import collections
import dataclasses
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax

from ppl_bandits.system.mappings import Gauge
from ppl_bandits.tracing.boundary import Signature

_T = TypeVar("_T")
LIBRARIES = frozenset("builtins equinox jax jaxlib numpy numpyro ppl_bandits".split())
_gauge = Gauge(0.75)


class Memory:
    """Holds the things that were asked for most recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return what is held under a key, or make it. Several threads may make things at once."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                found: _T = self._entries[key]
                return found
        make_room()
        made = make()
        with self._lock:
            first: _T = self._entries.setdefault(key, made)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return first

    def clear(self) -> None:
        """Forget everything."""
        with self._lock:
            self._entries.clear()


class Droppable(dict[Hashable, Any]):
    """Programs that one object keeps at hand. They go with all the others in `clear`."""

    def __init__(self) -> None:
        _droppable[id(self)] = self


_droppable: "weakref.WeakValueDictionary[int, Droppable]" = weakref.WeakValueDictionary()
_PROOFS = Memory(256)
PROGRAMS = Memory(2048)


def in_library(item: object) -> bool:
    """Tell whether a class or function was defined by us, or by a library that we build on."""
    return str(getattr(item, "__module__", "")).partition(".")[0] in LIBRARIES


def known_by_name(function: object) -> bool:
    """Tell whether a callable is a library's own, and so closes over nothing of a user's."""
    if not in_library(function):
        return False
    module = sys.modules.get(function.__module__)
    return getattr(module, getattr(function, "__name__", ""), None) is function


def unknown_code(item: object) -> Iterator[object]:
    """Yield the parts of a pytree, static fields included, that could run a user's code."""
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, tuple | list):
        for part in item:
            yield from unknown_code(part)
    elif not in_library(type(item)):
        yield item
    elif isinstance(item, eqx.Module):
        yield from unknown_code([getattr(item, f.name, None) for f in dataclasses.fields(item)])
    elif callable(item) and not known_by_name(item):
        yield item


def shared(make: Callable[[], _T], *inputs: object) -> _T:
    """Return `make()`, or what it gave for equal `inputs`, which are all that it depends on.

    Arrays count by their shapes and types alone.
    """
    if list(unknown_code(inputs)):
        return make()
    return _PROOFS.get(Signature.of(inputs), make)


def clear() -> None:
    """Forget everything, so that the next model to be read is proved and compiled anew."""
    _PROOFS.clear()
    PROGRAMS.clear()
    for reference in _droppable.valuerefs():
        if programs := reference():
            programs.clear()


def make_room(gauge: Gauge | None = None) -> None:
    """Drop compiled code if the process is running out of memory mappings.

    JAX's caches hold the user's own functions, so they go only if ours were not enough.
    """
    gauge = gauge or _gauge
    if not gauge.is_high():
        return
    clear()
    gc.collect()
    if gauge.is_high(now=True):
        jax.clear_caches()
        gc.collect()
    gauge.reset()
