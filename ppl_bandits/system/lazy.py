"""Libraries that are slow to import, each loaded when it is first used.

Their classes can be named in annotations and in `isinstance` without that: until someone has
imported a library, nothing can be an instance of its classes.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["eqx", "jax", "nw", "optax", "pd", "sparse", "xr"]


class _StandIn(type):
    """Takes the place of a class of a library that may not be loaded yet."""

    _library: "_Library"

    def _real(cls) -> Any:
        return cls._library._load(cls.__name__)

    def __instancecheck__(cls, item: object) -> bool:
        return cls.__module__ in sys.modules and isinstance(item, cls._real())

    def __call__(cls, *args: object, **named: object) -> Any:
        return cls._real()(*args, **named)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):  # `typing` and `dataclasses` probe every annotation for these
            raise AttributeError(name)
        return getattr(cls._real(), name)


class _Library:
    """Takes the place of a module. `classes` are those that may be named without loading it.

    The modules that it comes `after` are loaded first, which waits for any thread that is at it.
    """

    def __init__(self, name: str, classes: str = "", after: str = "") -> None:
        self._name = name
        self._after = after.split()
        if name not in sys.modules:
            for kind in classes.split():
                setattr(self, kind, _StandIn(kind, (), {"_library": self, "__module__": name}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._load(name)

    def _load(self, name: str) -> Any:
        for module in self._after:
            importlib.import_module(module)
        found = getattr(importlib.import_module(self._name), name)
        setattr(self, name, found)  # from now on it costs no more than a module's attribute
        return found


if TYPE_CHECKING:
    import equinox as eqx
    import jax
    import narwhals.stable.v2 as nw
    import optax
    import pandas as pd
    import xarray as xr
    from scipy import sparse
else:
    # These three are only for the modules that `pb.Store` needs, which must not load them.
    eqx = _Library("equinox")
    jax = _Library("jax", "Array")
    sparse = _Library("scipy.sparse")
    # Narwhals takes pandas and Arrow from `sys.modules`, where they may be half imported.
    nw = _Library("narwhals.stable.v2", after="pandas narwhals")
    optax = _Library("optax")
    pd = _Library("pandas", "Categorical CategoricalDtype DataFrame Index Series")
    xr = _Library("xarray", "DataArray Dataset DataTree")
