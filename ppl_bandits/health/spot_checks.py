"""Checks the posteriors of a few runs at a few steps, unasked and with no reference."""

import dataclasses
from typing import NamedTuple

import equinox as eqx

from ppl_bandits.health.checks import why_unchecked
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.base import Checks
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, LearnerState
from ppl_bandits.rounds import Batch, Problem
from ppl_bandits.tracing.sharing import unknown_code
from ppl_bandits.types import Key

FIRST_STEP = 50
_RATIO = 4
_MOST = 3
_MAX_RECORDED = 2**17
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
    pieces = policy.inference._pieces(policy.model, state.posterior)
    reasons = {
        why_unchecked(piece.model, has_rows=has_rows)
        for piece in pieces
        if piece.method._checks is Checks.MOVES
    }
    reasons.update(note for model, method, _ in pieces for note in method._unchecked(model))
    checkable = "" in reasons
    reasons.discard("")
    if checkable and last < FIRST_STEP:
        reasons.add(_TOO_SHORT)
    steps = [last // _RATIO**power for power in range(_MOST)] if checkable else []
    return Spots([x for x in steps if x >= FIRST_STEP], sorted(reasons))


def _rows(learner: Learner, state: LearnerState) -> Batch | None:
    return state.history.rows() if state.history else learner.inference._rows(state.posterior)


def spot_check(learner: Learner, state: LearnerState, step: int, key: Key) -> list[Problem]:
    """Return what the costly checks find in a run's posterior, unless its update failed anyway."""
    if state.failed:
        return []
    fitted = Fitted(
        learner.model,
        learner.inference,
        state.posterior,
        _rows(learner, state),
        found=[],
        key=random.fold_in(key, -1 - step),
        sequential=True,
        brief=True,
    )
    return fitted.health.found
