"""Measures any method's error by how far exact moves carry its draws.

Hamiltonian moves leave the true posterior as it is, so right draws keep their moments, and wrong
ones drift towards the truth (Wang, Kasprzak and Huggins, 2023). That needs only the draws and the
model's gradient. Stein's identities would pass a variational optimum, which satisfies them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.special import ndtri

from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.hamiltonian import Walk, walk
from ppl_bandits.numerics.lapack import never_blocking
from ppl_bandits.rounds import Batch

CLOSE_MEAN, CLOSE_FACTOR = 0.25, 1.25
"""A close posterior has each mean within so many sd, and each sd within this factor."""
FEWEST_WALKERS = 128
_MOST_WALKERS, _BURN_IN, _MOVES = 512, 8, 12
_ROW_WALKERS, _NUMBERS = 2**21, 2**21
MAX_DIM = _NUMBERS * 4 // FEWEST_WALKERS
_LAG = 0.85  # the moves may not have covered the whole error, so the limits are met sooner
_SURE = 0.4  # the share of a limit that an error must exceed beyond its noise
_FALSE_ALARM = 0.1


class Target(NamedTuple):
    """The posterior that a method was to find."""

    model: Model
    params: Array | None
    data: Batch | Evidence | None


class Drift(NamedTuple):
    """The largest error of a mean in sd, the worst factor in an sd, and if either is too much."""

    mean_error: float
    sd_factor: float
    off: bool
    log_posterior: NDArray[Any]
    """That of the first draws."""


def walkers(target: Target) -> int:
    """Return how many draws it is affordable to move."""
    data = target.data
    rows = (
        len(data.weight) if isinstance(data, Batch) else sum(int(h.used) for h in histories(data))
    )
    fitting = min(_ROW_WALKERS // max(rows, 1), _NUMBERS // target.model.dim)
    return _MOST_WALKERS if fitting >= _MOST_WALKERS else FEWEST_WALKERS


def drift(target: Target, z: NDArray[Any], count: int, key: Array) -> Drift:
    """Move the first `count` of the draws `[draws, dim]`, and compare where they end with all."""
    mean, sd = z.mean(0), z.std(0)
    if not (np.isfinite(z).all() and np.ptp(z, 0).all()):
        return Drift(np.inf, np.inf, True, np.full(count, np.nan))
    white, root = (z - mean) / sd, sd
    if dense := 4 * z.shape[1] <= len(z):
        # The ridge keeps a root of draws that lie in a plane, and lets the moves leave it.
        stacked = np.vstack([white / len(z) ** 0.5, 1e-7 * np.eye(len(sd))])
        upper = np.asarray(np.linalg.qr(stacked, mode="r"))
        white, root = np.linalg.solve(upper.T, white.T).T, upper * sd
    found = jax.device_get(_walk(target, mean, root, white[:count], key))
    before, after = z - mean, found.points @ root if dense else found.points * root
    shifts, factors = _changes(before, after)
    if dense and len(sd) > 1:
        # Each half of the walkers finds the most changed directions, and the other measures them.
        halves = found.points[:, ::2], found.points[:, 1::2]
        for own, other in (halves, halves[::-1]):
            ends = np.linalg.eigh(np.cov(own.reshape(-1, len(sd)).T))[1][:, [0, -1]]
            factors = np.hstack([factors, _changes(white @ ends, other @ ends)[1]])
    off = found.acceptance < 0.2
    for (error, noise), limit in ((shifts, CLOSE_MEAN), (factors, np.log(CLOSE_FACTOR))):
        allowance = -ndtri(_FALSE_ALARM / 2 / len(error)) * noise
        off |= ~(error < np.maximum(_LAG * limit, _SURE * limit + allowance)).all()
    return Drift(
        float(shifts[0].max()), float(np.exp(factors[0].max())), bool(off), found.first_density
    )


def _changes(before: NDArray[Any], after: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each column's change of mean in sd and of log sd, each above its standard error."""
    mean, variance = after.mean((0, 1)), after.var((0, 1)).clip(1e-300)
    squares, own = (after - mean) ** 2 / variance, (before - before.mean(0)) ** 2 / before.var(0)

    def error(walked: NDArray[Any], drawn: NDArray[Any]) -> Any:
        return np.sqrt(walked.mean(0).var(0) / walked.shape[1] + drawn.var(0) / len(drawn))

    shift = np.stack([np.abs(mean - before.mean(0)), error(after, before)]) / variance**0.5
    return shift, np.stack([np.abs(np.log(variance / before.var(0))), error(squares, own)]) / 2


@eqx.filter_jit
@never_blocking
def _walk(
    target: Target,
    mean: Array,
    root: Array,
    start: Array,
    key: Array,
) -> Walk:
    model, params, data = target
    assert data is not None
    density: Callable[[Array], Array]
    if isinstance(data, Evidence):
        density = Collapsed(model, data).log_posterior
    else:
        example = take(data, slice(1))
        plan = Plan(example._replace(weight=0 * example.weight), len(data.weight), 1, True)
        density = functools.partial(History.empty(plan).extend(data, None).log_posterior, model)

    def whitened(u: Array) -> Array:
        return density(mean + (jnp.dot(u, root) if root.ndim == 2 else u * root))

    with model.at(params):
        return walk(whitened, start, _BURN_IN, _MOVES, key)
