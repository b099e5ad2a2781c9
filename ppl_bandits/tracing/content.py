"""Recognises a jaxpr by all that it computes, which is more than its printed form shows."""

import contextlib
import functools
import hashlib
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from jax.extend import core

from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.cache import platform
from ppl_bandits.tracing.sharing import in_library, known_by_name
from ppl_bandits.types import HostArray

_DERIVATIVES = 2  # the highest order that any method takes
_MAX_SYMBOLIC = 4  # arguments of a rule that may differ for each subset of them
# JAX reuses the jaxprs of its own functions in every trace, and they are most of a model's.
_known: "weakref.WeakKeyDictionary[core.Jaxpr, dict[int, Content]]" = weakref.WeakKeyDictionary()
_AS_RUN = -1  # in place of an order: the program will be compiled as it is, under no transformation
# What a call runs itself. Its other parameters are rules for transformations.
_CALLED = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLED |= {"custom_vmap_call": "call"}
_text = functools.lru_cache(maxsize=4096)(str)


def plain(array: object) -> HostArray:
    """Return an array, or the data of a random key, in NumPy."""
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(array)


def digest(arrays: Iterable[object]) -> str:
    """Hash the contents of arrays."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(plain(array).tobytes())
    return hasher.hexdigest()


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation, those inside loops and calls too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def is_betaln(eqn: core.JaxprEqn) -> bool:
    """Tell whether an equation calls JAX's `betaln`, which has 800 operations from JAX 0.12."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "_betaln" or len(eqn.invars) != 2:
        return False
    source = str(eqn.params["jaxpr"].jaxpr.debug_info.func_src_info)
    return "/jax/_src/" in source.replace(os.sep, "/")


def callback_results(jaxpr: core.Jaxpr) -> Iterator[object]:
    """Yield what each pure callback gives on fixed arguments.

    Equal results prove nothing, but they show most changes to a global that a callback reads.
    """
    for eqn in equations(jaxpr):
        for whole in (0, 1) if _is_users_callback(eqn) else ():
            avals: list[Any] = [atom.aval for atom in eqn.invars]
            arguments = [
                (np.linspace(0.25, 0.75, x.size) + whole).astype(x.dtype).reshape(x.shape)
                for x in avals
            ]
            results = []
            with contextlib.suppress(Exception), np.errstate(all="ignore"):  # outside its domain
                results = eqn.params["callback"](*arguments)
            yield from results


def _is_users_callback(eqn: core.JaxprEqn) -> bool:
    """Tell a pure callback from the library's own, which would pass made-up numbers to a solver."""
    if eqn.primitive.name != "pure_callback":
        return False
    return not type(eqn.params["callback"].callback_func).__module__.startswith("ppl_bandits.")


def program_digest(traced: core.ClosedJaxpr) -> str | None:
    """Hash all that decides what a trace compiles to, or return None if that cannot be known."""
    content = Content(traced.jaxpr, _AS_RUN)
    if traced.effects or not (content.complete and built_in(content.primitives)):
        return None
    return digest([content.digest.encode(), *traced.consts])


