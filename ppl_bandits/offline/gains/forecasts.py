"""An agent's forecasts of value and cost for a log's rows, each made without its own reward."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from ppl_bandits.agent.feedback.log_inputs import log_inputs, log_reward, takes_from_log
from ppl_bandits.agent.learning import starting_over
from ppl_bandits.agent.learning.outgrowing import fitted_to
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inference.base import SUMMARY_DRAWS
from ppl_bandits.inputs.columns import conform
from ppl_bandits.logs.log import Log
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of, take
from ppl_bandits.offline.gains.allocation import Menu
from ppl_bandits.offline.learnt_rows import check_not_learnt
from ppl_bandits.offline.per_arm import check_features
from ppl_bandits.policies.budgets.hindsight import Hindsight
from ppl_bandits.policies.budgets.policy import BudgetedLearner
from ppl_bandits.policies.learner import LearnerState
from ppl_bandits.rounds import Batch, Candidates, CheckFlags, Problem, Rows
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Booleans, Columns, Floats, Integers, Key, Numbers

FOLDS = 5


class Coded(NamedTuple):
    """A log in an agent's own numbers for arms and levels, which its model's tables follow."""

    snapshot: Snapshot
    settings: Settings
    state: LearnerState | None
    """The agent's, if it has learnt something, and surely none of the log's rows."""
    pools: tuple[Integers, Columns | None]
    """The arms and the features of each pool's candidates."""
    eligible: Booleans
    pool: Integers
    played: Batch
    """The log's rows. One whose arm the agent never had has the weight 0."""


def coded(store: DecisionStore, log: Log) -> Coded:
    """Take from an agent all that is needed, so that the rest of the work holds no lock."""
    published = store.snapshot
    arms = published.setup.arms
    offers = log._offers
    active = np.array(arms.slot_of.find_written(log.arms))
    if strangers := set(arms.slot_of.values()).difference(active.tolist()):
        raise ValueError(
            f"The log lacks the agent's arm {arms.names[min(strangers)]!r}. Remove that arm from "
            "it, or list all the arms in read_log's categories=."
        )
    eligible = offers.eligible & (active[offers.arm] >= 0)
    if not (playable := np.asarray(eligible.any(-1))[offers.pool]).all():
        raise ValueError(f"Row {playable.argmin()} offers no arm of the agent's. Leave it out.")
    slots = np.array(arms.latest_slot_of.find_written(log.arms))
    arm = slots[offers.arm].clip(0)
    if takes_from_log(published, "features"):
        check_features(offers)
    categories = store.vocabulary.draft(published)
    context, features = log_inputs(published, log, offers.features, categories)
    rows = Rows(arm, context, take(arms.features, arm) if features is None else features)
    snapshot, rows = fitted_to(store, published, rows, categories, 2, offers.pool)

    place = offers.pool, offers.places(np.asarray(log._batch.rows.arm))
    played = Rows(arm[place], rows.context, take(rows.features, place))
    reward = log_reward(snapshot, log, played, categories)
    reward = conform("reward", reward, snapshot.bound.example.reward)
    batch = Batch(played, reward, (slots[log._batch.rows.arm] >= 0) * 1.0)
    state = cast(LearnerState, snapshot.serving.state) if _is_apart(store, log, rows) else None
    return Coded(
        snapshot, store.settings, state, (arm, rows.features), eligible, offers.pool, batch
    )


def _is_apart(store: DecisionStore, log: Log, rows: Rows) -> bool:
    snapshot, contents = store.contents()
    if snapshot.provisional or not snapshot.totalled().totals.counts.any():
        return False
    if not starting_over.has_all_rows(snapshot, contents):  # which leaves nothing to compare
        return False
    try:
        check_not_learnt(store, log, rows.context)
    except ValueError:
        return False
    return True


class Forecasts(NamedTuple):
    """What is expected of each row's candidates, and what the one that was played came to."""

    menu: Menu
    fold: Integers
    """Rows of one fold have the same posterior behind them."""
    earned: Floats | None
    """None if the rewards cannot be put in the units of the value."""
    paid: Floats
    problems: list[Problem]


def forecasts(data: Coded, seed: int, begin: Callable[[str], None]) -> Forecasts:
    """Forecast by the agent as it stands, or else by its model on the other folds of the log."""
    program = data.snapshot.bound
    learner = BudgetedLearner.of(program.learner("A gain curve"), program.task, 0.0)
    value = Hindsight.of(learner.model, learner.model)
    packed = program.layout.packed(data.played, 0)
    for row, message in program.input_errors(packed).items():
        raise ValueError(f"The agent cannot take row {row} of the log. {message}")
    count = len(data.pool)
    folds = 1 if data.state is not None else min(FOLDS, count)
    fold = np.random.default_rng(seed).permutation(count) % folds
    values, costs = np.zeros((2, count, data.eligible.shape[1]))
    earned, paid = np.zeros((2, count))
    problems: list[Problem] = []
    for number, key in enumerate(random.split(random.key_from_seed(seed), folds)):
        begin(f"fold {number + 1} of {folds}")
        state = data.state
        fitted = data.snapshot
        if state is None:
            prior = starting_over.at_its_prior(fitted, data.settings, program.policy, program.task)
            taught = prior.updated(packed.weighted((fold != number) * 1.0), seed, 0)
            assert taught is not None
            fitted = taught.refitted(seed)
            state = cast(LearnerState, fitted.state)
        problems += fitted.problems
        own = np.flatnonzero(fold == number)
        index = np.resize(own, -(-count // folds))  # the same length in every fold
        arguments = data.pools, data.pool[index], take(data.played, index), key
        *found, bits, flags = _of_rows(learner, value, state, *arguments)
        flags.problems(np.asarray(bits))  # which raises any error
        for whole, part in zip((values, costs, earned, paid), found, strict=True):
            whole[own] = np.asarray(part)[: len(own)]
    eligible = data.eligible[data.pool] & (values != -np.inf)  # the model may rule an arm out
    if not (eligible.any(-1).all() and np.isfinite(values[eligible]).all()):
        raise ValueError(
            "The model's value is not finite on some rows of the log. Check it for a division by "
            "zero or an overflow, and leave out the rows in which it rules out every arm."
        )
    menu = Menu(np.where(np.isfinite(values), values, 0.0), costs, eligible)
    return Forecasts(menu, fold, None if value.misses is None else earned, paid, problems)


@compiled
def _of_rows(
    learner: BudgetedLearner,
    value: Hindsight,
    state: LearnerState,
    pools: tuple[Numbers, Columns | None],
    pool: Numbers,
    played: Batch,
    key: Key,
) -> tuple[Array, Array, Array, Array, Array, CheckFlags]:
    flags = CheckFlags()
    model = learner.model
    mean_cost = learner.mean_cost(state, key, SUMMARY_DRAWS)

    def of_occasion(occasion: tuple[Numbers, Columns | None]) -> tuple[Array, Array, Array]:
        own_pool, context = occasion
        arm, features = take(pools, 0 if len(pools[0]) == 1 else own_pool)
        offer = Candidates(arm, context, features)
        values = learner.inference.mean_value(model, state.posterior, offer.rows, key)
        return values, mean_cost(offer.rows), flags.bits(learner.input_errors(offer))

    size = SUMMARY_DRAWS * pools[0].shape[1] * size_of(take(played.rows, 0))
    values, costs, bits = in_batches(of_occasion, (pool, played.rows.context), size, hoist=True)
    earned, paid = (learner.in_hindsight(x, state, played, key) for x in (value, learner.cost))
    return values, costs, earned, paid, bits, flags
