"""Gives mkdocstrings the signatures of Equinox modules, which have no `__init__` in the source."""

import inspect
from typing import Any

import equinox as eqx
import griffe


class Fields(griffe.Extension):
    """Shows a module's fields as the arguments of its class."""

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Add the `__init__` that Equinox makes."""
        if "__init__" in cls.members or cls.name.startswith("_") or not cls.parent.is_module:
            return
        made = griffe.dynamic_import(cls.path)
        if not (isinstance(made, type) and issubclass(made, eqx.Module)):
            return
        parameters = [griffe.Parameter("self")]
        for name, own in inspect.signature(made).parameters.items():
            if not name.startswith("_"):
                shown = "Auto()" if name == "inference" else repr(own.default)
                default = None if own.default is own.empty else shown
                kind = griffe.ParameterKind(own.kind.description)
                parameters.append(griffe.Parameter(name, kind=kind, default=default))
                cls.members.pop(name, None)
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )
