"""Calls a user's own solver, and checks its answer."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.types import Floats, Integers, Key

Solver = Callable[[Floats], Iterable[int] | int]
"""Gets the values of the eligible arms, and returns the indices of those to play, in order."""

_WANTED = "Have it return indices into the array that it gets, such as [2, 0]."


def check_solver(solve: object) -> None:
    """Raise unless `solve` is a function."""
    if not callable(solve):
        raise ValueError(f"solve must be a function of the arms' values, but got {solve!r}.")


def values_to_solve(
    key: Key, scores: Array, eligible: Array, explore: Array | bool
) -> tuple[Array, Array]:
    """Return the values to hand to a solver, and whether a score was NaN.

    Only the solver knows which slates are feasible. So to `explore`, it gets the same values in a
    random order, which keeps the signs that it may rely on. Scores that rank nothing are drawn.
    """
    key_order, key_lots = random.split(key)
    scores = jnp.asarray(scores, float)
    lots = random.uniform(key_lots, scores.shape)
    finite = eligible & jnp.isfinite(scores)
    blind = (eligible & jnp.isnan(scores)).any()
    highest = jnp.where(finite, scores, 0.0).max()
    values = jnp.where(scores == jnp.inf, highest + (1 + highest) * (1 + lots), scores)
    mean = jnp.where(finite, scores, 0.0).sum() / finite.sum().clip(1)
    values = jnp.where(jnp.isnan(scores), mean, values)

    def at_random() -> Array:
        fixed = ~eligible | (values == -jnp.inf)  # an arm that is ruled out stays so
        places = jnp.argsort(fixed, stable=True)
        order = jnp.lexsort((random.uniform(key_order, scores.shape), fixed))
        all_equal = ((values == values[places[0]]) | fixed).all()
        spread = jnp.where(mean == 0, lots, mean * (1 - lots / 2))
        shuffled = jnp.where(all_equal, spread, values.at[places].set(values[order]))
        return jnp.where(fixed, values, shuffled)

    return rarely(blind | explore, at_random, values), blind


def solved(solve: Solver, values: Floats, size: int | None = None) -> Integers:
    """Return the indices that a solver picks: any number of them, or exactly `size`."""
    try:
        answer: Any = solve(np.array(values, float))  # a copy, which it may change
        # A generator does its work, and so may fail, only as it is read.
        answer = (
            list(answer)
            if np.iterable(answer) and not isinstance(answer, str | Mapping)
            else [answer]
        )
    except Exception as error:
        raise ValueError(
            f"solve raised {type(error).__name__}: {error}\nIt was given the {len(values)} values "
            f"{reprlib.repr(np.round(values, 4).tolist())}. Correct it, so that it takes any draw."
        ) from error
    shown = reprlib.repr([x.tolist() if hasattr(x, "tolist") else x for x in answer])
    kinds = {np.asarray(x).dtype.kind if _is_scalar(x) else "O" for x in answer}
    if kinds == {"b"}:
        raise ValueError(
            f"solve returned true or false for each arm: {shown}. Return np.flatnonzero of that."
        )
    if not kinds <= set("iuf"):
        raise ValueError(f"solve returned {shown}, which are not indices. {_WANTED}")
    index = np.array(answer, float)
    outside = ~((index >= 0) & (index < len(values)) & (index == np.round(index)))
    if outside.any():
        raise ValueError(
            f"solve returned the index {answer[outside.argmax()]}, but there are {len(values)} "
            f"eligible arms, so each must be a whole number from 0 to {len(values) - 1}. {_WANTED}"
        )
    if len(np.unique(index)) < len(index):
        raise ValueError(
            f"solve returned an index twice: {shown}. A slate plays each arm once. If those are "
            "ones and zeros for each arm, return np.flatnonzero of them."
        )
    if size not in (None, len(index)):
        raise ValueError(
            f"solve returned {len(index)} arm(s), but the slate needs {size}. Return that many."
        )
    return index.astype(np.int64)


def _is_scalar(x: object) -> bool:
    return isinstance(x, int | float) or getattr(x, "shape", None) == ()
