"""A bandit's draws between refits. Each keeps every block's Gaussian given the rest of the draw.

A new row changes those Gaussians only for the blocks that it reads, which are then redrawn. What
that does to the Gaussians of their other neighbours waits for the next refit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.conditional import Conditional, Pair, times
from ppl_bandits.inference.alternating.passes import Passes, Tables
from ppl_bandits.inference.alternating.quadratics import Quadratic, expanded, most_likely
from ppl_bandits.inference.alternating.sweep import Point, placements
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.modeling.alternation.proof import Step
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, select
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Key


class Gaussians(NamedTuple):
    """Means `[..., size]`, and roots `[..., size, size]` of their covariances."""

    mean: Array
    root: Array
    """It is kept in float32, since it is most of the state and only sets a width."""

    def at(self, white: Array) -> Array:
        """Turn standard normals into draws."""
        return self.mean + times(self.root, white.astype(self.root.dtype))

    def given(self, slopes: Array, predictors: Array, block: Array, row: Quadratic) -> "Gaussians":
        """Condition one block on a row, whose predictors have these `slopes` and values at `block`.

        This is Potter's update, which keeps the covariance positive.
        """

        def one(old: Gaussians, own: tuple[Array, Array, Quadratic]) -> tuple[Gaussians, None]:
            slope, predictor, quadratic = own
            across = times(old.root.T, slope)
            along = times(old.root, across)
            ratio = 1 + quadratic.curvature * (across**2).sum()
            pull = quadratic.slope(predictor + (slope * (old.mean - block)).sum())
            shrinking = quadratic.curvature / (ratio + jnp.sqrt(ratio))
            root = old.root - shrinking * jnp.outer(along, across)
            return Gaussians(old.mean + along * pull / ratio, root), None

        start = Gaussians(self.mean, self.root.astype(float))
        new = jax.lax.scan(one, start, (slopes, predictors, row), unroll=4)[0]
        return Gaussians(new.mean, new.root.astype(self.root.dtype))


def with_conditionals(
    passes: Passes, seen: Tables, point: Point, key: Key
) -> tuple[Point, tuple[Gaussians, ...]]:
    """Return a draw with each block's Gaussian given the rest. Empty blocks are drawn anew."""
    effects = passes.effects
    hypers = effects.hypers(point.free)
    tables = []
    found = []
    for number, table in enumerate(point.tables):
        step = Step(number, None)
        own, none = placements(effects, step, hypers)
        sums = passes.sums(step, point.tables, hypers)
        conditional = Conditional.of(sums, Pair(table, none.loc), own, none)
        mean = own.at(conditional.at(Pair(jnp.zeros_like(table), none.loc)).blocks)
        root = own.pushed(conditional.inverse.blocks.mT)
        found.append(Gaussians(mean, root.astype(jnp.float32)))
        fresh = own.at(random.normal(random.fold_in(key, number), table.shape))
        tables.append(jnp.where(seen[number][:, None], table, fresh))
    return Point(tuple(tables), point.free), tuple(found)


def after_row(
    effects: Effects,
    blocks: Sequence[Array],
    gaussians: Sequence[Gaussians],
    hypers: Known,
    row: Batch,
    key: Key,
) -> tuple[list[Array], list[Gaussians]]:
    """Return the blocks that a row reads in one draw, and their Gaussians, after that row."""
    key_shift, *keys = random.split(key, 1 + len(blocks))
    new, quadratic = _shifted(effects, blocks, gaussians, hypers, row, key_shift)

    def conditional(number: int) -> Gaussians:
        slopes = effects.slopes(number, new, hypers, row)
        predictors = effects.predictors(new, hypers, row)
        return gaussians[number].given(slopes, predictors, new[number], quadratic)

    # A block that is only about Gaussian is merely shifted, which keeps its true shape.
    if effects.proved.gaussian:
        for number, key_block in enumerate(keys):
            new[number] = conditional(number).at(random.normal(key_block, new[number].shape))
    found = new, [conditional(number) for number in range(len(new))]
    return select(all_finite(found), found, (list(blocks), list(gaussians)))


def _shifted(
    effects: Effects,
    blocks: Sequence[Array],
    gaussians: Sequence[Gaussians],
    hypers: Known,
    row: Batch,
    key: Key,
) -> tuple[list[Array], Quadratic]:
    """Share a row's surprise among its blocks by their uncertainty, and give its quadratic.

    Without this, the first block to be redrawn would take all of it, as if the others were known.
    It is Matheron's rule, which turns a draw of a Gaussian into one given the row.
    """
    predictors = effects.predictors(blocks, hypers, row)
    slopes = [effects.slopes(number, blocks, hypers, row) for number in range(len(blocks))]
    across = [times(own.root.T, slope) for own, slope in zip(gaussians, slopes, strict=True)]
    variance = sum(((x**2).sum(-1) for x in across), jnp.zeros(()))
    at = predictors
    if not effects.proved.gaussian:
        for own, slope, block in zip(gaussians, slopes, blocks, strict=True):
            at += times(slope, own.mean - block)
        at = most_likely(effects, at, variance, hypers, row)
    quadratic = expanded(effects, at, hypers, row).times(row.weight)
    noise = jnp.sqrt(quadratic.curvature) * random.normal(key, predictors.shape)
    surprise = (quadratic.slope(predictors) + noise) / (1 + quadratic.curvature * variance)
    return [
        block + times(own.root, times(x.T, surprise))
        for block, own, x in zip(blocks, gaussians, across, strict=True)
    ], quadratic


def is_finite(effects: Effects, hypers: Known, row: Batch) -> Array:
    """Tell whether a row can be learnt, by trying it at effects that overflow nothing."""
    blocks = [jnp.ones(group.size) for group in effects.groups]
    predictors = effects.predictors(blocks, hypers, row)
    quadratic = expanded(effects, jnp.full_like(predictors, 0.1), hypers, row)
    return all_finite((predictors**2, quadratic.intercept**2, quadratic.curvature, row.weight))
