"""Loads JAX and the libraries on top of it. Every public module imports this one first.

Two threads that enter their imports by different doors can each find the other's half done. Here
the second waits for the first, as for any module that is being imported.
"""

import equinox  # noqa: F401
import jax.scipy.special  # noqa: F401
import numpyro.distributions  # noqa: F401
