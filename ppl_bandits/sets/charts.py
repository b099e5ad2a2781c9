"""Coordinates in which a convex set has about unit size, and a nearest point in closed form.

A box is a stretched cube, and an ellipsoid a stretched ball. Any other set tells only its extreme
points, so a part of it is charted by the weights in a mix of those.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.sets.convex import Ball, Box, ConvexSet, Ellipsoid, scaled
from ppl_bandits.types import Floats, Key

_OVERSHOOT = 0.05  # a scatter reaches so far past the surface, and what lies outside lands on it
_INWARDS = 1e-13
_EXTREMES = 32
_MIXED = 3  # points in each mix of a scatter


def dots(first: Array, second: Array) -> Array:
    """Return the inner products of rows, as a column."""
    return (first * second).sum(-1, keepdims=True)


class Chart(eqx.Module):
    """An affine map from places `[count, coordinates]` to points `[count, dim]` of a set."""

    @abc.abstractmethod
    def points(self, places: Array) -> Array:
        """Return the points at some places."""

    @abc.abstractmethod
    def slopes(self, gradients: Array) -> Array:
        """Turn gradients by the point into gradients by the place."""

    @abc.abstractmethod
    def nearest(self, places: Array) -> Array:
        """Return the nearest places that lie in the set."""

    @abc.abstractmethod
    def along(self, places: Array, slopes: Array, vectors: Array) -> Array:
        """Turn vectors to run along any part of the surface that the slopes press against."""


class WholeChart(Chart):
    """A chart of all of a set."""

    @abc.abstractmethod
    def scatter(self, key: Key, count: int) -> Array:
        """Return random places, spread over the inside and the surface."""


class _Cube(WholeChart):
    box: Box

    def points(self, places: Array) -> Array:
        mixed = (1 - places) * self.box.low + places * self.box.high
        return jnp.clip(mixed, self.box.low, self.box.high)  # against rounding

    def slopes(self, gradients: Array) -> Array:
        return gradients * (self.box.high - self.box.low)

    def nearest(self, places: Array) -> Array:
        return places.clip(0, 1)

    def along(self, places: Array, slopes: Array, vectors: Array) -> Array:
        return jnp.where(jnp.where(slopes > 0, places == 1, places == 0), 0, vectors)

    def scatter(self, key: Key, count: int) -> Array:
        dim = len(self.box.low)
        even = (random.uniform(key, (dim,)) + _even_steps(count, dim)) % 1
        return self.nearest((1 + 2 * _OVERSHOOT) * even - _OVERSHOOT)


def _even_steps(count: int, dim: int) -> Floats:
    """Return points of the unit cube that leave no large gap, however they are shifted."""
    from scipy.stats import qmc

    return np.asarray(qmc.Halton(dim, seed=0).random(count))


class _Round(WholeChart):
    center: Array
    root: Array
    """A matrix that stretches the unit ball, or a radius."""

    def points(self, places: Array) -> Array:
        return self.center + jnp.dot(places, self.root.T)

    def slopes(self, gradients: Array) -> Array:
        return jnp.dot(gradients, self.root)

    def nearest(self, places: Array) -> Array:
        return places / jnp.maximum(1, jnp.linalg.norm(places, axis=-1, keepdims=True))

    def along(self, places: Array, slopes: Array, vectors: Array) -> Array:
        pressed = (dots(places, places) > 1 - 1e-12) & (dots(places, slopes) > 0)
        return vectors - pressed * dots(places, vectors) * places

    def scatter(self, key: Key, count: int) -> Array:
        key_direction, key_radius = random.split(key)
        dim = len(self.center)
        directions = random.normal(key_direction, (count, dim))
        directions /= jnp.linalg.norm(directions, axis=-1, keepdims=True)
        # In many dimensions, uniform points would all lie next to the surface.
        strata = (jnp.arange(count) + random.uniform(key_radius)) / count
        radii = (1 + _OVERSHOOT) * strata ** (1 / min(dim, 3))
        return self.nearest(radii[:, None] * directions)


def whole_chart(points: ConvexSet) -> WholeChart | None:
    """Return a chart of all of a set, if its kind has one."""
    if type(points) is Box:
        return _Cube(points)
    if type(points) is Ball:
        return _Round(jnp.asarray(points.center), jnp.asarray(points.radius))
    if type(points) is Ellipsoid:
        return _Round(jnp.asarray(points.center), jnp.asarray(points.root))
    return None


class Hull(Chart):
    """For each of several searches, the mixes of some points of a set. A place holds the weights.

    Adding the extreme point that the gradient leads to, and searching again, is simplicial
    decomposition: Frank and Wolfe's method, with all the weights revised at each step.
    """

    corners: Array
    """`[searches, corners, dim]`. The first is where the search began, and what it has dropped."""

    @classmethod
    def around(cls, starts: Array) -> tuple["Hull", Array]:
        """Return the hulls of one point each, and the places of those points."""
        count, dim = starts.shape
        size = 2 * dim + 2
        weights = jnp.zeros((count, size)).at[:, 0].set(1.0)
        return cls(jnp.repeat(starts[:, None], size, axis=1)), weights

    def points(self, places: Array) -> Array:
        """Mix the corners."""
        return (places[..., None] * self.corners).sum(1)

    def slopes(self, gradients: Array) -> Array:
        """Return how much higher than the first each corner lies, on the tangent plane."""
        return ((self.corners - self.corners[:, :1]) * gradients[:, None]).sum(-1)

    def nearest(self, places: Array) -> Array:
        """Project onto the simplex, without the usual sort, which is slow on a CPU."""
        places -= places.max(-1, keepdims=True)
        above = places[:, None] >= places[..., None]
        levels = (jnp.where(above, places[:, None], 0).sum(-1) - 1) / above.sum(-1)
        return jnp.maximum(places - levels.max(-1, keepdims=True), 0)

    def along(self, places: Array, slopes: Array, vectors: Array) -> Array:
        """Keep the sum of the weights, and give none to an unused corner that lies lower."""
        free = (places > 0) | (slopes > dots(places, slopes))
        return jnp.where(free, vectors - vectors.mean(-1, where=free, keepdims=True), 0)

    def widened(self, places: Array, new: Array, added: Array) -> tuple["Hull", Array]:
        """Add a corner to hulls that were `added` so many before. The points stay where they are.

        Once the hulls are full, the lightest corner makes room by merging with the first.
        """
        size = places.shape[1]
        slot = 1 + jnp.where(added < size - 1, added, places[:, 1:].argmin(-1))
        leaving = jnp.arange(size) == slot[:, None]
        merging = jnp.where(leaving.at[:, 0].set(True), places, 0)
        weight = merging.sum(-1, keepdims=True)
        first = jnp.where(weight > 0, self.points(merging / weight), self.corners[:, 0])
        corners = jnp.where(leaving[..., None], new[:, None], self.corners)
        places = jnp.where(leaving, 0, places).at[:, :1].set(weight)
        return Hull(corners.at[:, 0].set(first)), places


def extremes(points: ConvexSet, directions: Array) -> Array:
    """Return the furthest point in each direction, moved a hair towards the centre.

    Rounding may leave a corner just outside, where a score such as a square root is NaN.
    """
    furthest = jax.vmap(points.furthest)(scaled(directions))
    return furthest + _INWARDS * (points.center - furthest)


def mixes(points: ConvexSet, inside: Array, key: Key, count: int) -> Array:
    """Return random points of any set: mixes of its extreme points and of some from `inside`."""
    key_directions, key_members, key_weights = random.split(key, 3)
    directions = random.normal(key_directions, (_EXTREMES, inside.shape[1]))
    pool = jnp.concatenate([extremes(points, directions), inside])
    # Extreme points are picked more often, since mixing draws everything towards the middle.
    members = random.uniform(key_members, (count, _MIXED)) ** 2 * len(pool)
    hull = Hull(pool[members.astype(int)])
    weights = -jnp.log1p(-random.uniform(key_weights, (count, _MIXED)))
    weights /= weights.sum(-1, keepdims=True)
    return hull.points(hull.nearest((1 + 4 * _OVERSHOOT) * weights))
