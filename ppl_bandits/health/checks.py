"""The checks on a posterior that are too costly for every update. ArviZ supplies the statistics."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.health.drift import CLOSE_FACTOR, CLOSE_MEAN, MAX_DIM, affordable, drift
from ppl_bandits.health.verdict import Health, verdict
from ppl_bandits.health.walkers import Target
from ppl_bandits.inference.base import Draws
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Problem, Rows
from ppl_bandits.system.threads import WARNING_FILTERS
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import HostArray, Key, Numbers

DISAGREE = Problem(
    "The NUTS chains disagree: R-hat is too high. Raise num_warmup and num_samples, write any "
    "hierarchy non-centred, or constrain the latents so that one mode is left. Auto() copes with "
    "more than NUTS() does.",
    code="nuts.disagree",
)
FEW_EFFECTIVE = Problem(
    "The NUTS draws have a low effective sample size. Raise num_samples, or write any hierarchy "
    "non-centred.",
    code="nuts.few_effective",
)
VALUES_DISAGREE = Problem(
    "The Gibbs chains disagree about the predictions, or hold too few effective draws of them. The "
    "rows may fit several factorisations about equally well. Lower the rank, learn the noise or "
    "raise it, or bring the priors to the scale of the rewards.",
    code="gibbs.disagree",
)
OFF = Problem(
    f"Exact moves carry the draws away, so a mean is off by about {CLOSE_MEAN} standard deviations "
    f"or more, or the spread in some direction by a factor of about {CLOSE_FACTOR} or more. "
    "Use Auto() or NUTS().",
    code="draws.off",
)
_OFF_DIAGONAL = OFF._replace(message=f"{OFF.message[:-1]}, or a full covariance.")
ROUGH = Problem(
    "Quadrature over each row's own latent is too coarse for this model: a finer rule could move "
    "the posterior by over a quarter of a standard deviation. That happens where the density has "
    "a jump or several peaks in that latent. Make it smooth, or write the marginal distribution.",
    code="quadrature.rough",
)
NO_VALUE = Problem(
    "Under over 1% of the posterior, an arm's value is infinite or NaN, so arms cannot be ranked. "
    "For a reward with no mean, bound the prior (a StudentT needs df above 1) or add "
    "numpyro.deterministic('value', ...). Otherwise check for an overflow or a division by zero.",
    code="value.missing",
)

_VALUED_DRAWS = 1000
_VALUED_ROWS = 64
_VALUED_NUMBERS = 2**22
_REFINED_DRAWS = 32
_REFINED_ROWS = 256
_EQUAL_WEIGHTS = 1e-3  # the sd of log weights below which only rounding is left


class Check(NamedTuple):
    """What a check measured, and the problems that it found."""

    statistics: dict[str, float]
    found: list[Problem]

    @classmethod
    def of(cls, statistics: dict[str, float], flags: Mapping[Problem, bool]) -> "Check":
        """Give the figures to each problem whose flag is set."""
        figures = tuple(statistics.items())
        return cls(statistics, [x._replace(figures=figures) for x, flag in flags.items() if flag])


def assess(found: list[Problem], checks: list[Check], unchecked: list[str]) -> Health:
    """Add the costly checks to the problems that an update `found`."""
    statistics: dict[str, float] = {}
    for check in checks:  # several parts can each have an error
        for name, x in check.statistics.items():
            worst = min if name in ("ess_bulk", "ess_tail") else max
            statistics[name] = worst(x, statistics.get(name, x))
    if not any(problem.failed for problem in found):  # else these only repeat that cause
        found = found + [problem for check in checks for problem in check.found]
    return verdict(found, statistics, unchecked)


def check_chains(draws: Draws, *, strict: bool) -> Check:
    """Judge chains. A bandit's are examined many times over, so its limits are not `strict`."""
    assert draws.stats is not None
    statistics = _chain_statistics(np.asarray(draws.z), draws.stats)
    ess = np.min([statistics["ess_bulk"], statistics["ess_tail"]])
    flags = {
        DISAGREE: not statistics["r_hat"] <= (1.01 if strict else 1.05),
        FEW_EFFECTIVE: not ess >= (400 if strict else 100),
    }
    return Check.of(statistics, flags)


