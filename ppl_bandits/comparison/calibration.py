"""Simulation-based calibration (Talts and others, 2018)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtrc

from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import from_scratch, plan_for
from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inference.usage import Plan
from ppl_bandits.inputs.occasions import repetitions
from ppl_bandits.modeling.derived.generation import Generator
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Model, element_names
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.modeling.reading.program import pack
from ppl_bandits.modeling.reading.sites import Altered
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch
from ppl_bandits.system.arguments import check_integer, check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing.compiling import compiled, once
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import HostArray, Key, ModelFunction

DRAWS = 199
"""Posterior draws behind each rank. With 200 possible ranks, the intervals fall between them."""
LEVELS = (50, 80, 95)
_FALSE_ALARM = 0.01
_MOMENTS = 4


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """The outcome of `calibrate`.

    Attributes
    ----------
    ranks
        A row for each simulation and a column for each latent element and the log likelihood:
        how many of 199 posterior draws fell below the truth.
    table
        A row for each of those columns: the share of simulations whose central 50%, 80% and 95%
        intervals held the truth, and the `p_value` of a test that the ranks are uniform.
    unhealthy
        The share of fits whose quick checks found a problem.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> check = pb.calibrate(pb.models.gaussian, simulations=20, arm=[0, 0, 1], num_arms=2)
    >>> check.table.columns.tolist()
    ['coverage_50', 'coverage_80', 'coverage_95', 'p_value']
    """

    ranks: pd.DataFrame
    table: pd.DataFrame
    unhealthy: float

    @property
    def ok(self) -> bool:
        """True unless a rank is clearly not uniform. A right method fails about once in 100."""
        return bool(self.table["p_value"].min() * len(self.table) > _FALSE_ALARM)

    def __repr__(self) -> str:
        verdict = "No miscalibration found" if self.ok else "Not calibrated"
        return f"{verdict} in {len(self.ranks):,} simulations\n{self.table.round(3)}"


@in_float64
def calibrate(
    model: ModelFunction,
    inference: Inference = Auto(),
    simulations: int = 500,
    seed: int = 0,
    *,
    progress: bool = True,
    **data: object,
) -> Calibration:
    """Check that a method's intervals hold the truth as often as they claim.

    Each simulation draws latents from the prior, draws rewards for the given rows, fits them,
    and ranks the truth among the posterior draws. Exact inference makes the ranks uniform. The
    log likelihood is ranked too, which exposes a method that ignores data or correlations.

    Parameters
    ----------
    model
        A NumPyro reward model with proper priors and no `factor`.
    inference
        The method to check.
    simulations
        How many data sets to draw and fit.
    seed
        A non-negative integer.
    progress
        Whether work longer than a few seconds shows a progress bar.
    **data
        The rows, as for `fit`. Any `reward` is replaced. Each occasion that `weight` and `trials`
        stand for gets a reward of its own, so they must be whole numbers.

    Returns
    -------
    Calibration
        The ranks, the coverage of the intervals, and the verdict `ok`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.calibrate(pb.models.gaussian, arm=[0, 0, 1], num_arms=2).ok
    True
    """
    check_inference(inference)
    count = check_integer("simulations", simulations, 20, 10**6)
    key = random.key_from_seed(check_seed(seed))
    with Progress("calibrate", count, progress, even=True) as bar:
        generator, example = _read(model, data, key)
        read = generator.model
        plan = plan_for(example)
        prepared = prepare(inference, read, plan)
        arguments = generator, for_methods(read, prepared), prepared, plan, example
        bar.begin("compiling", 0)
        found = []
        for own in random.key_array(key, count):
            found.append(jax.device_get(_rank(*arguments, own)))
            bar.begin("simulating")
    ranks, unhealthy_updates = (np.array(part) for part in zip(*found, strict=True))
    names = [*element_names(read.shapes), "log_likelihood"]
    off_centre = 200 * np.abs((ranks + 0.5) / (DRAWS + 1) - 0.5)
    columns = {f"coverage_{level}": (off_centre < level).mean(0) for level in LEVELS}
    table = pd.DataFrame(
        columns | {"p_value": _uniformity(ranks)}, pd.Index(names, name="quantity")
    )
    return Calibration(pd.DataFrame(ranks, columns=names), table, float(unhealthy_updates.mean()))


def _read(model: ModelFunction, data: dict[str, object], key: Key) -> tuple[Generator, Batch]:
    """Return what draws data from the model, and one such data set."""
    given, (rows, _, weight), *_ = read_data(model, data, complete=False)
    if not weight.any() or (
        {"arm", "slate"} & {*given.caller.inputs}
        and all(data.get(x) is None for x in ("arm", "slate", "log"))
    ):
        raise ValueError(
            "calibrate needs rows to draw rewards for. Pass arm=, context= or features=."
        )
    rows = take(rows, repetitions(np.asarray(weight), "calibrate draws a reward for each occasion"))
    weight = np.ones(len(rows.arm))
    generator = Generator(model, rows, given.num_arms, {}, "calibrate", given.caller.level_counts)
    read = generator.model
    for name, form in read.forms.items():
        if form.altered not in (Altered.NO, Altered.PER_ROW) or name not in (
            *read.shapes,
            *read.observed,
        ):
            raise ValueError(
                f"The site {name!r} has {form.altered or 'fixed data'}, so data cannot be drawn "
                "from the model as it is fitted. Use compare_posteriors."
            )
    if read.param_shapes:
        raise ValueError(
            "The model has a numpyro.param, which has no prior to draw a truth from. Give it one "
            "with numpyro.sample, or make it a constant."
        )
    if not np.asarray(once(lambda rows: in_bounds(read, rows), rows)).all():
        raise ValueError("An index is out of range for an array in the model. Check the rows.")
    example = jax.device_get(_simulated(generator, Batch(rows, {}, weight), key)[1])
    return generator, example


@compiled
def _simulated(generator: Generator, design: Batch, key: Key) -> tuple[dict[str, Array], Batch]:
    key_latents, key_rewards = random.split(key)
    truth = generator.latents(key_latents)
    return truth, design._replace(reward=generator.rewards(truth, design.rows, key_rewards))


@compiled
def _rank(
    generator: Generator, model: Model, inference: Inference, plan: Plan, design: Batch, key: Key
) -> tuple[Array, Array]:
    key_data, key_fit, key_draws, key_ties = random.split(key, 4)
    truth, batch = _simulated(generator, design, key_data)
    state, problems = from_scratch(model, inference, plan, batch, key_fit)

    def quantities(latents: dict[str, Array]) -> Array:
        fit = model.log_likelihood(model.unconstrain(latents), batch)
        return jnp.append(pack(latents, model.shapes), fit)

    draws = jax.vmap(quantities)(inference.sample_many(model, state, key_draws, DRAWS))
    true = quantities(truth)
    tied = (random.uniform(key_ties, true.shape) * ((draws == true).sum(0) + 1)).astype(int)
    return (draws < true).sum(0) + tied, jnp.array(list(problems.values())).any()


def _uniformity(ranks: HostArray) -> HostArray:
    """Return p-values of Neyman's smooth test, which is sharp against bias and wrong spread."""
    grid = np.vander(np.linspace(-1, 1, DRAWS + 1), _MOMENTS + 1, increasing=True)
    polynomials = np.linalg.qr(grid)[0][:, 1:] * np.sqrt(DRAWS + 1)
    statistic = len(ranks) * (polynomials[ranks].mean(0) ** 2).sum(-1)
    return np.asarray(chdtrc(_MOMENTS, statistic))
