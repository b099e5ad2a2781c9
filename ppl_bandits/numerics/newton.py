"""Damped Newton minimisation of a sum of independent blocks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.numerics.batching import all_finite, in_batches, rarely, select

FUSED = 32
"""Up to this size, a product that fuses with the code around it beats a library's."""

_TANGENT_ROOM = 4  # times the usual batch, since a product of matrices needs many columns

Expansion = tuple[Array, Array, Array]
"""A value, a gradient `[blocks, size]` and a Hessian `[blocks, size, size]`."""


class Minimum(NamedTuple):
    """Where the search ended; `root @ root.T` is the inverse Hessian of each block."""

    point: Array
    root: Array
    value: Array
    converged: Array
    definite: Array


def transform(root: Array, u: Array) -> Array:
    """Multiply each block of `u` `[blocks, size]` by its matrix."""
    if root.shape[-1] > FUSED:
        return jnp.matvec(root, u)
    return (root * u[..., None, :]).sum(-1)


def project(x: Array, root: Array) -> Array:
    """Multiply each block's matrix by `x` `[blocks, size]` from the left."""
    if root.shape[-1] > FUSED:
        return jnp.vecmat(x, root)
    return (x[..., None] * root).sum(-2)


def expand(
    function: Callable[[Array], Array], point: Array, root: Array, numbers: int = 0
) -> Expansion:
    """Expand `u -> function(point + root @ u)` to second order at 0.

    Differentiating along `root` keeps the Hessian near the identity however the features are
    scaled. `numbers` is about how many one call of the function computes.
    """
    return whitened(derivatives(function, point, root, numbers), root)


def derivatives(
    function: Callable[[Array], Array], point: Array, root: Array, numbers: int
) -> Expansion:
    """Return the value, the gradient and `hessian @ root`. Those of several terms add up.

    Blocks do not interact, so one tangent serves a column of all of them.
    """
    (value, gradient), linear = jax.linearize(jax.value_and_grad(function), point)
    columns = in_batches(
        lambda tangent: linear(tangent)[1],
        jnp.moveaxis(root, 2, 0),
        max(numbers, point.size) // _TANGENT_ROOM + 1,
    )
    return value, gradient, jnp.moveaxis(columns, 0, 2)


def whitened(found: Expansion, root: Array) -> Expansion:
    """Turn `derivatives` along a root into what `expand` returns."""
    value, gradient, columns = found
    return value, project(gradient, root), root.mT @ columns


def _inverse_root(hessian: Array) -> tuple[Array, Array]:
    """Return a root of the inverse Hessian, made definite if need be, and whether it was."""
    scale = jax.lax.rsqrt(jnp.clip(jnp.abs(jnp.diagonal(hessian, 0, -2, -1)), 1e-12, 1e300))
    balanced = hessian * scale[..., None] * scale[..., None, :]
    lower = jnp.linalg.cholesky(balanced)
    definite = all_finite(lower)

    def repaired() -> Array:
        values, vectors = jnp.linalg.eigh(balanced)
        values = jnp.maximum(jnp.abs(values), 1e-6 * jnp.maximum(jnp.abs(values).max(), 1))
        factor: Array = jnp.linalg.cholesky((vectors * values[..., None, :]) @ vectors.mT)
        return factor

    lower = rarely(~definite & all_finite(balanced), repaired, lower)
    identity = jnp.broadcast_to(jnp.eye(hessian.shape[-1]), hessian.shape)
    return scale[..., None] * solve_triangular(lower, identity, lower=True).mT, definite


class _Search(NamedTuple):
    best: Minimum
    direction: Array
    decrement: Array
    length: Array
    steps: Array


def minimise(
    expansion: Callable[[Array, Array], Expansion],
    start: Array,
    root: Array,
    max_steps: int,
    tolerance: float,
) -> Minimum:
    """Minimise until the Newton step is shorter than `tolerance` standard deviations.

    `expansion(point, root)` is as from `expand`. An upper-triangular `root` stays so.
    """

    def step(search: _Search) -> _Search:
        best = search.best
        point = best.point + search.length * search.direction
        value, gradient, hessian = expansion(point, best.root)
        factor, definite = _inverse_root(hessian)
        slope = project(gradient, factor)
        decrement = (slope**2).sum()
        new_root = best.root @ factor
        # Within a hundredth of a standard deviation, rounding in the sum can hide the gain.
        slack = jnp.where(search.decrement < 1e-4, 1e-4, 0.0) + 1e-14 * jnp.abs(value)
        gained = value <= best.value - 1e-4 * search.length * search.decrement + slack
        # A Hessian far from the identity lost digits, so it is taken again along its own root.
        settled = jnp.abs(factor).max() * jnp.sqrt(jnp.abs(hessian).max()) < 1e4
        converged = (decrement < tolerance**2) & (settled | ~definite)
        taken = _Search(
            Minimum(point, new_root, value, converged, definite),
            -transform(new_root, slope),
            decrement,
            jnp.minimum(1.0, 8 * search.length),
            search.steps + 1,
        )
        shortened = search._replace(length=search.length / 4, steps=search.steps + 1)
        return select(gained & all_finite((value, decrement, new_root)), taken, shortened)

    no = jnp.array(False)
    first = Minimum(start, root, jnp.array(jnp.inf), no, no)
    search = jax.lax.while_loop(
        lambda search: ~search.best.converged & (search.steps < max_steps),
        step,
        _Search(first, jnp.zeros_like(start), jnp.array(0.0), jnp.array(1.0), jnp.array(0)),
    )
    best = search.best
    return best._replace(point=best.point + jnp.where(best.converged, search.direction, 0.0))
