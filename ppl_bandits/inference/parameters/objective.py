"""The log evidence as a function of the parameters: exact where a part is, and else its ELBO."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from ppl_bandits.inference.conjugate import counts, regression
from ppl_bandits.inference.gaussian import fits_in_memory, gaussian_prior
from ppl_bandits.inference.history import History
from ppl_bandits.inference.svi import gaussian as svi
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Regression
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics import random
from ppl_bandits.numerics.newton import transform
from ppl_bandits.numerics.square_root import inverse_root
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key

_Sums = TypeVar("_Sums")
_FULL_RANK = 64
_FEWEST_PAIRS = 16

Guides = list[svi.Guide | None]
"""For each part that reads a parameter, the guide behind its ELBO; None if it is exact."""


def _parts(model: Model) -> list[Model]:
    """Return the parts whose evidence depends on a parameter."""
    return [
        part
        for part in model.parts or (model,)
        if model.graph.depends(
            [x.log_prob for x in part.outputs.sites.values()], [*model.param_shapes]
        )
    ]


def has_exact_evidence(model: Model) -> bool:
    """Tell whether the evidence has a formula in every part that reads a parameter."""
    return all(map(_is_exact, _parts(model)))


def _is_exact(part: Model) -> bool:
    proof = structure(part).conjugate
    return fits_in_memory(proof.blocks) if isinstance(proof, Regression) else proof is not None


def unfittable(model: Model) -> str:
    """Return why the parameters cannot be fitted, or "" if they can."""
    discrete = [name for part in _parts(model) for name in part.discrete]
    return (
        f"The model has a numpyro.param beside the discrete latent {discrete[0]!r}, over which its "
        "evidence cannot be approximated. Give the parameter a prior with numpyro.sample."
        if discrete
        else ""
    )


def first_guides(model: Model, key: Key) -> Guides:
    """Return narrow guides at the centre of the prior."""

    def first(part: Model) -> svi.Guide:
        return svi.first_guide(part, None if structure(part).blocks.size <= _FULL_RANK else 0, key)

    return [None if _is_exact(part) else first(part) for part in _parts(model)]


def log_evidence(model: Model, history: History, params: Array, guides: Guides) -> Array:
    """Return the log evidence of the rows, up to a constant. It can be differentiated once."""
    total = jnp.zeros(())
    for part, guide in zip(_parts(model), guides, strict=True):
        if guide is not None:
            total += _elbo(part, history, params, guide)
        elif isinstance(structure(part).conjugate, Regression):
            total += _through_sums(_gram, _of_regression, part, history, params)
        else:
            total += _through_sums(_counts, _of_counts, part, history, params)
    return total


def _elbo(model: Model, history: History, params: Array, guide: svi.Guide) -> Array:
    size = guide.mean.shape[-1]
    pairs = max(size, _FEWEST_PAIRS) if size <= _FULL_RANK else _FEWEST_PAIRS
    noise = svi.matched_noise(random.key_from_seed(0), pairs, size)
    draws, entropy = svi.draws_and_entropy(guide, noise)

    def of_rows(point: tuple[Array, Array], rows: Batch) -> Array:
        with model.at(point[0]):
            return jax.vmap(model.log_likelihood, (0, None))(point[1], rows).mean()

    with model.at(params):
        prior = jax.vmap(model.log_prior)(draws).mean()
    rows = history.differentiable_total(of_rows, (params, draws)) if model.observed else 0.0
    return entropy + prior + rows


def _through_sums(
    summarise: Callable[[Model, Batch], _Sums],
    finish: Callable[[Model, _Sums], Array],
    model: Model,
    history: History,
    params: Array,
) -> Array:
    """Return `finish` of the rows' summed statistics, with a second pass for its gradient."""

    def statistics(params: Array, rows: Batch) -> _Sums:
        with model.at(params):
            return summarise(model, rows)

    def finished(params: Array, sums: _Sums) -> Array:
        with model.at(params):
            return finish(model, sums)

    if not model.observed:
        return jnp.zeros(())
    fixed = jax.lax.stop_gradient(params)
    like = jax.eval_shape(statistics, fixed, jax.tree.map(lambda x: x[0], history.chunks))
    sums = history.total(lambda rows: statistics(fixed, rows), jax.tree.map(jnp.zeros_like, like))
    value, (direct, slopes) = jax.value_and_grad(finished, (0, 1))(fixed, sums)

    def along(rows: Batch) -> Array:
        pulled: Array = jax.vjp(lambda params: statistics(params, rows), fixed)[1](slopes)[0]
        return pulled

    found: Array = value + history.total(along, direct) @ (params - fixed)
    return found


def _gram(model: Model, rows: Batch) -> tuple[Array, Array, Array]:
    """Return each block's Gram matrix and count, and the rest of the log likelihood."""
    blocks = regression.proof(model).blocks
    block, x, y, weight = regression.design_of(model, rows)
    wide = jnp.column_stack([x, y])
    gram = (wide.T @ wide)[None]
    if blocks.count > 1:
        gram = jax.ops.segment_sum(wide[:, :, None] * wide[:, None], block, blocks.count)
    zero = {name: jnp.zeros(shape) for name, shape in blocks.shapes.items()}
    at_zero = model.log_likelihood(model.unconstrain(zero | regression.unit_noise(model)), rows)
    return gram, jax.ops.segment_sum(weight, block, blocks.count), at_zero + (y**2).sum() / 2


def _of_regression(model: Model, sums: tuple[Array, Array, Array]) -> Array:
    gram, count, rest = sums
    _, blocks, noise = regression.proof(model)
    prior = gaussian_prior(model, blocks, regression.unit_noise(model))
    miss = jnp.column_stack([-prior.mean, jnp.ones(blocks.count)])  # gives y - x @ mean
    pull = transform(gram, miss)
    root = inverse_root(jnp.eye(blocks.size) + prior.root.mT @ gram[:, :-1, :-1] @ prior.root)
    explained = transform(root.mT, transform(prior.root.mT, pull[:, :-1]))
    error = (miss * pull).sum(-1) - (explained**2).sum(-1)
    total = rest + jnp.log(jnp.diagonal(root, 0, -2, -1)).sum()
    if noise is None:
        return total - error.sum() / 2

    def normaliser(share: float) -> Array:
        state = regression.State(prior, share * count, share * error, None)
        shape, rate = regression.noise_posterior(model, state)
        return (gammaln(shape) - shape * jnp.log(rate)).sum()

    return total + normaliser(1.0) - normaliser(0.0)


def _counts(model: Model, rows: Batch) -> tuple[counts.State, Array]:
    added = counts.added(model, counts.no_counts(model), rows, None)[0]
    return added, model.log_likelihood(jnp.zeros(model.dim), rows)


def _of_counts(model: Model, sums: tuple[counts.State, Array]) -> Array:
    """Add to the counts' marginal whatever else of the likelihood reads a parameter."""
    (first, second), log_likelihood = sums
    latents = model.constrain(jnp.zeros(model.dim))
    for name, hits in unpack(first, model.shapes).items():
        rest = unpack(second, model.shapes)[name]
        log_likelihood -= counts.prior_of(model, name).log_kernel(latents[name], hits, rest)
    return log_likelihood + counts.log_marginal(model, (first, second), {})
