"""Draws, with NumPy, from the families that a mean and a variance fix.

JAX takes seconds to compile its samplers of counts, and a hundred times as long to run them.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from ppl_bandits.types import Floats, HostArray

Size = tuple[int, int]
Sampler = Callable[[Floats, Floats, Size, Generator], HostArray]
_LARGEST_COUNT = 1e18


def from_moments(sampler: Sampler, moments: HostArray, count: int, rng: Generator) -> Floats:
    """Draw `[rows, count]` from means and variances `[rows, 2]`; NaN where they are not finite."""
    finite = np.isfinite(moments).all(1, keepdims=True)
    mean, variance = np.where(finite, moments, 1.0).T[..., None]
    return np.where(finite, sampler(mean, variance, (len(moments), count), rng), np.nan)


def _dispersion(mean: Floats, variance: Floats) -> Floats:
    return variance / np.maximum(np.abs(mean), 1e-200)


def normal(mean: Floats, variance: Floats, size: Size, rng: Generator) -> HostArray:
    """Draw from a Normal."""
    return mean + np.sqrt(np.abs(variance)) * rng.standard_normal(size)


def binomial(mean: Floats, variance: Floats, size: Size, rng: Generator) -> HostArray:
    """Draw from a Binomial."""
    chance = (1 - _dispersion(mean, variance)).clip(1e-12, 1)
    trials = np.rint(mean / chance).clip(0, _LARGEST_COUNT).astype(int)
    if (trials == 1).all():  # the same draws as `binomial` would make, several times quicker
        is_rarer = rng.random(size) > np.maximum(chance, 1 - chance)
        return np.asarray(is_rarer ^ (chance > 0.5))
    return rng.binomial(trials, chance, size)


def poisson(mean: Floats, variance: Floats, size: Size, rng: Generator) -> HostArray:
    """Draw from a Poisson."""
    return rng.poisson(mean.clip(0, _LARGEST_COUNT), size)


def gamma(mean: Floats, variance: Floats, size: Size, rng: Generator) -> HostArray:
    """Draw from a Gamma."""
    scale = np.maximum(_dispersion(mean, variance), 1e-200)
    return rng.gamma(np.abs(mean) / scale, scale, size)


def negative_binomial(mean: Floats, variance: Floats, size: Size, rng: Generator) -> HostArray:
    """Draw from a Poisson whose rate is a Gamma."""
    scale = np.maximum(_dispersion(mean, variance) - 1, 1e-9)
    return rng.poisson(rng.gamma(np.abs(mean) / scale, scale, size).clip(0, _LARGEST_COUNT))
