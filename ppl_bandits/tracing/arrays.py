"""Tells apart the kinds of array that JAX passes around, and makes a new kind of random key."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

__all__ = ["define_prng_impl", "is_key", "is_traced"]


def is_key(x: Any) -> bool:
    """Tell whether an array, or a description of one, holds random keys."""
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def is_traced(x: object) -> bool:
    """Tell whether a value is a placeholder, whose numbers are not known yet."""
    return isinstance(x, jax.core.Tracer)
