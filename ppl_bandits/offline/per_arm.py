"""A target's chances and the predicted rewards, as `[rows or 1, candidates]` of a log's offers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.feedback.log_inputs import log_inputs, takes_from_log
from ppl_bandits.agent.learning.outgrowing import each_as_the_first, fitted_to
from ppl_bandits.agent.serving import drawing
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.growing import with_slates_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import fit_batch, from_scratch, plan_for
from ppl_bandits.inference.base import SUMMARY_DRAWS, Inference
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.inputs.containers import DataLike
from ppl_bandits.logs.log import Log, Offers, as_numbered
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of, take
from ppl_bandits.offline.judged_reward import check_predicts
from ppl_bandits.offline.learnt_rows import check_not_learnt
from ppl_bandits.offline.slates import decisions_of
from ppl_bandits.offline.tables import given_chances, given_rewards
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import InferenceState, ModelPolicy
from ppl_bandits.rounds import Candidates, Problem, Rows, occurred
from ppl_bandits.rounds.padding import padded
from ppl_bandits.rounds.slates import first_members
from ppl_bandits.tracing.compiling import Options, remembered
from ppl_bandits.types import Columns, HostArray, Integers, Key, ModelFunction, Numbers

_FOLDS = 3
_FUSING = 4  # about one in so many of the numbers behind a value is ever stored
_TARGET_DRAWS = 2_000_000  # over all occasions; the noise of a small tally averages out

Target = Agent | DataLike
"""A fixed policy: an agent, the name of an arm, or probabilities."""
Predictions = ModelFunction | DataLike
"""Expected rewards, or a model to fit for them."""
_Occasion = tuple[Numbers, Columns | None, Numbers | None]  # a pool, a context and a position


def target_chances(target: Target, log: Log) -> HostArray:
    """Return the target's chance of choosing each candidate."""
    if isinstance(target, Policy):
        raise ValueError(
            "target must be an Agent, an arm or probabilities. Use pb.replay for one that learns."
        )
    if isinstance(target, Agent):
        return target._asked(lambda worker: _agent_chances(worker.store, log))
    return given_chances(target, log)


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
    snapshot = published
    for size in [1] if log._slates is None else np.unique(log._slates.size).tolist():
        snapshot = with_slates_of(snapshot, size)
    if published.program is not None and not isinstance(published.setup.policy, ModelPolicy):
        # Such a policy ignores the inputs that it logs, so any will do.
        _, context, features, *_ = first_members(published.program.example.rows)
        per_row = False
        features = take(features, np.zeros((1, slot.shape[1]), int))
    else:
        if takes_from_log(published, "features"):
            check_features(offers)
        context, features = log_inputs(published, log, offers.features, categories)
        rows = Rows(slot, context, take(arms.features, slot) if features is None else features)
        rows = each_as_the_first(rows, categories)
        snapshot, rows = fitted_to(store, snapshot, rows, categories, 2, offers.pool)
        _, context, features, *_ = rows
        per_row = context is not None
    check_not_learnt(store, log, context if per_row else None)
    candidates = CandidateBatch(slot, eligible, features)
    inputs = _Inputs(published, snapshot, candidates, context, per_row)
    if log._slates is None:
        return _single_chances(store, inputs, log)
    return _position_chances(store, inputs, log)


class _Inputs(NamedTuple):
    """A log's inputs, as an agent takes them."""

    published: Snapshot
    snapshot: Snapshot
    pools: CandidateBatch
    context: Columns | None
    per_row: bool
    """Whether each row has a context of its own. Otherwise one serves them all, if any."""

    def request(self, pool: Integers, row: Integers | slice) -> Request:
        """Return a request for each of these pools, with the contexts of these rows."""
        offered = take(self.pools, pool) if len(self.pools.arm) > 1 else self.pools
        context = take(self.context, row) if self.per_row else self.context
        rows = Rows(offered.arm, context, offered.features)
        return Request.of(self.published, self.snapshot, rows, offered.eligible, len(pool))


