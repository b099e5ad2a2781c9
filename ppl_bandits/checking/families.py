"""Draws, with NumPy, from the families that a mean and a variance fix.

JAX takes seconds to compile its samplers of counts, and a hundred times as long to run them. These
are also the families that `trials=` accepts, and a total stays within its family.
"""

import numpy as np
import numpyro.distributions as dist

from ppl_bandits.types import Floats, HostArray

_GAUSSIAN = (dist.Normal, dist.MultivariateNormal)
_GAMMA = (dist.Gamma, dist.Exponential)
_BINOMIAL = (
    *(dist.BernoulliProbs, dist.BernoulliLogits, dist.BinomialProbs, dist.BinomialLogits),
    *(dist.MultinomialProbs, dist.MultinomialLogits),
)
_NEGATIVE_BINOMIAL = (
    *(dist.GeometricProbs, dist.GeometricLogits, dist.GammaPoisson, dist.NegativeBinomial2),
    *(dist.NegativeBinomialProbs, dist.NegativeBinomialLogits),
)
BY_MOMENTS = (*_GAUSSIAN, *_GAMMA, *_BINOMIAL, *_NEGATIVE_BINOMIAL, dist.Poisson)
_LARGEST_COUNT = 1e18


def from_moments(family: type, moments: HostArray, count: int, rng: np.random.Generator) -> Floats:
    """Draw `[rows, count]` from means and variances `[rows, 2]`; NaN where they are not finite."""
    finite = np.isfinite(moments).all(1, keepdims=True)
    size = (len(moments), count)
    mean, variance = np.where(finite, moments, 1.0).T[..., None]
    ratio = variance / np.maximum(np.abs(mean), 1e-200)
    drawn: HostArray
    if family in _GAUSSIAN:
        drawn = mean + np.sqrt(np.abs(variance)) * rng.standard_normal(size)
    elif family in _BINOMIAL:
        chance = (1 - ratio).clip(1e-12, 1)
        drawn = rng.binomial(
            np.rint(mean / chance).clip(0, _LARGEST_COUNT).astype(int), chance, size
        )
    elif family is dist.Poisson:
        drawn = rng.poisson(mean.clip(0, _LARGEST_COUNT), size)
    else:
        scale = np.maximum(ratio, 1e-200) if family in _GAMMA else np.maximum(ratio - 1, 1e-9)
        drawn = rng.gamma(np.abs(mean) / scale, scale, size)
        drawn = drawn if family in _GAMMA else rng.poisson(drawn.clip(0, _LARGEST_COUNT))
    return np.where(finite, drawn, np.nan)
