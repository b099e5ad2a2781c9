"""Relearns all that an agent has kept, under another policy."""

import jax
import numpy as np

from ppl_bandits.agent import binding, learning, saved_snapshot
from ppl_bandits.agent.records import batch_of, by_step
from ppl_bandits.agent.snapshot import Program
from ppl_bandits.agent.worker import Worker
from ppl_bandits.policies.base import Policy


def switch(worker: Worker, policy: Policy, drop_missing: bool) -> None:
    """Publish a snapshot that has learnt, under `policy`, the rows that the present one has."""
    settings, (old, kept) = worker.settings, worker.store.contents()
    setup = old.setup._replace(policy=policy, switches=old.setup.switches + 1)
    new = saved_snapshot.first(setup, settings)
    if old.program is None:
        worker.revise(old, new)
        return
    new = binding.started(new._replace(updates=old.updates), settings, old.program.example.rows)
    program = new.bound
    if kept.forgotten or kept.learnt or kept.unlearnt or kept.learnt_past or kept.unlearnt_past:
        _check_same_rewards(old.program, program)
    records = sorted((*kept.forgotten, *kept.learnt), key=by_step)
    if not all(record.rows for record in records):  # the rest are those that got no reward
        records = []
    past = [rows for rows in kept.learnt_past if rows.data]
    total = float(old.totalled().totals.counts.sum())
    held = sum(r.size for r in records) + sum(float(p.data[1].counts.sum()) for p in past if p.data)
    if not (drop_missing or np.isclose(held, total, 1e-9, 0)):
        raise ValueError(
            f"The agent has learnt {total:,.0f} occasions, but has the rows of only {held:,.0f}. "
            "Rows are lost with keep_log=False, by pruning, and from learn() in a file of format "
            "1. To switch on those that it has, pass drop_missing=True."
        )
    default = binding.default_reward(program, settings)
    answered = [r for r in (*records, *kept.unlearnt) if r.reward is not None and not r.late]
    if answered:
        learning.check_rewards(program, answered, batch_of(answered, program.layout, None))
    for rows in (*past, *kept.unlearnt_past):
        learning.checked_past(program, rows)
    if records or past:
        batch, now = batch_of(records, program.layout, default), worker.store.counters.decisions
        new = learning.learnt(new, batch, past, settings.seed, now, in_place=True)
        new = learning.watched(new.refitted(settings.seed))
    worker.revise(old, new)
    worker.forget_warnings()


def _check_same_rewards(old: Program, new: Program) -> None:
    forms = [jax.tree.map(lambda x: x.shape[1:], p.example.reward) for p in (old, new)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"The agent's rewards have the shapes {forms[0]}, but the new policy takes {forms[1]}. "
            "Give its model the same rewards, or start a new agent that learns from the log."
        )
