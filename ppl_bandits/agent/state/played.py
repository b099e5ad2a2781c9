"""Turns decisions and past rows into the rows that the evidence takes."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from ppl_bandits.agent.state.packed_rows import Layout, split_rows
from ppl_bandits.agent.state.records import Logging, Record, are_single, places_of
from ppl_bandits.evidence.outcomes import Parts
from ppl_bandits.evidence.plays import SHARED, Plays, Tallies, as_objects
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.types import Floats, HostArray, Integers

_MINUTE = 60
_BATCH = 32  # bits of a group below the number of its call of `learn`


def tallies_of(records: Sequence[Record], count: int) -> Tallies:
    """Return the tally of each of the decisions' rows, of which there are `count`."""
    if count == len(records) and are_single(records):
        return as_objects([record.tally for record in records])
    each = []
    for record in records:
        length = len(record.tally) // max(record.size, 1)
        each += [record.tally[length * n : length * (n + 1)] for n in record.counted()]
    return as_objects(each)


def of_decisions(
    records: Sequence[Record], rows: bytes, steps: HostArray, reward: Floats, layout: Layout
) -> Plays:
    """Return the plays of decisions, given their joined `rows` and each row's step and reward."""
    count = len(reward)
    owner, position = places_of(records)
    in_slate = np.zeros(count, bool)
    if not are_single(records):
        in_slate = np.array([record.size > 1 for record in records])[owner]
    tally = tallies_of(records, count)
    group = position
    inverse = np.ones(count)
    if not (tallied := tally.astype(bool)).all():  # an earlier release made some of them
        pools: dict[bytes | None, int] = {}
        pool = [pools.setdefault(r.offered and r.offered.arms, len(pools)) for r in records]
        group = position + np.array(pool)[owner] * (position.max() + 1)
        inverse = np.where(tallied, 1.0, np.nan_to_num(1 / layout.propensities(rows), nan=1.0))
    return Plays(
        arm=layout.slots(rows).copy(),
        weight=np.ones(count),
        reward=reward,
        spread=np.zeros_like(reward),
        hidden=np.zeros(count),
        step=steps.astype(float),
        time=np.array([math.nan if r.time is None else r.time for r in records])[owner],
        in_slate=in_slate,
        tally=tally,
        group=group,
        moment=steps.astype(float),
        inverse=inverse,
    )


def of_past(
    arm: Integers,
    occasions: Occasions,
    logging: Logging,
    time: Floats | None,
    *,
    step: int,
    batch: int,
    parts: Parts,
) -> Plays:
    """Return the plays of call number `batch` of `learn`. Its rows fade from `time`."""
    count = len(arm)
    row = occasions.row
    reward = parts.flat(occasions.mean_reward)
    trials = np.ones(count) if occasions.trials is None else occasions.trials
    group = np.zeros(count, np.int64) if logging.group is None else logging.group[row]
    # Only rows that have times, and nothing else to set them apart, join those of other calls.
    if logging.time is None or logging.group is not None:
        group = group + ((batch + 1) << _BATCH)
    else:
        group = group + SHARED
    moment = np.zeros(count) if logging.time is None else logging.time[row]
    if logging.dated and occasions.trials is not None:  # a job may stamp each total as it goes
        moment = moment // _MINUTE
    tally = as_objects([b""]).repeat(count)
    inverse = np.ones(count)
    if logging.tally is not None:
        tally = as_objects(split_rows(logging.tally[row]))
    elif logging.propensity is not None:
        inverse = 1 / logging.propensity[row]
    return Plays(
        arm=np.asarray(arm, np.int64),
        weight=occasions.counts,
        reward=reward,
        spread=np.where(parts.binary, reward * (1 - reward), 0.0),
        hidden=1 - 1 / trials,
        step=np.full(count, float(step)),
        time=np.full(count, np.nan) if time is None else time[row],
        in_slate=np.full(count, logging.in_slates),
        tally=tally,
        group=group,
        moment=moment,
        inverse=inverse,
    )


def varying_inputs(rows: Rows, layout: Layout, fixed_features: bool) -> list[HostArray]:
    """Return the arrays of the policy's inputs that are not simply an arm's own."""
    position = positions_of(rows) if layout.by_position else None
    features = None if fixed_features else rows.features
    leaves: list[HostArray] = jax.tree.leaves((rows.context, position, features))
    return leaves
