"""Gives each latent at the end of a path the skew of its own posterior.

An item with no click in a hundred views has a posterior with a long lower tail and a sharp upper
edge. Its draw reads one standard normal that no other latent reads, so bending that normal gives it
the right quantiles.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from ppl_bandits.inference.history import History
from ppl_bandits.inference.sparse import quadratics
from ppl_bandits.inference.sparse.fitting import Marginals, over_chunks
from ppl_bandits.inference.sparse.gaussian import Member, others_at, terms_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch

# The normals whose images are kept. Most lie above the mean, since the best draw is played.
KNOTS = np.array([-3.0, -1.5, 0.0, 1.0, 2.0, 3.0])
_GRID = np.sinh(np.linspace(-3.3, 3.3, 41))  # in sd: dense near the mean, and out to 13


def bent(noise: Array, shifts: Array) -> Array:
    """Move standard normals by a broken line through their `shifts` at the knots."""
    low = np.append(-np.inf, KNOTS[1:-1])
    high = np.append(KNOTS[1:-1], np.inf)
    moved = noise + shifts[..., 0]
    for piece, width in enumerate(np.diff(KNOTS)):
        slope = (shifts[..., piece + 1] - shifts[..., piece]) / width
        moved += slope * (jnp.clip(noise, low[piece], high[piece]) - KNOTS[piece])
    return moved


def measured(model: Model, history: History, member: Member, marginals: Marginals) -> Array:
    """Return the shifts `[size + 1, knots]` that the rows' true likelihoods call for."""
    proof = sparsity_of(model)
    tree = proof.tree
    others = others_at(model, member.frame.scales)
    predictors = list(proof.observed.values())

    def left_out(row: Batch, about: Marginals, mean: Array, own: Array, rest: Array) -> Array:
        """Return what the quadratics miss of a row's log likelihoods, along its last normal."""
        found = []
        for place, site in enumerate(proof.observed):
            function = quadratics.log_likelihood(model, site, others, row)
            precision, target, _ = quadratics.averaged(function, *take(about, place))
            # Two points stand for the spread that the other normals give the predictor.
            points = mean[place] + own[place] * _GRID[:, None] + rest[place] * np.array([-1, 1])
            missed = jax.vmap(jax.vmap(function))(points) + precision * (points - target) ** 2 / 2
            found.append(missed.mean(1))
        return jnp.stack(found)

    def add(number: Array, chunk: Batch, total: Array) -> Array:
        terms = terms_of(model, member.frame, predictors, chunk.rows, chunk.reward)
        seen = member.factor.project(tree, terms)
        depth = jnp.asarray(tree.depth)[terms.leaves]
        own = jnp.take_along_axis(seen.own, depth[:, None], 1)[:, 0]
        rest = jnp.sqrt(jnp.maximum(seen.variance - own**2, 0.0))
        by_row = (x.reshape(len(chunk.weight), -1) for x in (seen.mean, own, rest))
        missed = jax.vmap(left_out)(chunk, take(marginals, number), *by_row)
        # Where other latents make most of the spread, they also make most of the skew.
        missed = jnp.where((own**2 > rest**2)[:, None], missed.reshape(len(own), -1), 0.0)
        return total.at[terms.leaves].add(missed)

    missed = over_chunks(history, add, jnp.zeros((tree.size + 1, len(_GRID))))
    shifts = jax.vmap(_quantiles)(missed) - _quantiles(jnp.zeros(len(_GRID)))
    return jnp.where(tree.childless()[:, None] & jnp.isfinite(shifts), shifts, 0.0)


def _quantiles(missed: Array) -> Array:
    """Return those of a standard normal's density times exp(`missed`), at the knots' levels."""
    density = jax.nn.softmax(jnp.nan_to_num(missed, nan=-jnp.inf) - _GRID**2 / 2)
    mass = jnp.append(0.0, jnp.cumsum(np.diff(_GRID) * (density[1:] + density[:-1])))
    return jnp.interp(ndtr(KNOTS) * mass[-1], mass, _GRID)
