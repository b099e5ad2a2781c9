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
from ppl_bandits.numerics.batching import max_over_runs, select, take
from ppl_bandits.numerics.tree_cholesky import Precision, Terms, factorise
from ppl_bandits.rounds import Batch

_T = TypeVar("_T")
_MAX_STEPS = 200
_CAREFUL_AFTER = 25  # steps, after which each goes half of the way
_LONGEST = 1.0  # a step in a predictor, over which a link's curvature changes by a factor of e
_TOLERANCE = 0.02  # in sd
_ROUNDING = 1e-10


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


def over_chunks(history: History, step: Callable[[Array, Batch, _T], _T], start: _T) -> _T:
    """Carry a value through the chunks in use. `step` is given each one's number too."""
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

    precision, log_scale = over_chunks(history, add, (prior.precision, prior.log_scale))
    factor, log_integral, imprecise = factorise(proof.tree, precision)
    # At a scale of 1e-12, the density is a difference of sums near 1e24. It is lowered by more
    # than their rounding, which could else draw a chain there.
    rounding = _ROUNDING * precision.top[0, 0]
    return Fit(Member(prior.frame, factor), log_scale + log_integral - rounding, imprecise)


def mean_of(model: Model, member: Member) -> Array:
    """Return the coordinates of the posterior's mean."""
    origin = member.frame.origin
    return origin + member.factor.solve(sparsity_of(model).tree, jnp.zeros_like(origin))


class Settled(NamedTuple):
    """A fit, and the marginals that it was made under."""

    fit: Fit
    marginals: Marginals | None
    strides: Array | None
    """The share of the way that each sd last moved, with the sign of that move."""
    converged: Array
    steps: Array


def settled(model: Model, history: History, start: Member) -> Settled:
    """Fit at the scales of `start`, again and again until the rows' marginals stay as they are."""
    proof = sparsity_of(model)

    def step(last: Settled) -> Settled:
        (member, _, _), marginals, strides, _, steps = last
        converged = steps > 0  # an exact fit is repeated once, from a better origin
        if marginals is not None and strides is not None:
            marginals, strides, change = _moved(model, history, member, marginals, strides, steps)
            converged &= ~(change > _TOLERANCE)
        fit = fit_at(model, history, marginals, member.frame.scales, mean_of(model, member))
        return Settled(fit, marginals, strides, converged, steps + 1)

    no = jnp.array(False)
    fit = Fit(start._replace(skew=None), jnp.zeros(()), no)
    first = Settled(fit, None, None, no, jnp.zeros((), int))
    if not proof.exact:
        ones = jnp.ones((*history.chunks.weight.shape, len(proof.observed)))
        first = first._replace(marginals=Marginals(ones, ones), strides=ones)
    return jax.lax.while_loop(lambda x: ~x.converged & (x.steps < _MAX_STEPS), step, first)


_Moving = tuple[Marginals, Array, Array]


def _moved(
    model: Model, history: History, member: Member, old: Marginals, strides: Array, steps: Array
) -> _Moving:
    """Move the marginals towards a member's; return them, their strides and the largest gap."""
    proof = sparsity_of(model)
    predictors = list(proof.observed.values())
    curved = jnp.array([not model.forms[site].facts.gram for site in proof.observed])
    share = jnp.where(steps < _CAREFUL_AFTER, 1.0, 0.5)

    def move(number: Array, chunk: Batch, carry: _Moving) -> _Moving:
        marginals, strides, largest = carry
        before = take(marginals, number)
        terms = terms_of(model, member.frame, predictors, chunk.rows, chunk.reward)
        projection = member.factor.project(proof.tree, terms)
        mean = projection.mean.reshape(before.mean.shape)
        sd = jnp.sqrt(projection.variance).reshape(before.sd.shape)
        wider = sd - before.sd
        gap = jnp.maximum(jnp.abs(mean - before.mean), jnp.abs(wider))
        gap = jnp.where(curved & (chunk.weight[:, None] > 0) & (gap > 1e-9), gap / sd, 0.0)
        # A wider marginal has more curvature, which narrows it, so steps can overshoot.
        turned = (wider * strides[number] < 0) & (steps > 1)
        stride = jnp.clip(jnp.abs(strides[number]) * jnp.where(turned, 0.5, 1.2), 0.02, 0.8)
        new = Marginals(
            before.mean + share * jnp.clip(mean - before.mean, -_LONGEST, _LONGEST),
            before.sd + stride * jnp.minimum(wider, _LONGEST),
        )
        new = select(steps == 0, Marginals(mean, jnp.minimum(sd, _LONGEST)), new)
        written = jax.tree.map(lambda whole, own: whole.at[number].set(own), marginals, new)
        strides = strides.at[number].set(jnp.copysign(stride, wider))
        return written, strides, jnp.maximum(largest, gap.max())

    return over_chunks(history, move, (old, strides, jnp.zeros(())))
