"""Copies a user's function, with the data that it can name.

JAX remembers its conversion of a NumPy array by identity, whatever the precision. Tracing one
array in both precisions then fails, or silently keeps float32. So we trace a copy of the
user's function that sees copies of its arrays. A copy has the type and the attributes of its
original.
"""

import collections
import copy
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from numpyro.primitives import Messenger

from ppl_bandits.tracing.sharing import LIBRARIES, in_library
from ppl_bandits.tracing.tables import INDEXABLE_NUMPY, indexable, overlaid, own_copy
from ppl_bandits.types import HostArray

_T = TypeVar("_T")
_DATA_LIBRARIES = frozenset({"scipy", "pandas"})
_RULES = (jax.custom_jvp, jax.custom_vjp, jax.custom_batching.custom_vmap)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_MAX_ITEMS = 1000  # a longer container holds data, not arrays
_MAX_DEPTH = 12
_MAX_FROZEN_BYTES = 2**26  # a snapshot shares a larger array with the user
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


def isolated(function: _T) -> _T:
    """Return a copy of `function` in which every NumPy array that it can name is a copy.

    A list or an object that holds no array stays the user's own, so the function can write to it.
    """
    result: _T = _Copier(frozen=False).copy(_as_method(function), 0)
    return result


def snapshot(function: _T) -> _T:
    """Return a copy of `function` that later changes to its globals and closure do not reach.

    It still reads the current attributes of modules and classes.
    """
    result: _T = _Copier(frozen=True).copy(_as_method(function), 0)
    return result


def _as_method(function: object) -> object:
    """Return a user's callable object as a bound method, whose globals are within reach."""
    call = type(function).__call__
    wraps = isinstance(function, functools.partial | Messenger) or any(
        hasattr(function, name) for name in ("__wrapped__", "__signature__")
    )
    own = isinstance(call, types.FunctionType) and not _is_library(call)
    return types.MethodType(call, function) if own and not wraps else function


def _package(item: object) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _is_library(item: object) -> bool:
    return in_library(item) or _package(item) in _DATA_LIBRARIES


def _global_names(code: types.CodeType) -> set[str]:
    nested = (_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*nested)


def _slots(item: object) -> list[str]:
    return [
        name
        for kind in type(item).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(item, name)
    ]


def _holds_settings(item: object) -> bool:
    """Tell whether an object is one of a user's, and not a resource or a singleton."""
    kind = type(item)
    if _is_library(kind) or _package(kind) in sys.stdlib_module_names:
        return kind is types.SimpleNamespace
    return not (isinstance(item, enum.Enum | type) or hasattr(kind, "__del__"))


