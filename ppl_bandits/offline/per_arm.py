"""A target's chances and the predicted rewards, as `[rows or 1, candidates]` of a log's offers."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.feedback.log_inputs import log_inputs, takes_from_log
from ppl_bandits.agent.learning.outgrowing import each_as_the_first, fitted_to
from ppl_bandits.agent.serving import drawing
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import fit_batch, from_scratch, plan_for
from ppl_bandits.inference.base import SUMMARY_DRAWS, Inference
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.columns import as_columns
from ppl_bandits.inputs.containers import DataLike, Table, unwrapped
from ppl_bandits.inputs.labels import BY_POSITION, aligned, are_positions, labels_of
from ppl_bandits.inputs.names import Places, check_distinct
from ppl_bandits.logs.log import Log, Offers, as_numbered, row_order
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of, take
from ppl_bandits.offline.judged_reward import check_predicts
from ppl_bandits.offline.learnt_rows import check_not_learnt
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import InferenceState, ModelPolicy
from ppl_bandits.rounds import Candidates, Problem, Rows, occurred
from ppl_bandits.rounds.padding import padded
from ppl_bandits.system.lazy import pd
from ppl_bandits.tracing.compiling import Options, remembered
from ppl_bandits.types import Columns, HostArray, Key, ModelFunction, Numbers

_FOLDS = 3
_FUSING = 4  # about one in so many of the numbers behind a value is ever stored
_TARGET_DRAWS = 2_000_000  # over all occasions; the noise of a small tally averages out

Target = Agent | DataLike
"""A fixed policy: an agent, the name of an arm, or probabilities."""
Predictions = ModelFunction | DataLike
"""Expected rewards, or a model to fit for them."""


def _by_arm(name: str, given: Any, log: Log, fill: float) -> HostArray:
    """Return `[rows or 1, arms]`, matching by name where there are names."""
    given = aligned(**{name: as_columns(name, given)})[name]
    names = None
    if isinstance(given, Mapping):
        names = list(given)
        given = given if any(map(np.iterable, given.values())) else list(given.values())
    elif isinstance(given, pd.Series | pd.DataFrame):
        labels = given.axes[-1]
        # The labels 0, 1, 2, ... are positions only if none of them could be meant as an arm.
        meant = max(Places.of(log.arms).find_written(list(labels)), default=-1) >= 0
        names = list(labels) if meant or not are_positions(labels) else None
    table = as_array(name, Table(given) if isinstance(given, dict) else given).astype(float)
    if table.ndim == 2 and len(table) == len(log) and (rows := labels_of(given)) is not None:
        table = table[row_order(name, rows, log)]
    if names is not None:
        check_distinct(names, f"The arms of {name}")
        places = np.array(Places.of(names).find_written(log.arms))
        stray = np.setdiff1d(np.flatnonzero(np.atleast_2d(table).any(0)), places)
        if fill == 0 and stray.size:
            fault = f"plays {names[stray[0]]!r}, which the log lacks"
        elif fill != 0 and places.min() < 0:
            fault = f"lacks the arm {log.arms[places.argmin()]!r}"
        else:
            fault = ""
        if fault or not names:
            raise ValueError(
                f"{name} {fault or 'is empty'}. The log's arms are {log.arms[:20]}. {BY_POSITION}"
            )
        table = np.where(places < 0, fill, table[..., places])
    if table.shape not in ((len(log.arms),), (len(log), len(log.arms))):
        raise ValueError(
            f"{name} must have shape ({len(log.arms)},) or ({len(log)}, {len(log.arms)}), in the "
            f"order of log.arms, but has {table.shape}."
        )
    return np.atleast_2d(table)


def _by_candidate(table: HostArray, offers: Offers) -> HostArray:
    pool = offers.pool if len(offers.arm) > 1 else slice(None)
    return np.asarray(np.take_along_axis(table, offers.arm[pool], -1) * offers.eligible[pool])


def target_chances(target: Target, log: Log) -> HostArray:
    """Return the target's chance of choosing each candidate."""
    if isinstance(target, Policy):
        raise ValueError(
            "target must be an Agent, an arm or probabilities. Use pb.replay for one that learns."
        )
    if isinstance(target, Agent):
        return target._asked(lambda worker: _agent_chances(worker.store, log))
    if isinstance(target, str | numbers.Number | np.generic):
        if (place := Places.of(log.arms).find_written([target])[0]) < 0:
            raise ValueError(f"The log has no arm {target!r}. Its arms are {log.arms[:20]}.")
        target = np.arange(len(log.arms)) == place
    elif isinstance(names := unwrapped("target", target), list | np.ndarray | pd.Series) and (
        pd.api.types.infer_dtype(names, skipna=False) in ("string", "categorical")
    ):
        target = pd.get_dummies(pd.Series(names), dtype=float)  # an arm's name for each row
    table = _by_arm("target", target, log, 0.0)
    if (bad := (table < 0).any(-1) | (np.abs(table.sum(-1) - 1) > 1e-4)).any():
        raise ValueError(
            f"target must be probabilities that add up to 1, but row {bad.argmax()} adds up to "
            f"{table[bad.argmax()].sum():g} or has a negative entry."
        )
    chances = _by_candidate(table, log._offers)
    total = chances.sum(-1, keepdims=True)
    if (bad := total[:, 0] <= (0 if len(table) == 1 else 1 - 2e-4)).any():
        raise ValueError(
            f"In row {bad.argmax()}, target plays arms that were not eligible. Give them "
            "probability 0."
        )
    return np.asarray(chances / total)


