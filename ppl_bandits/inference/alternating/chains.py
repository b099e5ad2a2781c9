"""Runs the chains through a burn-in, and keeps draws of what follows."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.laggards import Fits, margin_of
from ppl_bandits.inference.alternating.passes import Passes, Tables, chunk_of
from ppl_bandits.inference.alternating.quadratics import Quadratic, expanded, most_likely
from ppl_bandits.inference.alternating.slices import adapted
from ppl_bandits.inference.alternating.sweep import Point, Sweep, swept
from ppl_bandits.inference.alternating.watching import are_frozen, watcher
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import max_over_runs, rarely, select, take
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_SHORT_CHUNK = 128
_SMALL = 4096  # places for rows, and effects
_FEWEST_WEIGHED = 4  # sweeps
_FOLLOWING = 0.25  # the share of the reference that each sweep of a burn-in replaces
_FIRST_VARIANCE = 9.0  # of a logit or a log rate, before anything but its own row is known


class Order(NamedTuple):
    """What a run is asked for. Counts are for each chain."""

    burn_in: Array
    search: Array
    """Whether the chains may start far from the posterior."""
    thinning: Array | int
    draws: int
    slots: int


class Run(NamedTuple):
    """What a run found."""

    pool: Point
    """The draws that were kept, as `[slots, chains, ...]`. The last are where the chains ended."""
    trace: Array
    """The watched quantities `[draws, chains, quantities]`."""
    widths: Array
    passes: Passes
    seen: Tables
    apart: Array
    """Whether one chain fits the rows far worse than another, or all climb or stand still."""

    @property
    def members(self) -> Point:
        """The draws that were kept, one slot after another."""
        found: Point = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), self.pool)
        return found


class _Reference(NamedTuple):
    """Each row's quadratic, and during a search the predictors at which that was taken."""

    quadratic: Quadratic
    at: Array


class _Carry(NamedTuple):
    chains: Point
    widths: Array
    reference: _Reference | None
    fits: Fits
    pool: Point
    trace: Array


def each(passes: Passes, function: Callable[[_Item], _T], items: _Item) -> _T:
    """Map over chains. One after another is several times quicker, unless they are small."""
    effects = sum(group.count * group.size for group in passes.effects.groups)
    weight = passes.chunks.weight
    if weight.shape[1] <= _SHORT_CHUNK and weight.size + effects <= _SMALL:
        return jax.vmap(function)(items)
    found: _T = jax.lax.map(function, items)
    return found


