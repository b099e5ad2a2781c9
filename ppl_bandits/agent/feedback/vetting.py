"""Refuses a reward that the policy cannot learn from, before it is stored."""

import numpy as np

from ppl_bandits.agent.learning.publishing import Trial
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import Record, batch_of, filled
from ppl_bandits.agent.state.valid_rewards import check_rewards, default_reward


def vet(updater: Updater, records: list[Record]) -> Trial | None:
    """Raise unless the policy can learn from the rewards of these decisions.

    An update checks its rows too. So where the same one is about to be made, it serves as the
    check and is returned, and a round takes one compiled call in place of two.
    """
    store = updater.store
    snapshot = store.snapshot
    settings = store.settings
    program = snapshot.bound
    if settings.window is not None:  # a late reward is checked as reported, with its unseen rows
        records = [record._replace(late=False) if record.late else record for record in records]
    batch = batch_of(records, program.layout, None)
    if updater.at_once and program.quick and not program.large:
        new = snapshot.updated(batch, settings.seed, store.counters.decisions, of=records)
        if new is not None:
            return Trial(snapshot, records, new)
    if settings.span is not None:
        batch = _completed(program, batch, default_reward(program, settings))
    check_rewards(program, records, batch)
    return None


def _completed(program: Program, batch: PackedBatch, default: bytes) -> PackedBatch:
    """Fill in the parts that have not come yet, which may be the default or anything possible."""
    usual = batch._replace(rewards=filled(batch.rewards, default)) if default else batch
    if usual.rewards == batch.rewards:
        return batch
    other = batch._replace(rewards=filled(batch.rewards, program.padding.rewards))
    excused = program.input_errors(usual).keys() - program.input_errors(other).keys()
    return usual.weighted(np.isin(range(batch.size), [*excused], invert=True).astype(float))
