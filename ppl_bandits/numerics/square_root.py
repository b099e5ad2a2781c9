"""Gaussian updates in square-root form.

A Gaussian is a mean and a `root` with covariance `root @ root.T`. No Gram matrix is ever
formed, so the covariance stays positive definite on uncentred or collinear features.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular


def shrink_root(root: Array, projection: Array, precision: Array | float = 1.0) -> Array:
    """Add `precision * x x^T` to the inverse covariance, given `projection = x @ root`.

    This is Potter's rank-one update.
    """
    variance = 1 + precision * (projection**2).sum()
    gain = precision / (variance + jnp.sqrt(variance))
    return root - jnp.outer(gain * (root * projection).sum(-1), projection)


def absorb_row(mean: Array, root: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Condition on `y ~ N(x @ w, 1)`; also return the squared standardised surprise."""
    projection = (x[:, None] * root).sum(0)
    variance = 1 + (projection**2).sum()
    error = y - (x * mean).sum()
    new_mean = mean + (root * projection).sum(-1) * (error / variance)
    return new_mean, shrink_root(root, projection), error**2 / variance


def absorb_rows(mean: Array, root: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Do the work of `absorb_row` for many rows, with one QR factorisation."""
    size = mean.size
    evidence = jnp.column_stack([x @ root, y - x @ mean])
    factor = compress(jnp.concatenate([evidence, jnp.eye(size, size + 1)]))
    new_root = solve_triangular(factor[:size, :size], root.T, trans="T").T
    return mean + new_root @ factor[:size, size], new_root, factor[size, size] ** 2


def compress(rows: Array) -> Array:
    """Return a square matrix with the same Gram matrix as the tall matrix `rows`."""
    factor: Array = jnp.linalg.qr(rows, mode="r")
    return factor
