"""Brings the content of an older saved agent up to the current format."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.agent.brain import Brain
from ppl_bandits.agent.kernels import to_leaves
from ppl_bandits.agent.saved_keys import state_keys
from ppl_bandits.inference.auto import Auto
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Belief, Learner, ModelPolicy, has_failed
from ppl_bandits.rounds import Batch, Problems

_ROWS = "posterior.history.chunks."


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the content as the current format would hold it."""
    if saved["version"] == 1:
        # Its model got text as codes alone, and its weights mean nothing under another coding.
        saved = saved | {"ordered": [], "ordinal_text": True, "doubts": []}
    return saved


def can_relearn(policy: Policy, saved: dict[str, Any]) -> bool:
    """Tell whether `policy` uses `Auto`, and a saved state is one that `Auto` gave in format 1.

    Those were plain NUTS and Laplace, which keep every row.
    """
    automatic = isinstance(policy, ModelPolicy) and isinstance(policy.inference, Auto)
    return (
        automatic and saved["method"] in ("NUTS", "Laplace") and f"{_ROWS}weight" in saved["state"]
    )


def relearnt(learner: Learner, task: Task, saved: dict[str, Any], clock: NDArray[Any]) -> Brain:
    """Return a brain that has learnt the saved rows anew, at their faded weights."""
    example = learner.plan(task).example
    leaves, structure = jax.tree.flatten(example)
    pairs = zip(state_keys(example), leaves, strict=True)
    rows = [saved[_ROWS + key].reshape(-1, *x.shape[1:]).astype(x.dtype) for key, x in pairs]
    key = random.key_from_seed(int(clock[0]))
    state, problems = _learnt(learner, task, jax.tree.unflatten(structure, rows), key)
    brain = Brain.of(learner, task, state)
    leaves = [
        x if name.startswith(("posterior.", "failed")) else jnp.asarray(saved[name], x.dtype)
        for name, x in zip(state_keys(state), to_leaves(state), strict=True)
    ]
    found = tuple(problem for problem, flag in problems.items() if flag)
    return brain._replace(leaves=leaves, problems=found).refitted(clock)


@eqx.filter_jit
def _learnt(learner: Learner, task: Task, rows: Batch, key: Array) -> tuple[Belief, Problems]:
    state, fade = learner.init(task, key), jnp.ones(()) if learner.discount < 1 else None
    posterior, problems = learner.inference.update(learner.model, state.posterior, rows, fade, key)
    return state._replace(posterior=posterior, failed=has_failed(problems)), problems
