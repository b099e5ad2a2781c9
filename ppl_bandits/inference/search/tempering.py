"""Tempered sequential Monte Carlo, which carries a swarm from the reference to the posterior."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.pool import running_weight, share_to_take, systematic
from ppl_bandits.inference.search import mixture
from ppl_bandits.inference.search.jumps import Guide, bin_edges, jumped
from ppl_bandits.inference.search.reference import Reference
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, select
from ppl_bandits.types import Key

_KEPT = 0.4  # the effective share of the particles after each stage
_MAX_STAGES = 200
_MAX_SETTLING = 8
_FEWEST_MOVES = 6  # in a stage, unless the swarm is round
_EXPLORING = 0.2
_RENEWED = 0.5  # the share of particles that independent jumps replace before a stage ends
_HIGHER = 5.0  # a gain in the highest log density that shows a new mode
_NUDGE = 1e-11
_ROUNDING = 0.1


class Space(NamedTuple):
    """What is searched."""

    log_density: Callable[[Array], Array]
    """It is quick, and has no gradient."""
    differentiable: Callable[[Array], Array]
    """The same function."""
    reference: Reference
    groups: Array
    """As in a `Guide`."""
    size: int
    """About how many numbers it takes to evaluate one point."""


class Found(NamedTuple):
    """A swarm that has reached the posterior."""

    points: Array
    guide: Guide
    coverage: Array
    """The share of independent jumps that were accepted in the last stage."""
    smooth: Array
    """Whether gradients are any guide to it."""
    round: Array
    """Whether it looks like one Gaussian, so that jumps matter little."""
    passed: Array
    """Some particles from every stage, which lie in the modes that were given up too."""


class _Stage(NamedTuple):
    found: Found
    heights: Array
    """The log posterior of each point, or NaN if that is not known."""
    power: Array
    """Of the posterior. The reference has the rest."""
    number: Array
    settling: Array
    """The number of stages that have been at the posterior itself."""
    levels: Array
    """The mean and the highest log density at the last of those."""
    done: Array


def nudged(points: Array, reference: Reference) -> Array:
    """Move points by next to nothing. A density that changes with that is only rounding."""
    return points + _NUDGE * reference.scale


def trusted(height: Array, of_nudged: Array) -> Array:
    """Tell whether a log density is finite and more than rounding."""
    change = jnp.abs(height - of_nudged)
    return jnp.isfinite(height) & ~(change > _ROUNDING + 1e-9 * jnp.abs(height))


def settled(
    space: Space, swarm: Array, known: Array, anew: Array, max_moves: Array, key: Key
) -> Found:
    """Bring a swarm to the posterior, or if `anew` replace it by a search from the reference.

    The `known` points join it at the end, so that a search that misses a mode does not lose it.
    Those that are NaN do not.
    """
    reference = space.reference
    count = len(swarm)
    key_start, key_stages = random.split(key)

    def joined(points: Array, heights: Array) -> tuple[Array, Array]:
        places = jnp.arange(len(known)) * (count // len(known))
        real = jnp.isfinite(known).all(-1)
        points = points.at[places].set(jnp.where(real[:, None], known, points[places]))
        return points, heights.at[places].set(jnp.where(real, jnp.nan, heights[places]))

    def advance(stage: _Stage) -> _Stage:
        key_pick, key_fit, key_move, key_pass = random.split(
            random.fold_in(key_stages, stage.number), 4
        )
        arrives = (stage.power == 1) & (stage.settling == 0)
        before = stage.found.points, stage.heights
        points, expected = select(arrives, joined(*before), before)
        heights, gradients = in_batches(
            jax.value_and_grad(space.differentiable), nudged(points, reference), space.size
        )
        log_weight = jnp.where(trusted(heights, expected), 0.0, -jnp.inf)
        gain = jnp.where(log_weight == 0, heights - reference.log_density(points), 0.0)
        left = 1 - stage.power
        wanted = _KEPT * (log_weight == 0).sum()
        share = share_to_take(log_weight, gain, left, wanted)
        last = (share == left) | (stage.number >= _MAX_STAGES)
        power = jnp.where(last, 1.0, stage.power + share)
        log_weight += (power - stage.power) * gain
        alive = jnp.isfinite(log_weight.max())
        picked = systematic(running_weight(jnp.where(alive, log_weight, 0.0)), key_pick, count)
        points = points[picked]
        heights = jnp.where(alive, heights[picked], -jnp.inf)
        slopes = power * gradients[picked] + (1 - power) * reference.gradient(points)
        covering = mixture.fitted(points, slopes, heights.argmax(), key_fit)
        guide = Guide(covering, bin_edges(points), space.groups, reference, jnp.array(_EXPLORING))

        levels = jnp.stack([heights.mean(), heights.max()])
        noise = 4 * heights.std() / count**0.5
        smooth = mixture.is_smooth(points, slopes)
        is_round = smooth & mixture.is_round(points, slopes)
        changing = (jnp.abs(levels[0] - stage.levels[0]) > noise) & ~is_round
        changing |= levels[1] - stage.levels[1] > _HIGHER
        settling = stage.settling + (stage.power == 1)
        done = (settling > 1) & (~changing | (settling > _MAX_SETTLING))
        moves = jnp.where(done, 0, jnp.maximum(max_moves, jnp.where(is_round, 2, _FEWEST_MOVES)))
        points, heights, coverage = _moved(space, guide, points, heights, power, moves, key_move)
        passed = stage.found.passed
        # Each stage is as likely as any other to keep a place.
        replaced = random.uniform(key_pass, (len(passed), 1)) * (stage.number + 1) < 1
        passed = jnp.where(replaced, points[:: count // len(passed)][: len(passed)], passed)
        coverage = jnp.where(done, stage.found.coverage, coverage)
        found = Found(points, guide, coverage, smooth, is_round, passed)
        return _Stage(found, heights, power, stage.number + 1, settling, levels, done)

    start = jnp.where(anew, reference.drawn(random.uniform(key_start, swarm.shape)), swarm)
    covering = jax.eval_shape(mixture.fitted, start, start, 0, key)
    edges = jax.eval_shape(bin_edges, start)
    covering, edges = jax.tree.map(jnp.zeros_like, (covering, edges))
    guide = Guide(covering, edges, space.groups, reference, jnp.array(_EXPLORING))
    first = _Stage(
        found=Found(
            start,
            guide,
            jnp.zeros(()),
            jnp.array(True),
            jnp.array(False),
            passed=start[: count // 8],
        ),
        heights=jnp.full(count, jnp.nan),
        power=jnp.where(anew, 0.0, 1.0),
        number=jnp.zeros((), int),
        settling=jnp.zeros((), int),
        levels=jnp.zeros(2),
        done=jnp.array(False),
    )
    end: _Stage = jax.lax.while_loop(lambda stage: ~stage.done, advance, first)
    return end.found


class _Moving(NamedTuple):
    points: Array
    heights: Array
    renewed: Array
    """Whether an independent jump has replaced each particle."""
    accepted: Array
    """The summed rates of those jumps."""
    number: Array


def _moved(
    space: Space,
    guide: Guide,
    points: Array,
    heights: Array,
    power: Array,
    most: Array,
    key: Key,
) -> tuple[Array, Array, Array]:
    """Jump until the particles have forgotten their start. Also return the `coverage`."""
    key_turn, key_jumps = random.split(key)
    # With few moves to a stage, the groups still take turns.
    first_turn = 4 * random.integer(key_turn, len(space.groups))

    def rest(x: Array) -> Array:
        return (1 - power) * space.reference.log_density(x)

    def tempered(x: Array) -> Array:
        return power * space.log_density(x) + rest(x)

    def once(moving: _Moving) -> _Moving:
        def one(own: tuple[Array, Array, Key]) -> tuple[Array, Array, Array]:
            point, height, key_own = own
            return jumped(guide, tempered, point, height, first_turn + moving.number, key_own)

        keys = random.key_array(random.fold_in(key_jumps, moving.number), len(points))
        new, reached, accepted = in_batches(one, (moving.points, moving.heights, keys), space.size)
        afresh = accepted & (moving.number % 4 == 0)
        renewed = moving.renewed | afresh
        return _Moving(new, reached, renewed, moving.accepted + afresh.mean(), moving.number + 1)

    def unfinished(moving: _Moving) -> Array:
        mixed = (moving.number % 4 == 2) & (moving.number > 2) & (moving.renewed.mean() > _RENEWED)
        return (moving.number < most) & ~mixed

    start = _Moving(
        points=points,
        heights=power * heights + rest(points),
        renewed=jnp.zeros(len(points), bool),
        accepted=jnp.zeros(()),
        number=jnp.zeros((), int),
    )
    end = jax.lax.while_loop(unfinished, once, start)
    # At a tiny power, the reference's share swamps the digits of the posterior's.
    heights = jnp.where(power > 1e-9, (end.heights - rest(end.points)) / power, jnp.nan)
    return end.points, heights, end.accepted / ((end.number + 3) // 4)
