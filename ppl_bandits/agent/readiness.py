"""Compiles, before any traffic, what an agent's choices and rewards will need."""

import jax
import numpy as np

from ppl_bandits.agent.learning import revising
from ppl_bandits.agent.serving import steady
from ppl_bandits.agent.serving.candidates import check_room
from ppl_bandits.agent.serving.requests import Request, read_request
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.worker import Worker
from ppl_bandits.policies.learner import takes_slates
from ppl_bandits.rounds import Rows

_MOST_ROWS = 2048


def prepare(worker: Worker, context: object, size: int | None) -> bool:
    """Rehearse decisions and rewards, and tell whether the agent knew enough of them for that."""
    store = worker.store
    chooser = worker.chooser
    chooser.is_steady = True
    if context is not None or (size is not None and store.snapshot.program is None):
        request = read_request(store, context, None, None, pick=size or 1)
        check_room(request.candidates, size or 1)
        revising.revise(worker.updater, request.published, request.snapshot)
        if request.levels:
            store.add_levels(request.levels)
    elif store.snapshot.program is not None:
        request = _like_the_first(store.snapshot)
    elif takes_slates(store.snapshot.setup.policy):
        return False
    else:
        try:  # This settles nothing, since a first request may still bring a context.
            request = read_request(store, None, None, None)
        except ValueError:
            return False
    picks = {request.snapshot.setup.slate_size or 1, *chooser.rehearsed}
    for pick in picks if size is None else picks | {size}:
        chooser.rehearse(request, pick)
    _rehearse_rewards(request.snapshot, max(chooser.rehearsed))
    return True


def _like_the_first(snapshot: Snapshot) -> Request:
    """Return a request for all the arms, with the inputs that fixed the form of all others."""
    known = snapshot.bound.example.rows
    arm, eligible, features = snapshot.setup.arms.everything
    if features is None:
        features = jax.tree.map(
            lambda x: np.broadcast_to(x, arm.shape + x.shape[1:]), known.features
        )
    return Request.of(snapshot, snapshot, Rows(arm, known.context, features), eligible, 1)


def _rehearse_rewards(snapshot: Snapshot, pick: int) -> None:
    """Check and learn batches of rows that weigh nothing, and drop the results."""
    program = snapshot.bound
    together = program.layout.slate_size or 1
    most = min(steady.LARGEST * pick // together, _MOST_ROWS)
    for count in (1, *range(steady.TOGETHER, most + 1, steady.TOGETHER)):
        batch = program.padding.padded(count, together)
        program.input_errors(batch)
        # A larger update takes long to compile, and in the background it holds up no call.
        if count <= min(snapshot.room, steady.LARGEST):
            snapshot.updated(batch, seed=0, now=0)
