"""Finds JAX's memories of 32-bit conversions among the constants of a trace.

JAX remembers its conversion of a NumPy array by identity, whatever the precision. An array that the
user's own code has traced in float32 may therefore reach a float64 trace already rounded.
"""

from collections.abc import Iterable

import numpy as np
from jax._src.dtypes import canonicalize_value

from ppl_bandits.types import HostArray


def possibly_narrowed(constants: Iterable[object]) -> list[HostArray]:
    """Return the 32-bit constants, but for those that JAX was plainly given in 32 bits."""
    return [
        constant
        for constant in constants
        if isinstance(constant, np.ndarray)
        and constant.dtype in (np.float32, np.int32)
        # JAX wraps an array that needs no conversion, and gives the same wrapper for it again.
        and (constant.base is None or canonicalize_value(constant.base) is not constant)
    ]
