"""Recognises the program that a policy plays, in a saved file or on another machine."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend import core
from numpy.typing import NDArray

from ppl_bandits.modeling.content import digest, equations, plain
from ppl_bandits.modeling.graph import TRACING
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Findings
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.sweep import Match


def _program(match: Match) -> tuple[Callable[..., loop.Run], tuple[Any, ...]]:
    """Return one run as a function, and its arguments."""
    game, schedule = match.game, match.game.schedule
    if schedule.draw is not None:  # the ring's length depends on the runs, and changes no result
        game = dataclasses.replace(game, schedule=dataclasses.replace(schedule, longest=1))
    arrays, static = eqx.partition((game, match.task), eqx.is_array)

    def run(arrays: Any, key: Array, *span: Array) -> loop.Run:
        game, task = eqx.combine(arrays, static)
        return loop.advance(Findings(), game, loop.start(game, task, key), key, *span)

    return run, (arrays, random.key_from_seed(0), 0, 0)


def fingerprint(match: Match) -> str:
    """Hash the program of one run and its data, alike in every process."""
    run, arguments = _program(match)
    with TRACING:
        text = jax.jit(run).lower(*arguments).as_text()
    return digest([text.encode(), *jax.tree.leaves(arguments[0])])


@dataclasses.dataclass(frozen=True)
class Outline:
    """A program's operations and a summary of its numbers, which no hardware's rounding upsets."""

    operations: str
    numbers: NDArray[np.float64]

    @classmethod
    def of(cls, match: Match) -> "Outline":
        """Trace one run."""
        run, arguments = _program(match)
        with TRACING:
            traced = jax.make_jaxpr(run)(*arguments)
        numbers = [*jax.tree.leaves(arguments[0]), *_constants({"run": traced})]
        names = " ".join(eqn.primitive.name for eqn in equations(traced.jaxpr))
        return cls(digest([names.encode()]), np.array([_summary(x) for x in numbers]))

    def matches(self, other: "Outline") -> bool:
        """Tell whether both are the same program, up to rounding."""
        return (
            self.operations == other.operations
            and self.numbers.shape == other.numbers.shape
            and np.allclose(self.numbers, other.numbers, rtol=1e-5, atol=1e-12)
        )


def _constants(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            yield from getattr(item, "consts", ())
    for jaxpr in core.jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from (atom.val for atom in eqn.invars if isinstance(atom, core.Literal))
            yield from _constants(eqn.params)


def _summary(array: Any) -> tuple[float, float]:
    """Sum the positive and the negative entries, under weights that tell their order."""
    x = np.nan_to_num(plain(array).astype(float).ravel(), posinf=1e100, neginf=-1e100)
    x = x.clip(-1e100, 1e100) * (2 + np.sin(np.arange(len(x))))
    return x.clip(0).sum(), x.clip(None, 0).sum()
