"""Checks the posteriors of a few runs at a few steps, unasked and with no reference."""

import dataclasses
from typing import Any

import equinox as eqx
from jax import Array

from ppl_bandits.fitting.drift import FEWEST_WALKERS
from ppl_bandits.fitting.posterior import Fitted
from ppl_bandits.inference.langevin.engine import WarmLangevin
from ppl_bandits.inference.lazy.base import Refitting
from ppl_bandits.inference.nuts.engine import WarmNUTS
from ppl_bandits.numerics import random
from ppl_bandits.numerics.sharing import unknown_code
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Belief, Learner

SPOT_RUNS = 2
FIRST_STEP, _RATIO, _MOST = 50, 4, 3
_MAX_RECORDED = 2**17
_CHECK_THEMSELVES = (Refitting, WarmNUTS, WarmLangevin)  # at each refit, from exact moves


def spot_steps(last: int) -> list[int]:
    """Return a geometric schedule that ends at `last`."""
    steps = (last // _RATIO**power for power in reversed(range(_MOST)))
    return [step for step in steps if step >= FIRST_STEP]


def recording(policy: Policy, task: Task) -> Policy:
    """Have a policy keep its rows if it runs a user's own method, so that it can be checked."""
    if not isinstance(policy, Learner) or not list(unknown_code(policy.inference)):
        return policy
    return dataclasses.replace(policy, records=policy.records or task.capacity <= _MAX_RECORDED)


def needs_spot_checks(policy: Policy, task: Task) -> bool:
    """Tell whether a policy has rows to be checked on, and no equal check of its own."""
    if not isinstance(policy, Learner):
        return False
    state = eqx.filter_eval_shape(policy.init, task, random.key_from_seed(0))
    methods = [method for _, method, _ in policy.inference._pieces(policy.model, state.posterior)]
    has_rows = eqx.filter_eval_shape(_rows, policy, state) is not None
    return has_rows and not all(isinstance(x, _CHECK_THEMSELVES) or x._exact for x in methods)


def _rows(learner: Learner, belief: Belief) -> Any:
    return belief.history.rows() if belief.history else learner.inference._rows(belief.posterior)


def spot_check(learner: Learner, belief: Belief, key: Array) -> list[str]:
    """Return what the costly checks find in one posterior, unless its update failed anyway."""
    if belief.failed:
        return []
    arguments = learner.model, learner.inference, belief.posterior, _rows(learner, belief)
    return Fitted(*arguments, [], key, sequential=True, walkers=FEWEST_WALKERS).health.problems
