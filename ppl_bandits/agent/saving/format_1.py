"""Reads a saved agent of format 1, which kept its decisions in one table."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits.agent.saving import saved_keys, saved_records
from ppl_bandits.agent.saving.archive import Saved, as_table, require
from ppl_bandits.agent.state.compiled.form import StateForm, to_leaves
from ppl_bandits.agent.state.experiment import Contents
from ppl_bandits.agent.state.packed_rows import Packing
from ppl_bandits.agent.state.records import Offered, Record
from ppl_bandits.inference.auto import Auto
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, LearnerState, ModelPolicy
from ppl_bandits.rounds import Batch, Problem, Problems, occurred
from ppl_bandits.rounds.problems import has_failed
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Key

_ROWS = "posterior.history.chunks."
_WAITING, _HELD, _READY, _LEARNT = range(4)
"""The status of a row in format 1."""


def from_format_1(saved: Saved) -> Saved:
    """Return the content as format 2 would hold it."""
    counters = saved["counters"]
    rows = saved["ledger"]["rows"]
    counts = saved["arms"]["counts"].copy()
    np.subtract.at(counts, rows["arm"][rows["status"] == _READY], 1)
    problems = saved["policy"]["problems"] if saved["policy"] else []
    progress = {
        "updates": counters["updates"],
        "now": 0,
        "problems": problems,
        "held": 0.0,
        "amended": 0,
        "lost": 0,
        "recent": [""] * 4,
        **dict.fromkeys(["due", "time", "provisional", "room"]),
    }
    return saved | {
        "settings": saved["settings"]
        | {"sticky": False, "learning": "inline"}
        | dict.fromkeys(["holdout", "delay", "half_life"]),
        "counters": counters | {"leap": None, "amended": 0},
        "arms": saved["arms"] | {"capacity": 0},
        # Its model got text as codes alone, and its weights mean nothing under another coding.
        "ordinal_text": True,
        "ordered": [],
        "columns": {},
        "doubts": [],
        "totals": {"counts": counts, "check": None, "lasting": [], "misfit": ""},
        "progress": progress,
        **saved_records.contents_out(_contents(saved["ledger"])),
    }


def _offers(ledger: Saved) -> list[Offered]:
    features = as_table(ledger["offer_features"])
    words = Packing(take(features, slice(1))).pack(features)
    return [
        Offered(ledger["offer_arms"][a:b].tobytes(), b"" if words is None else words[a:b].tobytes())
        for a, b in itertools.pairwise([0, *ledger["offer_sizes"].cumsum()])
    ]


def _contents(ledger: Saved) -> Contents:
    """Read format 1's table, which has a row for each arm played, and its remembered rewards."""
    rows = ledger["rows"]
    ids = ledger["ids"]
    contents = Contents.empty()
    require(len(rows) == len(ids), "its decisions and their ids differ in number")
    fields = [rows[name] for name in ("arm", "propensity", *rows.dtype.names[9:])]
    packing = Packing(take(fields, slice(1)))
    offers = _offers(ledger)
    words = packing.pack(fields)
    firsts = np.flatnonzero(rows["position"] == 0)
    settled = {id: reward and np.array(reward, float).tobytes() for id, reward in ledger["settled"]}
    last = {ids[first]: first for first in firsts}
    learnt = {}
    heads = rows[firsts][["step", "size", "time", "offer", "status"]].tolist()
    for first, (step, size, time, offer, status) in zip(firsts.tolist(), heads, strict=True):
        id = ids[first]
        span = slice(first, first + size)
        counted = None if status == _WAITING else rows["reward"][span].tobytes()
        known = last[id] == first and (status < _LEARNT or id in settled)
        reward = settled.get(id, counted) if known and status >= _READY else counted
        record = Record(
            id=id,
            step=step,
            time=None if math.isnan(time) else time,
            size=size,
            rows=words[span].tobytes(),
            kinds=packing.kinds,
            offered=offers[offer] if offers else None,
            closed=status >= _READY,
            reward=reward,
            late=reward is not None and reward != counted,
        )
        if known and status == _LEARNT:
            learnt[id] = record
        else:
            (contents.unlearnt if known else contents.forgotten).append(record)
    unlearnt = {record.id for record in contents.unlearnt}
    width = rows["reward"].shape[-1]
    for id, reward in settled.items():  # without a log, these are all that was kept of some
        size = len(reward or b"") // 8 // width
        if id not in unlearnt:
            contents.learnt.append(
                learnt.get(id)
                or Record(id, 0, None, size, b"", packing.kinds, None, closed=True, reward=reward)
            )
    return contents


def is_automatic(policy: Policy) -> bool:
    """Tell whether a policy leaves its inference to `Auto`."""
    return isinstance(policy, ModelPolicy) and isinstance(policy.inference, Auto)


def can_relearn(policy: Policy, saved: Saved) -> bool:
    """Tell whether `policy` uses `Auto`, and a saved state is one that `Auto` gave in format 1.

    Those were plain NUTS and Laplace, which keep every row.
    """
    is_format_1 = "places" not in saved
    keeps_rows = saved["method"] in ("NUTS", "Laplace") and f"{_ROWS}weight" in saved["state"]
    return is_automatic(policy) and is_format_1 and keeps_rows


def relearnt(
    learner: Learner, task: Task, saved: Saved, seed: int
) -> tuple[LearnerState, list[Problem]]:
    """Return a state that has learnt the saved rows at their faded weights, and its problems."""
    example = learner.plan(task).example
    leaves, structure = jax.tree.flatten(example)
    pairs = zip(saved_keys.state_keys(example), leaves, strict=True)
    rows = [saved[_ROWS + key].reshape(-1, *x.shape[1:]).astype(x.dtype) for key, x in pairs]
    key = random.key_from_seed(seed)
    state, problems = _learnt(learner, task, jax.tree.unflatten(structure, rows), key)
    leaves = [
        x if name.startswith(("posterior.", "failed")) else jnp.asarray(saved[name], x.dtype)
        for name, x in zip(saved_keys.state_keys(state), to_leaves(state), strict=True)
    ]
    state = StateForm.of(task.examples, state).state(leaves)
    return state, occurred(problems)


@compiled
def _learnt(learner: Learner, task: Task, rows: Batch, key: Key) -> tuple[LearnerState, Problems]:
    state = learner.init(task, key)
    fade = jnp.ones(()) if learner.forgets else None
    posterior, problems = learner.inference.update(learner.model, state.posterior, rows, fade, key)
    return state._replace(posterior=posterior, failed=has_failed(problems)), problems
