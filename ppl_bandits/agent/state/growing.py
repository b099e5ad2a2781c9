"""Fits a snapshot to its first inputs, and carries it over when they widen or an arm is added."""

import contextlib
from typing import cast

import numpy as np

from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.preparing import prepared, started
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.columns import Categories, Settled, check_declared, conform
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.model_free import UCB, Tally
from ppl_bandits.policies.spare_arms import ignores_spare_arms, may_have_spare_arms
from ppl_bandits.rounds import Rows, occurred
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, Numbers

_FEWEST_PLACES = 16


def with_columns(snapshot: Snapshot, **inputs: object) -> Snapshot:
    """Keep the order of the first tables' columns for the log, since JAX sorts them."""
    if snapshot.program is not None:
        return snapshot
    tables = {n: x for n, x in inputs.items() if isinstance(x, dict | pd.DataFrame)}
    columns = {n: [plain_name(c, "A column") for c in x] for n, x in tables.items()}
    return snapshot.with_setup(columns={**snapshot.setup.columns, **columns})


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
        if not snapshot.setup.indicators:  # format 2 may hold spare levels, which nobody can drop
            check_declared(categories, context=context, features=features)
        snapshot = snapshot.with_setup(categories=categories)
    first_candidate = (slice(1),) + (0,) * (lead - 1)
    first = Rows(arm.ravel()[:1], take(context, slice(1)), take(features, first_candidate))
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
    return new.with_problems(occurred(problems)).refitted(settings.seed)


def with_arm(snapshot: Snapshot, settings: Settings, name: object, features: object) -> Snapshot:
    """Return the snapshot with one more arm."""
    old = snapshot.setup.arms
    categories = Settled(snapshot.setup.categories)
    arms = old.added(name, features, categories)
    totals = snapshot.totals._replace(counts=np.append(snapshot.totals.counts, 0))
    snapshot = snapshot._replace(totals=totals).with_setup(arms=arms, categories=categories)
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
        state = program.policy._with_newborn(cast(Tally, snapshot.state), slot)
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
        resized = snapshot.with_capacity(capacity)
        return resized, *prepared(resized.setup, settings, row)

    if may_have_spare_arms(old.policy):
        # A model may fail at the larger size alone, as when it reads a table of a fixed length.
        with contextlib.suppress(Exception):
            roomy, policy, task = sized(max(places, _FEWEST_PLACES))
            if ignores_spare_arms(policy, old.policy, task):
                return _carried(roomy, settings, policy, task)
    exact, policy, task = sized(0)
    return _carried(exact, settings, policy, task)
