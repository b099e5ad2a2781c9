"""Prepares an agent's policy for its inputs, and starts it at its prior."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.state.compiled import choosing, updating
from ppl_bandits.agent.state.compiled.form import COUNTERS, UPDATE, Inputs
from ppl_bandits.agent.state.packed_rows import WORD, as_words
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Setup, Snapshot
from ppl_bandits.agent.state.valid_rewards import check_default
from ppl_bandits.inference.carrying import kinds_of
from ppl_bandits.inference.refits import deferring
from ppl_bandits.inference.sparse.method import Sparse
from ppl_bandits.inference.usage import AGENT_DRAWS
from ppl_bandits.inputs.levels import MAX_LEVELS, level_counts
from ppl_bandits.modeling.derived.learnt_prior import check_inputs
from ppl_bandits.modeling.guards.batches import check_batch
from ppl_bandits.modeling.guards.missing import check_missing
from ppl_bandits.modeling.guards.rows import lossless, supported
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import function_of, probe_size, read_like, read_model, reading_once
from ppl_bandits.modeling.reading.rewards import find_reward
from ppl_bandits.modeling.reading.signature import Caller, parameters
from ppl_bandits.models.design import AS_INDICATORS
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.policies.reward_transforms import Forecast
from ppl_bandits.policies.spare_arms import ignores_spare_arms, may_have_spare_arms
from ppl_bandits.policies.spare_levels import treats_levels_as
from ppl_bandits.rounds import Batch, LevelCounts, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.rounds.slates import filled, first_members, with_next_arms
from ppl_bandits.tracing import compiling
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import Columns, Key, StateT

FEWEST_PLACES = 16
"""For arms or for levels, once there are spare ones."""
_CATALOGUE = 256  # arms
_FIRST_CAPACITY = 2048


def level_counts_of(setup: Setup) -> LevelCounts:
    """Return the numbers of levels that the model gets."""
    if setup.ordinal_text:
        return ()
    if not setup.indicators:
        return level_counts(setup.categories, setup.capacities)
    unordered = {column: x for column, x in setup.categories.items() if not x.ordered}
    levels = level_counts(unordered, setup.capacities)
    return (*levels, AS_INDICATORS) if levels else ()


@reading_once()  # first to find a possible reward, and then for the policy
def prepared(setup: Setup, settings: Settings, row: Rows) -> tuple[Policy, Task]:
    """Prepare the policy for inputs like `row`, which has a first axis of one."""
    policy = setup.policy
    num_arms = setup.arms.places
    levels = level_counts_of(setup)
    row = jax.tree.map(np.array, _as_taught(setup, first_members(row)))
    reward: Columns = np.zeros(1)
    if isinstance(policy, ModelPolicy):
        for name in {"context", "features"} - parameters(policy.model).keys():
            if getattr(row, name) is not None:
                raise ValueError(
                    f"The model does not take {name!r}. Add that argument to it, or leave {name} "
                    "out."
                )
        closed = {column: x for column, x in setup.categories.items() if not x.open}
        check_inputs(policy.model, row, closed)
        caller = Caller(policy.model, row, num_arms, "the call", levels)
        form = find_reward(caller, row, probe_size(row, num_arms))
        model = read_model(policy.model, row, form, num_arms, "the call", levels, setup.withheld)
        reward = _possible_reward(model, row, form)
    serves = max(settings.refit_every, AGENT_DRAWS)
    example = Batch(row, reward, np.ones(1))
    task = Task(
        example,
        num_arms,
        capacity=_FIRST_CAPACITY,
        update_every=serves,
        source="the call",
        _level_counts=levels,
        _fades=settings.half_life is not None,
        _withheld=setup.withheld,
    )
    policy = policy.prepare(task)
    if isinstance(policy, Learner):
        policy = dataclasses.replace(policy, inference=deferring(policy.inference))
        if settings.delay and isinstance(policy.transform, Forecast):
            raise ValueError(
                "delay counts a decision in part, which a predictor cannot. Leave one of them out."
            )
    elif task._fades:
        raise ValueError("half_life needs a policy with a model, such as pb.Thompson(model).")
    return policy, task


def _as_taught(setup: Setup, row: Rows) -> Rows:
    """Turn a single arm's row into one like those that the policy will learn from."""
    policy = setup.policy
    if setup.slate_size is None:
        by_position = isinstance(policy, ModelPolicy) and "position" in parameters(policy.model)
        return row._replace(position=np.zeros(1, np.int64)) if by_position else row
    # It serves as padding, and a model may have no gradient where an arm meets itself.
    slate = with_next_arms(np.asarray(row.arm), setup.slate_size, len(setup.arms.names))
    whole = filled(row, setup.slate_size)._replace(slate=slate)
    if setup.arms.features is None:
        return whole
    own = take(setup.arms.features, slate)
    return whole._replace(features=jax.tree.map(lambda x, y: x.astype(y.dtype), own, row.features))


def _possible_reward(model: Model, row: Rows, form: Columns) -> Columns:
    """Find a reward that the model could produce, to pad with until a real one arrives."""
    leaves, structure = jax.tree.flatten(form)
    for numbers in itertools.islice(
        itertools.product((1, 0.5, 0, -1, 1e3), repeat=len(leaves)), 500
    ):
        reward: Columns = jax.tree.unflatten(
            structure, [x * n for x, n in zip(leaves, numbers, strict=True)]
        )
        if _is_possible(model, Batch(row, reward, np.ones(1))):
            return reward
    check_missing(model, row, form)
    check_batch(model, Batch(row, form, np.ones(1)), "of 1, tried on the first inputs,")
    return form


