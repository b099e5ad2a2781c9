"""An agent's log made plainly, from all its records at once, to check the one made in pages."""

import dataclasses
import operator

import numpy as np

from ppl_bandits.agent.state.compiled.choosing import MOST_LISTED
from ppl_bandits.agent.state.packed_rows import Layout, as_words
from ppl_bandits.agent.state.played import tallies_of
from ppl_bandits.agent.state.records import (
    Offered,
    Record,
    are_single,
    batch_of,
    by_step,
    owners,
    times_of,
)
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.plays import ENTRY, Chances, distinct_pairs, distinct_tallies
from ppl_bandits.logs.log import Log, Offers, unit_rows
from ppl_bandits.logs.slates import Slates
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Columns, Floats, Integers

_ROUNDING = 1e-4  # of a sum of chances in single precision


def assert_same(log: Log, expected: Log) -> None:
    """Compare every field of two logs, down to types, the order of columns and the last bit."""
    for field in dataclasses.fields(Log):
        _assert_equal(getattr(log, field.name), getattr(expected, field.name), field.name)


def _assert_equal(found, expected, name):
    assert type(found) is type(expected), name
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, err_msg=name, strict=True)
        if expected.dtype == object:
            _assert_equal(found.tolist(), expected.tolist(), name)
    elif isinstance(expected, Offers):
        _assert_equal(vars(found), vars(expected), name)
    elif isinstance(expected, dict):
        _assert_equal(list(found.items()), list(expected.items()), name)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), name
        for own, other in zip(found, expected, strict=True):
            _assert_equal(own, other, name)
    else:
        assert found == expected, name


def log_of(store: DecisionStore, site: str | None = None) -> Log:
    """Return the closed decisions, in the order in which they were made."""
    snapshot, contents = store.contents()
    setup = snapshot.setup
    closed = (r for r in contents.decisions() if r.closed and r.rows and r.counted())
    records = sorted(closed, key=by_step)
    arms = list(dict.fromkeys(setup.arms.names))
    if not records:
        nothing = np.zeros(0, int)
        rows = unit_rows(nothing, None, None, np.zeros(0))
        return Log(
            arms, {}, rows, Offers.of(nothing, [np.arange(len(arms))]), np.zeros(0), None, False
        )
    layout = snapshot.bound.layout
    owner = owners(records)
    packed = batch_of(records, layout, default_reward(snapshot.bound, store.settings))
    batch, _ = layout.unpacked(as_words(*packed))
    inputs, reward, _ = batch
    parts = None
    if isinstance(reward, dict) and (site or "reward") in reward:
        parts = reward
        reward = reward[site or "reward"]
    number = {name: place for place, name in enumerate(arms)}
    code = np.array([number[name] for name in setup.arms.names])
    extra: dict[str, object] = {}
    if store.settings.holdout:
        extra["holdout"] = np.array([record.held_out for record in records])[owner]
    position = np.asarray(inputs.position)
    tables = {name: x for name, x in inputs._asdict().items() if isinstance(x, dict)}
    for name, table in tables.items():
        first = {column: table[column] for column in setup.columns.get(name, ()) if column in table}
        tables[name] = first | table
    inputs = Rows(
        inputs.arm, tables.get("context", inputs.context), tables.get("features", inputs.features)
    )
    propensity = layout.propensities(packed.rows)
    time = times_of(records)
    waiting = 0
    if store.settings.window is None:  # with one, time alone says which decisions are open
        waiting = sum(record.size for record in contents.unlearnt if not record.closed)
    offers = _offers(snapshot, records, owner, code)
    known = not np.isnan(propensity).any()
    slates = None
    if not are_single(records):
        size = np.array([record.size for record in records])
        varied = np.ptp(size) > 0 or any(record.is_empty for record in contents.decisions())
        solved = bool(varied and known) and _sizes_were_drawn(records, len(owner))
        whole = bool(layout.slate_size)
        slates = Slates(owner, size[owner], stated=True, whole=whole, solved=solved)
    return Log(
        arms,
        store.vocabulary.with_closed(setup),
        unit_rows(code[inputs.arm], inputs.context, inputs.features, reward),
        offers,
        propensity if known else None,
        None if np.isnan(time).any() else time,
        bool(store.clock.dated),
        None,
        extra,
        not tables.keys() <= setup.columns.keys(),
        _position=None if slates is None else position,
        _slates=slates,
        _chances=_chances(records, offers, code, layout.slots(packed.rows), propensity),
        _unanswered=waiting / (waiting + len(owner)),
        _roster=list(setup.arms.names),
        _parts=parts,
        _ids=np.array(list(map(given_id, records)), object)[owner],
    )


def _sizes_were_drawn(records: list[Record], count: int) -> bool:
    """Tell whether some draw behind a propensity left its position empty, as a solver's may."""
    for tally in set(tallies_of(records, count)) - {b""}:
        chance = np.frombuffer(tally, ENTRY)["chance"]
        # A tally has every arm's chance, or else a 1 for each of a few draws that filled the place.
        listed = chance.sum() <= 1 + _ROUNDING
        if (chance.sum() if listed else chance.mean()) < 1 - _ROUNDING:
            return True
    return False


def _chances(
    records: list[Record], offers: Offers, code: Integers, played: Integers, propensity: Floats
) -> Floats | None:
    """Return the chance of each candidate of each row, if every row's tally lists them all."""
    each = tallies_of(records, len(played))
    if offers.arm.shape[1] > MOST_LISTED or not each.astype(bool).all():
        return None
    tallies, tally = distinct_tallies(each)
    listed = Chances.of(tallies)
    own = listed.chance[listed.place(tally, played)]
    if not np.allclose(own, propensity, rtol=1e-5, atol=0):  # as where a tally is a few decisions
        return None
    listed = listed._replace(arm=code[listed.arm])
    listed = take(listed, np.lexsort((listed.arm, listed.tally)))
    (tally, pool), kind = distinct_pairs(tally, offers.pool)
    arm = offers.arm[pool]
    place = listed.place(tally[:, None], arm).clip(max=len(listed.arm) - 1)
    found = (listed.tally[place] == tally[:, None]) & (listed.arm[place] == arm)
    chances = listed.chance[place] * found * offers.eligible[pool]
    return np.asarray(chances.take(kind, axis=0))


def _offers(snapshot: Snapshot, records: list[Record], owner: Integers, code: Integers) -> Offers:
    """Return what was on offer to each row, with arms by their `code` in the log."""
    each = list(map(operator.attrgetter("offered", "kinds"), records))
    pools = {key: number for number, key in enumerate(dict.fromkeys(each))}
    pool = np.fromiter(map(pools.__getitem__, each), np.int64, len(each))
    slots = [np.frombuffer(offered.arms, np.int64) for offered, _ in pools]
    fixed = snapshot.setup.arms.features
    layout = snapshot.bound.layout
    features = None
    if fixed is not None:
        features = [take(fixed, own) for own in slots]
    elif layout.features.width:
        features = [_offered_features(offered, kinds, layout) for offered, kinds in pools]
    return Offers.of(pool[owner], [code[own] for own in slots], features)


def _offered_features(offered: Offered, kinds: str, layout: Layout) -> Columns:
    words = as_words(offered.features).reshape(-1, layout.features.width)
    features: Columns = layout.features.unpack(words, kinds[-len(layout.features.kinds) :])
    return features