def check_features(offers: Offers) -> None:
    """Raise unless every candidate's features are known."""
    if offers.features is None:
        raise ValueError(
            "The model needs the features of every eligible arm, which the log lacks. Pass "
            "read_log a DataFrame indexed by arm as features=."
        )


def _agent_chances(store: DecisionStore, log: Log) -> HostArray:
    published = store.snapshot
    arms = published.setup.arms
    offers = log._offers
    categories = store.vocabulary.draft(published)
    slots = arms.slot_of.find_written(log.arms)
    if strangers := set(arms.slot_of.values()).difference(slots):
        raise ValueError(
            f"The agent plays {arms.names[min(strangers)]!r}, which the log lacks. Remove that "
            "arm from it, or list all the arms in read_log's categories=."
        )
    slot = np.array(slots)[offers.arm]
    eligible = offers.eligible & (slot >= 0)
    slot = np.maximum(slot, 0)
    if (bad := eligible.sum(-1)[offers.pool] == 0).any():
        raise ValueError(
            f"In row {bad.argmax()}, none of the agent's arms was eligible. Leave that row out."
        )
    if published.program is not None and not isinstance(published.setup.policy, ModelPolicy):
        # Such a policy ignores the inputs that it logs, so any will do.
        _, context, features, *_ = published.program.example.rows
        snapshot = published
        per_row = False
        features = take(features, np.zeros((1, slot.shape[1]), int))
    else:
        if takes_from_log(published, "features"):
            check_features(offers)
        context, features = log_inputs(published, log, offers.features, categories)
        rows = Rows(slot, context, take(arms.features, slot) if features is None else features)
        rows = each_as_the_first(rows, categories)
        snapshot, rows = fitted_to(store, published, rows, categories, 2, offers.pool)
        _, context, features, *_ = rows
        per_row = context is not None
    check_not_learnt(store, log, context if per_row else None)
    candidates = CandidateBatch(slot, eligible, features)
    several = len(slot) > 1
    if per_row and several:
        candidates = take(candidates, offers.pool)
    count = len(log) if per_row else len(slot)
    draws = int(np.clip(_TARGET_DRAWS // count, 16, 100_000))
    rows = Rows(candidates.arm, context, candidates.features)
    request = Request.of(published, snapshot, rows, candidates.eligible, count)
    chances = drawing.chances(store, request, draws)
    return chances[offers.pool] if several and not per_row else chances


def prediction_stages(predictions: Predictions | None) -> int:
    """Return how many stages `predicted_rewards` will begin."""
    return 1 + _FOLDS if callable(predictions) else 0


def predicted_rewards(
    predictions: Predictions | None,
    log: Log,
    seed: int,
    inference: Inference,
    begin: Callable[[str], None],
) -> tuple[HostArray | None, list[Problem]]:
    """Return each candidate's expected reward, if there are predictions, and any doubts."""
    if predictions is None:
        return None, []
    if not callable(predictions):
        return _by_candidate(_by_arm("predictions", predictions, log, np.nan), log._offers), []
    begin("reading the model")
    takes = parameters(predictions)
    log = as_numbered(log)
    offers = log._offers
    if "features" in takes:
        check_features(offers)
    model, batch = read_data(predictions, {"log": log})[:2]
    if model.unscorable:
        raise ValueError(model.unscorable)
    check_predicts(model, batch, log)
    batch = padded(batch)
    method = prepare(inference, model, plan_for(batch))
    model = for_methods(model, method)
    fold = np.random.default_rng(seed).permutation(len(batch.weight)) % _FOLDS
    pools = offers.arm, offers.features if "features" in takes else None
    expected = np.zeros((len(log), offers.arm.shape[1]))
    problems: list[Problem] = []
    for number, key in enumerate(random.split(random.key_from_seed(seed), _FOLDS)):
        begin(f"fold {number + 1} of {_FOLDS}")
        rest = batch._replace(weight=batch.weight * (fold != number))
        if number == 0:  # the folds are alike, so the costly checks of one speak for them all
            fitted = fit_batch(model, method, rest, key, brief=True)
            method = fitted.inference
            state = fitted.state
            problems += fitted.health.found
        else:
            state, report = from_scratch(model, method, plan_for(batch), rest, key)
            problems += occurred(report)
        own = np.flatnonzero(fold[: len(log)] == number)
        index = np.resize(own, -(-len(fold) // _FOLDS))  # the same length in every fold
        context = take(batch.rows.context, index)
        arguments = model, method, state, pools, offers.pool[index], context, key
        found = remembered(_means, *arguments, options=Options(short_sums=True))(*arguments)
        expected[own] = np.asarray(found)[: len(own)]
    return expected, problems


def _means(
    model: Model,
    method: Inference,
    state: InferenceState,
    pools: tuple[Numbers, Columns | None],
    pool: Numbers,
    context: Columns | None,
    key: Key,
) -> Array:
    arms = pools[0]

    def mean(occasion: tuple[Numbers, Columns | None]) -> Array:
        # Where every occasion has the same offer, its arms' latents are looked up once.
        arm, features = take(pools, 0 if len(arms) == 1 else occasion[0])
        return method.mean_value(model, state, Candidates(arm, occasion[1], features).rows, key)

    of_a_draw = size_of(take(pools, 0)) + arms.shape[1] * Work.of(model, model.outputs.value).row
    return in_batches(mean, (pool, context), SUMMARY_DRAWS * of_a_draw // _FUSING, hoist=True)
