"""Puts a log in the order of time, as the decisions and stretches that a replay plays."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.clock import Span
from ppl_bandits.inputs import spans
from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.numerics.batching import take
from ppl_bandits.offline.randomisation import check_uniform_slates, choices_of, keep_chances
from ppl_bandits.offline.replay_loop import ReplayData, ReplaySlates
from ppl_bandits.offline.slates import decisions_of
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.rounds.slates import logged_slates
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import Floats, Integers

_MOST_SIZES = 16  # of slates, for each of which a policy is compiled


class Ordered(NamedTuple):
    """A log's rows in the order in which they are played, with each decision's together."""

    rows: Integers
    starts: Integers
    """The place in `rows` of each decision's first, and last the number of rows."""
    time: Floats | None
    """That of each decision."""

    @classmethod
    def of(cls, log: Log) -> "Ordered":
        """Sort by time, if the log has it. A slate has the time of its earliest row."""
        time = log._time
        if log._position is None:
            rows = np.arange(len(log)) if time is None else np.argsort(time, kind="stable")
            return cls(rows, np.arange(len(log) + 1), None if time is None else time[rows])
        decision = decisions_of(log)
        began = np.full(decision.max() + 1, np.inf)
        np.minimum.at(began, decision, 0.0 if time is None else time)
        rows = np.lexsort((log._position, decision, began[decision]))
        starts = np.flatnonzero(np.diff(decision[rows], prepend=-1, append=-1))
        return cls(rows, starts, None if time is None else began[decision[rows[starts[:-1]]]])


def with_whole_slates(log: Log) -> Log:
    """Return a log with one row for each slate, or raise unless they were drawn uniformly."""
    order = Ordered.of(log).rows
    batch = take(log._batch._replace(rows=log._batch.rows._replace(position=log._position)), order)
    slates, first = logged_slates(batch)
    first = order[first]
    whole = dataclasses.replace(
        log,
        _batch=slates,
        _offers=dataclasses.replace(log._offers, pool=log._offers.pool[first]),
        _time=take(log._time, first),
        _parts=take(log._parts, first),
        _propensity=None,
        _chances=None,
        _position=None,
        _slates=None,
    )
    check_uniform_slates(log, order, whole)
    return whole


def replay_data(log: Log, ordered: Ordered, update_every: Span) -> ReplayData:
    """Return what the compiled loop reads."""
    order = ordered.rows
    offers = log._offers
    inner = _first_of_each_stretch(log, ordered, update_every)
    edges = np.concatenate([[0], inner, [len(ordered.starts) - 1]])
    longest = int(np.diff(ordered.starts[edges]).max())
    slates = _slates(log, ordered)
    keep = keep_chances(log, order)[order]
    logged = 1 / choices_of(log) if log._propensity is None else log._propensity
    expected = longest * (keep * logged[order]).mean()
    ample = int(expected + 6 * np.sqrt(expected) + 5)
    batch = log._batch._replace(rows=log._batch.rows._replace(position=log._position))
    return ReplayData(
        rows=take(batch, order),
        score=scored_reward(log)[order],
        pool=offers.pool[order],
        pools=(offers.arm, offers.features, offers.eligible),
        keep=keep,
        edges=edges,
        longest=longest,
        at_once=min(longest, padded_size(ample, least=1, growth=2)),
        slates=slates,
    )


def _first_of_each_stretch(log: Log, ordered: Ordered, update_every: Span) -> Integers:
    """Return the decisions before which the policy is updated. No update splits a slate."""
    if spans.is_plain(update_every):
        stretch = ordered.starts[:-1] // check_integer("update_every", update_every)
        return np.flatnonzero(np.diff(stretch, prepend=-1))
    if log._time is None or ordered.time is None:
        raise ValueError(
            f"To update every {update_every!r}, the log needs times. Pass time= to read_log."
        )
    length = spans.span("update_every", update_every)
    plain = not (log._dated or log._in_spans)
    if plain:
        spans.check_are_seconds(log._time.tolist(), f"update_every={update_every!r}")
    inner = np.unique((ordered.time - ordered.time[0]) // length, return_index=True)[1]
    if len(inner) == 1 and plain:
        raise ValueError(
            f"The log's times are plain numbers, which count as seconds, and span less than "
            f"{update_every!r}. If they count days or hours, save them as dates."
        )
    return inner


def _slates(log: Log, ordered: Ordered) -> ReplaySlates | None:
    if log._slates is None:
        return None
    size = np.maximum.reduceat(log._slates.size[ordered.rows], ordered.starts[:-1])
    offered = log._offers.sizes[ordered.rows[ordered.starts[:-1]]]
    if (bad := size > offered).any():
        raise ValueError(
            f"Row {ordered.rows[ordered.starts[bad.argmax()]]} is in a slate of "
            f"{size[bad.argmax()]} positions, which its {offered[bad.argmax()]} eligible arms "
            "cannot fill. List all the arms in read_log's arms=, or read it without position=."
        )
    sizes, kind = np.unique(size, return_inverse=True)
    if len(sizes) > _MOST_SIZES:
        raise ValueError(
            f"The log's slates have {len(sizes)} sizes, and a replay takes at most {_MOST_SIZES}. "
            "If they had one size and rows are left out, give the table a column slate_size."
        )
    return ReplaySlates(ordered.starts, kind, tuple(sizes.tolist()), round(size.mean()))
