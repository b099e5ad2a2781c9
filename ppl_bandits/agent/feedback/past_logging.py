"""Reads when past rows were played, and with what chances."""

import numpy as np

from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.records import Logging
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.plays import ENTRY
from ppl_bandits.inputs.containers import is_list_like, listed, unwrapped
from ppl_bandits.logs.log import Log
from ppl_bandits.types import Floats, HostArray


def of_log(log: Log, arms: ArmTable) -> Logging:
    """Return what a log knows of how its rows came to be played."""
    offers = log._offers
    position = np.zeros(len(log), np.int64) if log._position is None else log._position
    # Pools may differ in their features alone.
    members = np.sort(np.where(offers.eligible, offers.arm, -1), -1)
    pool = np.unique(members, axis=0, return_inverse=True)[1].ravel()[offers.pool]
    group = position + pool * (position.max() + 1)
    return Logging(
        time=log._time,
        dated=log._dated,
        group=group if group.any() else None,
        propensity=log._propensity,
        tally=_tallies(log, arms),
        in_slates=bool(position.any()),
    )


def _tallies(log: Log, arms: ArmTable) -> HostArray | None:
    offers = log._offers
    chances = log._chances
    if chances is None and log._propensity is not None and offers.arm.shape[1] == 2:
        own = offers.arm[offers.pool] == np.asarray(log._batch.rows.arm)[:, None]
        chances = np.where(own, log._propensity[:, None], 1 - log._propensity[:, None])
    if chances is None:
        return None
    slots = np.array(arms.latest_slot_of.find_written(log.arms))[offers.arm]
    entries = np.empty(chances.shape, ENTRY)
    entries["arm"] = slots.clip(0)[offers.pool]
    entries["chance"] = chances * (offers.eligible & (slots >= 0))[offers.pool]
    return entries.view(np.uint64)


def check_unit(log: Log, store: DecisionStore) -> None:
    """Raise unless any half-life can be measured on a log's times."""
    if log._time is not None and store.settings.half_life is not None:
        plain = not (log._dated or log._in_spans)
        store.reader.check_unit(log._time.tolist(), store.settings, plain=plain)


def with_times(logging: Logging, store: DecisionStore, time: object, count: int) -> Logging:
    """Give `count` rows one time, or one each, in place of any that they have."""
    time = unwrapped("time", time)
    if time is None:
        return logging
    settings = store.settings
    clock = store.clock
    snapshot = store.snapshot
    if clock.dated is None and (evidence := snapshot.totals.evidence) is not None:
        clock = clock._replace(dated=evidence.dated)
        if settings.units and evidence.dated is False:
            clock = clock._replace(now=snapshot.latest_learnt())
    if not is_list_like(time):
        moment = clock.read(time, settings)
        return logging._replace(time=np.full(count, moment.time), dated=moment.dated)
    each = listed("time", time, None)
    if len(each) != count:
        raise ValueError(f"Give one time, or one for each row, but got {len(each)} for {count}.")
    stamps = clock.read_each(each, settings)
    return logging._replace(time=np.array(stamps.times, float), dated=stamps.dated)


def on_clock(logging: Logging, store: DecisionStore, count: int) -> Floats | None:
    """Return the rows' times on the agent's clock. Under a half-life, none means the present."""
    fades = store.settings.half_life is not None
    if logging.time is None:
        known = [x for x in (store.now, store.snapshot.time) if x is not None]
        return np.full(count, max(known)) if fades and known else None
    if store.reader.dated in (None, logging.dated):
        return logging.time
    if fades:
        raise ValueError(
            "Of the log's times and the agent's, one are dates and the other numbers, so the "
            "half-life cannot age the rows. Keep to one clock, or read the log without time=."
        )
    return None
