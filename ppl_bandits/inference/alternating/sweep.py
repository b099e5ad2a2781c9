"""One sweep of one chain: each group with its hypers, and then the hypers that are left.

A group's hypers move with its effects integrated out, and so do those of its companion (the
collapsed sampler of Papaspiliopoulos, Roberts and Zanella, 2020). That mixes whether a block has
many rows or none. Where the likelihood is not Gaussian, the effects are instead carried along at
fixed white coordinates, and every move is accepted by the true density.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.conditional import Conditional, Pair
from ppl_bandits.inference.alternating.passes import Passes, Tables, chunk_of
from ppl_bandits.inference.alternating.proposals import NewtonMove
from ppl_bandits.inference.alternating.slices import sliced
from ppl_bandits.modeling.alternation.effects import Effects, Placement
from ppl_bandits.modeling.alternation.proof import Step
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Key

_MOST_COLLAPSED = 8  # hypers in one step. More take turns.


class Point(NamedTuple):
    """Where a chain is. The effects of a block with no rows play no part in it."""

    tables: Tables
    free: Array


class Sweep(NamedTuple):
    """What all the chains share in one sweep."""

    passes: Passes
    seen: Tables
    widths: Array
    """The widths `[slicings, hypers]` of the slices."""
    number: Array
    searching: Array
    """Whether the chains are still finding the posterior. The priors then stay as they are."""


def num_slicings(effects: Effects) -> int:
    """Return how many times a sweep slices hypers: in each step, and twice after them."""
    return len(effects.proved.steps) + 2


def swept(sweep: Sweep, point: Point, key: Key) -> tuple[Point, Array]:
    """Return the point after one sweep, and how far each slicing moved each hyper."""
    effects = sweep.passes.effects
    steps = effects.proved.steps
    *keys, key_priors, key_rows = random.split(key, num_slicings(effects))
    path = [point.free]
    for step, widths, key_step in zip(steps, sweep.widths[:-2], keys, strict=True):
        point = _Stepper(sweep, step, point).moved(widths, key_step)
        path.append(point.free)
    point = point._replace(free=_given_effects(sweep, point, key_priors))
    path.append(point.free)
    point = point._replace(free=_given_rows(sweep, point, key_rows))
    path.append(point.free)
    return point, jnp.abs(jnp.diff(jnp.stack(path), axis=0))


def placements(effects: Effects, step: Step, hypers: Known) -> tuple[Placement, Placement]:
    """Return the priors of a step's group and of its companion, which may be empty."""
    shared = Placement(jnp.zeros(0), jnp.zeros(0))
    if step.companion is not None:
        loc, scale, mixing = effects.placement(step.companion, hypers)
        shared = Placement(loc[0], scale[0], mixing)
    return effects.placement(step.group, hypers), shared


def _hypers_of(effects: Effects, step: Step) -> set[str]:
    """Return the hypers that reach the rows only through effects, among them this step's."""
    own = {name for number in step if number is not None for name in effects.groups[number].hypers}
    return own.difference(effects.proved.direct)


def _at_once(effects: Effects, step: Step) -> int:
    """Return how many hypers a step moves. Each try factorises all its blocks."""
    return 1 if effects.proved.multiplies else _MOST_COLLAPSED


def _log_priors(sweep: Sweep, tables: Tables, free: Array, groups: Sequence[int]) -> Array:
    """Return the log prior of the hypers, and of the blocks with rows in some groups."""
    effects = sweep.passes.effects
    hypers = effects.hypers(free)
    total = effects.log_prior(free)
    for number in groups:
        each = effects.placement(number, hypers).log_density(tables[number])
        total += jnp.where(sweep.seen[number], each, 0.0).sum()
    return total


def _readers(effects: Effects, hypers: set[str]) -> list[int]:
    return [number for number, x in enumerate(effects.groups) if not hypers.isdisjoint(x.hypers)]


def _given_effects(sweep: Sweep, point: Point, key: Key) -> Array:
    """Move the hypers that no step moves in every sweep, and that no row reads."""
    effects = sweep.passes.effects
    names = set(effects.proved.hypers).difference(effects.proved.direct)
    for step in effects.proved.steps:
        own = _hypers_of(effects, step)
        if len(effects.coordinates(own)) <= _at_once(effects, step):
            names -= own
    if not names:
        return point.free
    readers = _readers(effects, names)
    return sliced(
        lambda free: _log_priors(sweep, point.tables, free, readers),
        point.free,
        jnp.array(effects.coordinates(names)),
        sweep.widths[-2],
        key,
        skip=sweep.searching,
    )


def _given_rows(sweep: Sweep, point: Point, key: Key) -> Array:
    """Move the hypers that the rows read, such as the noise."""
    passes = sweep.passes
    effects = passes.effects
    names = set(effects.proved.direct)
    if not names:
        return point.free
    readers = _readers(effects, names)
    known = None
    if not effects.predictors_read_hypers:
        known = passes.for_each_row(
            lambda chunk, _: passes.predictors(point.tables, {}, chunk), passes.no_predictors()
        )

    def log_density(free: Array) -> Array:
        hypers = effects.hypers(free)
        prior = _log_priors(sweep, point.tables, free, readers)
        if known is None:
            return prior + passes.log_likelihood_at(point.tables, hypers)
        return prior + passes.log_likelihood(hypers, lambda _, number: chunk_of(known, number))

    # A scale that sank to 0 before the factors had formed would keep them from forming.
    skip = sweep.searching & (known is None)
    coordinates = jnp.array(effects.coordinates(names))
    return sliced(log_density, point.free, coordinates, sweep.widths[-1], key, skip=skip)


