"""Recognises a call in any process, from its function and arguments alone, without tracing it.

That is sound only where all the code that would be traced is the library's own, or a graph that is
known by its content. Any other call has no key, and is recognised by its trace.
"""

import dataclasses
import enum
import hashlib
import io
import pickle
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ppl_bandits.tracing.sharing import in_library, known_by_name

_PLAIN = (type(None), bool, int, float, str, bytes, slice, range)


class UnknownError(Exception):
    """Something cannot be recognised in another process."""


class _Blank(eqx.Module):
    """Its structure holds the markers that Equinox puts in that of every module."""


class Call:
    """The key of a call, and the objects in it that the structure of its result may refer to.

    An object that knows better than its attributes what it computes has a method `_description`.
    That returns what to describe in its place, or raises `UnknownError`.
    """

    def __init__(self, *parts: object) -> None:
        self._hasher = hashlib.sha256()
        self._objects: list[object] = []
        self._places: dict[int, int] = {}
        blank: Any = jax.tree.structure(_Blank())
        _, markers = blank.node_data()
        for marker in markers:
            self._note(marker)
        self._describe(parts)
        self.key = self._hasher.hexdigest()

    def dumps(self, structure: PyTreeDef) -> bytes:
        """Pickle the structure of the call's result, or raise `UnknownError`."""
        places = self._places

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                if id(part) in places:
                    return places[id(part)]
                if hasattr(part, "_description") and not isinstance(part, type):
                    raise UnknownError
                return None

        file = io.BytesIO()
        try:
            Pickler(file).dump(structure)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnknownError from error
        if self.loads(file.getvalue()) != structure:
            raise UnknownError
        return file.getvalue()

    def loads(self, pickled: bytes) -> PyTreeDef:
        """Undo `dumps`, with this process's objects in place of the writer's."""
        objects = self._objects

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> object:
                return objects[place]

        structure: PyTreeDef = Unpickler(io.BytesIO(pickled)).load()
        return structure

    def _note(self, item: object) -> None:
        self._places[id(item)] = len(self._objects)
        self._objects.append(item)

    def _write(self, *words: object) -> None:
        self._hasher.update(repr(words).encode())

    def _describe(self, item: Any) -> None:
        kind = type(item)
        if kind in _PLAIN or item is type(None) or isinstance(item, np.dtype):
            self._write(item)
        elif id(item) in self._places:
            self._write("again", self._places[id(item)])
        elif not in_library(kind):
            raise UnknownError(kind)
        elif isinstance(item, np.ndarray | np.generic):
            self._array(item)
        elif isinstance(item, enum.Enum):
            self._write(kind.__qualname__, item.name)
        elif isinstance(item, PyTreeDef):
            self._describe((item.node_data(), item.children()))
        elif isinstance(item, dict):
            self._several(kind, [part for pair in item.items() for part in pair])
        elif isinstance(item, tuple | list):
            self._several(kind, item)
        elif isinstance(item, set | frozenset) and all(type(x) in _PLAIN for x in item):
            self._several(kind, sorted(map(repr, item)))
        elif known_by_name(item):
            self._write("named", item.__module__, item.__name__)
        elif kind.__module__.startswith("ppl_bandits."):
            self._object(item)
        else:
            raise UnknownError(item)

    def _array(self, array: Any) -> None:
        if array.dtype.hasobject:
            raise UnknownError(array.dtype)
        self._write(array.dtype, array.shape)
        self._hasher.update(array.tobytes())

    def _several(self, kind: type, parts: Any) -> None:
        self._write(kind.__module__, kind.__qualname__, len(parts))
        for part in parts:
            self._describe(part)

    def _object(self, item: Any) -> None:
        self._note(item)
        if hasattr(item, "_description"):
            parts = item._description()
        elif dataclasses.is_dataclass(item):
            parts = {x.name: getattr(item, x.name) for x in dataclasses.fields(item)}
        elif hasattr(item, "__dict__"):
            parts = vars(item)
        else:
            raise UnknownError(type(item))
        self._several(type(item), [parts])
