"""Learns new rows between refits, each by an update of one path."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.merging import hashed
from ppl_bandits.inference.sparse import quadratics
from ppl_bandits.inference.sparse.gaussian import Member, others_at, terms_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import mapped, max_over_runs, select, take
from ppl_bandits.numerics.tree_cholesky import Factor
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key

_TOGETHER = 8
# A move of a predictor since the refit that is over both of these was not foreseen.
_FAR_IN_SD = 3.5
_FAR = 0.2


def learnt(model: Model, members: Member, batch: Batch, key: Key) -> tuple[Member, Array]:
    """Return the members after a batch, and the log of its chance under each.

    Rows of one kind in a run, such as all the clicks, would pull a Gaussian to where it fits badly.
    So the rows are shuffled, and those with equal inputs, as `trials` makes, are learnt together.
    """
    batch = jax.tree.map(jnp.asarray, batch)
    count = len(batch.weight)
    if count == 1:
        return jax.vmap(functools.partial(_learnt_together, model, batch))(members)
    real = batch.weight > 0
    inputs = hashed(batch.rows)
    order = jnp.lexsort((random.uniform(key, (count,)), inputs, ~real))
    proof = sparsity_of(model)
    predictors = [list(own.shapes) for own in proof.observed.values()]
    by_inputs = not model.graph.depends(predictors, model.inputs.reward)
    together = min(count, _TOGETHER) if by_inputs and not proof.exact else 1

    def learn(carry: tuple[Array, Member, Array]) -> tuple[Array, Member, Array]:
        start, members, gain = carry
        places = start + jnp.arange(together)
        own = order[jnp.minimum(places, count - 1)]
        alike = (places < real.sum()) & (inputs[own] == inputs[own[0]])
        rows = take(batch, own)
        rows = rows._replace(weight=jnp.where(alike, rows.weight, 0.0))
        members, more = jax.vmap(functools.partial(_learnt_together, model, rows))(members)
        return start + alike.sum(), members, gain + more

    def unfinished(carry: tuple[Array, Member, Array]) -> Array:
        return max_over_runs(carry[0] < real.sum())

    first = jnp.zeros((), int), members, jnp.zeros(len(members.frame.scales))
    _, members, gain = jax.lax.while_loop(unfinished, learn, first)
    return members, gain


def _learnt_together(model: Model, rows: Batch, member: Member) -> tuple[Member, Array]:
    """Return a member after some rows that share their predictors, and the log of their chance.

    Rows that give no finite answer are left to a refit, which a NaN for their chance calls for.
    """
    proof = sparsity_of(model)
    frame, factor, skew = member
    others = others_at(model, frame.scales)
    first = take(rows, slice(1))
    real = (rows.weight > 0).any()
    gain = jnp.zeros(())
    for site, predictors in proof.observed.items():
        terms = terms_of(model, frame, [predictors], first.rows, first.reward)
        term = take(factor.project(proof.tree, terms), 0)

        def function(predictor: Array, site: str = site) -> Array:
            def of_row(row: Batch) -> Array:
                return quadratics.log_likelihood(model, site, others, row)(predictor)

            return mapped(of_row, rows).sum()

        if model.forms[site].facts.gram:
            quadratic = quadratics.exactly(function, term.mean)
        else:
            quadratic = quadratics.matched(function, term.mean, term.variance)
        gain += quadratics.log_mass(quadratic, term.mean, term.variance)
        usable = real & jnp.isfinite(gain)
        nothing = jax.tree.map(jnp.zeros_like, (term, quadratic))
        term, quadratic = select(usable, (term, quadratic), nothing)
        factor = factor.observed(term, quadratic.precision, quadratic.target)
        if skew is not None:  # what is learnt here is Gaussian, and dilutes the skew
            kept = 1 / (1 + quadratic.precision * term.own**2)
            skew = skew.at[term.paths].multiply(kept[:, None])
    return Member(frame, factor, skew), jnp.where(real, gain, 0.0)


def has_strayed(model: Model, member: Member, fitted: Factor, batch: Batch) -> Array:
    """Tell whether a row's predictor has moved further than the `fitted` factor foresaw.

    The rows that were learnt on the way have the curvature of places that it has left.
    """
    proof = sparsity_of(model)
    predictors = list(proof.observed.values())
    terms = terms_of(model, member.frame, predictors, batch.rows, batch.reward)
    before = fitted.project(proof.tree, terms)
    move = jnp.abs(member.factor.project(proof.tree, terms).mean - before.mean)
    far = (move > _FAR) & (move**2 > _FAR_IN_SD**2 * before.variance)
    return (far.reshape(len(batch.weight), -1).any(-1) & (batch.weight > 0)).any()
