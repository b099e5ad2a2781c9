"""Reads the support of any family, which NumPyro states as a constraint."""

from collections.abc import Callable
from typing import SupportsFloat

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from ppl_bandits.tracing.arrays import is_traced


def of_element(support: Constraint[Array]) -> Constraint[Array]:
    """Return the support without any grouping of independent elements."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def bounds(support: Constraint[Array]) -> tuple[float, float]:
    """Return the lowest and the highest value; infinite where the model computes one."""
    support = of_element(support)
    if type(support) is type(constraints.boolean):
        return 0.0, 1.0

    def bound(name: str, otherwise: float, widest: Callable[[ArrayLike], SupportsFloat]) -> float:
        given = getattr(support, name, otherwise)
        return otherwise if is_traced(given) else float(widest(given))

    return bound("lower_bound", -np.inf, np.min), bound("upper_bound", np.inf, np.max)


def in_words(support: Constraint[Array]) -> str:
    """Say what an element must be, as in "a finite number above 0"."""
    if type(support) is type(constraints.boolean):
        return "0 or 1"
    text = "a whole number" if support.is_discrete else "a finite number"
    strict = type(support) in (type(constraints.positive), constraints.greater_than)
    ends = {"lower_bound": "above" if strict else "from", "upper_bound": "up to"}
    for name, words in ends.items():
        if isinstance(bound := getattr(support, name, None), int | float):
            text += f" {words} {bound:g}"
        elif bound is not None:
            text += f" {words} the bound that the model sets"
    return text
