"""Keeps the running scores of the model's check up to date."""

import copy
import dataclasses

from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.checking.monitor import SMALLEST_BLOCK, Source
from ppl_bandits.checking.report import gross_misfit

_LOOKS_PER_DOUBLING = 3


def watched(snapshot: Snapshot) -> Snapshot:
    """Score the rows that wait for the model's check, if there are enough; note gross misfit."""
    recent = snapshot.recent
    if recent and (len(recent) >= SMALLEST_BLOCK or recent[-1].size > 1):
        snapshot = snapshot.totalled()
    totals = snapshot.totals
    before = totals.monitor
    if snapshot.recent or before.held < SMALLEST_BLOCK:
        return snapshot
    learner = snapshot.bound.checked
    if not (learner and before.is_due(learner.model, snapshot.discount)):
        return snapshot
    if any(problem.failed for problem in snapshot.problems):  # the model is not to blame
        after = dataclasses.replace(before, waiting=(), singles=(), held=0)
        return snapshot._replace(totals=totals._replace(monitor=after))
    form = snapshot.bound.form
    state = form.part(form.places.posterior, snapshot.leaves)
    source = Source(learner.model, learner.inference, state, snapshot.discount, snapshot.now)
    after = copy.copy(before).with_scores(source)
    misfit = totals.misfit
    if _looks(before.scored) < _looks(after.scored) and not misfit:
        misfit = " ".join(gross_misfit(after, learner.model))
    return snapshot._replace(totals=totals._replace(monitor=after, misfit=misfit))


def _looks(scored: int) -> int:
    """Return how many looks for gross misfit are due by the time so many rows are scored."""
    return int(scored**_LOOKS_PER_DOUBLING).bit_length()
