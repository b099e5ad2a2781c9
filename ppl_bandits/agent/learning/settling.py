"""Corrects what decisions were charged, once their rewards show what they came to."""

from collections.abc import Sequence

import numpy as np

from ppl_bandits.agent.state.compiled import pricing
from ppl_bandits.agent.state.compiled.form import COUNTERS
from ppl_bandits.agent.state.packed_rows import as_words
from ppl_bandits.agent.state.records import Record, batch_of, places_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Settled, Snapshot
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.policies.budgets.pacing import LUMP, Noise


def with_surprises(snapshot: Snapshot, records: Sequence[Record], settings: Settings) -> Snapshot:
    """Return a snapshot that has just learnt some decisions, with their costs put right."""
    settled = snapshot.settled
    own = [r for r in records if r.charged is not None and r.step > settled.since]
    if not own or snapshot.bound.budget is None:
        return snapshot
    program = snapshot.bound
    batch = batch_of(own, program.layout, default_reward(program, settings))
    counters = COUNTERS.pack(settings.seed, snapshot.now, snapshot.updates)
    words = as_words(counters, *program.pad(batch))
    costs = np.asarray(program.run(pricing.costs_in_hindsight, snapshot.leaves, words))
    # A row that was not seen is not in the batch, and stays at what it was charged.
    owner, position = places_of(own)
    sizes = np.array([record.size for record in own])
    charged = np.frombuffer(b"".join(record.charged or b"" for record in own))
    before = charged[(sizes.cumsum() - sizes)[owner] + position]
    came_to = np.where(np.isfinite(costs[: batch.size]), costs[: batch.size], before)
    noise = Noise(settled.mean_square, settled.decisions).joined(float(came_to @ came_to), len(own))
    settled = settled._replace(
        surprises=settled.surprises + float((came_to - before).sum()),
        mean_square=noise.mean_square,
        decisions=noise.decisions,
        repaid_by=max(settled.repaid_by, snapshot.now + LUMP * len(own)),
    )
    return snapshot._replace(settled=settled)


def anew(snapshot: Snapshot, records: Sequence[Record], settings: Settings) -> Snapshot:
    """Do the same for decisions that are learnt again, which add nothing to the noise."""
    surprises = with_surprises(snapshot, records, settings).settled.surprises
    return snapshot._replace(settled=snapshot.settled._replace(surprises=surprises))


def after_switch(settled: Settled, made: int) -> Settled:
    """Leave the decisions so far as they are, since a new model may give their arms other costs."""
    return Settled(since=made, carried=settled.carried + settled.surprises)
