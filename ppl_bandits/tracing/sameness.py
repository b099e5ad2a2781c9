"""The answer to "is this the same program?", for each place where it is asked.

Two programs are the same if their traces have the same `Content` and numbers. That one digest
recognises a `Graph`, a program in the cache and a pickled model. Three questions cannot be put
to it:

- `Content` gives up on another library's primitive, which costs the cache only a compilation. A
  sweep would play all its pieces again, so its `fingerprint` hashes what the trace is lowered to.
- On other hardware, numbers that were worked out before the trace round differently. An `Outline`
  allows for that.
- Another version of JAX traces the same model differently, and a model with more arms is another
  program. `modeling/derived/sameness.py` compares what those compute.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend import core

from ppl_bandits.tracing.content import callback_results, digest, equations, plain
from ppl_bandits.tracing.sharing import in_library
from ppl_bandits.tracing.user_code import TRACING, trace
from ppl_bandits.types import Floats


def fingerprint(function: Callable[..., object], *args: object) -> str | None:
    """Hash what a function of arrays computes on these, alike in every process.

    There is no hash if a result comes from a user's Python, which could change unseen.
    """
    with TRACING:
        traced = jax.jit(function).trace(*args)
        if any(map(_calls_python, equations(traced.jaxpr))):
            return None
        text = traced.lower().as_text()
    return digest([text.encode(), *jax.tree.leaves(args)])


def _calls_python(eqn: core.JaxprEqn) -> bool:
    """Tell whether a result comes from a callback, or from a rule for several runs at once."""
    if eqn.primitive.name == "custom_vmap_call":
        return not in_library(eqn.params["rule"])
    return "callback" in eqn.params and bool(eqn.outvars)


@dataclasses.dataclass(frozen=True)
class Outline:
    """A program's operations and a summary of its numbers, which no hardware's rounding upsets."""

    operations: str
    numbers: Floats

    @classmethod
    def of(cls, function: Callable[..., object], *args: object) -> "Outline":
        """Trace a function of arrays."""
        traced, _ = trace(function, *args)
        numbers = [*jax.tree.leaves(args), *_constants({"run": traced})]
        numbers += callback_results(traced.jaxpr)
        names = " ".join(map(_operation, equations(traced.jaxpr)))
        return cls(digest([names.encode()]), np.array([_summary(x) for x in numbers]))

    def matches(self, other: "Outline") -> bool:
        """Tell whether both are the same program, up to rounding."""
        return (
            self.operations == other.operations
            and self.numbers.shape == other.numbers.shape
            and np.allclose(self.numbers, other.numbers, rtol=1e-5, atol=1e-12)
        )


def _operation(eqn: core.JaxprEqn) -> str:
    """Name an operation with its whole-number parameters, such as a power or an axis."""
    return f"{eqn.primitive.name}{[x for x in jax.tree.leaves(eqn.params) if type(x) is int]}"


def _constants(params: dict[str, object]) -> Iterator[object]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            yield from getattr(item, "consts", ())
    for jaxpr in core.jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from (atom.val for atom in eqn.invars if isinstance(atom, core.Literal))
            yield from _constants(eqn.params)


def _summary(array: object) -> tuple[float, float]:
    """Sum the positive and the negative entries, under weights that tell their order."""
    x = np.nan_to_num(plain(array).astype(float).ravel(), posinf=1e100, neginf=-1e100)
    x = x.clip(-1e100, 1e100) * (2 + np.sin(np.arange(len(x))))
    return x.clip(0).sum(), x.clip(None, 0).sum()
