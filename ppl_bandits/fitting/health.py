"""The checks on a posterior that are too costly for every update. ArviZ supplies the statistics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.inference.base import Draws
from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.lapack import never_blocking
from ppl_bandits.numerics.threads import WARNING_FILTERS
from ppl_bandits.rounds import Batch, Problem, Rows

DISAGREE = Problem(
    "The NUTS chains disagree: R-hat is too high. Raise num_warmup and num_samples, write any "
    "hierarchy non-centred, or use SMC() if the posterior has several modes."
)
FEW_EFFECTIVE = Problem(
    "The NUTS draws have a low effective sample size. Raise num_samples, or write any hierarchy "
    "non-centred."
)
HEAVY_TAIL = "Pareto k is above 0.7: the approximation misses part of the posterior's mass."
MISSHAPEN = (
    "The posterior's curvature shows that the approximation is off by over half a standard "
    "deviation, or over 1.5 times too narrow or too wide in some direction."
)
ROUGH = Problem(
    "Quadrature over each row's own latent is too coarse for this model: a finer rule could move "
    "the posterior by over a quarter of a standard deviation. That happens where the density has "
    "a jump or several peaks in that latent. Make it smooth, or write the marginal distribution."
)
NO_VALUE = Problem(
    "Under over 1% of the posterior, an arm's value is infinite or NaN, so arms cannot be ranked. "
    "For a reward with no mean, bound the prior (a StudentT needs df above 1) or add "
    "numpyro.deterministic('value', ...). Otherwise check for an overflow or a division by zero."
)

_VALUED_DRAWS, _VALUED_ROWS, _VALUED_NUMBERS = 1000, 64, 2**22
_REFINED_DRAWS, _REFINED_ROWS = 32, 256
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


Check = tuple[dict[str, float], dict[Problem, bool]]
"""Statistics, and whether each problem that was looked for occurred."""


class Target(NamedTuple):
    """The posterior that a method was to find."""

    model: Model
    params: Array | None
    data: Batch | Evidence | None


def assess(found: list[Problem], checks: list[Check]) -> Health:
    """Add the costly checks to the problems that an update `found`."""
    statistics: dict[str, float] = {}
    for numbers, _ in checks:  # only Pareto k can come from several parts
        statistics |= {name: max(x, statistics.get(name, x)) for name, x in numbers.items()}
    if not any(problem.failed for problem in found):  # else these only repeat that cause
        found = found + [problem for _, flags in checks for problem, flag in flags.items() if flag]
    return Health(list(dict.fromkeys(problem.message for problem in found)), statistics)


def check_draws(target: Target, draws: Draws, *, strict: bool, diagonal: bool) -> Check:
    """Judge chains, or draws with a density.

    A bandit's chains are examined many times over, so they are not held to `strict` limits.
    """
    if draws.stats is not None:
        statistics = _chain_statistics(draws.z, draws.stats)
        ess = np.min([statistics["ess_bulk"], statistics["ess_tail"]])
        return statistics, {
            DISAGREE: not statistics["r_hat"] <= (1.01 if strict else 1.05),
            FEW_EFFECTIVE: not ess >= (400 if strict else 100),
        }
    if draws.log_density is not None and target.data is not None:
        remedy = "Use NUTS() or SMC()" + ", or a full covariance" * diagonal
        statistics, flags = _density_checks(target, draws.z[0], draws.log_density[0])
        return statistics, {Problem(f"{cause} {remedy}."): flag for cause, flag in flags.items()}
    return {}, {}


def check_values(
    model: Model, params: Array | None, draw: Callable[[int], Latents], batch: Batch
) -> Check:
    """See whether over 1% of the draws give no value to some row, of a few that span the arms."""
    real = np.flatnonzero(batch.weight)
    if model.unscorable or not real.size:
        return {}, {}
    label = model.labels[model.outputs.value]
    if label.affine or label.link == "logistic":  # these are finite wherever the latents are
        return {}, {}
    of_each_arm = real[np.unique(np.asarray(batch.rows.arm)[real], return_index=True)[1]]
    index = [x[np.linspace(0, len(x) - 1, _VALUED_ROWS).astype(int)] for x in (real, of_each_arm)]
    latents = draw(int(np.clip(_VALUED_NUMBERS // model.dim, 200, _VALUED_DRAWS)))
    lacking = _any_nan(model, params, latents, take(batch.rows, np.concatenate(index)))
    return {}, {NO_VALUE: bool(np.mean(lacking) > 0.01)}


@eqx.filter_jit
def _any_nan(model: Model, params: Array | None, latents: Latents, rows: Rows) -> Array:
    with model.at(params):
        found: Array = jax.lax.map(lambda draw: jnp.isnan(model.value(draw, rows)).any(), latents)
    return found


def rough_quadrature(
    model: Model, params: Array | None, draw: Callable[[int], Latents], batch: Batch
) -> list[Problem]:
    """See how a finer rule would change the draws' log weights, which bounds any mean's move."""
    real = np.flatnonzero(batch.weight)
    if not model.outputs.finer or not real.size:
        return []
    rows: Batch = take(
        jax.device_get(batch), np.resize(real[:: -(-real.size // _REFINED_ROWS)], _REFINED_ROWS)
    )
    rows = rows._replace(weight=rows.weight * np.sum(batch.weight) / rows.weight.sum())
    errors = np.asarray(_refined(model, params, draw(_REFINED_DRAWS), rows))
    return [] if (errors < 0.25).all() else [ROUGH]


@eqx.filter_jit
def _refined(model: Model, params: Array | None, latents: Latents, batch: Batch) -> Array:
    """Return the sd of the change over the draws, as evaluated and as its gradient implies.

    Across a jump, each rule is a staircase, and only the gradients may differ.
    """

    def change(draw: Latents, row: Batch) -> Array:
        pairs = model.on_row(model.outputs.finer, model.given(draw), row.rows, row.reward)
        return jnp.stack([row.weight * (fine - usual) for usual, fine in pairs.values()]).sum()

    def total(draw: Latents) -> Array:
        return jax.vmap(change, (None, 0))(draw, batch).sum()

    with model.at(params):
        values, slopes = jax.lax.map(jax.value_and_grad(total), latents)
    linear = sum(
        (x * slopes[name].mean(0)).reshape(len(x), -1).sum(1) for name, x in latents.items()
    )
    return jnp.std(jnp.stack([values, linear]), 1)


def _chain_statistics(z: NDArray[Any], stats: dict[str, Any]) -> dict[str, float]:
    from arviz_stats.base import array_stats

    chains = np.moveaxis(z, -1, 0)
    # A discrete latent has no tails to judge, and may rightly take one value in every draw.
    whole = (chains == np.rint(chains)).all((1, 2))
    smooth, chains = chains[~whole], chains[~whole | (np.ptp(chains, (1, 2)) > 0)]
    if not len(chains):
        return {"r_hat": 1.0, "ess_bulk": z[..., 0].size, "ess_tail": np.inf, "divergences": 0}
    half = chains.shape[-1] // 2
    # ArviZ needs two chains; the halves of a single one serve.
    several = chains if len(z) > 1 else chains[..., : 2 * half].reshape(len(chains), 2, half)
    with WARNING_FILTERS, np.errstate(all="ignore"):
        # Folding a latent of two values can leave one, whose R-hat is NaN.
        r_hat = array_stats.rhat(several)
        if whole.any():
            r_hat = np.fmax(r_hat, array_stats.rhat(several, method="z_scale"))
        tails = array_stats.ess(smooth, method="tail", prob=(0.05, 0.95)) if len(smooth) else np.inf
        return {
            "r_hat": float(np.max(r_hat)),
            "ess_bulk": float(np.min(array_stats.ess(chains, method="bulk"))),
            "ess_tail": float(np.min(tails)),
            "divergences": int(stats["diverging"].sum()),
        }


@eqx.filter_jit
@never_blocking
def _log_posterior(
    model: Model, params: Array | None, data: Batch | Evidence, z: Any
) -> tuple[Array, Array]:
    density: Callable[[Array], Array]
    if isinstance(data, Evidence):
        density = Collapsed(model, data).log_posterior
    else:
        example = take(data, slice(1))
        plan = Plan(example._replace(weight=0 * example.weight), len(data.weight), 1, False)
        density = functools.partial(History.empty(plan).extend(data, None).log_posterior, model)
    with model.at(params):
        value, gradient = jax.lax.map(jax.value_and_grad(density), z, batch_size=100)
    return value, gradient


def _density_checks(
    target: Target, z: NDArray[Any], log_density: NDArray[Any]
) -> tuple[dict[str, float], dict[str, bool]]:
    model, params, data = target
    assert data is not None
    rows = (
        len(data.weight)
        if isinstance(data, Batch)
        else sum(h.chunks.weight.size for h in histories(data))
    )
    count = max(_ROW_EVALUATIONS // max(rows, 1), 500, 4 * model.dim) // 100 * 100
    z, log_density = z[:count], log_density[:count]
    log_posterior, gradient = jax.device_get(_log_posterior(model, params, data, z))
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
