"""Fits the Gaussian latents to all the rows, at one value of the scales."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.inference.sparse import quadratics
from ppl_bandits.inference.sparse.gaussian import Member, others_at, prior_at, terms_of
from ppl_bandits.inference.sparse.quadratics import Quadratic
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics.batching import max_over_runs, take
from ppl_bandits.numerics.tree_cholesky import Precision, Terms, factorise
from ppl_bandits.rounds import Batch

_T = TypeVar("_T")
_MAX_STEPS = 100
_CAREFUL_AFTER = 25  # steps, after which each goes half of the way
_LONGEST = 1.0  # a step in a predictor, over which a link's curvature changes by a factor of e
_TOLERANCE = 0.02  # in sd


class Marginals(NamedTuple):
    """The mean and sd of each kept row's predictors, as `[chunks, rows, sites]`."""

    mean: Array
    sd: Array


class Fit(NamedTuple):
    """The posterior at one value of the scales."""

    member: Member
    log_density: Array
    """That of the scales, with the Gaussian latents integrated out."""
    imprecise: Array


def _over_chunks(history: History, step: Callable[[Array, Batch, _T], _T], start: _T) -> _T:
    in_use = -(-max_over_runs(history.used) // history.chunks.weight.shape[1])
    found: _T = jax.lax.fori_loop(
        0, in_use, lambda number, carry: step(number, take(history.chunks, number), carry), start
    )
    return found


def fit_at(
    model: Model, history: History, marginals: Marginals | None, scales: Array, origin: Array
) -> Fit:
    """Return the posterior, with each likelihood replaced by its quadratic under `marginals`."""
    proof = sparsity_of(model)
    prior = prior_at(model, scales, origin)
    others = others_at(model, scales)
    predictors = list(proof.observed.values())

    def of_row(row: Batch, near: Array, own: Marginals | None) -> Quadratic:
        found = []
        for place, site in enumerate(proof.observed):
            function = quadratics.log_likelihood(model, site, others, row)
            if own is None or model.forms[site].facts.gram:
                found.append(quadratics.exactly(function, near[place]))
            else:
                found.append(quadratics.averaged(function, *take(own, place)))
        return Quadratic(*map(jnp.stack, zip(*found, strict=True)))

    def add(number: Array, chunk: Batch, sums: tuple[Precision, Array]) -> tuple[Precision, Array]:
        precision, height = sums
        leaves, vectors = terms_of(model, prior.frame, predictors, chunk.rows, chunk.reward)
        near = vectors[:, 0].reshape(-1, len(predictors))
        found = jax.vmap(of_row)(chunk, near, take(marginals, number))
        errors = Terms(leaves, vectors.at[:, 0].add(-found.target.ravel()))
        precision = precision.added(proof.tree, errors, found.precision.ravel())
        return precision, height + found.height.sum()

    precision, log_scale = _over_chunks(history, add, (prior.precision, prior.log_scale))
    factor, log_integral, imprecise = factorise(proof.tree, precision)
    return Fit(Member(prior.frame, factor), log_scale + log_integral, imprecise)


def mean_of(model: Model, member: Member) -> Array:
    """Return the coordinates of the posterior's mean."""
    origin = member.frame.origin
    return origin + member.factor.solve(sparsity_of(model).tree, jnp.zeros_like(origin))


class Settled(NamedTuple):
    """A fit, and the marginals that it was made under."""

    fit: Fit
    marginals: Marginals | None
    converged: Array
    steps: Array


def settled(model: Model, history: History, start: Member) -> Settled:
    """Fit at the scales of `start`, again and again until the rows' marginals stay as they are."""
    proof = sparsity_of(model)
    marginals = None
    if not proof.exact:
        blank = jnp.zeros((*history.chunks.weight.shape, len(proof.observed)))
        marginals = Marginals(blank, blank)

    def step(last: Settled) -> Settled:
        member = last.fit.member
        marginals = last.marginals
        converged = last.steps > 0  # an exact fit is repeated once, from a better origin
        if marginals is not None:
            marginals, change = _moved(model, history, member, marginals, last.steps)
            converged &= ~(change > _TOLERANCE)
        fit = fit_at(model, history, marginals, member.frame.scales, mean_of(model, member))
        return Settled(fit, marginals, converged, last.steps + 1)

    no = jnp.array(False)
    first = Settled(Fit(start, jnp.zeros(()), no), marginals, no, jnp.zeros((), int))
    return jax.lax.while_loop(lambda x: ~x.converged & (x.steps < _MAX_STEPS), step, first)


def _moved(
    model: Model, history: History, member: Member, marginals: Marginals, steps: Array
) -> tuple[Marginals, Array]:
    """Move the marginals towards a member's, and return the largest gap, in sd."""
    proof = sparsity_of(model)
    predictors = list(proof.observed.values())
    curved = jnp.array([not model.forms[site].facts.gram for site in proof.observed])
    share = jnp.where(steps < _CAREFUL_AFTER, 1.0, 0.5)

    def move(
        number: Array, chunk: Batch, carry: tuple[Marginals, Array]
    ) -> tuple[Marginals, Array]:
        marginals, largest = carry
        old = take(marginals, number)
        terms = terms_of(model, member.frame, predictors, chunk.rows, chunk.reward)
        projection = member.factor.project(proof.tree, terms)
        mean = projection.mean.reshape(old.mean.shape)
        sd = jnp.sqrt(projection.variance).reshape(old.sd.shape)
        gap = jnp.maximum(jnp.abs(mean - old.mean), jnp.abs(sd - old.sd))
        gap = jnp.where(curved & (chunk.weight[:, None] > 0) & (gap > 1e-9), gap / sd, 0.0)
        new = Marginals(
            old.mean + share * jnp.clip(mean - old.mean, -_LONGEST, _LONGEST),
            # A wider marginal has more curvature, which narrows it, so a whole step overshoots.
            old.sd + 0.7 * share * jnp.minimum(sd - old.sd, _LONGEST),
        )
        first = Marginals(mean, jnp.minimum(sd, _LONGEST))
        new = jax.tree.map(lambda a, b: jnp.where(steps == 0, a, b), first, new)
        written = jax.tree.map(lambda whole, own: whole.at[number].set(own), marginals, new)
        return written, jnp.maximum(largest, gap.max())

    return _over_chunks(history, move, (marginals, jnp.zeros(())))
