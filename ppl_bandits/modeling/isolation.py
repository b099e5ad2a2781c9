"""Keeps a user's NumPy arrays away from JAX while their code is traced in float64.

JAX remembers its conversion of a NumPy array by identity, whatever the precision. Tracing one
array in both precisions then fails, or silently keeps float32. So we trace a copy of the
user's function that sees copies of its arrays.
"""

import copy
import functools
import types
from typing import Any, TypeVar

import jax
import numpy as np
from numpyro.primitives import Messenger

_T = TypeVar("_T")
_LIBRARIES = frozenset({"jax", "numpy", "numpyro", "scipy", "pandas", "equinox", "ppl_bandits"})
_MAX_ITEMS = 1000  # a longer container holds data, not arrays
_MAX_DEPTH = 8


def isolated(function: _T) -> _T:
    """Return a copy of `function` in which every NumPy array that it can name is a copy."""
    result: _T = _Copier().copy(function, 0)
    return result


def _global_names(code: types.CodeType) -> set[str]:
    nested = (_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*nested)


class _Copier:
    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}

    def copy(self, item: Any, depth: int) -> Any:
        if id(item) not in self.copies and depth <= _MAX_DEPTH:
            self.copies[id(item)] = item  # what a cycle back to `item` gets
            self.copies[id(item)] = self._copy(item, depth + 1)
        return self.copies.get(id(item), item)

    def _copy(self, item: Any, depth: int) -> Any:
        if isinstance(item, np.ndarray):
            wide = {"float32": np.float64, "int32": np.int64}.get(item.dtype.name)
            return item.astype(wide) if wide else item.view()
        if type(item) in (list, tuple) and len(item) <= _MAX_ITEMS:
            parts = [self.copy(part, depth) for part in item]
            return item if all(map(_same, parts, item)) else type(item)(parts)
        if type(item) is dict and len(item) <= _MAX_ITEMS:
            named = {name: self.copy(part, depth) for name, part in item.items()}
            return item if all(map(_same, named.values(), item.values())) else named
        if isinstance(item, functools.partial):
            function, args = self.copy(item.func, depth), self.copy(item.args, depth)
            return functools.partial(function, *args, **self.copy(item.keywords, depth))
        if isinstance(item, Messenger):
            handler = copy.copy(item)
            handler.fn = self.copy(item.fn, depth)
            return handler
        if str(getattr(item, "__module__", "")).partition(".")[0] in _LIBRARIES:
            return item
        if isinstance(item, types.FunctionType):
            return self._function(item, depth)
        if isinstance(item, jax.stages.Wrapped) and hasattr(item, "__wrapped__"):
            return self.copy(item.__wrapped__, depth)  # its own cache would hold the arrays
        return item

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        scope = function.__globals__
        used = _global_names(function.__code__) & scope.keys()
        result = types.FunctionType(
            function.__code__,
            scope | {name: self.copy(scope[name], depth) for name in used},
            function.__name__,
            self.copy(function.__defaults__, depth),
            tuple(self._cell(cell, depth) for cell in function.__closure__ or ()),
        )
        result.__kwdefaults__ = self.copy(function.__kwdefaults__, depth)
        return result

    def _cell(self, cell: types.CellType, depth: int) -> types.CellType:
        try:
            content = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        copied = self.copy(content, depth)
        return cell if copied is content else types.CellType(copied)


def _same(a: object, b: object) -> bool:
    return a is b
