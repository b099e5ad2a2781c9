"""Draws the few latents that are not Gaussian, with the many that are integrated out.

Each value of them costs a factorisation, which has no cheap gradient. So they are drawn one at a
time by slice sampling (Neal, 2003), which needs about three values for a draw.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.inference.sparse.fitting import Fit, Marginals, fit_at, settled
from ppl_bandits.inference.sparse.gaussian import Member
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.types import Key

STAGE = 8
"""The sweeps for which the rows keep their quadratics."""
_MAX_TRIES = 40
_MANY_TRIES = 3
_MAX_CORRELATION = 0.9  # between one sweep and the next


class Chain(NamedTuple):
    """The members that have been kept, and where the sampler stands."""

    members: Member
    last: Fit
    widths: Array
    """Those of the intervals in which each of the scales is tried."""
    trace: Array
    converged: Array

    @property
    def slow(self) -> Array:
        """Whether its draws say little more than one would."""
        centred = self.trace - self.trace.mean(0)
        products = (centred[1:] * centred[:-1]).sum(0)
        return ~(products < _MAX_CORRELATION * (centred**2).sum(0)).all()


def sampled(
    model: Model,
    history: History,
    members: Member,
    widths: Array,
    sweeps: tuple[int, int],
    key: Key,
) -> Chain:
    """Replace the `members` by new ones, after some `sweeps` that warm up and some that count."""
    warmup, kept = sweeps
    count, size = members.frame.scales.shape

    def stage(number: Array, chain: Chain) -> Chain:
        found = settled(model, history, chain.last.member)

        def update(step: Array, chain: Chain) -> Chain:
            sweep, place = jnp.divmod(step, size)
            key_step = random.fold_in(key, step)
            width = chain.widths[place]
            fit, tries = _sliced(
                model, history, found.marginals, chain.last, place, width, key_step
            )
            # An interval that is too wide costs a try or two, and a narrow one stalls the chain.
            factor = jnp.where(tries == 1, 1.6, jnp.where(tries > _MANY_TRIES, 0.7, 1.0))
            factor = jnp.where(sweep < warmup, factor, 1.0)
            # Later draws overwrite earlier ones, so those of the warm-up do not stay.
            counted = jnp.maximum(sweep - warmup, 0)
            slot = counted * count // kept
            return Chain(
                members=jax.tree.map(lambda x, new: x.at[slot].set(new), chain.members, fit.member),
                last=fit,
                widths=chain.widths.at[place].set(factor * width),
                trace=chain.trace.at[counted].set(fit.member.frame.scales),
                converged=chain.converged,
            )

        converged = (chain.converged & found.converged) | (number * STAGE < warmup)
        chain = chain._replace(last=found.fit, converged=converged)
        steps = STAGE * size
        ended: Chain = jax.lax.fori_loop(number * steps, (number + 1) * steps, update, chain)
        return ended

    start = Fit(take(members, -1), jnp.zeros(()), jnp.array(False))
    chain = Chain(members, start, widths, jnp.zeros((kept, size)), jnp.array(True))
    ended: Chain = jax.lax.fori_loop(0, (warmup + kept) // STAGE, stage, chain)
    return ended


class _Interval(NamedTuple):
    """What is left of an interval, as distances from the start, and the last point tried in it."""

    low: Array
    high: Array
    fit: Fit
    tries: Array


def _sliced(
    model: Model,
    history: History,
    marginals: Marginals | None,
    start: Fit,
    place: Array,
    width: Array,
    key: Key,
) -> tuple[Fit, Array]:
    """Draw one of the scales afresh, and return the number of points that were tried."""
    frame = start.member.frame
    level = start.log_density + jnp.log(random.uniform(random.fold_in(key, -1)))
    low = -width * random.uniform(random.fold_in(key, -2))

    def rejected(interval: _Interval) -> Array:
        blurred = interval.fit.imprecise & ~start.imprecise
        below = blurred | ~(interval.fit.log_density >= level)
        return (interval.tries == 0) | (below & (interval.tries < _MAX_TRIES))

    def tried(interval: _Interval) -> _Interval:
        low, high, _, tries = interval
        shift = low + (high - low) * random.uniform(random.fold_in(key, tries))
        fit = fit_at(model, history, marginals, frame.scales.at[place].add(shift), frame.origin)
        low = jnp.where(shift < 0, shift, low)
        high = jnp.where(shift < 0, high, shift)
        return _Interval(low, high, fit, tries + 1)

    found = jax.lax.while_loop(rejected, tried, _Interval(low, low + width, start, jnp.array(0)))
    return found.fit, found.tries
