"""Recognises a jaxpr by all that it computes, which is more than its printed form shows."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from ppl_bandits.numerics.random import is_key
from ppl_bandits.numerics.sharing import in_library, known_by_name

_DERIVATIVES = 2  # the highest order that any method takes
_MAX_SYMBOLIC = 4  # arguments of a rule that may differ for each subset of them


def plain(array: Any) -> NDArray[Any]:
    """Return an array, or the data of a random key, in NumPy."""
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(array)


def digest(arrays: Iterable[Any]) -> str:
    """Hash the contents of arrays."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(plain(array).tobytes())
    return hasher.hexdigest()


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every equation, those inside loops and calls too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def callback_results(jaxpr: Any) -> Iterator[Any]:
    """Yield what each pure callback gives on fixed arguments.

    Equal results prove nothing, but they show most changes to a global that a callback reads.
    """
    for eqn in equations(jaxpr):
        for whole in (0, 1) if eqn.primitive.name == "pure_callback" else ():
            arguments = [
                (np.linspace(0.25, 0.75, x.size) + whole).astype(x.dtype).reshape(x.shape)
                for x in (atom.aval for atom in eqn.invars)
            ]
            results = []
            with contextlib.suppress(Exception), np.errstate(all="ignore"):  # outside its domain
                results = eqn.params["callback"](*arguments)
            yield from results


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
    """

    def __init__(self, jaxpr: Any) -> None:
        self.complete = True
        self.primitives: set[core.Primitive] = set()
        self._seen: dict[tuple[int, int], tuple[Any, str]] = {}
        self.digest = self._jaxpr(jaxpr, _DERIVATIVES)
        self._seen.clear()

    def _unknown(self) -> str:
        self.complete = False
        return "?"

    def _jaxpr(self, jaxpr: Any, order: int) -> str:
        if (id(jaxpr), order) not in self._seen:
            text = "\n".join(self._lines(jaxpr, order))
            self._seen[id(jaxpr), order] = jaxpr, digest([text.encode()])
        return self._seen[id(jaxpr), order][1]

    def _lines(self, jaxpr: Any, order: int) -> Iterator[str]:
        numbers: dict[Any, int] = {}

        def atoms(found: Iterable[Any]) -> str:
            return " ".join(
                f"{x.aval}={digest([x.val])}"
                if isinstance(x, core.Literal)
                else f"{x.aval}#{numbers.setdefault(x, len(numbers))}"
                for x in found
            )

        yield atoms((*jaxpr.constvars, *jaxpr.invars))
        for eqn in jaxpr.eqns:
            self.primitives.add(eqn.primitive)
            params = self._value(self._params(eqn, order), order)
            yield f"{eqn.primitive.name} {params} {atoms(eqn.invars)} > {atoms(eqn.outvars)}"
        yield atoms(jaxpr.outvars)

    def _params(self, eqn: Any, order: int) -> dict[str, Any]:
        """Return an equation's parameters, with what is known of a function in its place."""
        name, params = eqn.primitive.name, dict(eqn.params)
        if name in ("jit", "reduce"):  # the rest is a name, a placement, or the jaxpr's source
            return {key: params.get(key) for key in ("jaxpr", "consts", "dimensions")}
        if name == "custom_jvp_call":
            params["jvp_jaxpr_fun"] = self._derivative(eqn, order) if order else None
        if name == "custom_vmap_call" and params["rule"].__module__.startswith("ppl_bandits."):
            params["rule"] = params["rule"].__qualname__
        return params

    def _derivative(self, eqn: Any, order: int) -> str:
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
            return self._jaxpr(getattr(value, "jaxpr", value), order) + constants
        if isinstance(value, dict):
            value = sorted(value.items())
        if isinstance(value, tuple | list):
            return f"({','.join(self._value(part, order) for part in value)})"
        if isinstance(value, np.ndarray | jax.Array):
            return f"{value.dtype}{value.shape}={digest([value])}"
        if in_library(type(value)) and isinstance(getattr(value, "params", None), dict):
            return type(value).__name__ + self._value(value.params, order)  # a composite primitive
        if callable(value) or hasattr(value, "call_wrapped"):
            known = known_by_name(value)
            return f"{value.__module__}.{value.__name__}" if known else self._unknown()
        return repr(value) if in_library(type(value)) else self._unknown()