def _draws(count: int) -> int:
    """Return the size of a tally, where so many choices of one arm are to be tallied."""
    return int(np.clip(_TARGET_DRAWS // count, 16, 100_000))


def _single_chances(store: DecisionStore, inputs: _Inputs, log: Log) -> HostArray:
    pool = log._offers.pool
    if inputs.per_row:
        return drawing.chances(store, inputs.request(pool, slice(None)), _draws(len(log)))
    pools = np.arange(len(inputs.pools.arm))
    chances = drawing.chances(store, inputs.request(pools, slice(None)), _draws(len(pools)))
    return chances[pool] if len(pools) > 1 else chances


def _position_chances(store: DecisionStore, inputs: _Inputs, log: Log) -> HostArray:
    """Return the chance of each arm being in each row's position, in a slate of that row's size."""
    assert log._slates is not None
    assert log._position is not None
    pool = log._offers.pool
    size = log._slates.size
    offered = inputs.pools.eligible.sum(-1)[pool]
    if (bad := size > offered).any():
        raise ValueError(
            f"Row {bad.argmax()} is in a slate of {size[bad.argmax()]} positions, but only "
            f"{offered[bad.argmax()]} of the agent's arms were eligible. Leave such slates out."
        )
    occasion = decisions_of(log) if inputs.per_row else pool
    draws = _draws((occasion.max() + 1) * size.max())
    chances = np.zeros((len(log), inputs.pools.arm.shape[1]))
    for pick in np.unique(size).tolist():
        rows = np.flatnonzero(size == pick)
        _, first, own = np.unique(occasion[rows], return_index=True, return_inverse=True)
        request = inputs.request(pool[rows[first]], rows[first])
        chances[rows] = drawing.chances(store, request, draws, pick=pick)[own, log._position[rows]]
    return chances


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
        return given_rewards(predictions, log), []
    begin("reading the model")
    takes = parameters(predictions)
    if "slate" in takes:
        raise ValueError(
            "The model in predictions values whole slates, but an estimate needs the reward of "
            "one arm in one position. Pass a model that names `arm`, and maybe `position`."
        )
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
    fold = _folds(log, len(batch.weight), seed)
    longest = np.bincount(fold).max()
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
        index = np.resize(own, longest)  # the same length in every fold
        occasions = offers.pool[index], *take((batch.rows.context, batch.rows.position), index)
        arguments = model, method, state, pools, occasions, key
        found = remembered(_means, *arguments, options=Options(short_sums=True))(*arguments)
        expected[own] = np.asarray(found)[: len(own)]
    return expected, problems


def _folds(log: Log, count: int, seed: int) -> Integers:
    """Deal `count` rows, with padding, into folds. A slate's rows must not predict each other."""
    rng = np.random.default_rng(seed)
    if log._slates is None:
        return rng.permutation(count) % _FOLDS
    number = log._slates.number
    fold = rng.permutation(number.max() + 1)[number] % _FOLDS
    return np.append(fold, np.arange(count - len(log)) % _FOLDS)


def _means(
    model: Model,
    method: Inference,
    state: InferenceState,
    pools: tuple[Numbers, Columns | None],
    occasions: _Occasion,
    key: Key,
) -> Array:
    arms = pools[0]

    def mean(occasion: _Occasion) -> Array:
        pool, context, position = occasion
        # Where every occasion has the same offer, its arms' latents are looked up once.
        arm, features = take(pools, 0 if len(arms) == 1 else pool)
        offer = Candidates(arm, context, features)
        rows = offer.rows if position is None else offer._at(jnp.asarray(position))
        return method.mean_value(model, state, rows, key)

    of_a_draw = size_of(take(pools, 0)) + arms.shape[1] * Work.of(model, model.outputs.value).row
    return in_batches(mean, occasions, SUMMARY_DRAWS * of_a_draw // _FUSING, hoist=True)
