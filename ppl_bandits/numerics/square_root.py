"""Gaussian updates in square-root form.

A Gaussian is a mean and a `root` with covariance `root @ root.T`. No Gram matrix is ever
formed, so the covariance stays positive definite on uncentred or collinear features.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.numerics.batching import rarely
from ppl_bandits.numerics.newton import project, transform
from ppl_bandits.types import Floats

_TINY = 4
_SMALL = 32
_ROUNDING = 2.0**-53
_TOLERATED = 0.3  # rounding error, in posterior standard deviations
_STEEP = 1e16  # a variance that falls by more than this factor costs Potter half its digits


def shrink_root(root: Array, projection: Array, precision: Array | float = 1.0) -> Array:
    """Add `precision * x x^T` to the inverse covariance, given `projection = x @ root`.

    This is Potter's rank-one update.
    """
    variance = 1 + precision * (projection**2).sum()
    gain = precision / (variance + jnp.sqrt(variance))
    shrunk = root - jnp.outer(gain * transform(root, projection), projection)
    return rarely(variance > _STEEP, lambda: _shrink_steeply(root, projection, variance), shrunk)


def _shrink_steeply(root: Array, projection: Array, variance: Array) -> Array:
    """Reflect the observed direction into one column, and scale that: nothing then cancels."""
    unit = projection / jnp.linalg.norm(projection)
    pivot = jnp.argmax(jnp.abs(unit))
    along = root @ unit
    mirror = (along + jnp.sign(unit[pivot]) * root[:, pivot]) / (1 + jnp.abs(unit[pivot]))
    return (root - jnp.outer(mirror, unit)).at[:, pivot].set(along / jnp.sqrt(variance))


def imprecise(
    mean: Array,
    root: Array,
    x: Array,
    precision: Array | float = 0.0,
    count: Array | float = 100.0,
    unit: Array | float = 1.0,
) -> Array:
    """Tell whether rounding blurs what a Gaussian says of the rows `x` `[rows, size]`.

    Then an update takes rounding errors for evidence. `precision` is that of an observation
    which is yet to be absorbed. The mean has gathered the errors of about `count` earlier ones.
    `unit` is a factor on all standard deviations.
    """
    sizes = jnp.sqrt((x**2).sum(0))
    variance = ((x @ root) ** 2).sum()
    of_root = ((sizes[:, None] * jnp.abs(root)).sum(0) ** 2).sum()
    of_mean = ((sizes * jnp.abs(mean)).sum() / unit) ** 2 * (1 + precision * variance)
    return ~((of_root + (1 + count / 3) * of_mean) * (_ROUNDING / _TOLERATED) ** 2 <= variance)


def surely_precise(
    mean: Floats, root: Floats, x: Floats, variance: float, precision: float, count: float = 100.0
) -> bool:
    """Rule out in NumPy, by cheap bounds, that `imprecise` objects to a row of this `variance`."""
    of_root = float(np.vdot(root, root))
    of_mean = float(mean.dot(mean)) * (1 + precision * variance)
    error = float(x.dot(x)) * (of_root + (1 + count / 3) * of_mean)
    return error * (_ROUNDING / _TOLERATED) ** 2 <= variance


def absorb_row(mean: Array, root: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Condition on `y ~ N(x @ w, 1)`; also return the squared standardised surprise."""
    projection = project(x, root)
    variance = 1 + (projection**2).sum()
    error = y - (x * mean).sum()
    new_mean = mean + transform(root, projection) * (error / variance)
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


def compress_by_key(roots: Array, key: Array, rows: Array) -> Array:
    """Add `rows` `[count, ..., size]` to the Gram matrices whose `roots` their `key` picks."""

    def merged(root: Array, new: Array) -> Array:
        return compress(jnp.concatenate([root, jnp.moveaxis(new, 0, -2)], -2))

    if len(key) == 1:
        return roots.at[key[0]].set(merged(roots[key[0]], rows))
    # In the order of their keys, a window of rows at a time goes into one root. Rows of 0 go last.
    key = jnp.where(rows.reshape(len(key), -1).any(-1), key, len(roots))
    width = min(len(key), max(4 * rows.shape[-1], 32))
    order = jnp.argsort(key)
    key = jnp.pad(key[order], (0, width), constant_values=len(roots))
    order = jnp.pad(order, (0, width))

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        roots, start = carry
        same = jax.lax.dynamic_slice_in_dim(key, start, width) == key[start]
        window = rows[jax.lax.dynamic_slice_in_dim(order, start, width)]
        root = merged(roots[key[start]], jnp.where(same, window.T, 0.0).T)
        return roots.at[key[start]].set(root), start + same.sum()

    start = roots, jnp.zeros((), int)
    return jax.lax.while_loop(lambda carry: key[carry[1]] < len(roots), step, start)[0]


def inverse_root(matrix: Array) -> Array:
    """Return an upper-triangular root of each positive definite matrix's inverse.

    Many tiny matrices are quicker as whole-array arithmetic than as one library call each.
    """
    size = matrix.shape[-1]
    if size > _TINY:
        identity = jnp.broadcast_to(jnp.eye(size), matrix.shape)
        return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).mT
    # Gram-Schmidt on the unit vectors, under the inner product that the matrix defines.
    columns: list[Array] = []
    for place, unit in enumerate(jnp.eye(size)):
        along = [(column * matrix[..., place]).sum(-1, keepdims=True) for column in columns]
        rest = unit - sum(a * column for a, column in zip(along, columns, strict=True))
        length = matrix[..., place, place, None] - sum(a**2 for a in along)
        columns.append(rest * jax.lax.rsqrt(length))
    return jnp.stack(columns, -1)


def quick_inverse_root(matrix: Array) -> Array:
    """Do as `inverse_root`, where no derivative is needed.

    LAPACK spends longer on a call than on a small matrix. So this reduces the matrix to its
    Cholesky factor in a loop, and the same row operations make that factor's inverse.
    """
    size = matrix.shape[-1]
    if not _TINY < size <= _SMALL:
        return inverse_root(matrix)
    columns = jnp.arange(size)
    rows = columns[:, None]

    # One square holds both: the inverse grows in the columns that the matrix has left empty.
    def eliminate(place: Array, both: Array) -> Array:
        row = jax.lax.dynamic_index_in_dim(both, place, -2)
        scale = jax.lax.rsqrt(jax.lax.dynamic_index_in_dim(row, place, -1))
        # With `where`, XLA would fuse the row into the next step, and copy the square for it.
        row = jax.lax.dynamic_update_index_in_dim(scale * row, scale, place, -1)
        column = row.mT  # what is left of the matrix stays symmetric
        reduced = jnp.where(columns == place, 0.0, both) - column * row
        return jnp.where(rows == place, row, jnp.where(rows > place, reduced, both))

    return jnp.tril(jax.lax.fori_loop(0, size, eliminate, matrix)).mT
