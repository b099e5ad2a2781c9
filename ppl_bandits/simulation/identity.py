"""Recognises the program that a policy plays, in a saved file or on another machine."""

import dataclasses
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend import core

from ppl_bandits.numerics import random
from ppl_bandits.rounds import CheckFlags
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.sweep import PolicyJob
from ppl_bandits.tracing.content import callback_results, digest, equations, plain
from ppl_bandits.tracing.graph import TRACING
from ppl_bandits.tracing.sharing import in_library
from ppl_bandits.types import Floats, Key


def _program(job: PolicyJob) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Return one run and its checkpoints as a function, and its arguments."""
    spec = job.spec
    schedule = job.spec.schedule
    if schedule.draw is not None:  # the ring's length depends on the runs, and changes no result
        spec = dataclasses.replace(spec, schedule=dataclasses.replace(schedule, longest=1))
    evaluator = job.evaluator
    arrays, static = eqx.partition(
        (spec, job.task, evaluator and evaluator.reference), eqx.is_array
    )

    def run(arrays: object, key: Key, *span: Array) -> object:
        spec, task, reference = eqx.combine(arrays, static)
        played = loop.advance(CheckFlags(), spec, loop.start(spec, task, key), key, *span)
        return (played, evaluator.computations(reference, played, key)) if evaluator else played

    return run, (arrays, random.key_from_seed(0), 0, 0)


def fingerprint(job: PolicyJob) -> str | None:
    """Hash the program of one run and its data, alike in every process.

    The program holds the derivative rules that it uses. It has no hash if it calls a user's Python.
    """
    run, arguments = _program(job)
    with TRACING:
        traced = jax.jit(run).trace(*arguments)
        if any(map(_calls_python, equations(traced.jaxpr))):
            return None
        text = traced.lower().as_text()
    return digest([text.encode(), *jax.tree.leaves(arguments[0])])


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
    def of(cls, job: PolicyJob) -> "Outline":
        """Trace one run."""
        run, arguments = _program(job)
        with TRACING:
            traced = jax.make_jaxpr(run)(*arguments)
        numbers = [*jax.tree.leaves(arguments[0]), *_constants({"run": traced})]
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