class _Place(NamedTuple):
    """White coordinates, the true log density of each block there, and its gradient."""

    white: Pair
    of_blocks: Array
    total: Array
    gradient: Pair


class _Stepper:
    """Moves one group, its companion and their hypers."""

    def __init__(self, sweep: Sweep, step: Step, point: Point) -> None:
        self.sweep = sweep
        self.step = step
        self.point = point
        self.effects = effects = sweep.passes.effects
        self.hypers = effects.hypers(point.free)
        """As the rows read them, which this step leaves as it is."""
        self.sums = sweep.passes.sums(step, point.tables, self.hypers)
        shared = jnp.zeros(0) if step.companion is None else point.tables[step.companion][0]
        self.around = Pair(point.tables[step.group], shared)

    def moved(self, widths: Array, key: Key) -> Point:
        """Return the chain's next point."""
        key_hypers, key_blocks, key_shared, key_moves = random.split(key, 4)
        noise = Pair(
            random.normal(key_blocks, self.around.blocks.shape),
            random.normal(key_shared, self.around.shared.shape),
        )
        if self.effects.proved.gaussian:
            free = self._hypers_moved(None, widths, key_hypers)
            conditional, priors = self._conditional(free)
            return Point(self._tables(priors, conditional.at(noise)), free)
        conditional, priors = self._conditional(self.point.free)
        z = Pair(*(prior.standardised(x) for prior, x in zip(priors, self.around, strict=True)))
        white = select(self.sweep.searching, noise, conditional.whitened(z))
        # Hypers have moved with the empty blocks left out, so those are drawn again.
        seen = self.sweep.seen[self.step.group][:, None]
        white = white._replace(blocks=jnp.where(seen, white.blocks, noise.blocks))
        if self.step.companion is not None:
            shared = jnp.where(self.sweep.seen[self.step.companion], white.shared, noise.shared)
            white = white._replace(shared=shared)
        free = self._hypers_moved(white, widths, key_hypers)
        if _hypers_of(self.effects, self.step):
            conditional, priors = self._conditional(free)
        white = self._by_newton(conditional, priors, white, key_moves)
        return Point(self._tables(priors, conditional.at(white)), free)

    def _conditional(
        self, free: Array, inverted: bool = True
    ) -> tuple[Conditional, tuple[Placement, Placement]]:
        priors = placements(self.effects, self.step, self.effects.hypers(free))
        return Conditional.of(self.sums, self.around, *priors, inverted=inverted), priors

    def _tables(self, priors: tuple[Placement, Placement], z: Pair) -> Tables:
        tables = list(self.point.tables)
        tables[self.step.group] = priors[0].at(z.blocks)
        if self.step.companion is not None:
            tables[self.step.companion] = priors[1].at(z.shared)[None]
        return tuple(tables)

    def _hypers_moved(self, white: Pair | None, widths: Array, key: Key) -> Array:
        """Slice the hypers, with the effects integrated out or else carried along."""
        sweep = self.sweep
        names = _hypers_of(self.effects, self.step)
        if not names:
            return self.point.free
        others = [number for number in _readers(self.effects, names) if number not in self.step]

        def log_density(free: Array) -> Array:
            prior = _log_priors(sweep, self.point.tables, free, others)
            conditional, priors = self._conditional(free, inverted=white is not None)
            if white is None:
                return prior + conditional.log_evidence
            z = conditional.at(white)
            fit = sweep.passes.log_likelihood_at(self._tables(priors, z), self.hypers)
            return prior + fit - sum((x**2).sum() for x in z) / 2 - conditional.log_det

        every = jnp.array(self.effects.coordinates(names))
        count = min(len(every), _at_once(self.effects, self.step))
        turn = every[(sweep.number * count + jnp.arange(count)) % len(every)]
        return sliced(log_density, self.point.free, turn, widths, key, skip=sweep.searching)

    def _by_newton(
        self, conditional: Conditional, priors: tuple[Placement, Placement], white: Pair, key: Key
    ) -> Pair:
        """Take a Metropolis step for the companion, and then one for each block apart."""

        def place(white: Pair) -> _Place:
            z = conditional.at(white)
            found = self.sweep.passes.slopes(self.step, self._tables(priors, z), self.hypers)
            of_blocks = found.log_likelihood - (z.blocks**2).sum(-1) / 2
            gradient = Pair(
                priors[0].pulled(found.gradient[..., None])[..., 0] - z.blocks,
                priors[1].pulled(found.shared_gradient[:, None])[:, 0] - z.shared,
            )
            total = of_blocks.sum() - (z.shared**2).sum() / 2
            return _Place(white, of_blocks, total, conditional.pulled_back(gradient))

        key_shared, key_blocks = random.split(key)
        here = place(white)
        if self.step.companion is not None:
            move = NewtonMove.proposed(white.shared, here.gradient.shared, key_shared)
            there = place(white._replace(shared=move.end))
            here = select(
                move.accepted(there.total - here.total, there.gradient.shared), there, here
            )
        move = NewtonMove.proposed(here.white.blocks, here.gradient.blocks, key_blocks)
        there = place(here.white._replace(blocks=move.end))
        accepted = move.accepted(there.of_blocks - here.of_blocks, there.gradient.blocks)
        return here.white._replace(blocks=jnp.where(accepted[:, None], move.end, move.start))
