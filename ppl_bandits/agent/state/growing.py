"""Fits a snapshot to its first inputs, and carries its state over to a larger task."""

from collections.abc import Collection, Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ppl_bandits.agent.state.preparing import started
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inference.carrying import retyped
from ppl_bandits.inputs.columns import check_declared
from ppl_bandits.inputs.levels import Categories, Draft, Levels
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.modeling.guards.missing import (
    blaming_gaps,
    blank_columns,
    check_missing,
    check_offers,
    filling_slates,
)
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, takes_slates
from ppl_bandits.rounds import Problems, Rows, occurred
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, Numbers


def with_columns(snapshot: Snapshot, **inputs: object) -> Snapshot:
    """Keep the order of the first tables' columns for the log, since JAX sorts them."""
    if snapshot.program is not None:
        return snapshot
    tables = {n: x for n, x in inputs.items() if isinstance(x, dict | pd.DataFrame)}
    columns = {n: [plain_name(c, "A column") for c in x] for n, x in tables.items()}
    return snapshot.with_setup(columns={**snapshot.setup.columns, **columns})


def with_slates_of(snapshot: Snapshot, size: int) -> Snapshot:
    """Settle the size of a slate model's slates, or raise if another has been settled."""
    known = snapshot.setup.slate_size
    if known not in (None, size):
        raise ValueError(
            f"The agent learns from whole slates of {known} arms, as its first one had, so it "
            f"cannot take one of {size}. Keep to slates of {known}, or start another agent."
        )
    if snapshot.program is None and takes_slates(snapshot.setup.policy):
        return snapshot.with_setup(slate_size=size)
    return snapshot


def for_setup(categories: Categories) -> Categories:
    """Return the columns with their closed levels. One that has two names keeps one list."""
    blank = {id(x): Levels(open=True) for x in categories.values() if x.open}
    return {column: blank.get(id(x), x) for column, x in categories.items()}


def first_row(rows: Rows, lead: int) -> Rows:
    """Return the first row of inputs whose features have `lead` axes before a row's own."""
    first_candidate = (slice(1),) + (0,) * (lead - 1)
    context = take(rows.context, slice(1))
    return Rows(rows.arm.ravel()[:1], context, take(rows.features, first_candidate))


def as_level(rows: Rows, columns: Collection[Hashable], code: int = 0) -> Rows:
    """Give a code to the missing cells that fill some columns."""

    def coded(path: tuple[Any, ...], x: Numbers) -> Numbers:
        key = path[1].key if len(path) > 1 else path[0].name
        return np.full(x.shape, code) if key in columns and np.isnan(x).all() else x

    found: Rows = jax.tree.map_with_path(coded, rows)
    return found


def begun(
    snapshot: Snapshot, settings: Settings, rows: Rows, categories: Draft, lead: int
) -> tuple[Snapshot, Rows]:
    """Return a snapshot that has met its first inputs, and those inputs."""
    if not snapshot.setup.indicators:  # format 2 may hold spare levels, which nobody can drop
        check_declared(categories, context=rows.context, features=rows.features)
    sizes = {column: categories.size(column) for column, x in categories.items() if x.open}
    # Past rows or a table of arms may well hold all the levels, which a first request does not.
    spare = lead > 1 and (rows.context is not None or snapshot.setup.arms.features is None)
    to_learn = len(rows.arm) if lead == 1 else 0
    first = first_row(rows, lead)
    told = snapshot.with_setup(categories=for_setup(categories))
    try:
        with blaming_gaps(rows):
            return started(told, settings, first, sizes, spare=spare, room=to_learn), rows
    except ContractError as error:
        # A missing cell does not show that its column holds text, but the model may.
        asked = _key_not_found(error)
        if asked not in blank_columns(rows):
            raise
    categories[asked] = Levels(open=True)
    (code,) = categories.coded(repr(asked), asked, [None])
    rows = as_level(rows, [asked], code)
    return begun(snapshot, settings, rows, categories, lead)


def _key_not_found(error: BaseException | None) -> Any:
    while error is not None and not isinstance(error, KeyError):
        error = error.__cause__
    return error.args[0] if error and error.args else None


def check_gaps(snapshot: Snapshot, rows: Rows, lead: int) -> None:
    """Raise for a missing number that the model cannot take. A policy with no model takes any."""
    program = snapshot.bound
    if not isinstance(program.policy, Learner):
        return
    model = program.policy.model
    reward = program.policy.plan(program.task).example.reward
    if lead == 1:
        rows = filling_slates(model, rows)
        check_missing(model, rows, reward, lambda row: f"in row {row}" if len(rows.arm) > 1 else "")
    else:
        check_offers(model, rows, reward)


def same_types(arrays: Columns | None, example: Columns | None) -> bool:
    """Tell whether inputs of the example's form also have its types."""
    if isinstance(arrays, dict):
        assert isinstance(example, dict)
        return all(x.dtype == example[name].dtype for name, x in arrays.items())
    if arrays is None or example is None:
        return True
    assert not isinstance(example, dict)
    return bool(arrays.dtype == example.dtype)


def carried(snapshot: Snapshot, settings: Settings, policy: Policy, task: Task) -> Snapshot:
    """Carry what has been learnt over to a task with more arms or levels, or with wider types.

    Raises `NotCarriedError` if that takes rows which the state does not have.
    """
    old = snapshot.bound
    key = random.fold_in(random.key_from_seed(settings.seed), snapshot.updates + 1)
    problems: Problems = {}
    if isinstance(policy, Learner) or task._level_counts == old.task._level_counts:
        state, problems = policy.grown(task, old.policy, snapshot.state, key)
    else:  # its `grown` knows only of arms
        state = retyped(snapshot.state, eqx.filter_eval_shape(policy.init, task, key))
    new = snapshot.totalled()._replace(problems=()).with_state(policy, task, state)
    return new.with_problems(occurred(problems)).refitted(settings.seed)
