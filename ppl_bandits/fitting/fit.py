"""One fit of a model to a data set."""

import dataclasses
import time
import warnings
from collections.abc import Callable

import jax

from ppl_bandits.checking.monitor import ENOUGH, Monitor, Source
from ppl_bandits.checking.report import ModelWarning, gross_misfit
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.fitting.retries import ATTEMPTS, retried
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.health.verdict import warn
from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inference.merging import is_repetitive
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.numerics import random
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Batch, Problems, occurred
from ppl_bandits.rounds.padding import example_of, padded
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing import pickling
from ppl_bandits.tracing.compiling import compiled, remembered
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Key, ModelFunction


def plan_for(batch: Batch) -> Plan:
    """Return the plan of a single fit to `batch`."""
    example = example_of(batch)
    return Plan(example, len(batch.weight), draws=1, sequential=False)


@compiled
def from_scratch(
    model: Model, inference: Inference, plan: Plan, batch: Batch, key: Key
) -> tuple[InferenceState, Problems]:
    """Return the state after one update from the prior, and that update's problems."""
    key_init, key_update = random.split(key)
    return inference.update(model, inference.init(model, plan, key_init), batch, None, key_update)


def fit_batch(
    model: Model,
    prepared: Inference,
    batch: Batch,
    key: Key,
    begin: Callable[[str], None] = lambda stage: None,
    brief: bool = False,
) -> Fitted:
    """Run a prepared method on checked rows, and time it apart from its compilation.

    `begin` is told of each of those two stages. `Auto` tries again where that may mend its health.
    `brief` checks cost less, and find only larger errors.
    """
    begin("compiling")
    key_fit, key_examine = random.split(key)
    plan = dataclasses.replace(plan_for(batch), _repetitive=is_repetitive(jax.device_get(batch)))
    seconds = 0.0
    method = prepared
    for attempt in range(ATTEMPTS):
        key_attempt = random.fold_in(key_fit, -attempt) if attempt else key_fit
        arguments = model, method, plan, batch, key_attempt
        fitting = remembered(from_scratch, *arguments).ready()
        if not attempt:
            begin("fitting")
        began = time.perf_counter()
        state, problems = jax.block_until_ready(fitting(*arguments))
        seconds += time.perf_counter() - began
        fitted = Fitted(
            model,
            method,
            state,
            batch,
            occurred(problems),
            key_examine,
            seconds=seconds,
            brief=brief,
        )
        stronger = retried(fitted, plan)
        if stronger is None:
            break
        method = stronger
    return fitted


def _fit_by(
    inference: Inference,
    model: Model,
    batch: Batch,
    key: Key,
    begin: Callable[[str], None] = lambda stage: None,
) -> Fitted:
    prepared = prepare(inference, model, plan_for(batch))
    return fit_batch(for_methods(model, prepared), prepared, batch, key, begin)


class _Refit:
    """Fits another model by the method that a user asked for, which may hold their closures."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def __call__(self, model: Model, batch: Batch, key: Key) -> Fitted:
        return _fit_by(self._inference, model, batch, key)

    def __getstate__(self) -> bytes:
        return pickling.dumps(self._inference)

    def __setstate__(self, state: bytes) -> None:
        self._inference = pickling.loads(state)


@in_float64
def fit(
    model: ModelFunction,
    inference: Inference = Auto(),
    seed: int = 0,
    *,
    progress: bool = True,
    **data: object,
) -> Posterior:
    """Fit a reward model to data.

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        The method to use.
    seed
        A non-negative integer.
    progress
        Whether work longer than a few seconds shows a progress bar.
    **data
        The model's own arguments: `arm` or `slate`, `context`, `features`, `reward` and `num_arms`,
        as lists, arrays, or pandas, Polars or Arrow objects. With no rows, the result is the prior.
        `position` counts from 0, and is 0 by default. If the model lacks it, only `check` reads it.
        `categories` and `arms` are as for `Agent`; with `arms`, `arm` holds names. Or `log`, a
        `Log` in place of all those, whose arms `arms` can put in another order.
        `weight` says how many times a row counts. With `trials`, a
        row stands for so many occasions and its reward is their total, which must be sufficient
        for the model. Each is one number, or one for each row. A log brings any trials of its own.

    Returns
    -------
    Posterior
        The posterior, with its draws, predictions and checks.

    Warns
    -----
    InferenceWarning
        Once for each problem in the posterior's `health`.
    ModelWarning
        Once, if the model grossly misfits the rewards.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> posterior = pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2)
    >>> posterior.sample(1000)["rate"].shape
    (1000, 2)
    """
    check_inference(inference)
    key = random.key_from_seed(check_seed(seed))
    with Progress("fit", 4, progress) as bar:
        read = read_data(model, data)
        batch = padded(read.batch)
        fitted = _fit_by(inference, read.model, batch, key, bar.begin)
        bar.begin("checking")
        problems = fitted.health.found
        monitor = Monitor.of(*read.given, seed)
        misfit = []
        if monitor.held >= ENOUGH and not problems:
            monitor = monitor.with_scores(Source(fitted.model, fitted.inference, fitted.state))
            misfit = gross_misfit(monitor, fitted.model, timed=False)
    warn(problems, stacklevel=3)
    if misfit:
        message = f"{' '.join(misfit)} See posterior.check() for the figures."
        warnings.warn(message, ModelWarning, stacklevel=3)
    has_open = any(levels.open for levels in read.categories.values())
    refit = _Refit(inference) if has_open else None
    return Posterior(fitted, read.arms, read.categories, read.fixed, monitor, refit=refit)