def check_watched(watched: HostArray, *, strict: bool) -> Check:
    """Judge chains `[chains, draws, quantities]` of predictions.

    A large model's chains are short, and the worst of dozens of R-hats is noisy. So the limits ask
    that an eighth of the draws be effective, up to what is asked of NUTS.
    """
    moving = np.ptp(watched, (0, 1)) != 0  # a row can have a predictor that no latent reaches
    statistics = _chain_statistics(watched[..., moving], {})
    del statistics["divergences"]
    needed = min(watched[..., 0].size / 8, 400 if strict else 100)
    mixed = statistics["r_hat"] <= 1.1 and statistics["ess_bulk"] >= needed
    return Check.of(statistics, {VALUES_DISAGREE: not mixed})


def why_unchecked(model: Model, *, has_rows: bool) -> str:
    """Return why a method's draws cannot be compared with the posterior, or "" if they can."""
    if not has_rows:
        cause = "the method keeps no rows. Use checkpoints in simulate, or fit the same rows"
    elif model.dim > MAX_DIM:
        cause = f"the model has over {MAX_DIM:,} latents. Try the method on a smaller version"
    elif model.discrete:
        cause = "the model has discrete latents. Use compare_posteriors"
    else:
        return ""
    return f"The draws were not checked against the posterior, since {cause}."


def check_draws(target: Target, draws: Draws, key: Key, *, brief: bool, diagonal: bool) -> Check:
    """Judge independent draws by moving some of them. A `brief` check gives no Pareto k."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    order = rng.permutation(draws.z[..., 0].size)
    z = np.asarray(draws.z).reshape(len(order), -1)[order]
    found = drift(target, z, rng, brief=brief)
    statistics = {"mean_error": found.mean_error, "sd_factor": found.sd_factor}
    if draws.log_density is not None and not brief:
        count = affordable(target)
        own = draws.log_density.ravel()[order[:count]]
        with np.errstate(invalid="ignore"):
            statistics["pareto_k"] = _pareto_k(target.at(z[:count])[0] - own)
    return Check.of(statistics, {_OFF_DIAGONAL if diagonal else OFF: found.off})


def check_values(
    model: Model, params: Array | None, draw: Callable[[int], Latents], batch: Batch
) -> Check:
    """See whether over 1% of the draws give no value to some row, of a few that span the arms."""
    real = np.flatnonzero(batch.weight)
    if model.unscorable or not real.size:
        return Check({}, [])
    label = model.labels[model.outputs.value]
    if label.affine or label.link == "logistic":  # these are finite wherever the latents are
        return Check({}, [])
    of_each_arm = real[np.unique(np.asarray(batch.rows.arm)[real], return_index=True)[1]]
    index = [x[np.linspace(0, len(x) - 1, _VALUED_ROWS).astype(int)] for x in (real, of_each_arm)]
    latents = draw(int(np.clip(_VALUED_NUMBERS // model.dim, 200, _VALUED_DRAWS)))
    lacking = _any_nan(model, params, latents, take(batch.rows, np.concatenate(index)))
    return Check.of({}, {NO_VALUE: bool(np.mean(lacking) > 0.01)})


@compiled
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


@compiled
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


def _chain_statistics(z: HostArray, stats: Mapping[str, Numbers]) -> dict[str, float]:
    from arviz_stats.base import array_stats

    chains = np.moveaxis(z, -1, 0)
    # A discrete latent has no tails to judge, and may rightly take one value in every draw.
    whole = (chains == np.rint(chains)).all((1, 2))
    smooth = chains[~whole]
    chains = chains[~whole | (np.ptp(chains, (1, 2)) > 0)]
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
            "divergences": int(np.sum(stats.get("diverging", 0))),
        }


def _pareto_k(log_ratio: HostArray) -> float:
    from arviz_stats.base import array_stats

    finite = log_ratio[np.isfinite(log_ratio)]
    if len(finite) < len(log_ratio) / 2:
        return np.inf
    if finite.std() < _EQUAL_WEIGHTS:
        return 0.0
    with np.errstate(all="ignore"):
        k = array_stats.psislw(-finite)[1]  # it takes the negated ratios
    return float(np.nan_to_num(k, nan=np.inf))
