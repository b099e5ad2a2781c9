"""What an agent believes of its arms' values, and whether that settles the experiment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.serving import chooser
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.preparing import model_of_real_arms
from ppl_bandits.agent.worker import Worker
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.inputs.columns import conform
from ppl_bandits.inputs.names import as_index
from ppl_bandits.modeling.derived.metrics import measuring
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import Learner
from ppl_bandits.policies.population import Population, Prior, posterior_values
from ppl_bandits.policies.stopping import PRIOR_DRAWS, Leader, StoppingRule, trimmed
from ppl_bandits.rounds import Candidates, Rows
from ppl_bandits.system.lazy import pd
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Floats, HostArray, Integers, Key

_UNREACHED = (
    "At these inputs every arm has the same value under every draw, so no data can tell them "
    "apart. A regression does that where all its inputs are 0, as at the first of two levels. "
    "Pass it intercept=True."
)
_MOST_DRAWS = 10_000
_FEWEST_DRAWS = 1000
_FEWEST_OF_MANY_ARMS = 200
_KEPT_NUMBERS, _COMPUTED_NUMBERS = 2**24, 2**27  # past either, fewer draws are taken


def _draws(rows: int) -> int:
    return int(np.clip(_COMPUTED_NUMBERS // rows, _FEWEST_DRAWS, _MOST_DRAWS))


def probabilities(worker: Worker, request: Request) -> Floats:
    """Return each active arm's chance `[requests, arms]` of being chosen now."""
    distinct, place, _ = chooser.distinct(request)
    arms = request.snapshot.setup.arms
    slots = distinct.candidates.arm
    draws = _draws(distinct.size * slots.shape[1]) if distinct.size > 1 else _MOST_DRAWS
    chances = chooser.chances(worker, distinct, draws, common=True)
    by_slot = np.zeros((distinct.size, len(arms.names)))
    np.add.at(by_slot, (np.arange(distinct.size)[:, None], slots), chances)
    return by_slot[:, arms.active][place]


def _slots(request: Request) -> Integers:
    arm, eligible, _ = request.candidates
    if (arm != arm[0]).any() or (eligible != eligible[0]).any():
        raise ValueError(
            "Arms are compared over the same rows, so eligible must be one list for them all."
        )
    return np.asarray(arm[0, eligible[0]])


def _population(learner: Learner, request: Request) -> Population:
    """Return a row for each candidate on each distinct occasion, or raise if one is wrong."""
    request, _, weight = chooser.distinct(request)
    (arm, eligible, features) = request.candidates
    known = request.snapshot.bound.example.rows
    shape = request.size, arm.shape[1]

    def for_each(x: HostArray) -> HostArray:
        return np.broadcast_to(x, shape + x.shape[2:]).reshape(-1, *x.shape[2:])

    features = conform("features", features, known.features, 2)
    context = take(request.context, (slice(None), None))
    rows: Rows = jax.tree.map(for_each, Rows(arm[:1], context, features))
    for message, applies in _input_errors(learner, rows).items():
        if applies:
            raise ValueError(message)
    return Population(rows, weight[:, None] / weight.sum() * eligible[0])


class _AllRows(Candidates):
    """Candidates that each have their own context."""

    @property
    def rows(self) -> Rows:
        return Rows(self.arm, self.context, self.features)


@compiled
def _input_errors(learner: Learner, rows: Rows) -> dict[str, Array]:
    return learner.input_errors(
        _AllRows(
            jnp.asarray(rows.arm), rows.context, rows.features, jnp.ones(len(rows.arm), bool), 1
        )
    )


@compiled
def _values(model: Model, inference: Inference, *arguments: Any) -> Array:
    return posterior_values(model, inference, *arguments)


def _key(worker: Worker) -> Key:
    key: Key = random.fold_in(random.key_from_seed(worker.settings.seed), -2)
    return key


