"""Quantities from the theory of bandits."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import rel_entr

from ppl_bandits.system.arguments import check_integer, check_number

_TIE = 1e-7  # at a smaller gap, rounding swamps the divergence


def lai_robbins(rates: Any, horizon: Any) -> Any:
    """Return Lai and Robbins's (1985) lower bound on the regret of a Bernoulli bandit.

    It is ln(horizon) * sum((best - p) / KL(p, best)) over the rates p more than 1e-7 below the
    best. The bound is asymptotic, so compare slopes in ln(horizon), not levels. `horizon` may be
    an array.

    Examples
    --------
    >>> import math, ppl_bandits as pb
    >>> round(float(pb.lai_robbins([0.5] + [0.4] * 9, math.e)), 1)
    44.7
    """
    p, steps = (
        np.asarray([] if isinstance(rates, Mapping) else rates, float),
        np.asarray(horizon, float),
    )
    if p.ndim != 1 or not p.size or not ((p >= 0) & (p <= 1)).all():
        raise ValueError(
            f"rates must list a probability from 0 to 1 for each arm, but got {rates!r}."
        )
    if not (steps >= 1).all():
        raise ValueError(f"horizon must be at least 1, but got {horizon!r}.")
    best, worse = p.max(), p[p < p.max() - _TIE]
    divergence = rel_entr(worse, best) + rel_entr(1 - worse, 1 - best)
    return np.log(steps) * ((best - worse) / divergence).sum()


def theory_scale(dim: int, delta: float = 0.05) -> Callable[[Array], Array]:
    """Return the `scale` sqrt(9 dim ln(step / delta)) of Agrawal and Goyal's linear regret bound.

    Use it with a linear model whose prior sd equals its noise. It explores far more than the
    plain posterior does.
    """
    return _TheoryScale(check_integer("dim", dim), check_number("delta", delta, 0, 1, above=True))


@dataclasses.dataclass(frozen=True)
class _TheoryScale:
    dim: int
    delta: float

    def __call__(self, step: Array) -> Array:
        return jnp.sqrt(9 * self.dim * jnp.log(step / self.delta))