@compiled_quickly
def _is_possible(model: Model, batch: Batch) -> Array:
    finite = all_finite(jax.value_and_grad(model.log_likelihood)(model.typical()[0], batch))
    checks = supported(model, batch.rows, batch.reward) | lossless(model, batch.reward)
    return finite & jnp.array([x.all() for x in checks.values()]).all()


def _first_state(policy: Policy[StateT], task: Task, key: Key) -> StateT:
    return policy.init(task, key)


def doubled(count: int) -> int:
    """Return how many places an open column gets for so many levels."""
    return min(padded_size(count, least=FEWEST_PLACES, growth=2), max(MAX_LEVELS, count))


def started(
    snapshot: Snapshot,
    settings: Settings,
    row: Rows,
    sizes: Mapping[Hashable, int],
    *,
    spare: bool,
    room: int = 0,
) -> Snapshot:
    """Return the snapshot at its policy's prior, after the empty update before any choice.

    Its open columns have these `sizes`, and any `spare` places that provably change nothing.
    It has `room` for so many rows at once, which spares compiling for a history that is too short.
    """
    if snapshot.setup.arms.capacity:  # spare places were proved harmless to another policy
        snapshot = snapshot.with_capacity(0)
    if sizes and spare:
        roomy = snapshot.with_setup(capacities={c: doubled(size) for c, size in sizes.items()})
        found = None
        # A model may fail at the larger size alone, as when it reads a table of a fixed length.
        with contextlib.suppress(Exception):
            found = _with_spare_levels(roomy.setup, settings, row, sizes)
        if found is not None:
            return at_prior(*_with_spare_arms(roomy, settings, *found), room)
    snapshot = snapshot.with_setup(capacities={c: max(n, 1) for c, n in sizes.items()})
    exact = prepared(snapshot.setup, settings, row)
    return at_prior(*_with_spare_arms(snapshot, settings, *exact), room)


def _with_spare_arms(
    snapshot: Snapshot, settings: Settings, policy: Policy, task: Task
) -> tuple[Snapshot, Settings, Policy, Task]:
    """Give a catalogue places for an eighth more items, so that the next ones compile nothing."""
    sparse = isinstance(policy, Learner) and Sparse in kinds_of(policy.inference)
    if sparse and task.num_arms >= _CATALOGUE and may_have_spare_arms(policy):
        roomy = snapshot.with_capacity(task.num_arms + task.num_arms // 8)
        with contextlib.suppress(Exception):  # as for a table of a fixed length
            wide, wide_task = prepared(roomy.setup, settings, task.examples.rows)
            if ignores_spare_arms(wide, policy, wide_task):
                return roomy, settings, wide, wide_task
    return snapshot, settings, policy, task


def _with_spare_levels(
    setup: Setup, settings: Settings, row: Rows, sizes: Mapping[Hashable, int]
) -> tuple[Policy, Task] | None:
    policy, task = prepared(setup, settings, row)
    if isinstance(policy, Learner) and "categories" in parameters(function_of(policy.model)):
        # With a single level, a model that compares levels may be degenerate.
        fewer = setup._replace(capacities={c: max(size, 2) for c, size in sizes.items()})
        model = policy.model
        example = policy.plan(task).example
        narrow = read_like(model, function_of(model), example, level_counts=level_counts_of(fewer))
        if not treats_levels_as(narrow, policy, task):
            return None
    return policy, task


def at_prior(
    snapshot: Snapshot, settings: Settings, policy: Policy, task: Task, room: int = 0
) -> Snapshot:
    """Do the work of `started`, for a policy that has been prepared."""
    arguments = policy, task, random.key_from_seed(settings.seed)
    state = compiling.program(_first_state, *arguments)(*arguments)
    snapshot = snapshot.with_state(policy, task, state).with_room(room)
    if snapshot.due:
        _compile_ahead(snapshot, settings)
    nothing = snapshot.bound.padding
    first = snapshot.updated(nothing, settings.seed, 0, in_place=True)
    if first is None:
        raise ValueError(snapshot.bound.input_errors(nothing)[0])
    check_default(first.bound, settings)
    return first._replace(updates=snapshot.updates).refitted(settings.seed)


def _compile_ahead(snapshot: Snapshot, settings: Settings) -> None:
    """Start on all the programs of a first round, so that one compiles while the next is traced."""
    program = snapshot.bound
    leaves = snapshot.leaves
    layout = program.layout
    update = as_words(bytes(UPDATE.size), *program.pad(program.padding))
    large = program.large
    program.traced(updating.learn, leaves, update, fixed=(not large,), in_place=large).begin()
    program.traced(updating.refit, leaves, as_words(bytes(COUNTERS.size))).begin()
    # Only a plain choice among all the arms can be foreseen.
    if layout.features.width == 0 and not (
        settings.holdout or layout.slate_size or layout.by_position
    ):
        request = as_words(bytes(COUNTERS.size + WORD * layout.context.width))
        sizes = choosing.Sizes(requests=1, pick=1, draws=settings.draws)
        inputs = Inputs.of(snapshot.setup.arms.everything, None, None)
        program.traced(choosing.decide, leaves, request, inputs, fixed=(sizes,)).begin()
