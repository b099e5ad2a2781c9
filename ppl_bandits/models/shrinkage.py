"""Priors that learn how far to shrink: hierarchies and the horseshoe, all non-centred."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.models.design import Categories, design_matrix, for_each_weight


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
    categories: Categories = None,
) -> None:
    """Rewards of 0 or 1 with log odds `context @ (mean + spread * offset[arm])`.

    Each column of the context has the priors of `hierarchical_bernoulli`.
    """
    layout = "context", context, categories, intercept
    x = design_matrix(*layout)
    prior_sd, spread_scale = (for_each_weight(sd, *layout) for sd in (prior_sd, spread_scale))
    mean = _sample("mean", dist.Normal(0.0, prior_sd), x.shape[1])
    spread = _sample("spread", dist.HalfNormal(spread_scale), x.shape[1])
    with numpyro.plate("arm", num_arms):
        offset = _sample("offset", dist.Normal(), x.shape[1])
    logits = (x * (mean + spread * offset[arm])).sum(-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def horseshoe(
    features: Array,
    reward: Array | None = None,
    *,
    noise: ArrayLike = 1.0,
    global_scale: ArrayLike = 0.05,
    slab: ArrayLike = 1.0,
    intercept: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(features @ weights, noise)`, where most weights are near 0.

    This is Piironen and Vehtari's (2017) regularised horseshoe. A weight is `unit` times a scale
    that is `overall * local` while that is small, and tends to `slab` as it grows.
    `overall ~ HalfCauchy(global_scale)`, and each `local ~ HalfCauchy(1)`. An `intercept` is not
    shrunk: its weight is its `unit`, which comes first, times `slab`.
    """
    layout = "features", features, categories, intercept
    x, slab = design_matrix(*layout), for_each_weight(slab, *layout)
    overall = _sample("overall", dist.HalfCauchy(global_scale))
    scale = overall * _sample("local", dist.HalfCauchy(1.0), x.shape[1] - intercept)
    unit = _sample("unit", dist.Normal(), x.shape[1])
    slabs = jnp.broadcast_to(slab, unit.shape)
    shrunk = unit[intercept:] * scale / jnp.sqrt(1 + (scale / slabs[intercept:]) ** 2)
    weights = jnp.concatenate([(unit * slabs)[:intercept], shrunk])
    numpyro.sample("reward", dist.Normal(x @ weights, noise), obs=reward)
