"""The one place that decides floating-point precision."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.system import forking

_P = ParamSpec("_P")
_R = TypeVar("_R")

swap_float64: Callable[[bool], object] = jax.enable_x64.swap_local
restore_precision: Callable[[object], None] = jax.enable_x64.set_local
"""The two halves of `jax.enable_x64`, for a live round, in whose time a `with` would show."""


def in_float64(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` with 64-bit JAX types, on this thread and for this call only.

    It must wrap the outermost `jit`, and no JAX array may escape to the user: outside the
    context such an array drops to float32 on its next use.
    """

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        forking.check()
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapper


def widened(tree: _R) -> _R:
    """Make every float in a pytree a float64, and every integer an int64."""

    def widen(leaf: ArrayLike) -> Array:
        array = jnp.asarray(leaf)
        for kind, wide in ((jnp.floating, float), (jnp.signedinteger, int)):
            if jnp.issubdtype(array.dtype, kind):
                return array.astype(wide)
        return array

    result: _R = jax.tree.map(widen, tree)
    return result
