"""Convex sets on which a linear function has its maximum in closed form."""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.labels import check_unlabelled
from ppl_bandits.numerics import random
from ppl_bandits.system.arguments import check_integer, check_number
from ppl_bandits.types import Floats, Key, Numbers


class ConvexSet(eqx.Module):
    """A bounded set of feature vectors, any of which can be played.

    A subclass gives `center`, `furthest` and `sample`. Its fields become arrays, so declare a size
    as `dim: int = equinox.field(static=True)`. A score that is not linear is climbed within mixes
    of the points that `furthest` returns.

    Attributes
    ----------
    center
        A point `[dim]` inside the set.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import jax, jax.numpy as jnp
    >>> class Cube(pb.extend.ConvexSet):
    ...     center: jax.Array
    ...     def furthest(self, direction):
    ...         return self.center + jnp.sign(direction)
    ...     def sample(self, key):
    ...         return self.center + jax.random.uniform(key, self.center.shape, float, -1, 1)
    """

    center: eqx.AbstractVar[Numbers]

    @abc.abstractmethod
    def furthest(self, direction: Array) -> Array:
        """Return a point that maximises `direction @ point`.

        Parameters
        ----------
        direction
            A vector `[dim]`, scaled so that its largest entry is 1 in size.

        Returns
        -------
        jax.Array
            A point `[dim]` of the set.
        """

    @abc.abstractmethod
    def sample(self, key: Key) -> Array:
        """Return a uniformly random point.

        Parameters
        ----------
        key
            A JAX random key.

        Returns
        -------
        jax.Array
            A point `[dim]` of the set.
        """


def finite(name: str, data: object, ndim: int) -> Floats:
    """Return a copy of `data` as a finite vector or matrix."""
    check_unlabelled(name, data)
    array = np.array(as_array(name, data), float)
    if array.ndim != ndim or not array.size:
        kind = "a vector" if ndim == 1 else "a matrix"
        raise ValueError(f"{name} must be {kind} with entries, but has shape {array.shape}.")
    return array


def scaled(directions: Array) -> Array:
    """Scale directions `[..., dim]` as `ConvexSet.furthest` takes them."""
    return directions / jnp.abs(directions).max(-1, keepdims=True)


def _in_unit_ball(key: Key, dim: int) -> Array:
    """Drop two coordinates of a point on a sphere, which leaves the rest uniform in the ball."""
    x = random.normal(key, (dim + 2,))
    point: Array = x[:dim] / jnp.linalg.norm(x)
    return point


class Ball(ConvexSet):
    """The vectors that lie within `radius` of `center`.

    Parameters
    ----------
    dim
        The number of entries in a vector.
    radius
        The greatest distance from the centre.
    center
        A vector `[dim]`, which is the origin by default.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.sets.Ball(3, radius=2.0).center
    array([0., 0., 0.])
    """

    center: Numbers
    radius: Numbers

    def __init__(self, dim: int, radius: float = 1.0, center: npt.ArrayLike | None = None) -> None:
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
        return jnp.asarray(self.center + self.radius * _in_unit_ball(key, len(self.center)))


class Ellipsoid(ConvexSet):
    """The vectors x with `(x - center) @ inv(shape) @ (x - center) <= 1`.

    Parameters
    ----------
    center
        A vector `[dim]`.
    shape
        A positive definite matrix `[dim, dim]`, like a covariance. Its eigenvalues are the squared
        semi-axes.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.sets.Ellipsoid([1, 0], [[4, 0], [0, 1]]).center
    array([1., 0.])
    """

    center: Numbers
    root: Numbers

    def __init__(self, center: npt.ArrayLike, shape: npt.ArrayLike) -> None:
        self.center = finite("center", center, 1)
        matrix = finite("shape", shape, 2)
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
        return jnp.asarray(self.center + self.root @ _in_unit_ball(key, len(self.center)))


class Box(ConvexSet):
    """The vectors whose entries each lie between two bounds.

    Parameters
    ----------
    low, high
        The finite bounds, with an entry for each feature. Equal bounds fix an entry, as for an
        intercept.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.sets.Box([1, 0], [1, 10]).center
    array([1., 5.])
    """

    low: Numbers
    high: Numbers

    def __init__(self, low: npt.ArrayLike, high: npt.ArrayLike) -> None:
        if np.ndim(low) == np.ndim(high) == 0:
            raise ValueError("low and high need an entry for each feature, as in Box([0], [1]).")
        if np.isinf(np.hstack([low, high]).astype(float)).any():
            raise ValueError("The box is unbounded, so it has no best point. Give finite bounds.")
        self.low = finite("low", low, 1)
        self.high = finite("high", high, 1)
        if self.low.shape != self.high.shape:
            raise ValueError(
                f"low and high need the same length, but have {len(self.low)} and {len(self.high)}."
            )
        if (crossed := self.low > self.high).any():
            raise ValueError(f"The box is empty: low is above high at entry {crossed.argmax()}.")

    @property  # type: ignore[misc]
    def center(self) -> Numbers:  # type: ignore[override]
        """The midpoint."""
        return (self.low + self.high) / 2

    def furthest(self, direction: Array) -> Array:
        """Return the corner that `direction` points to."""
        return jnp.where(direction > 0, self.high, self.low)

    def sample(self, key: Key) -> Array:
        """Return a uniformly random point."""
        return jnp.asarray(self.low + (self.high - self.low) * random.uniform(key, self.low.shape))
