"""Standardises a value of each Gaussian family to independent N(0, 1)."""

import copy

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike


def _whiten(lower: ArrayLike, x: Array) -> Array:
    lower = jnp.broadcast_to(jnp.asarray(lower, float), (*x.shape, x.shape[-1]))
    return solve_triangular(lower, x[..., None], lower=True)[..., 0]


def of_normal(fn: dist.Normal, value: Array) -> Array:
    """Standardise each element."""
    return jnp.asarray((value - fn.loc) / fn.scale)


def of_vector(fn: dist.MultivariateNormal, value: Array) -> Array:
    """Whiten by the covariance's root. A copy computes that, since it keeps the traced result."""
    return _whiten(copy.copy(fn).scale_tril, value - fn.loc)


def of_matrix(fn: dist.MatrixNormal, value: Array) -> Array:
    """Whiten the columns, and then the rows."""
    across = _whiten(fn.scale_tril_column[..., None, :, :], value - fn.loc)
    return _whiten(fn.scale_tril_row[..., None, :, :], across.mT).mT


def of_walk(fn: dist.GaussianRandomWalk, value: Array) -> Array:
    """Standardise the steps."""
    return jnp.diff(value, prepend=0.0) / jnp.asarray(fn.scale)[..., None]
