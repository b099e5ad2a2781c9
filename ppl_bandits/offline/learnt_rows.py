"""Refuses to judge an agent on rows that it has learnt, since it would favour their luck."""

from collections.abc import Iterator

import jax
import numpy as np

from ppl_bandits.agent.learning.past_rows import widened
from ppl_bandits.agent.state.packed_rows import as_words
from ppl_bandits.agent.state.records import PastRows, Record, batch_of, by_step, times_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.checking.seen import joined
from ppl_bandits.inputs.names import Places
from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.offline.repeats import Sample, hashed, have_rows_in_common, is_part_of
from ppl_bandits.policies.model_free import Uniform
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.types import Columns, Floats

_FLATTERS = "so it would favour the arms that were lucky in them, and look better than it is."
_OWN = (
    f"The agent has learnt rows of this log from its own decisions, {_FLATTERS} For what it has "
    "earned, take the log's mean reward. To judge it as a fixed policy, keep a copy.deepcopy of "
    "it, or a saved file, and evaluate that on the rows that come later."
)
_PAST = (
    f"The agent has learnt rows of this log through learn(), {_FLATTERS} Split the table at random "
    "or by time, let a new agent learn one part, and evaluate it on the other."
)


def check_not_learnt(store: DecisionStore, log: Log, context: Columns | None) -> None:
    """Raise if the agent is seen to have learnt some of a log's rows.

    `context` is the log's, as the agent takes it.
    """
    if store.snapshot.program is None or type(store.snapshot.setup.policy) is Uniform:
        return
    snapshot, contents = store.contents()
    rows = Rows(log._batch.rows.arm, context)
    (logged,) = _samples(rows, scored_reward(log), np.ones(len(log)))
    learnt = (r for r in (*contents.forgotten, *contents.learnt) if r.rows and r.counted())
    records = sorted(learnt, key=by_step)
    if records and _among_decisions(store, snapshot, records, log, rows, logged):
        raise ValueError(_OWN)
    past = [batch for batch in contents.learnt_past if batch.data]
    if past and _among_past(snapshot, past, log, rows, logged):
        raise ValueError(_PAST)


def _among_decisions(
    store: DecisionStore,
    snapshot: Snapshot,
    records: list[Record],
    log: Log,
    like: Rows,
    logged: Sample,
) -> bool:
    layout = snapshot.bound.layout
    packed = batch_of(records, layout, default_reward(snapshot.bound, store.settings))
    batch, _ = layout.unpacked(as_words(*packed))
    propensity = layout.propensities(packed.rows)
    assert log._propensity is not None
    details = [(propensity, log._propensity), *_by_position(batch.rows, log)]
    if log._time is not None:
        details.append((_time_of_day(times_of(records)), _time_of_day(log._time)))
    rows = _as_in_log(snapshot, batch.rows, log, like)
    for learnt in _samples(rows, batch.reward, np.ones(len(propensity))):
        if is_part_of(learnt, logged, propensity, log._propensity):
            return True
        if have_rows_in_common(learnt, logged, details):
            return True
    return False


def _among_past(
    snapshot: Snapshot, past: list[PastRows], log: Log, like: Rows, logged: Sample
) -> bool:
    parts = []
    for batch in past:
        rows, occasions = widened(snapshot.bound, batch)
        trials = np.ones(len(rows.arm)) if occasions.trials is None else occasions.trials
        parts.append((_as_in_log(snapshot, rows, log, like), occasions.reward, trials))
    rows, reward, trials = joined(parts)
    details = _by_position(rows, log)
    return any(have_rows_in_common(x, logged, details) for x in _samples(rows, reward, trials))


def _by_position(learnt: Rows, log: Log) -> list[tuple[Floats, Floats]]:
    """Return the positions of both sides, if both have some. Either may have been left out."""
    own = np.asarray(positions_of(learnt), float)
    if log._position is None or not own.any():
        return []
    return [(own, log._position.astype(float))]


def _as_in_log(snapshot: Snapshot, rows: Rows, log: Log, like: Rows) -> Rows:
    """Give an agent's arms their places in the log, and keep a context only if `like` has one."""
    names = snapshot.setup.arms.names
    distinct = list(dict.fromkeys(names))  # an arm that returned has two slots
    place = dict(zip(distinct, Places.of(log.arms).find_written(distinct), strict=True))
    arm = np.array([place[name] for name in names])[rows.arm]
    return Rows(arm, None if like.context is None else rows.context, position=positions_of(rows))


def _samples(rows: Rows, rewards: Columns, trials: Floats) -> Iterator[Sample]:
    """Yield the rows with each reward that a log could hold."""
    kind = hashed(rows.arm, rows.context)
    for reward in jax.tree.leaves(rewards):
        if reward.ndim == 1:
            yield Sample(np.asarray(rows.arm), kind, np.asarray(reward, float), trials)


def _time_of_day(time: Floats) -> Floats:
    """Return a part of each time that is small enough for a hash to tell its seconds apart."""
    return np.asarray(np.round(time % 86_400, 3))
