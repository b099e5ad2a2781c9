"""Quantities from the theory of bandits."""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import rel_entr

from ppl_bandits.system.arguments import check_integer, check_number
from ppl_bandits.types import Floats

_TIE = 1e-7  # at a smaller gap, rounding swamps the divergence


def lai_robbins(rates: ArrayLike, horizon: ArrayLike) -> np.float64 | Floats:
    """Return Lai and Robbins's (1985) lower bound on the regret of a Bernoulli bandit.

    It is `ln(horizon) * sum((best - p) / KL(p, best))` over the rates p more than 1e-7 below the
    best. The bound is asymptotic, so compare slopes in ln(horizon), not levels.

    Parameters
    ----------
    rates
        Each arm's probability of a reward.
    horizon
        The number of decisions, or an array of such numbers.

    Returns
    -------
    float or ndarray
        The bound at each horizon.

    Examples
    --------
    >>> import math, ppl_bandits as pb
    >>> round(float(pb.lai_robbins([0.5] + [0.4] * 9, math.e)), 1)
    44.7
    """
    p = np.asarray([] if isinstance(rates, Mapping) else rates, float)
    steps = np.asarray(horizon, float)
    if p.ndim != 1 or not p.size or not ((p >= 0) & (p <= 1)).all():
        raise ValueError(
            f"rates must list a probability from 0 to 1 for each arm, but got {rates!r}."
        )
    if not (steps >= 1).all():
        raise ValueError(f"horizon must be at least 1, but got {horizon!r}.")
    best = p.max()
    worse = p[p < p.max() - _TIE]
    divergence = rel_entr(worse, best) + rel_entr(1 - worse, 1 - best)
    bound: np.float64 | Floats = np.log(steps) * ((best - worse) / divergence).sum()
    return bound


def theory_scale(dim: int, delta: float = 0.05) -> Callable[[Array], Array]:
    """Return the `scale` sqrt(9 dim ln(step / delta)) of Agrawal and Goyal's linear regret bound.

    Use it with a linear model whose prior sd equals its noise. It explores far more than the
    plain posterior does.

    Parameters
    ----------
    dim
        The number of weights in the linear model.
    delta
        The regret bound holds with probability 1 - `delta`.

    Returns
    -------
    callable
        A function of the step, to pass to `Thompson` as `scale`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.linear, scale=pb.theory_scale(dim=5))
    """
    return _TheoryScale(check_integer("dim", dim), check_number("delta", delta, 0, 1, above=True))


@dataclasses.dataclass(frozen=True)
class _TheoryScale:
    dim: int
    delta: float

    def __call__(self, step: Array) -> Array:
        return jnp.sqrt(9 * self.dim * jnp.log(step / self.delta))
