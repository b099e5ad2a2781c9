"""Picks the predictions by which chains are judged, since latents may rotate and change none."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.passes import Passes, picked
from ppl_bandits.inference.alternating.sweep import Point
from ppl_bandits.numerics.batching import take, unchunked
from ppl_bandits.rounds import Batch

_ROWS = 24
_FROZEN = 1000  # a ratio of variances, and about the sweeps that one effective draw would take


def watcher(passes: Passes) -> Callable[[Point], Array]:
    """Return the function that gives a point's watched quantities, as one vector.

    They are the predictors of rows from all over the data, and the hypers that rows read. Chains in
    different modes can agree on all that they have seen, so the rows come a second time, each with
    the blocks of others. Where nothing rotates, they include the predictors of a new level.
    """
    effects = passes.effects
    proved = effects.proved
    everything = unchunked(passes.chunks)
    counted = jnp.cumsum(everything.weight > 0)
    wanted = (jnp.arange(_ROWS) * counted[-1]) // _ROWS + (counted[-1] > 0)
    rows: Batch = take(everything, jnp.searchsorted(counted, wanted))
    own = jax.vmap(effects.blocks_of)(rows.rows)
    mixed = [jnp.roll(blocks, 7 * number) for number, blocks in enumerate(own)]
    direct = jnp.array(effects.coordinates(proved.direct), int)

    def watched(point: Point) -> Array:
        hypers = effects.hypers(point.free)

        def of_row(numbers: list[Array], row: Batch) -> Array:
            return effects.predictors(picked(point.tables, numbers), hypers, row)

        found = [jax.vmap(of_row)(numbers, rows).ravel() for numbers in (own, mixed)]
        first = take(own, 0)
        for number, group in enumerate(proved.groups):
            if group.hypers and group.keys.variables and not proved.multiplies:
                blocks = picked(point.tables, first)
                untypical = effects.placement(number, hypers).at(jnp.ones(group.size))
                blocks[number] = untypical[first[number]]
                found.append(effects.predictors(blocks, hypers, take(rows, 0)))
        return jnp.concatenate([*found, point.free[direct]])

    return watched


def are_frozen(trace: Array) -> Array:
    """Tell from a few draws `[draws, chains, quantities]` whether chains stand still, far apart."""
    within = trace.var(0, ddof=1).mean(0)
    between = trace.mean(0).var(0, ddof=1)
    return jnp.mean(between > _FROZEN * within + (1e-12 * trace[0, 0]) ** 2) > 0.25
