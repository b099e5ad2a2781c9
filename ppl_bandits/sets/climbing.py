"""Climbs from several places of a chart at once, by projected limited-memory BFGS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.batching import select
from ppl_bandits.sets.charts import Chart, dots

Measure = Callable[[Array], tuple[Array, Array]]
"""Gives the heights and the gradients of points `[climbs, dim]`. None of them is NaN."""

# Lengths are shares of the set's size.
_FIRST_MOVE = 0.02
_ROUGHLY = 1e-4  # every climb goes on until its moves are so short, which ranks the peaks
_EXACTLY = 1e-10  # and the highest one until they are so short
_ROUGH_STEPS = 30
_REMEMBERED = 8
_PATIENCE = 4  # failed steps in a row, after which a climb forgets the curvature

_each = jax.vmap(select)


class Spot(NamedTuple):
    """Where each climb stands."""

    place: Array
    height: Array
    gradient: Array

    @classmethod
    def unmeasured(cls, chart: Chart, places: Array) -> "Spot":
        """Return spots that any measured ones replace."""
        return cls(places, jnp.full(len(places), -jnp.inf), jnp.zeros_like(chart.points(places)))


class _Memory(NamedTuple):
    """The latest moves `[climbs, remembered, coordinates]`, and the slope that each one lost."""

    moves: Array
    losses: Array

    def turned(self, slope: Array, rate: Array) -> Array:
        """Return the way to the top, by the two-loop recursion. Unexplored axes get `rate`."""
        pairs = self.moves.swapaxes(0, 1), self.losses.swapaxes(0, 1)
        bends = dots(*pairs)
        inverses = jnp.where(bends > 0, 1 / bends, 0)

        def take_out(rest: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
            move, loss, inverse = pair
            share = inverse * dots(move, rest)
            return rest - share * loss, share

        def put_back(way: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            move, loss, inverse, share = pair
            return way + (share - inverse * dots(loss, way)) * move, None

        rest, shares = jax.lax.scan(take_out, slope, (*pairs, inverses))
        return jax.lax.scan(put_back, rate * rest, (*pairs, inverses, shares), reverse=True)[0]


class _Climbs(NamedTuple):
    here: Spot
    memory: _Memory
    way: Array
    """The next move to try, before it is brought back into the set."""
    failures: Array


def is_moving(moves: Array, heights: Array, is_early: Array) -> Array:
    """Tell whether a search should go on, given the length of each climb's move."""
    return (is_early & (moves > _ROUGHLY).any()) | (moves[heights.argmax()] > _EXACTLY)


def climb(measure: Measure, chart: Chart, starts: Array, most_steps: int) -> Spot:
    """Return the top that each start leads to. No step depends on the unit of the heights."""

    def step(carry: tuple[_Climbs, Array]) -> tuple[_Climbs, Array]:
        climbs, steps = carry
        trial = chart.nearest(climbs.here.place + climbs.way)
        there = Spot(trial, *measure(chart.points(trial)))
        onward = _onward(chart, climbs, there, is_first=steps == 0)
        return _each(there.height >= climbs.here.height, onward, _back(chart, climbs)), steps + 1

    def unfinished(carry: tuple[_Climbs, Array]) -> Array:
        climbs, steps = carry
        moving = is_moving(_length(climbs.way)[:, 0], climbs.here.height, steps < _ROUGH_STEPS)
        return (steps == 0) | (moving & (steps < most_steps))

    count, size = starts.shape
    nothing = jnp.zeros((count, _REMEMBERED, size))
    first = _Climbs(
        here=Spot.unmeasured(chart, starts),
        memory=_Memory(nothing, nothing),
        way=jnp.zeros_like(starts),
        failures=jnp.zeros(count, int),
    )
    return jax.lax.while_loop(unfinished, step, (first, jnp.array(0)))[0].here


def _length(vectors: Array) -> Array:
    return jnp.abs(vectors).max(-1, keepdims=True)


def _stretched(vectors: Array, length: Array | float) -> Array:
    return jnp.where(_length(vectors) > 0, vectors / _length(vectors) * length, 0)


def _open_slope(chart: Chart, spot: Spot) -> Array:
    """Return the part of the slope that the surface does not block."""
    slope = chart.slopes(spot.gradient)
    return chart.along(spot.place, slope, slope)


def _onward(chart: Chart, climbs: _Climbs, there: Spot, is_first: Array) -> _Climbs:
    """Move to a spot that is no lower, and plan the next move."""

    def along(vectors: Array) -> Array:
        return chart.along(there.place, chart.slopes(there.gradient), vectors)

    slope = _open_slope(chart, there)
    move = along(there.place - climbs.here.place)
    loss = along(_open_slope(chart, climbs.here)) - slope
    memory: _Memory = jax.tree.map(
        lambda new, old: jnp.concatenate([new[:, None], old[:, :-1]], axis=1),
        _Memory(move, loss),
        climbs.memory,
    )
    unit_loss = _stretched(loss, 1.0)  # the square of a huge or tiny one would be out of range
    rate = dots(move, unit_loss) / dots(loss, unit_loss)
    way = along(memory.turned(slope, rate))
    way = _stretched(way, _length(way).clip(max=1))
    is_curved = ((rate > 0) & (dots(way, slope) > 0))[:, 0] & ~is_first
    # Where the ground does not curve down, the climb goes straight up with longer and longer moves.
    length = jnp.where(is_first, _FIRST_MOVE, (4 * _length(climbs.way)).clip(max=1))
    return _Climbs(
        here=there,
        memory=_each(is_curved, memory, _forgotten(memory)),
        way=_each(is_curved, way, _stretched(slope, length)),
        failures=jnp.zeros_like(climbs.failures),
    )


def _back(chart: Chart, climbs: _Climbs) -> _Climbs:
    """Plan a shorter move after one that went down."""
    shorter = climbs._replace(way=climbs.way / 4, failures=climbs.failures + 1)
    # The curvature may lead into a bound that is near, where the slope itself does not.
    straight = _stretched(_open_slope(chart, climbs.here), _length(shorter.way))
    afresh = shorter._replace(memory=_forgotten(climbs.memory), way=straight)
    return _each(shorter.failures == _PATIENCE, afresh, shorter)


def _forgotten(memory: _Memory) -> _Memory:
    return _Memory(jnp.zeros_like(memory.moves), jnp.zeros_like(memory.losses))
