"""One trajectory of the No-U-Turn Sampler, in coordinates where the metric is the identity.

This is multinomial NUTS (Betancourt, 2017), with the tree walked leaf by leaf as in Phan, Pradhan
and Jankowiak (2019). One loop serves all the doublings, and what it carries is packed into few
arrays, since XLA compiles a kernel for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.hamiltonian import Point, evaluator, leapfrog

_DIVERGES_ABOVE = 1000.0  # the growth in energy at which a trajectory is given up


class Trajectory(NamedTuple):
    """The point that was picked, and how the way there went."""

    picked: Point[Array]
    """Its position is the move from the start."""
    energy: Array
    """The potential and the kinetic energy together."""
    steps: Array
    acceptance: Array
    diverging: Array


class _Walk(NamedTuple):
    """A trajectory so far. An end is `[3, dim]`: its position, momentum and gradient."""

    steps: Array
    front: Array
    """The end that the next step starts from."""
    back: Array
    picked: Array
    """Among the finished doublings: its position, gradient, log density and energy in a row."""
    candidate: Array
    """The same, within the doubling that is under way."""
    momenta: Array
    """Their sum over every point."""
    starts: Array
    """For each subtree that is open, its first momentum, and `momenta` halfway through that."""
    scalars: Array
    """The log weights behind `picked` and `candidate`, the summed acceptance, and how it ended."""


_GOING = 0.0
_TURNED = 1.0
_DIVERGED = 2.0


def doublings(steps: Array) -> Array:
    """Return how many doublings have begun after so many steps."""
    return 64 - jax.lax.clz(steps.astype(jnp.int64))


def trajectory(
    log_density: Callable[[Array], Array],
    here: Point[Array],
    momentum: Array,
    step_size: Array,
    max_steps: Array,
    max_depth: int,
    word: Array,
) -> Trajectory:
    """Double a path from `here` until it turns back, and pick a point on it by its density.

    `max_steps` is one less than a power of two, and below `2 ** max_depth`. `word` holds 64 random
    bits.
    """
    dim = len(momentum)
    first_energy = (momentum**2).sum() / 2 - here.log_density

    def forwards(doubling: Array) -> Array:
        return (word >> doubling.astype(jnp.uint64)) & 1 == 1

    def step(walk: _Walk) -> _Walk:
        steps = walk.steps + 1
        doubling = doublings(steps) - 1
        leaf = steps - (1 << doubling)
        completes = leaf + 1 == 1 << doubling
        size = jnp.where(forwards(doubling), step_size, -step_size)
        position, before, gradient = walk.front
        there, latest = leapfrog(evaluator(log_density), position, gradient, before, size)
        energy = (latest**2).sum() / 2 - there.log_density
        log_weight = jnp.where(jnp.isnan(energy), -jnp.inf, first_energy - energy)

        midway = walk.momenta + latest / 2
        # An even leaf opens subtrees, and an odd one closes them. The last place is a spare.
        innermost = jax.lax.population_count(leaf >> 1)
        place = jnp.where(leaf & 1 == 0, innermost, max_depth)
        starts = jax.lax.dynamic_update_index_in_dim(
            walk.starts, jnp.stack([latest, midway]), place, 0
        )
        closed = jax.lax.population_count(leaf ^ (leaf + 1)) - 1
        diverging = log_weight < -_DIVERGES_ABOVE
        spoilt = diverging | _any_turned(starts, innermost, closed, latest, midway)
        turned = completes & _turned(walk.back[1], latest, midway - walk.back[1] / 2)

        of_picked, of_candidate, acceptance, _ = walk.scalars
        of_candidate = jnp.logaddexp(jnp.where(leaf == 0, -jnp.inf, of_candidate), log_weight)
        lots = jnp.log(random.as_uniform(random.bits_after(word, 2 * steps + jnp.arange(2))))
        replaces = lots[0] < log_weight - of_candidate
        candidate = jnp.where(replaces, _packed(there, energy), walk.candidate)
        # A whole doubling is favoured over the older half, which sends the chain further.
        moves = completes & ~spoilt & (lots[1] < of_candidate - of_picked)
        scalars = [
            jnp.where(completes, jnp.logaddexp(of_picked, of_candidate), of_picked),
            of_candidate,
            acceptance + jnp.exp(jnp.minimum(log_weight, 0.0)),
            jnp.where(diverging, _DIVERGED, jnp.where(spoilt | turned, _TURNED, _GOING)),
        ]
        end = jnp.stack([there.position, latest, there.gradient])
        swaps = completes & (forwards(doubling) != forwards(doubling + 1))
        return _Walk(
            steps=steps,
            front=jnp.where(swaps, walk.back, end),
            back=jnp.where(swaps, end, walk.back),
            picked=jnp.where(moves, candidate, walk.picked),
            candidate=candidate,
            momenta=walk.momenta + latest,
            starts=starts,
            scalars=jnp.stack(scalars),
        )

    def going(walk: _Walk) -> Array:
        return (walk.scalars[-1] == _GOING) & (walk.steps < max_steps)

    end = jnp.stack([here.position, momentum, here.gradient])
    point = _packed(here, first_energy)
    no_starts = jnp.zeros((max_depth + 1, 2, dim))
    first = _Walk(jnp.zeros((), int), end, end, point, point, momentum, no_starts, jnp.zeros(4))
    walk = jax.lax.while_loop(going, step, first)
    return Trajectory(
        picked=Point(walk.picked[:dim], walk.picked[-2], walk.picked[dim:-2]),
        energy=walk.picked[-1],
        steps=walk.steps,
        acceptance=walk.scalars[2] / walk.steps,
        diverging=walk.scalars[-1] == _DIVERGED,
    )


def _packed(point: Point[Array], energy: Array) -> Array:
    return jnp.concatenate([point.position, point.gradient, jnp.stack([point.log_density, energy])])


def _turned(first: Array, last: Array, span: Array) -> Array:
    """Tell whether the momentum at either end points against `span`, the momenta between them."""
    return ((jnp.stack([first, last]) * span).sum(-1) <= 0).any()


def _any_turned(
    starts: Array, innermost: Array, count: Array, latest: Array, midway: Array
) -> Array:
    """Tell whether any of the `count` subtrees that end at the latest point has turned."""

    def check(number: Array, found: Array) -> Array:
        start = jax.lax.dynamic_index_in_dim(starts, innermost - number, keepdims=False)
        return found | _turned(start[0], latest, midway - start[1])

    found: Array = jax.lax.fori_loop(jnp.zeros_like(count), count, check, jnp.array(False))
    return found