class _Copier:
    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
        self.copies: dict[int, tuple[object, Any]] = {}
        """Each original, which keeps its id from being reused, and its copy."""
        self.with_arrays: set[int] = set()
        self.arrays_met = 0
        self.objects_entered = 0

    def copy(self, item: Any, depth: int) -> Any:
        if id(item) in self.with_arrays:
            self.arrays_met += 1
        if id(item) not in self.copies and depth <= _MAX_DEPTH:
            before = self.arrays_met
            self.copies[id(item)] = (item, item)  # a cycle gets `item`
            self.copies[id(item)] = item, self._copy(item, depth + 1)
            if self.arrays_met > before:
                self.with_arrays.add(id(item))
        _, copied = self.copies.get(id(item), (item, item))
        return copied

    def _copy(self, item: Any, depth: int) -> object:
        if isinstance(item, np.ndarray):
            return self._array(item)
        if type(item) in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_make")):
            return self._sequence(item, depth)
        if type(item) in _DICTS:
            return self._dict(item, depth)
        if isinstance(item, functools.partial):
            function, args, named = self.copy((item.func, item.args, item.keywords), depth)
            blank = functools.partial.__new__(type(item), function, *args, **named)
            return self._filled(blank, item, depth)
        if isinstance(item, types.MethodType):
            return types.MethodType(*self.copy((item.__func__, item.__self__), depth))
        if isinstance(item, Messenger):
            return self._filled(copy.copy(item), item, depth)
        if isinstance(item, types.FunctionType):
            installed = item.__code__.co_filename.startswith(_INSTALLED) and not item.__closure__
            fixed = _is_library(item) or (self.frozen and installed)
            return item if fixed else self._function(item, depth)
        if isinstance(item, _RULES):  # JAX may trace a rule long after the model was read
            if _is_library(item):
                return item
            copier = self if self.frozen else _Copier(frozen=True)
            return copier._filled(object.__new__(type(item)), item, depth)
        if type(item) is _jitted_type():
            return item if _is_library(item) else self._unjitted(item, depth)
        return self._object(item, depth)

    def _array(self, item: HostArray) -> object:
        self.arrays_met += 1
        if self.frozen:
            return item.copy("K") if item.nbytes <= _MAX_FROZEN_BYTES else item.view()
        wide = {"float32": np.float64, "int32": np.int64}.get(item.dtype.name)
        if wide is None:
            return indexable(item.view())
        if self.objects_entered:  # an object's own code may depend on the types of its arrays
            return own_copy(item)
        return indexable(item.astype(wide))

    def _sequence(self, item: Any, depth: int) -> object:
        if len(item) > _MAX_ITEMS:
            return copy.copy(item) if self.frozen else item
        parts = [self.copy(part, depth) for part in item]
        if not self.frozen and all(map(_same, parts, item)):
            return item
        return getattr(item, "_make", type(item))(parts)

    def _dict(self, item: dict[Hashable, object], depth: int) -> dict[Hashable, object]:
        if len(item) > _MAX_ITEMS:
            return item.copy() if self.frozen else item
        result = item.copy()
        result.update({name: self.copy(part, depth) for name, part in result.items()})
        unchanged = all(map(_same, result.values(), item.values()))
        return item if unchanged and not self.frozen else result

    def _filled(self, blank: _T, item: object, depth: int) -> _T:
        """Give `blank` copies of the attributes of `item`, which it stands for from here on."""
        self.copies[id(item)] = item, blank
        for name, part in list(getattr(item, "__dict__", {}).items()):
            vars(blank)[name] = self.copy(part, depth)
        for name in _slots(item):
            object.__setattr__(blank, name, self.copy(getattr(item, name), depth))
        return blank

    def _object(self, item: object, depth: int) -> object:
        kind = type(item)
        own = _holds_settings(item)
        wrapper = callable(item) and in_library(kind) and not isinstance(item, type)
        if not (own or wrapper) or not (getattr(item, "__dict__", None) or _slots(item)):
            return item
        try:
            blank = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        except TypeError:  # part of its state is not in attributes
            return item
        before = self.arrays_met
        self.objects_entered += 1
        self._filled(blank, item, depth)
        self.objects_entered -= 1
        return blank if self.arrays_met > before or (own and self.frozen) else item

    def _unjitted(self, item: Any, depth: int) -> object:
        """Return what a jitted function wraps, since its own cache would hold the arrays."""
        inner = self.copy(item.__wrapped__, depth)
        result = functools.update_wrapper(functools.partial(inner), inner, updated=())
        added = {name: part for name, part in vars(item).items() if not name.startswith("_")}
        vars(result).update(self.copy(added, depth))
        return result

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        scope = dict(function.__globals__)
        closure = function.__closure__ or ()
        cells = tuple(map(self._cell, closure))
        result = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        for attribute in ("__module__", "__qualname__", "__doc__"):
            setattr(result, attribute, getattr(function, attribute))
        self._filled(result, function, depth)
        for cell, original in zip(cells, closure, strict=True):
            if cell is not original:
                cell.cell_contents = self.copy(original.cell_contents, depth)
        result.__defaults__ = self.copy(function.__defaults__, depth)
        result.__kwdefaults__ = self.copy(function.__kwdefaults__, depth)
        # A library's wrapper, as from jax.vmap, has the user's function in its closure.
        if str(scope.get("__name__")).partition(".")[0] not in LIBRARIES:
            names = _global_names(function.__code__)
            for name in sorted(names & scope.keys()):
                scope[name] = self._global(scope[name], names, depth)
        return result

    def _global(self, item: object, names: set[str], depth: int) -> object:
        """Copy a global. Of a user's module, copy the arrays that are among `names`."""
        if self.frozen or not isinstance(item, types.ModuleType):
            return self.copy(item, depth)
        if item is np:
            return INDEXABLE_NUMPY
        tables = {n: x for n in names if isinstance(x := vars(item).get(n), np.ndarray)}
        return overlaid(item, self.copy(tables, depth)) if tables else item

    def _cell(self, cell: types.CellType) -> types.CellType:
        """Return the cell that takes this one's place in every closure, to be filled later."""
        try:
            content = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        if isinstance(content, int | float | str | None) and not self.frozen:
            return cell  # which `nonlocal` can still write to
        own: types.CellType = self.copies.setdefault(id(cell), (cell, types.CellType()))[1]
        return own


@functools.cache
def _jitted_type() -> type:
    return type(jax.jit(_same))


def _same(a: object, b: object) -> bool:
    return a is b
