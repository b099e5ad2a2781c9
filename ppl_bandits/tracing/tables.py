"""NumPy arrays that a traced `arm` can index, as it can under NumPyro's own MCMC."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl_bandits.tracing.arrays import is_traced
from ppl_bandits.types import HostArray

_MAKERS = "array asarray arange linspace logspace geomspace eye zeros ones full stack concatenate"


class _Table(np.ndarray[Any, Any]):
    """Hands itself to JAX for a traced index. Slices and arithmetic give tables too."""

    def __getitem__(self, index: Any) -> Any:
        if _is_traced(index):
            return jnp.asarray(np.asarray(self))[index]
        return super().__getitem__(index)

    def __array_wrap__(
        self, array: HostArray, context: Any = None, return_scalar: bool = False
    ) -> Any:
        """Give a sum as a number, as a plain array does."""
        return array.view(_Table) if array.ndim else np.asarray(array)[()]

    def __array_function__(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return indexable(super().__array_function__(func, kinds, args, kwargs))

    def take(self, indices: Any, *args: Any, **named: Any) -> Any:
        table: Any = jnp.asarray(np.asarray(self)) if _is_traced(indices) else super()
        return table.take(indices, *args, **named)


def _is_traced(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(is_traced(part) for part in parts)


def indexable(item: object) -> Any:
    """Return a view of a plain array of numbers as a table, and anything else as it is."""
    if type(item) is np.ndarray and item.ndim and item.dtype.kind in "biuf":
        return item.view(_Table)
    return item


def own_copy(item: HostArray) -> Any:
    """Return a copy of an array, as a table where it can be one."""
    return indexable(item.view()).copy("K")


def is_own_copy(array: Any) -> bool:
    """Tell whether an array shows the memory of a table, which no code but ours has traced."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, _Table)


def overlaid(module: types.ModuleType, attributes: Mapping[str, object]) -> types.ModuleType:
    """Return a module that has these attributes, and otherwise those of `module`."""
    twin = types.ModuleType(module.__name__)
    vars(twin).update(attributes, __getattr__=functools.partial(getattr, module))
    return twin


def _making_tables(make: Callable[..., object]) -> Callable[..., object]:
    return functools.wraps(make)(lambda *args, **named: indexable(make(*args, **named)))


INDEXABLE_NUMPY = overlaid(
    np, {name: _making_tables(getattr(np, name)) for name in _MAKERS.split()}
)
"""Stands in for `numpy` in a user's function, so that a table written there works as well."""
