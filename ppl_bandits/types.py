"""Names for the kinds of array that pass between the layers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NewType

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from ppl_bandits.system.lazy import jax

if TYPE_CHECKING:
    from jax import Array as Array
else:
    Array = jax.Array  # which does not load JAX

Key = NewType("Key", Array)
"""A random key, or an array of them. The functions of `numerics.random` make them."""

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]
HostArray = NDArray[Any]
"""A NumPy array whose type depends on the user's data."""

Numbers = Array | HostArray
"""An array that is on the host outside compiled code, and traced inside it."""

AnyArray = TypeVar("AnyArray", Array, HostArray)
"""For a function that gives back the kind of array that it was given."""

Index = Numbers | int | np.integer | slice | tuple[object, ...] | None
"""What NumPy and JAX accept between square brackets."""

Name = str | int | float
"""What a user calls an arm, a column, a level or a decision."""

Columns = Numbers | dict[Any, Numbers]
"""A context, features or a reward: one array `[rows, ...]`, or a table of them by name."""

StateT = TypeVar("StateT", default=Any)
"""What a method, a policy or a predictor has learnt: a pytree of arrays of fixed shapes."""

ModelFunction = Callable[..., object]
"""A user's NumPyro function."""
