"""Tells whether a function reads its argument."""

from collections.abc import Callable

import jax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike


def reads_argument(function: Callable[[Array], object], example: ArrayLike) -> bool:
    """Tell whether the trace of a function of one array uses that array, or returns it."""
    traced = jax.make_jaxpr(function)(example).jaxpr
    (argument,) = traced.invars
    operands = [variable for equation in traced.eqns for variable in equation.invars]
    return any(variable is argument for variable in (*traced.outvars, *operands))


def affects_result(function: Callable[[Array], object], example: ArrayLike) -> bool:
    """Tell whether a function's result may be computed from its one array."""
    traced = jax.make_jaxpr(function)(example).jaxpr
    _, (used,) = dce_jaxpr(traced, True)
    return used
