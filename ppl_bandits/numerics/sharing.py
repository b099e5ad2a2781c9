"""The one cache of what is proved and compiled, and the one key that it is looked up by.

JAX knows a module by its class and fields. That is enough for a library's classes, but a user's
methods may read globals that have changed since. Such code has no key, and is never shared.
"""

import collections
import dataclasses
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from ppl_bandits.system.mappings import Gauge

_T = TypeVar("_T")
LIBRARIES = frozenset("builtins equinox jax jaxlib numpy numpyro ppl_bandits".split())
_ARRAYS = (np.ndarray, jax.Array, jax.ShapeDtypeStruct)
_CAPACITY = 256
_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()
_gauge = Gauge(0.75)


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


def _key(tree: object) -> Hashable | None:
    """Return all of a pytree but the contents of its arrays, or None if that may not be all."""
    if list(unknown_code(tree)):
        return None
    leaves, structure = jax.tree.flatten(tree)
    parts: list[object] = [
        (x.shape, x.dtype) if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves
    ]
    return structure, tuple(parts)


def shared(make: Callable[[], _T], *inputs: object) -> _T:
    """Return `make()`, or what it gave for equal `inputs`, which are all that it depends on.

    Arrays count by their shapes and types alone. Several threads may make things at once.
    """
    make_room(_gauge)
    key = _key(inputs)
    if key is None:
        return make()
    with _lock:
        found = _entries.get(key)
    made = make() if found is None else found
    with _lock:
        entry: _T = _entries.setdefault(key, made)
        _entries.move_to_end(key)
        if len(_entries) > _CAPACITY:
            _entries.popitem(last=False)
    return entry


def compiled(function: Callable[..., _T], code: object) -> Callable[..., _T]:
    """Compile `function`, which is to run the methods of the modules in `code`."""
    return shared(lambda: eqx.filter_jit(functools.partial(function)), compiled, function, code)


def clear() -> None:
    """Forget everything, so that the next model to be read is proved and compiled anew."""
    with _lock:
        _entries.clear()


def make_room(gauge: Gauge) -> None:
    """Drop all compiled code, JAX's too, if the process is running out of memory mappings."""
    if gauge.is_high():
        clear()
        jax.clear_caches()
        gc.collect()
        gauge.reset()
