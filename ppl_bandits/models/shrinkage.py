"""Priors that learn how far to shrink: hierarchies and the horseshoe, all non-centred."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.models.design import Categories, Design

_SUMMARISED = 512  # so many dense weights still have a summary, which spares every pass over rows


def _sample(name: str, prior: dist.Distribution, *shape: int) -> Array:
    return jnp.asarray(numpyro.sample(name, prior.expand(shape).to_event(len(shape))))


def hierarchical_bernoulli(
    arm: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    prior_mean: ArrayLike = 0.0,
    prior_sd: ArrayLike = 2.0,
    spread_scale: ArrayLike = 1.0,
) -> None:
    """Rewards of 0 or 1 with log odds `mean + spread * offset[arm]`, so arms share strength.

    `mean ~ Normal(prior_mean, prior_sd)`, `spread ~ HalfNormal(spread_scale)`, and each `offset`
    is a standard normal.

    Parameters
    ----------
    arm, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    prior_mean, prior_sd
        The mean and standard deviation of the prior on the log odds that the arms share.
    spread_scale
        The scale of the prior on how far the arms' log odds differ.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.hierarchical_bernoulli, prior_mean=-3.0, spread_scale=0.5)
    """
    mean = _sample("mean", dist.Normal(prior_mean, prior_sd))
    spread = _sample("spread", dist.HalfNormal(spread_scale))
    with numpyro.plate("arm", num_arms):
        offset = _sample("offset", dist.Normal())
    numpyro.sample("reward", dist.Bernoulli(logits=mean + spread * offset[arm]), obs=reward)


def hierarchical_logistic(
    arm: Array,
    context: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    prior_sd: ArrayLike = 1.0,
    spread_scale: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards of 0 or 1 with log odds `context @ (mean + spread * offset[arm])`.

    Each column of the context has the priors of `hierarchical_bernoulli`.

    Parameters
    ----------
    arm, context, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    prior_sd
        The standard deviation of the prior on each shared weight in `mean`, which is centred on 0.
        It is one number, or one for each column, the intercept included.
    spread_scale
        The scale of the prior on how far the arms' weights differ, in the same form.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.hierarchical_logistic, spread_scale=0.5, intercept=True)
    """
    design = Design("context", context, categories, intercept, missing)
    mean = _sample("mean", dist.Normal(0.0, design.for_each_weight(prior_sd)), design.width)
    spread = _sample("spread", dist.HalfNormal(design.for_each_weight(spread_scale)), design.width)
    with numpyro.plate("arm", num_arms):
        offset = _sample("offset", dist.Normal(), design.width)
    weights = design.picked(mean) + design.picked(spread) * design.picked(offset, arm)
    logits = (design.x * weights).sum(-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def horseshoe(
    features: Array,
    reward: Array | None = None,
    *,
    noise: ArrayLike = 1.0,
    global_scale: ArrayLike = 0.05,
    slab: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(features @ weights, noise)`, where most weights are near 0.

    This is Piironen and Vehtari's (2017) regularised horseshoe. A weight is `unit` times a scale
    that is `overall * local` while that is small, and tends to `slab` as it grows.
    `overall ~ HalfCauchy(global_scale)`, and each `local ~ HalfCauchy(1)`. An `intercept` is not
    shrunk: its weight is its `unit`, which comes first, times `slab`.

    Parameters
    ----------
    features, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The known standard deviation of a reward.
    global_scale
        The scale of the prior on `overall`. Lower it if you expect fewer weights to matter.
    slab
        The prior standard deviation of a weight that escapes shrinkage.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.horseshoe, global_scale=0.01)
    """
    design = Design("features", features, categories, intercept, missing, most_dense=_SUMMARISED)
    slab = design.for_each_weight(slab)
    overall = _sample("overall", dist.HalfCauchy(global_scale))
    scale = overall * _sample("local", dist.HalfCauchy(1.0), design.width - intercept)
    unit = _sample("unit", dist.Normal(), design.width)
    slabs = jnp.broadcast_to(slab, unit.shape)
    shrunk = unit[intercept:] * scale / jnp.sqrt(1 + (scale / slabs[intercept:]) ** 2)
    weights = jnp.concatenate([(unit * slabs)[:intercept], shrunk])
    numpyro.sample("reward", dist.Normal(design.times(weights), noise), obs=reward)