def built_in(primitives: set[core.Primitive]) -> bool:
    """Tell whether these mean the same in every process with the same libraries.

    A user's own primitive, or foreign function, may have changed under the same name.
    """
    if any(primitive.name == "ffi_call" for primitive in primitives):
        return False
    return primitives <= _library_primitives(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _library_primitives(modules_loaded: int) -> set[core.Primitive]:
    return {
        item
        for name, module in sys.modules.copy().items()  # another thread may be importing
        if name.startswith("jax._src.")
        for item in list(vars(module).values())
        if isinstance(item, core.Primitive)
    }


class Content:
    """The operations of a jaxpr, its nested constants and its derivative rules.

    JAX traces a `custom_jvp` rule when it is first needed, and keeps the result. Tracing it here
    therefore also fixes it, whatever happens to the globals that it reads.

    Attributes
    ----------
    digest
        A hash that is alike in every process.
    primitives
        The primitives themselves, of which `digest` holds only the names.
    complete
        False if some Python is left to run later: a callback, a `custom_vjp` or batching rule,
        or a rule that could not be traced. An equal digest then proves nothing.
    lasting
        False if it holds an array, which its owner may change in place.
    """

    def __init__(self, jaxpr: core.Jaxpr, order: int = _DERIVATIVES) -> None:
        self.complete = self.lasting = True
        self.primitives: set[core.Primitive] = set()
        self.digest = digest(["\n".join(self._lines(jaxpr, order)).encode()])

    def _unknown(self) -> str:
        self.complete = False
        return "?"

    def _jaxpr(self, jaxpr: core.Jaxpr, order: int) -> str:
        inner = _known.get(jaxpr, {}).get(order) or Content(jaxpr, order)
        if inner.lasting:
            _known.setdefault(jaxpr, {})[order] = inner
        self.complete &= inner.complete
        self.lasting &= inner.lasting
        self.primitives |= inner.primitives
        return inner.digest

    def _array(self, array: npt.ArrayLike) -> str:
        self.lasting &= not np.ndim(array)  # its owner may change it in place
        return digest([array])

    def _lines(self, jaxpr: core.Jaxpr, order: int) -> Iterator[str]:
        numbers: dict[core.Var, int] = {}

        def atoms(found: Iterable[core.Var | core.Literal]) -> str:
            return " ".join(
                f"{_text(x.aval)}={self._array(x.val)}"
                if isinstance(x, core.Literal)
                else f"{_text(x.aval)}#{numbers.setdefault(x, len(numbers))}"
                for x in found
            )

        yield atoms((*jaxpr.constvars, *jaxpr.invars))
        for eqn in jaxpr.eqns:
            self.primitives.add(eqn.primitive)
            params = self._value(self._params(eqn, order), order)
            yield f"{eqn.primitive.name} {params} {atoms(eqn.invars)} > {atoms(eqn.outvars)}"
        yield atoms(jaxpr.outvars)

    def _params(self, eqn: core.JaxprEqn, order: int) -> dict[str, object]:
        """Return an equation's parameters, with what is known of a function in its place."""
        name = eqn.primitive.name
        params = dict(eqn.params)
        if order != _AS_RUN and is_betaln(eqn):  # its version says what it computes
            return {"name": "betaln"}
        if name in ("jit", "reduce"):  # the rest is a name, a placement, or the jaxpr's source
            return {key: params.get(key) for key in ("jaxpr", "consts", "dimensions")}
        if order == _AS_RUN and name in _CALLED:
            return {"jaxpr": params[_CALLED[name]]}
        if order == _AS_RUN and name.startswith("random_"):
            params["context"] = str(eqn.ctx)  # it says how a key becomes bits
        if name == "custom_jvp_call":
            params["jvp_jaxpr_fun"] = self._derivative(eqn, order) if order else None
        if name == "custom_vmap_call" and params["rule"].__module__.startswith("ppl_bandits."):
            params["rule"] = params["rule"].__qualname__
        return params

    def _derivative(self, eqn: core.JaxprEqn, order: int) -> str:
        count = len(eqn.invars) - eqn.params["num_consts"]
        symbolic = eqn.params["symbolic_zeros"]
        if symbolic and count > _MAX_SYMBOLIC:
            return self._unknown()
        cases = itertools.product((False, True) if symbolic else (False,), repeat=count)
        try:
            rules = [eqn.params["jvp_jaxpr_fun"].call_wrapped(*z) for z in cases if not all(z)]
            return self._value(rules, order - 1)
        except Exception:  # a rule may fail, and no harm is done unless a method needs it
            return self._unknown()

    def _value(self, value: Any, order: int) -> str:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            constants = self._value(list(getattr(value, "consts", ())), order)
            inner: Any = getattr(value, "jaxpr", value)
            return self._jaxpr(inner, order) + constants
        if isinstance(value, dict):
            value = sorted(value.items())
        if isinstance(value, tuple | list):
            return f"({','.join(self._value(part, order) for part in value)})"
        if isinstance(value, np.ndarray | jax.Array):
            return f"{value.dtype}{value.shape}={self._array(value)}"
        if in_library(type(value)) and isinstance(getattr(value, "params", None), dict):
            return type(value).__name__ + self._value(value.params, order)  # a composite primitive
        if callable(value) or hasattr(value, "call_wrapped"):
            return self._function(value, order)
        return repr(value) if in_library(type(value)) else self._unknown()

    def _function(self, function: Any, order: int) -> str:
        if not known_by_name(function):
            return self._unknown()
        name = f"{function.__module__}.{function.__name__}"
        if order == _AS_RUN and name.startswith("ppl_bandits."):  # lowering will run its code
            return f"{name} {platform.SOURCE or self._unknown()}"
        return name
