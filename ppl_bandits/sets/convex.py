"""Convex sets on which a linear function has its maximum in closed form."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.labels import check_unlabelled
from ppl_bandits.numerics import random
from ppl_bandits.numerics.types import Floats, Key
from ppl_bandits.system.arguments import check_integer, check_number


class ConvexSet(eqx.Module):
    """A bounded set of feature vectors. `center` is a point `[dim]` inside it.

    Fields become arrays, so declare a size as `dim: int = equinox.field(static=True)`.
    """

    center: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def furthest(self, direction: Array) -> Array:
        """Return a point that maximises `direction @ point`. The largest entry is 1 in size."""

    @abc.abstractmethod
    def sample(self, key: Key) -> Array:
        """Return a uniformly random point."""


def finite(name: str, data: Any, ndim: int) -> Floats:
    """Return a copy of `data` as a finite vector or matrix."""
    check_unlabelled(name, data)
    array = np.array(as_array(name, data), float)
    if array.ndim != ndim or not array.size:
        kind = "a vector" if ndim == 1 else "a matrix"
        raise ValueError(f"{name} must be {kind} with entries, but has shape {array.shape}.")
    return array


def _in_unit_ball(key: Key, dim: int) -> Array:
    """Drop two coordinates of a point on a sphere, which leaves the rest uniform in the ball."""
    x = random.normal(key, (dim + 2,))
    point: Array = x[:dim] / jnp.linalg.norm(x)
    return point


class Ball(ConvexSet):
    """The vectors of length `dim` within `radius` of `center`, which is the origin by default."""

    center: Any
    radius: Any

    def __init__(self, dim: int, radius: float = 1.0, center: Any = None) -> None:
        dim = check_integer("dim", dim)
        self.radius = np.asarray(check_number("radius", radius, above=True))
        self.center = np.zeros(dim) if center is None else finite("center", center, 1)
        if len(self.center) != dim:
            raise ValueError(f"center must have dim={dim} entries, but has {len(self.center)}.")

    def furthest(self, direction: Array) -> Array:
        """Go straight out to the surface."""
        point: Array = self.center + self.radius * direction / jnp.linalg.norm(direction)
        return point

    def sample(self, key: Key) -> Array:
        """Return a uniformly random point."""
        point: Array = self.center + self.radius * _in_unit_ball(key, len(self.center))
        return point


class Ellipsoid(ConvexSet):
    """The vectors x with `(x - center) @ inv(shape) @ (x - center) <= 1`.

    `shape` is positive definite, like a covariance: its eigenvalues are the squared semi-axes.
    """

    center: Any
    root: Any

    def __init__(self, center: Any, shape: Any) -> None:
        self.center, matrix = finite("center", center, 1), finite("shape", shape, 2)
        dim = len(self.center)
        if matrix.shape != (dim, dim) or not np.allclose(matrix, matrix.T, atol=0):
            raise ValueError(f"shape must be a symmetric {dim} by {dim} matrix, to match center.")
        try:
            self.root = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            raise ValueError(
                "shape is not positive definite, so it describes no ellipsoid. Its eigenvalues "
                "are the squared semi-axes: make them all positive."
            ) from None

    def furthest(self, direction: Array) -> Array:
        """Go straight out in the coordinates in which the set is a ball."""
        turned = direction @ self.root
        point: Array = self.center + self.root @ (turned / jnp.linalg.norm(turned))
        return point

    def sample(self, key: Key) -> Array:
        """Return a uniformly random point."""
        point: Array = self.center + self.root @ _in_unit_ball(key, len(self.center))
        return point


class Box(ConvexSet):
    """The vectors from `low` to `high`. Equal bounds fix an entry, as for an intercept."""

    low: Any
    high: Any

    def __init__(self, low: Any, high: Any) -> None:
        if np.ndim(low) == np.ndim(high) == 0:
            raise ValueError("low and high need an entry for each feature, as in Box([0], [1]).")
        if np.isinf(np.hstack([low, high]).astype(float)).any():
            raise ValueError("The box is unbounded, so it has no best point. Give finite bounds.")
        self.low, self.high = finite("low", low, 1), finite("high", high, 1)
        if self.low.shape != self.high.shape:
            raise ValueError(
                f"low and high need the same length, but have {len(self.low)} and {len(self.high)}."
            )
        if (crossed := self.low > self.high).any():
            raise ValueError(f"The box is empty: low is above high at entry {crossed.argmax()}.")

    @property  # type: ignore[misc]
    def center(self) -> Any:
        """The midpoint."""
        return (self.low + self.high) / 2

    def furthest(self, direction: Array) -> Array:
        """Return the corner that `direction` points to."""
        return jnp.where(direction > 0, self.high, self.low)

    def sample(self, key: Key) -> Array:
        """Return a uniformly random point."""
        point: Array = self.low + (self.high - self.low) * random.uniform(key, self.low.shape)
        return point
