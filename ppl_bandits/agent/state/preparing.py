"""Prepares an agent's policy for its inputs, and again when they widen or an arm is added."""

import contextlib
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.compiled import choosing as compiled
from ppl_bandits.agent.state.packed_rows import WORD, as_words
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Program, Setup, Snapshot
from ppl_bandits.inference.lazy.base import deferring
from ppl_bandits.inputs.columns import Categories, check_declared, conform, level_counts
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.modeling.derived.learnt_prior import check_inputs
from ppl_bandits.modeling.guards.batches import check_batch
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import probe_size, read_model
from ppl_bandits.modeling.reading.rewards import find_reward
from ppl_bandits.modeling.reading.signature import Caller, parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.policies.model_free import UCB
from ppl_bandits.policies.reward_transforms import Forecast
from ppl_bandits.policies.spare_arms import ignores_spare_arms, may_have_spare_arms
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.system.lazy import pd
from ppl_bandits.tracing import compiling
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import Columns, Key, Numbers, StateT

_FIRST_CAPACITY = 2048
_POOL_SERVES = 250  # decisions; a pool must also carry propensities and summaries
_FEWEST_PLACES = 16


def prepared(setup: Setup, settings: Settings, row: Rows) -> tuple[Policy, Task]:
    """Prepare the policy for inputs like `row`, which has a first axis of one."""
    policy = setup.policy
    num_arms = setup.arms.places
    levels = () if setup.ordinal_text else level_counts(setup.categories)
    row = jax.tree.map(np.array, row)
    reward: Columns = np.zeros(1)
    if isinstance(policy, ModelPolicy):
        for name in {"context", "features"} - parameters(policy.model).keys():
            if getattr(row, name) is not None:
                raise ValueError(
                    f"The model does not take {name!r}. Add that argument to it, or leave {name} "
                    "out."
                )
        check_inputs(policy.model, row, setup.categories)
        caller = Caller(policy.model, row, num_arms, "the call", levels)
        form = find_reward(caller, row, probe_size(row, num_arms))
        model = read_model(policy.model, row, form, num_arms, "the call", levels)
        reward = _possible_reward(model, row, form)
    serves = max(settings.refit_every, _POOL_SERVES)
    example = Batch(row, reward, np.ones(1))
    task = Task(
        example,
        num_arms,
        _FIRST_CAPACITY,
        serves,
        "the call",
        levels,
        settings.half_life is not None,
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
    check_batch(model, Batch(row, form, np.ones(1)), "of 1, tried on the first inputs,")
    return form


@compiled_quickly
def _is_possible(model: Model, batch: Batch) -> Array:
    finite = all_finite(jax.value_and_grad(model.log_likelihood)(model.typical()[0], batch))
    checks = model.supported(batch.rows, batch.reward) | model.lossless(batch.reward)
    return finite & jnp.array([x.all() for x in checks.values()]).all()


def _first_state(policy: Policy[StateT], task: Task, key: Key) -> StateT:
    return policy.init(task, key)


def _with_capacity(snapshot: Snapshot, capacity: int) -> Snapshot:
    arms = dataclasses.replace(snapshot.setup.arms, capacity=capacity)
    return snapshot._replace(setup=snapshot.setup._replace(arms=arms))


def model_of_real_arms(snapshot: Snapshot) -> Model:
    """Return a snapshot's model without its spare places for arms."""
    program = snapshot.bound
    count = len(snapshot.setup.arms.names)
    if program.notes.get("real arms", [None])[0] != count:
        assert isinstance(snapshot.setup.policy, ModelPolicy)
        (row, reward, _) = program.example
        levels = program.task._level_counts
        model = read_model(snapshot.setup.policy.model, row, reward, count, "the call", levels)
        program.notes["real arms"] = count, model
    found: Model = program.notes["real arms"][1]
    return found


def started(snapshot: Snapshot, settings: Settings, row: Rows) -> Snapshot:
    """Return the snapshot at its policy's prior, after the empty update before any choice."""
    if snapshot.setup.arms.capacity:  # spare places were proved harmless to another policy
        snapshot = _with_capacity(snapshot, 0)
    return at_prior(snapshot, settings, *prepared(snapshot.setup, settings, row))


def at_prior(snapshot: Snapshot, settings: Settings, policy: Policy, task: Task) -> Snapshot:
    """Do the work of `started`, for a policy that has been prepared."""
    arguments = policy, task, random.key_from_seed(settings.seed)
    state = compiling.program(_first_state, *arguments)(*arguments)
    snapshot = snapshot.with_state(policy, task, state)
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
    kernels = program.kernels
    layout = program.layout
    update = as_words(bytes(compiled.UPDATE.size), *program.pad(program.padding))
    kernels.program(compiled.learn, leaves, update, in_place=kernels.large).begin()
    kernels.program(compiled.refit, leaves, as_words(bytes(compiled.COUNTERS.size))).begin()
    # Only a plain choice among all the arms can be foreseen.
    if layout.features.width == 0 and settings.holdout is None:
        request = as_words(bytes(compiled.COUNTERS.size + WORD * layout.context.width))
        sizes = compiled.Sizes(requests=1, pick=1, draws=settings.draws)
        offered = snapshot.setup.arms.everything
        inputs = request, offered, None, None
        kernels.program(compiled.decide, leaves, *inputs, fixed=(sizes,)).begin()


def default_reward(program: Program, settings: Settings) -> bytes:
    """Return the words of one row's default reward; none if there is no window."""
    given = settings.default_reward
    form = program.example.reward
    if settings.window is None:
        return b""
    if "default" in program.notes:
        return bytes(program.notes["default"])
    if isinstance(form, dict) and not isinstance(given, dict):
        given = dict.fromkeys(form, given)
    rows = jax.tree.map(
        lambda x: np.array([x], float), given, is_leaf=lambda x: isinstance(x, list)
    )
    words = program.layout.reward.pack(conform("default_reward", rows, form))
    return bytes(program.notes.setdefault("default", words.tobytes()))


def check_default(program: Program, settings: Settings) -> None:
    """Raise unless the policy can learn from the default reward."""
    if default := default_reward(program, settings):
        batch = program.layout.packed(program.example, 0)._replace(rewards=default)
        for message in program.input_errors(batch).values():
            raise ValueError(f"default_reward is {settings.default_reward}. {message}")


def with_columns(snapshot: Snapshot, **inputs: object) -> Snapshot:
    """Keep the order of the first tables' columns for the log, since JAX sorts them."""
    if snapshot.program is not None:
        return snapshot
    tables = {n: x for n, x in inputs.items() if isinstance(x, dict | pd.DataFrame)}
    columns = {n: [plain_name(c, "A column") for c in x] for n, x in tables.items()}
    setup = snapshot.setup
    return snapshot._replace(setup=setup._replace(columns={**setup.columns, **columns}))


def fitted_to(
    snapshot: Snapshot, settings: Settings, rows: Rows, categories: Categories, lead: int
) -> tuple[Snapshot, Rows]:
    """Return a snapshot that takes these inputs, and the inputs in its types.

    The features have `lead` axes before a row's own. Nearly always, the snapshot is the same.
    """
    arm, context, features = rows
    if (program := snapshot.program) is not None:
        for column in categories.keys() - snapshot.setup.categories.keys():
            raise ValueError(
                f"The column {column!r} holds text, but the agent has not had it as text. Give "
                "each input the columns and the types that it first had."
            )
        known = program.example.rows
        context = conform("context", context, known.context)
        features = conform("features", features, known.features, lead)
        rows = Rows(arm, context, features)
        if _same_types(context, known.context) and _same_types(features, known.features):
            return snapshot, rows
    else:
        check_declared(categories, context=context, features=features)
        snapshot = snapshot._replace(setup=snapshot.setup._replace(categories=categories))
    first = Rows(
        arm.ravel()[:1], take(context, slice(1)), take(features, (slice(1), *(0,) * (lead - 1)))
    )
    if program is None:
        return started(snapshot, settings, first), rows
    # A column of whole numbers has met its first fraction.
    return _carried(snapshot, settings, *prepared(snapshot.setup, settings, first)), rows


def _same_types(arrays: Columns | None, example: Columns | None) -> bool:
    if isinstance(arrays, dict):
        assert isinstance(example, dict)
        return all(x.dtype == example[name].dtype for name, x in arrays.items())
    if arrays is None or example is None:
        return True
    assert not isinstance(example, dict)
    return bool(arrays.dtype == example.dtype)


def _carried(snapshot: Snapshot, settings: Settings, policy: Policy, task: Task) -> Snapshot:
    """Carry what has been learnt over to a task with more arms or wider types."""
    key = random.fold_in(random.key_from_seed(settings.seed), snapshot.updates + 1)
    state, problems = policy.grown(task, snapshot.bound.policy, snapshot.state, key)
    new = snapshot.totalled()._replace(problems=()).with_state(policy, task, state)
    return new.with_problems([p for p, flag in problems.items() if flag]).refitted(settings.seed)


def with_arm(snapshot: Snapshot, settings: Settings, name: object, features: object) -> Snapshot:
    """Return the snapshot with one more arm."""
    old = snapshot.setup.arms
    categories = dict(snapshot.setup.categories)
    arms = old.added(name, features, categories)
    totals = snapshot.totals._replace(counts=np.append(snapshot.totals.counts, 0))
    setup = snapshot.setup._replace(arms=arms, categories=categories)
    snapshot = snapshot._replace(setup=setup, totals=totals)
    if snapshot.program is None:
        return snapshot
    known = snapshot.program.example.rows
    slot = len(old.names)

    def row_of(arm: Numbers) -> Rows:
        own = known.features if arms.features is None else take(arms.features, arm)
        return Rows(arm, known.context, conform("features", own, known.features))

    row = row_of(known.arm)
    if slot >= old.places or not _same_types(row.features, known.features):
        snapshot = _grown(snapshot, settings, row, arms)
    program = snapshot.bound
    if isinstance(program.policy, UCB):
        state = program.policy._with_newborn(snapshot.state, slot)
        snapshot = snapshot.with_state(program.policy, program.task, state)
    newest = program.layout.packed(program.example._replace(rows=row_of(np.array([slot]))), 0)
    for message in program.input_errors(newest).values():
        raise ValueError(f"The model has no place for the arm {arms.names[-1]!r}. {message}")
    return snapshot


def _grown(snapshot: Snapshot, settings: Settings, row: Rows, arms: ArmTable) -> Snapshot:
    """Double the places for arms if empty ones provably change nothing, and else add one."""
    old = snapshot.bound
    places = arms.capacity if len(arms.names) <= arms.capacity else 2 * old.task.num_arms

    def sized(capacity: int) -> tuple[Snapshot, Policy, Task]:
        resized = _with_capacity(snapshot, capacity)
        return resized, *prepared(resized.setup, settings, row)

    if may_have_spare_arms(old.policy):
        # A model may fail at the larger size alone, as when it reads a table of a fixed length.
        with contextlib.suppress(Exception):
            roomy, policy, task = sized(max(places, _FEWEST_PLACES))
            if ignores_spare_arms(policy, old.policy, task):
                return _carried(roomy, settings, policy, task)
    exact, policy, task = sized(0)
    return _carried(exact, settings, policy, task)