def run(passes: Passes, chains: Point, widths: Array, order: Order, key: Key) -> Run:
    """Sweep the chains `[chains, ...]`. Only the burn-in adapts anything."""
    proved = passes.effects.proved
    count = len(chains.free)
    seen = passes.seen()
    watched = watcher(passes)
    burn_in = max_over_runs(order.burn_in)
    total = burn_in + order.draws * order.thinning
    margin = margin_of(passes, seen)

    def sweep_all(number: Array, carry: _Carry) -> _Carry:
        searching = order.search & (3 * number < burn_in)
        tempered = passes
        if proved.multiplies:
            tempered = passes._replace(power=jnp.where(searching, _power(number, burn_in), 1.0))
        reference = carry.reference
        if reference is not None:
            reference = jax.lax.cond(
                number < burn_in,
                lambda old: _followed(passes, old, carry.chains, number, searching),
                lambda old: old,
                reference,
            )
            tempered = tempered._replace(reference=reference.quadratic)
        sweep = Sweep(tempered, seen, carry.widths, number, searching)
        keys = random.key_array(random.fold_in(key, number), count)
        chains, moves = each(passes, lambda chain: swept(sweep, *chain), (carry.chains, keys))
        widths = jnp.where(number < burn_in, adapted(carry.widths, moves.mean(0)), carry.widths)
        fits = rarely(
            (number < burn_in) & ((2 * number >= burn_in) | (number >= burn_in - _FEWEST_WEIGHED)),
            lambda: carry.fits.plus(_log_likelihoods(passes, chains)),
            carry.fits,
        )
        # Chains are compared at the end of the burn-in, and once before that after a search.
        early = order.search & (number == 3 * burn_in // 4)
        compared = early | (number == burn_in - 1)
        if proved.multiplies:
            chains = rarely(compared, lambda: take(chains, fits.sources(margin)), chains)
        fits = select(early, Fits.none(count), fits)
        # Every sweep writes to its place, where the last one to do so stays.
        draw = jnp.maximum(number - burn_in, 0) // order.thinning
        slot = draw * order.slots // order.draws
        pool = jax.tree.map(lambda kept, x: _put(kept, x, slot), carry.pool, chains)
        trace = _put(carry.trace, jax.vmap(watched)(chains), draw)
        return _Carry(chains, widths, reference, fits, pool, trace)

    zeros = passes.no_predictors()
    quantities = jax.eval_shape(watched, take(chains, 0)).size
    start = _Carry(
        chains=chains,
        widths=widths,
        reference=None if proved.gaussian else _Reference(Quadratic(zeros, zeros), zeros),
        fits=Fits.none(count),
        pool=jax.tree.map(lambda x: jnp.zeros((order.slots, *x.shape)), chains),
        trace=jnp.zeros((order.draws, count, quantities)),
    )
    end: _Carry = jax.lax.fori_loop(0, total, sweep_all, start)
    fits = _log_likelihoods(passes, end.chains)
    apart = ~((jnp.ptp(fits) <= margin) & (fits.max() - end.fits.mean.max() <= margin))
    apart |= are_frozen(end.trace)
    if end.reference is not None:
        passes = passes._replace(reference=end.reference.quadratic)
    return Run(end.pool, end.trace, end.widths, passes, seen, apart)


def _put(whole: Array, part: Array, place: Array) -> Array:
    return jnp.asarray(jax.lax.dynamic_update_index_in_dim(whole, part, place, 0))


def _power(number: Array, burn_in: Array) -> Array:
    """Let the rows count for little at first, so that factors form without getting tangled."""
    decades = (burn_in / 50).clip(2, 4)
    return jnp.power(10.0, -decades * jnp.maximum(1 - 4 * number / burn_in, 0))


def _log_likelihoods(passes: Passes, chains: Point) -> Array:
    def of_chain(point: Point) -> Array:
        return passes.log_likelihood_at(point.tables, passes.effects.hypers(point.free))

    fits = each(passes, of_chain, chains)
    return jnp.where(jnp.isfinite(fits), fits, -jnp.inf)


def _followed(
    passes: Passes, old: _Reference, chains: Point, number: Array, searching: Array
) -> _Reference:
    """Bring each row's quadratic towards its average over the chains.

    A search is iteratively reweighted least squares, which starts from each row's own reward.
    """
    effects = passes.effects
    hypers = jax.vmap(effects.hypers)(chains.free)
    first = effects.hypers(chains.free[0])
    expand = jax.vmap(functools.partial(expanded, effects), (0, None, 0))

    def alone(row: Batch) -> Array:
        start = jnp.full(effects.num_predictors, 0.1)
        return most_likely(effects, start, jnp.full_like(start, _FIRST_VARIANCE), first, row)

    def of_chunk(chunk: Batch, place: Array) -> _Reference:
        before = chunk_of(old, place)
        predictors = jax.vmap(passes.predictors, (0, 0, None))(chains.tables, hypers, chunk)
        at = before.at + (predictors.mean(0) - before.at).clip(-1, 1)
        at = rarely(searching & (number == 0), lambda: jax.vmap(alone)(chunk), at)
        found = jax.vmap(expand, (0, 0, None))(jnp.where(searching, at, predictors), hypers, chunk)
        share = jnp.where(searching | (number == 0), 1.0, _FOLLOWING)
        new = jax.tree.map(lambda x, y: x + share * (y.mean(0) - x), before.quadratic, found)
        usable = jnp.isfinite(new.curvature + new.intercept)
        return _Reference(select(usable, new, before.quadratic), at)

    return passes.for_each_row(of_chunk, old)
