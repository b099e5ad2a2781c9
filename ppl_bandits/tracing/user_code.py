"""Traces a user's code afresh, at full precision, and explains what cannot be traced.

JAX remembers its conversion of a NumPy array by identity, whatever the precision. An array that the
user's own code has traced in float32 may therefore reach a float64 trace already rounded.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.dtypes import canonicalize_value
from jax.extend import core

from ppl_bandits.tracing.tables import is_own_copy
from ppl_bandits.types import HostArray

TRACING = threading.RLock()
"""Held while user code is traced: NumPyro's handlers share one stack among all threads."""


def trace_once(function: Callable[..., object], *args: object) -> tuple[core.ClosedJaxpr, Any]:
    """Return a jaxpr and the shapes of its result, for code that holds no array of a user's."""

    def fresh(*inputs: object) -> object:  # so that JAX neither reuses nor keeps this trace
        return function(*inputs)

    traced: tuple[core.ClosedJaxpr, Any] = jax.make_jaxpr(fresh, return_shape=True)(*args)
    return traced


def trace(function: Callable[..., object], *args: object) -> tuple[core.ClosedJaxpr, Any]:
    """Return the jaxpr of user code and the shapes of its result."""
    with TRACING, _explained():
        traced = trace_once(function, *args)
        if _holds_a_memory(traced[0], function, *args):
            # Only clearing every cache drops it, the user's too, so this is the last resort.
            del traced
            jax.clear_caches()
            traced = trace_once(function, *args)
        return traced


def _holds_a_memory(
    traced: core.ClosedJaxpr, function: Callable[..., object], *args: object
) -> bool:
    """Tell whether an array out of reach of `isolated` came as JAX's 32-bit memory of it."""
    suspects = [x for x in _possibly_narrowed(traced.consts) if not is_own_copy(x)]
    if not suspects:
        return False
    # What the function converts itself is made anew in each trace.
    again = trace_once(function, *args)[0].consts
    return any(x is y for x in suspects for y in again)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Turn JAX's errors about code that cannot be traced into advice."""
    try:
        yield
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            "Python needed the actual number of a traced value, as in `if x > 0`, int(x), "
            "math.log(x) or a size computed from data. Use jnp.where and jax.numpy, and take "
            "sizes from num_arms or from shapes."
        ) from error
    except TypeError as e:
        traced = jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError
        if not isinstance(e, traced) and "converted to a scalar index" not in str(e):
            raise
        raise ValueError(
            "A list, a pandas object, an array taken from one or a NumPy function met a traced "
            "value, as in prices[arm] or np.log(context). Write jnp.asarray(prices)[arm], and use "
            "jax.numpy in place of numpy on inputs and latents."
        ) from e


def _possibly_narrowed(constants: Iterable[object]) -> list[HostArray]:
    """Return the 32-bit constants, but for those that JAX was plainly given in 32 bits."""
    return [
        constant
        for constant in constants
        if isinstance(constant, np.ndarray)
        and constant.dtype in (np.float32, np.int32)
        # JAX wraps an array that needs no conversion, and gives the same wrapper for it again.
        and (constant.base is None or canonicalize_value(constant.base) is not constant)
    ]
