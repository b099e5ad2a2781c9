"""Finds the highest point of any function over a convex set, by climbing from several starts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, rarely
from ppl_bandits.sets.charts import Hull, extremes, mixes, whole_chart
from ppl_bandits.sets.climbing import Measure, Spot, climb, is_moving
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.types import Key

Height = Callable[[Array], Array]
"""Gives one number to a point `[dim]`."""

_SCATTER = 256  # points in one dimension; more dimensions get up to eight times as many
_AT_ONCE = 64
_UNIFORM = 32
_STARTS = 16
_HIGHEST = 128  # points of the scatter, among which the starts are sought
_MOST_STEPS = 500
_STEPS_IN_A_HULL = 60
_DIFFERENCE = 1e-6  # of the extent of the set


def highest(height: Height, points: ConvexSet, key: Key) -> tuple[Array, Array]:
    """Return the highest point found, and whether `height` is NaN on a part of the set.

    The climbs start at the peaks of a random scatter, so a peak that is far narrower than the
    scatter's gaps can be missed. A point whose height is NaN counts as the lowest.
    """
    key_inside, key_scatter = random.split(key)
    count = _SCATTER * min(len(points.center) ** 2, 8)
    inside = jax.vmap(points.sample)(random.key_array(key_inside, _UNIFORM)).astype(float)
    chart = whole_chart(points)
    if chart is None:
        places = scatter = mixes(points, inside, key_scatter, count - _UNIFORM)
    else:
        places = chart.scatter(key_scatter, count - _UNIFORM)
        scatter = chart.points(places)
    heights = jax.lax.map(height, jnp.concatenate([inside, scatter]), batch_size=_AT_ONCE)
    # NaN on the surface alone, as for x log(x) at 0, hides nothing.
    has_holes = jnp.isnan(heights[:_UNIFORM]).any()
    extent = jnp.ptp(scatter, axis=0)
    starts = places[_peaks(_shares(scatter - scatter[0], extent), _ranked(heights[_UNIFORM:]))]
    measure = _measure(height, _DIFFERENCE * extent)
    if chart is None:
        hull, tops = _climb_in_hulls(measure, points, starts, extent)
        found = hull.points(tops.place)
    else:
        tops = climb(measure, chart, starts, most_steps=_MOST_STEPS)
        found = chart.points(tops.place)
    return found[tops.height.argmax()], has_holes


def _ranked(heights: Array) -> Array:
    return jnp.where(jnp.isnan(heights), -jnp.inf, heights)


def _shares(lengths: Array, extent: Array) -> Array:
    """Divide by the set's extent along each axis. An entry that the set fixes gives 0."""
    return jnp.where(extent > 0, lengths / extent, 0)


def _peaks(points: Array, heights: Array) -> Array:
    """Return the high points that lie furthest from a higher one, so each on its own hill."""
    high = jax.lax.top_k(heights, _HIGHEST)[1]
    distances = ((points[high, None] - points[high]) ** 2).sum(-1)
    is_higher = jnp.tri(len(high), k=-1, dtype=bool)
    isolation = jnp.where(is_higher, distances, jnp.inf).min(-1)
    return high[jax.lax.top_k(isolation, _STARTS)[1]]


def _measure(height: Height, steps: Array) -> Measure:
    """Use JAX's gradient, and differences over `steps` wherever it has none that is finite."""

    def differences(point: Array, middle: Array) -> Array:
        def along(axis: Array) -> Array:
            sides = jnp.array([1.0, -1.0])
            moves = jnp.where(jnp.arange(len(steps)) == axis, sides[:, None] * steps, 0)
            rises = sides * (jax.vmap(height)(point + moves) - middle)
            return rises.mean(where=jnp.isfinite(rises))

        return _shares(jax.lax.map(along, jnp.arange(len(steps))), steps)

    def at(point: Array) -> tuple[Array, Array]:
        try:
            value, gradient = jax.value_and_grad(height)(point)
        except (ValueError, NotImplementedError):  # as through a while_loop or a callback
            value = height(point)
            gradient = jnp.full_like(point, jnp.nan)
        lacking = jnp.isfinite(value) & ~all_finite(gradient)
        gradient = rarely(lacking, lambda: differences(point, value), gradient)
        return _ranked(value), jnp.where(jnp.isfinite(gradient), gradient, 0)

    return jax.vmap(at)


class _Widening(NamedTuple):
    hull: Hull
    tops: Spot
    rounds: Array
    goes_on: Array


def _climb_in_hulls(
    measure: Measure, points: ConvexSet, starts: Array, extent: Array
) -> tuple[Hull, Spot]:
    """Climb within a hull, widen it by the set's furthest point uphill, and repeat."""
    dim = starts.shape[1]

    def widen(last: _Widening) -> _Widening:
        before = last.hull.points(last.tops.place)
        uphill = extremes(points, last.tops.gradient)
        has_way = last.tops.gradient.any(-1) & jnp.isfinite(uphill).all(-1)
        uphill = jnp.where(has_way[:, None], uphill, before)
        hull, places = last.hull.widened(last.tops.place, uphill, last.rounds)
        tops = climb(measure, hull, places, most_steps=_STEPS_IN_A_HULL)
        moves = jnp.abs(_shares(hull.points(tops.place) - before, extent)).max(-1)
        moves = jnp.where(tops.height > last.tops.height, moves, 0)
        goes_on = is_moving(moves, tops.height, is_early=last.rounds < 4 + 2 * dim)
        # The first round only measures the gradients at the starts.
        goes_on = (last.rounds == 0) | (goes_on & (last.rounds < 20 + 5 * dim))
        return _Widening(hull, tops, last.rounds + 1, goes_on)

    hull, places = Hull.around(starts)
    first = _Widening(hull, Spot.unmeasured(hull, places), jnp.array(0), jnp.array(True))
    end = jax.lax.while_loop(lambda last: last.goes_on, widen, first)
    return end.hull, end.tops
