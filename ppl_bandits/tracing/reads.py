"""Tells whether a function reads its argument."""

from collections.abc import Callable

import jax
from jax import Array
from jax.typing import ArrayLike


def reads_argument(function: Callable[[Array], object], example: ArrayLike) -> bool:
    """Tell whether the trace of a function of one array uses that array, or returns it."""
    traced = jax.make_jaxpr(function)(example).jaxpr
    (argument,) = traced.invars
    operands = [variable for equation in traced.eqns for variable in equation.invars]
    return any(variable is argument for variable in (*traced.outvars, *operands))
