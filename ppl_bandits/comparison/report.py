"""Compares several methods' posteriors on one data set."""

import dataclasses
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits.comparison.distance import (
    OCCASIONS,
    Summary,
    choose_reference,
    distance,
    summarise,
)
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import fit_batch, plan_for
from ppl_bandits.health.drift import CLOSE_FACTOR, CLOSE_MEAN
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.health.verdict import verdict
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inputs.columns import Settled, encode
from ppl_bandits.inputs.containers import DataLike
from ppl_bandits.inputs.labels import in_numbered_order
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Candidates, InferenceWarning, Problem
from ppl_bandits.rounds.padding import padded
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Columns, HostArray, Key, ModelFunction

REFERENCE = "reference"
_NOISY = Problem(
    "Two samples from it differ widely. Pass a reference with more draws, or SMC() if the "
    "posterior has several modes.",
    code="reference.noisy",
)
_NO_NOISE = {"mean_error": 0.0, "sd_ratio_min": 1.0, "sd_ratio_max": 1.0}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The outcome of `compare_posteriors`.

    Attributes
    ----------
    table
        A row for each method, and the noise floor in the row "reference". The columns are:

        - `mean_error`: the largest error of a mean, in reference standard deviations.
        - `sd_ratio_min`, `sd_ratio_max`: the smallest and largest ratio of the method's standard
          deviation to the reference's, in any direction.
        - `choice_tv`: the total variation between the two chances of choosing each arm.
        - `pareto_k`: given for Laplace and SVI. It is 0 where the importance weights are all equal.
        - `seconds`: the time of the fit, without compilation and checks.
        - `healthy`: whether the method's own checks found no problem.
        - `close`: whether `mean_error` is at most 0.25, both ratios are from 0.8 to 1.25 and
          `choice_tv` is at most 0.1. Each limit is widened by the noise floor where draws were used
          to measure it.
    problems
        For each row, the sentences behind `healthy`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> data = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
    >>> methods = {"laplace": pb.Laplace()}
    >>> report = pb.compare_posteriors(pb.models.gaussian, methods, **data)
    >>> report.problems
    {'laplace': [], 'reference': []}
    """

    table: pd.DataFrame
    problems: dict[str, list[str]]
    _model: Model
    _summaries: dict[str, Summary]

    def __repr__(self) -> str:
        notes = [f"{name}: {text}" for name, found in self.problems.items() for text in found]
        return "\n".join([self.table.round(3).to_string(), *notes])


@in_float64
def compare_posteriors(
    model: ModelFunction,
    methods: Mapping[str, Inference],
    reference: Inference | None = None,
    seed: int = 0,
    *,
    candidates: DataLike | None = None,
    progress: bool = True,
    **data: object,
) -> Comparison:
    """Fit a model by several methods, and measure how far each posterior is from a reference.

    Moments are compared in unconstrained space, exactly where a method has a formula for them.

    Parameters
    ----------
    model
        A NumPyro reward model with up to 1,000 latents.
    methods
        Inference methods by name.
    reference
        By default the exact posterior where one is proved, and else 10,000 NUTS draws.
    seed
        A non-negative integer.
    candidates
        For a model with `features`, those of each arm, `[arms, ...]`. Without them
        `choice_tv` is NaN. Every arm is offered at up to 32 of the data's contexts.
    progress
        Whether work longer than a few seconds shows a progress bar.
    **data
        As for `fit`.

    Returns
    -------
    Comparison
        A `table` with a row for each method, and each method's `problems`.

    Warns
    -----
    InferenceWarning
        If the reference cannot be trusted; no method is then called close. The methods' own
        problems are in the report.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> data = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
    >>> report = pb.compare_posteriors(pb.models.gaussian, {"laplace": pb.Laplace()}, **data)
    >>> bool(report.table.loc["laplace", "close"])
    True
    """
    if not isinstance(methods, Mapping) or not methods or REFERENCE in methods:
        raise ValueError(
            "methods must be a dict such as {'laplace': pb.Laplace()}, with no name 'reference', "
            f"but got {methods!r}."
        )
    for method in methods.values():
        check_inference(method)
    key_method, key_reference, key_floor = random.split(random.key_from_seed(check_seed(seed)), 3)
    # After reading, each method is compiled, fitted and checked, and the reference twice.
    with Progress("compare_posteriors", 1 + 3 * (len(methods) + 2), progress) as bar:
        candidates = in_numbered_order("candidates", candidates)
        read, batch, _, categories, *_ = read_data(model, data, candidates=candidates)
        features = encode("features", candidates, Settled(categories))
        offers = _offers(read, batch, features)
        batch = padded(batch)
        everything = {**methods, REFERENCE: choose_reference(read, reference)}
        prepared = {name: prepare(x, read, plan_for(batch)) for name, x in everything.items()}
        read = for_methods(read, prepared)

        def fit(name: str, key: Key) -> Fitted:
            return fit_batch(read, prepared[name], batch, key, lambda x: bar.begin(f"{x} {name}"))

        truth = fit(REFERENCE, key_reference)
        bar.begin(f"checking {REFERENCE}")
        exact = summarise(truth, offers)
        doubts = truth.health.found
        fits = {}
        summaries = {}
        healths = {}
        for name in prepared:
            fits[name] = fitted = fit(name, key_method)
            bar.begin(f"checking {name}")
            summaries[name] = summarise(fitted, offers, key_floor if name == REFERENCE else None)
            healths[name] = fitted.health
    rows: dict[str, dict[str, float]] = {name: distance(s, exact) for name, s in summaries.items()}
    floor = dict(rows[REFERENCE])
    spread_agrees = floor["sd_ratio_min"] > 0.45 and floor["sd_ratio_max"] < 1.6
    if not (floor["mean_error"] < 0.5 and spread_agrees):
        doubts = [*doubts, _NOISY]
    trust = healths[REFERENCE] = verdict(doubts, healths[REFERENCE].statistics)
    if not trust.ok:
        message = f"The reference cannot be trusted. {' '.join(trust.problems)}"
        warnings.warn(message, InferenceWarning, stacklevel=3)
    for name, row in rows.items():
        noise = floor if summaries[name].sampled or exact.sampled else floor | _NO_NOISE
        row.update(
            pareto_k=healths[name].statistics.get("pareto_k", np.nan),
            seconds=fits[name].seconds,
            healthy=healths[name].ok,
            close=trust.ok and _close(row, noise),
        )
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="method"))
    problems = {name: list(health.problems) for name, health in healths.items()}
    return Comparison(table, problems, read, summaries | {REFERENCE: exact})


def _close(row: dict[str, float], noise: dict[str, float]) -> bool:
    return bool(
        row["mean_error"] <= CLOSE_MEAN + noise["mean_error"]
        and row["sd_ratio_min"] >= min(noise["sd_ratio_min"], 1) / CLOSE_FACTOR
        and row["sd_ratio_max"] <= CLOSE_FACTOR * max(noise["sd_ratio_max"], 1)
        and not row["choice_tv"] > 0.1 + noise["choice_tv"]
    )


def _offers(model: Model, batch: Batch, features: Columns | None) -> Candidates | None:
    """Offer every arm at contexts spread through the data, if the arms are known."""
    rows = batch.rows
    if rows.slate is not None:  # the chances of single arms say nothing of it
        return None
    count = model.num_arms or (int(rows.arm.max()) + 1 if "arm" in model.caller.inputs else 0)
    if features is not None:
        found, wanted = (jax.tree.map(lambda x: x.shape[1:], f) for f in (features, rows.features))
        lengths = {len(x) for x in jax.tree.leaves(features)}
        if found != wanted or 0 in lengths or lengths != {model.num_arms or min(lengths)}:
            raise ValueError(
                f"candidates must hold a row of features, of shape {wanted}, for each arm, but "
                f"has {sorted(lengths)} rows of shape {found}."
            )
        count = min(lengths)
        features = jax.tree.map(_like, features, rows.features)
    if not count or model.unscorable or (features is None and rows.features is not None):
        return None
    occasions = 1 if rows.context is None else min(OCCASIONS, len(rows.arm))
    index = np.linspace(0, len(rows.arm) - 1, occasions).astype(int)
    contexts = jax.tree.map(jnp.asarray, rows.context)
    offers = jax.vmap(lambda i: Candidates(jnp.arange(count), take(contexts, i), features))(index)
    if not np.all(np.asarray(once(jax.vmap(lambda offer: in_bounds(model, offer.rows)), offers))):
        raise ValueError("A candidate is out of range for an array in the model. Leave it out.")
    return offers


def _like(candidates: HostArray, features: HostArray) -> HostArray:
    cast = candidates.astype(features.dtype)
    if not np.array_equal(cast, candidates):
        raise ValueError(
            "The data's features are whole numbers, but candidates are not. Pass floats for both."
        )
    return cast
