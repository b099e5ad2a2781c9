"""Checks the posteriors of a few runs at a few steps, unasked and with no reference."""

import dataclasses
from types import EllipsisType
from typing import NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ppl_bandits.fitting.fitted import Fitted
from ppl_bandits.health.checks import why_unchecked
from ppl_bandits.inference.langevin.engine import WarmLangevin
from ppl_bandits.inference.lazy.base import Refitting
from ppl_bandits.inference.nuts.engine import WarmNUTS
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, LearnerState
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.sharing import unknown_code
from ppl_bandits.types import Integers, Key, Numbers

_T = TypeVar("_T")
FIRST_STEP = 50
_RATIO = 4
_MOST = 3
_MAX_RECORDED = 2**17
_CHECK_THEMSELVES = (Refitting, WarmNUTS, WarmLangevin)  # at each refit, from exact moves
_TOO_SHORT = (
    f"The draws were not checked against the posterior, since a run has under {FIRST_STEP} steps. "
    "Use checkpoints in simulate."
)


def recording(policy: Policy, task: Task) -> Policy:
    """Have a policy keep its rows if it runs a user's own method, so that it can be checked."""
    if not isinstance(policy, Learner) or not list(unknown_code(policy.inference)):
        return policy
    return dataclasses.replace(policy, records=policy.records or task.capacity <= _MAX_RECORDED)


class Spots(NamedTuple):
    """The steps to check, latest first and each in its own run, and why anything is left out."""

    steps: list[int]
    unchecked: list[str]


def plan_spots(policy: Policy, task: Task, last: int) -> Spots:
    """Plan a geometric schedule that ends at `last`, unless the policy checks itself."""
    if not isinstance(policy, Learner) or policy.inference._exact:
        return Spots([], [])
    state = eqx.filter_eval_shape(policy.init, task, random.key_from_seed(0))
    has_rows = eqx.filter_eval_shape(_rows, policy, state) is not None
    reasons = [
        why_unchecked(model, has_rows=has_rows) or _TOO_SHORT * (last < FIRST_STEP)
        for model, method, _ in policy.inference._pieces(policy.model, state.posterior)
        if not (isinstance(method, _CHECK_THEMSELVES) or method._exact)
    ]
    steps = [last // _RATIO**power for power in range(_MOST)] if "" in reasons else []
    return Spots([x for x in steps if x >= FIRST_STEP], sorted(set(reasons) - {""}))


def on_host(runs: _T, index: int | slice | Integers | EllipsisType) -> _T:
    """Copy some of a group of runs with NumPy. JAX would compile a program for each shape."""

    def copied(x: Array) -> Numbers:
        if is_key(x):
            data = cast(Array, copied(jax.random.key_data(x)))  # JAX takes NumPy's too
            keys: Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return keys
        return np.array(np.asarray(x)[index])

    found: _T = jax.tree.map(copied, runs)
    return found


def _rows(learner: Learner, state: LearnerState) -> Batch | None:
    return state.history.rows() if state.history else learner.inference._rows(state.posterior)


def spot_check(learner: Learner, state: LearnerState, key: Key) -> list[str]:
    """Return what the costly checks find in one posterior, unless its update failed anyway."""
    if state.failed:
        return []
    arguments = learner.model, learner.inference, state.posterior, _rows(learner, state)
    return Fitted(*arguments, [], key, sequential=True, brief=True).health.problems
