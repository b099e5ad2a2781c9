"""The checks on a posterior that are too costly for every update. ArviZ supplies the statistics."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.inference.base import Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.threads import WARNING_FILTERS
from ppl_bandits.rounds import Batch, Problem, Rows

_BETTER = "Use NUTS() or SMC(), or a full covariance in place of a diagonal one."
DISAGREE = Problem(
    "The NUTS chains disagree: R-hat is too high. Raise num_warmup and num_samples, write any "
    "hierarchy non-centred, or use SMC() if the posterior has several modes."
)
FEW_EFFECTIVE = Problem(
    "The NUTS draws have a low effective sample size. Raise num_samples, or write any hierarchy "
    "non-centred."
)
HEAVY_TAIL = Problem(
    f"Pareto k is above 0.7: the approximation misses part of the posterior's mass. {_BETTER}"
)
MISSHAPEN = Problem(
    "The posterior's curvature shows that the approximation is off by over half a standard "
    f"deviation, or over 1.5 times too narrow or too wide in some direction. {_BETTER}"
)
NO_VALUE = Problem(
    "Under over 1% of the posterior, an arm's value is infinite or NaN, so arms cannot be ranked. "
    "For a reward with no mean, bound the prior (a StudentT needs df above 1) or add "
    "numpyro.deterministic('value', ...). Otherwise check for an overflow or a division by zero."
)

_VALUED_DRAWS, _VALUED_ROWS = 1000, 64
_ROW_EVALUATIONS = 2**28  # with many rows, fewer draws are weighed
_EQUAL_WEIGHTS = 1e-3  # the sd of log weights below which only rounding is left


@dataclasses.dataclass(frozen=True)
class Health:
    """Whether a fit can be trusted, by its own checks.

    Attributes
    ----------
    problems
        A sentence for each cause of doubt, with its remedy.
    statistics
        The worst `r_hat`, `ess_bulk` and `ess_tail` and the count of `divergences` for NUTS;
        `pareto_k` for Laplace and SVI.
    """

    problems: list[str]
    statistics: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """True if no check found a problem."""
        return not self.problems


def assess(
    model: Model, draws: Draws | None, batch: Batch | None, found: list[Problem], *, strict: bool
) -> Health:
    """Add the costly checks to the problems that an update `found`.

    A bandit's chains are examined many times over, so they are not held to `strict` limits.
    """
    statistics: dict[str, float] = {}
    flags: dict[Problem, bool] = {}
    if draws is not None and draws.stats is not None:
        statistics = _chain_statistics(draws.z, draws.stats)
        ess = np.min([statistics["ess_bulk"], statistics["ess_tail"]])
        flags = {
            DISAGREE: not statistics["r_hat"] <= (1.01 if strict else 1.05),
            FEW_EFFECTIVE: not ess >= (400 if strict else 100),
        }
    elif draws is not None and draws.log_density is not None and batch is not None:
        statistics, flags = _density_checks(model, draws.z[0], draws.log_density[0], batch)
    if draws is not None and batch is not None:
        flags[NO_VALUE] = _lacks_values(model, draws.z, batch)
    if not any(problem.failed for problem in found):  # else these only repeat that cause
        found = found + [problem for problem, flag in flags.items() if flag]
    return Health([problem.message for problem in found], statistics)


def _lacks_values(model: Model, z: NDArray[Any], batch: Batch) -> bool:
    """Tell whether over 1% of the draws give no value to some row, of a few that span the arms."""
    real = np.flatnonzero(batch.weight)
    if model.unscorable or not real.size:
        return False
    label = model.labels[model.outputs.value]
    if label.affine or label.link == "logistic":  # these are finite wherever the latents are
        return False

    def spread(items: Any, count: int) -> Any:
        return items[np.linspace(0, len(items) - 1, count).astype(int)]

    of_each_arm = real[np.unique(np.asarray(batch.rows.arm)[real], return_index=True)[1]]
    index = np.concatenate([spread(x, _VALUED_ROWS) for x in (real, of_each_arm)])
    draws = spread(z.reshape(-1, model.dim), _VALUED_DRAWS)
    return bool(np.mean(_any_nan(model, draws, take(batch.rows, index))) > 0.01)


@eqx.filter_jit
def _any_nan(model: Model, z: Any, rows: Rows) -> Array:
    found: Array = jax.lax.map(lambda z: jnp.isnan(model.value(model.constrain(z), rows)).any(), z)
    return found


def _chain_statistics(z: NDArray[Any], stats: dict[str, Any]) -> dict[str, float]:
    from arviz_stats.base import array_stats

    chains = np.moveaxis(z, -1, 0)
    half = chains.shape[-1] // 2
    # ArviZ needs two chains; the halves of a single one serve.
    several = chains if len(z) > 1 else chains[..., : 2 * half].reshape(len(chains), 2, half)
    with WARNING_FILTERS, np.errstate(all="ignore"):
        return {
            "r_hat": float(np.max(array_stats.rhat(several))),
            "ess_bulk": float(np.min(array_stats.ess(chains, method="bulk"))),
            "ess_tail": float(np.min(array_stats.ess(chains, method="tail", prob=(0.05, 0.95)))),
            "divergences": int(stats["diverging"].sum()),
        }


@eqx.filter_jit
def _log_posterior(model: Model, batch: Batch, z: Any) -> tuple[Array, Array]:
    example = take(batch, slice(1))
    plan = Plan(example._replace(weight=0 * example.weight), len(batch.weight), 1, False)
    history = History.empty(plan).extend(batch, None)
    density = jax.value_and_grad(lambda z: history.log_posterior(model, z))
    value, gradient = jax.lax.map(density, z, batch_size=100)
    return value, gradient


def _density_checks(
    model: Model, z: NDArray[Any], log_density: NDArray[Any], batch: Batch
) -> tuple[dict[str, float], dict[Problem, bool]]:
    count = max(_ROW_EVALUATIONS // len(batch.weight), 500, 4 * model.dim) // 100 * 100
    z, log_density = z[:count], log_density[:count]
    log_posterior, gradient = jax.device_get(_log_posterior(model, batch, z))
    log_ratio = np.nan_to_num(log_posterior - log_density, nan=-np.inf, neginf=-np.inf)
    k, share = _pareto(log_ratio)
    # Independent arms multiply their weights, so the share is taken for one of them.
    uneven = share ** (1 / structure(model).blocks.count) < 0.5
    flags = {HEAVY_TAIL: k > 0.7 and uneven, MISSHAPEN: _misshapen(z, gradient)}
    return {"pareto_k": k}, flags


def _pareto(log_ratio: NDArray[Any]) -> tuple[float, float]:
    """Return Pareto k, and the effective share of draws under the smoothed importance weights."""
    from arviz_stats.base import array_stats

    finite = log_ratio[np.isfinite(log_ratio)]
    if len(finite) < len(log_ratio) / 2:
        return np.inf, 0.0
    if finite.std() < _EQUAL_WEIGHTS:
        return 0.0, 1.0
    with np.errstate(all="ignore"):
        log_weight, k = array_stats.psislw(-finite)  # it takes the negated ratios
    return float(np.nan_to_num(k, nan=np.inf)), 1 / np.exp(2 * log_weight).sum() / len(log_ratio)


def _misshapen(z: NDArray[Any], gradient: NDArray[Any]) -> bool:
    """Regress the posterior's gradient on the draws, which finds the Gaussian that it implies.

    Importance weights cannot show that an approximation is too wide, and Pareto k passes some
    that are 1.8 times too narrow.
    """
    finite = np.isfinite(gradient).all(-1)
    if finite.mean() < 0.95:
        return True
    centred, gradient = z[finite] - z[finite].mean(0), gradient[finite]
    white, root = np.linalg.qr(centred)
    precision = -white.T @ gradient @ root.T / len(centred)
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    if not 1.5**-2 <= values[0] <= values[-1] <= 1.5**2:
        return True
    implied = root.T @ vectors / np.sqrt(values * len(centred))
    shift = implied @ (implied.T @ gradient.mean(0))
    return bool((np.abs(shift) > 0.5 * np.linalg.norm(implied, axis=1)).any())
