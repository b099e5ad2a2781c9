"""The means of distributions that are linear in the means of their parts."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import AffineTransform, ComposeTransform

MeanOf = Callable[[dist.Distribution], Array]
MeanRule = Callable[[Any, MeanOf], Array | None]
"""Takes a distribution, and a function for the mean of a part. Gives None where it cannot tell."""


def of_censored(fn: dist.RightCensoredDistribution, mean_of: MeanOf) -> Array:
    """Ignore the censoring, which hides a reward and does not change it."""
    return mean_of(fn.base_dist)


def of_hurdle(fn: dist.HurdleProbs, mean_of: MeanOf) -> Array:
    """Weigh a continuous part by the chance of passing. A discrete one loses its own zeros."""
    if fn.support.is_discrete:
        whole = mean_of(fn.base_dist)
        passes = -jnp.expm1(fn.base_dist.log_prob(jnp.zeros((), int)))
        rounded = passes < 1e-10  # a count above 0 is then all but surely 1
        counted = jnp.where(rounded, 1.0, whole / jnp.where(rounded, 1.0, passes))
        return jnp.asarray((1 - fn.gate) * counted)
    mean = mean_of(fn.base_dist)
    return jnp.asarray((1 - fn.gate) * mean)


def of_mixture(fn: dist.MixtureSameFamily | dist.MixtureGeneral, mean_of: MeanOf) -> Array | None:
    """Average the components of a mixture of numbers."""
    if fn.event_dim:
        return None
    if isinstance(fn, dist.MixtureSameFamily):
        each = mean_of(fn.component_distribution)
    else:
        each = jnp.stack(jnp.broadcast_arrays(*map(mean_of, fn.component_distributions)), -1)
    return jnp.asarray((fn.mixing_distribution.probs * each).sum(-1))


def of_affine(fn: dist.TransformedDistribution, mean_of: MeanOf) -> Array | None:
    """Transform the mean, if every step is affine."""
    if not all(AffineTransform in (type(step), type(step.inv)) for step in fn.transforms):
        return None
    return jnp.asarray(ComposeTransform(fn.transforms)(mean_of(fn.base_dist)))
