"""Metropolis jumps that a swarm of particles proposes.

A poor swarm only makes jumps rare. Those that are accepted give each mode its true weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from ppl_bandits.inference.search.mixture import Mixture
from ppl_bandits.inference.search.reference import Reference
from ppl_bandits.numerics import random
from ppl_bandits.types import Key

_MOST_BINS = 64
_PARTICLES_IN_A_BIN = 8
_SHORTEST = 0.05  # of a local step, in its component's sd


class Guide(NamedTuple):
    """What is proposed. Jumps take turns: all the latents at once, and then one group of them."""

    mixture: Mixture
    edges: Array
    """For each coordinate, those of bins that hold equally many particles."""
    groups: Array
    """Booleans `[count, dim]`. With many arms of two modes each, no mixture could list them all."""
    reference: Reference
    exploring: Array | float
    """The share of a group's coordinates that come from the `reference`, and not from the bins."""


def bin_edges(points: Array) -> Array:
    """Return the `edges` of a guide."""
    bins = min(len(points) // _PARTICLES_IN_A_BIN, _MOST_BINS)
    places = jnp.arange(bins + 1) * (len(points) - 1) // bins
    edges = jnp.sort(points.T)[:, places]
    # Copies of one particle must not leave a bin empty.
    return edges + 1e-12 * (jnp.abs(edges).max(-1, keepdims=True) + 1) * jnp.arange(bins + 1)


def jumped(
    guide: Guide,
    log_density: Callable[[Array], Array],
    here: Array,
    height: Array,
    number: Array,
    key: Key,
) -> tuple[Array, Array, Array]:
    """Make the jump `number`. Return the point, its log density, and whether it was accepted.

    Of every four jumps, the first is independent of where it starts, the third is a local step, and
    the other two each redraw a group.
    """
    key_lots, key_noise, key_accept = random.split(key, 3)
    lots = random.uniform(key_lots, (3, max(len(here), len(guide.mixture.mean))))
    there, log_odds = jax.lax.cond(
        number % 2 == 0,
        lambda: _by_mixture(guide.mixture, here, number % 4 == 0, lots, key_noise),
        lambda: _by_group(guide, here, guide.groups[number // 2 % len(guide.groups)], lots),
    )
    new = log_density(there)
    accepted = jnp.isfinite(new) & (jnp.log(random.uniform(key_accept)) < new - height + log_odds)
    return jnp.where(accepted, there, here), jnp.where(accepted, new, height), accepted


def _by_mixture(
    mixture: Mixture, here: Array, afresh: Array, lots: Array, key: Key
) -> tuple[Array, Array]:
    """Propose by a step that is reversible for the mixture, and return Hastings's log ratio."""
    whitened = mixture.whitened(here)
    before = mixture.log_densities(whitened)
    gumbel = -jnp.log(-jnp.log(lots[0, : len(before)]))
    component = (jnp.where(afresh, mixture.log_weight, before) + gumbel).argmax()
    step = jnp.where(afresh, 1.0, _SHORTEST ** lots[1, 0])
    moved = jnp.sqrt(1 - step**2) * whitened[component] + step * random.normal(key, here.shape)
    there = mixture.mean[component] + (mixture.root[component] * moved).sum(-1)
    after = mixture.log_densities(mixture.whitened(there))
    return there, logsumexp(before) - logsumexp(after)


def _by_group(guide: Guide, here: Array, group: Array, lots: Array) -> tuple[Array, Array]:
    """Redraw some coordinates, each from its own marginal, and return Hastings's log ratio."""
    explores, far, near = lots[:, : len(here)]
    lower = guide.edges[:, :-1]
    upper = guide.edges[:, 1:]
    bins = lower.shape[1]
    share = near * bins
    place = share.astype(int)[:, None]
    ends = jnp.take_along_axis(guide.edges, place + jnp.arange(2), 1)
    from_bins = ends[:, 0] + share % 1 * (ends[:, 1] - ends[:, 0])
    drawn = jnp.where(explores < guide.exploring, guide.reference.drawn(far), from_bins)
    there = jnp.where(group, drawn, here)
    both = jnp.stack([here, there])
    inside = (lower <= both[..., None]) & (both[..., None] < upper)
    density = (1 - guide.exploring) * (inside / (bins * (upper - lower))).sum(-1)
    density += guide.exploring * guide.reference.density_of_draws(both)
    return there, jnp.log(jnp.where(group, density[0] / density[1], 1.0)).sum()