def _drawn(
    worker: Worker, request: Request, population: Population, measure: Model | None = None
) -> Array:
    """Return posterior draws `[draws, candidates]` of the average values."""
    snapshot = request.snapshot
    (occasions, width) = population.weight.shape
    count = min(_draws(occasions * width), max(_KEPT_NUMBERS // width, _FEWEST_OF_MANY_ARMS))
    arguments = snapshot.serving.posterior, population, _key(worker), count, measure
    learner = snapshot.bound.learner("A summary")
    model = learner.model
    inference = learner.inference
    if measure is not None and measure.num_arms != model.num_arms:
        model, inference = measure, Narrowed(inference, model)
    values: Array = _values(model, inference, *arguments)
    return values


def _measure(request: Request, metric: object) -> Model | None:
    if metric is None:
        return None
    program = request.snapshot.bound
    count = len(request.snapshot.setup.arms.names)
    if (name := f"metric {metric!r} of {count} arms") not in program.notes:
        model = program.learner("A metric").model
        if model.num_arms not in (None, count):  # spare places are harmless only to the value
            model = model_of_real_arms(request.snapshot)
        program.notes[name] = measuring(model, metric, program.example)
    found: Model = program.notes[name]
    return found


def summary(worker: Worker, request: Request, baseline: object, metric: object) -> pd.DataFrame:
    """Return a row for each eligible arm."""
    snapshot = request.snapshot
    slots = _slots(request)
    measure = _measure(request, metric)
    base = None if baseline is None else _place_of(baseline, request, slots)
    unlearnt = worker.store.unlearnt(request.published)
    pending, closed = (
        [unlearnt[slot, stage] for slot in slots.tolist()] for stage in (False, True)
    )
    counts = snapshot.totalled().totals.counts[slots] + closed
    columns: dict[str, object] = {"count": counts, "pending": np.array(pending, np.int64)}
    values = np.full((1, len(slots)), np.nan)
    if isinstance(learner := snapshot.bound.policy, Learner):
        population = _population(learner, request)
        values = np.asarray(_drawn(worker, request, population, measure))[:, population.eligible]
        if len(slots) > 1 and (values == values[0, 0]).all():
            worker.warn([_UNREACHED])
    loss = values.max(-1, keepdims=True) - values
    best = np.where(np.isnan(loss), np.nan, loss == 0)
    columns |= dict(zip(("mean", "low", "high"), _interval(values), strict=True))
    columns["prob_best"] = (best / best.sum(-1, keepdims=True)).mean(0)
    columns["expected_loss"] = loss.mean(0)
    if base is not None:
        lift = values - values[:, [base]]
        columns |= dict(zip(("lift", "lift_low", "lift_high"), _interval(lift), strict=True))
        columns["prob_beats"] = np.where(np.isnan(lift), np.nan, lift > 0).mean(0)
    return pd.DataFrame(columns, as_index([snapshot.setup.arms.names[x] for x in slots], "arm"))


def _interval(draws: Floats) -> tuple[Floats, ...]:
    return draws.mean(0), *np.quantile(draws, [0.025, 0.975], axis=0)


def _place_of(baseline: object, request: Request, slots: Integers) -> int:
    request.snapshot.bound.learner("A lift")
    (slot,) = request.snapshot.setup.arms.slots([baseline])
    if slot not in slots:
        raise ValueError(f"The baseline {baseline!r} is not eligible. Add it to eligible.")
    return int((slots == slot).argmax())


def is_settled(worker: Worker, request: Request, rule: StoppingRule) -> bool:
    """Tell whether some arm meets a rule."""
    snapshot = request.snapshot
    learner = snapshot.bound.learner("A stopping rule")
    _ = _slots(request)
    rule.check(learner)
    population = _population(learner, request)
    prior = None
    if rule.error is not None:
        params = learner.inference._params(snapshot.serving.posterior)
        sampler = Prior.of(learner.model, learner.plan(snapshot.bound.task).example)
        prior = _prior_values(sampler, learner.model, params, population, _key(worker))
    values = _drawn(worker, request, population)
    dropped = snapshot.setup.arms.active.count(False)
    limits = jax.tree.map(np.array, rule)
    return bool(_met(limits, values, population.eligible, prior, np.array(dropped)))


@compiled
def _prior_values(
    prior: Prior, model: Model, params: Array | None, population: Population, key: Key
) -> Array:
    return trimmed(prior.values(model, params, population, key, PRIOR_DRAWS))


@compiled
def _met(
    rule: StoppingRule, values: Array, eligible: Array, prior: Array | None, dropped: Any
) -> Array:
    leader = Leader.of(values, eligible)
    return rule.met(leader, leader.sums(values, eligible), eligible, prior, dropped).any()
