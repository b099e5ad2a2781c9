"""Runs a policy on requests: to draw the rows that they play, or to find their chances."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.serving import prices
from ppl_bandits.agent.serving.candidates import check_room
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.compiled import choosing
from ppl_bandits.agent.state.compiled.choosing import ActionSpace, Sizes
from ppl_bandits.agent.state.compiled.form import COUNTERS, Inputs
from ppl_bandits.agent.state.experiment import Books
from ppl_bandits.agent.state.packed_rows import WORD, split_rows
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.rounds import Problem
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.types import Floats, Integers

_SPARE = 2**15  # decisions that a batch may make for nothing, beyond seven times its own


class Spent(NamedTuple):
    """What decisions mean for a budget."""

    charged: list[bytes] | None
    """The expected costs of each one's rows, unless those are all that it will ever cost."""
    entry: Books
    exceeded: bool


class Drawn(NamedTuple):
    """For each request, the words of its rows, its tallies and whether the holdout made it."""

    rows: list[bytes]
    tallies: list[bytes] | None
    held_out: list[bool]
    problems: list[Problem]
    pick: int
    """How many arms each decision plays."""
    spent: Spent | None = None

    def first(self, count: int) -> "Drawn":
        """Return the first so many decisions."""
        return self._replace(
            rows=self.rows[:count],
            tallies=self.tallies and self.tallies[:count],
            held_out=self.held_out[:count],
        )


def in_order(parts: list[tuple[Integers, Drawn]]) -> Drawn:
    """Put the decisions of all parts back in the order of the requests."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.concatenate([places for places, _ in parts]).argsort().tolist()
    rows = [row for _, drawn in parts for row in drawn.rows]
    tallies = [tally for _, drawn in parts for tally in drawn.tallies or ()]
    held_out = [held for _, drawn in parts for held in drawn.held_out]
    return Drawn(
        rows=[rows[place] for place in order],
        tallies=[tallies[place] for place in order] if tallies else None,
        held_out=[held_out[place] for place in order],
        problems=list(dict.fromkeys(x for _, drawn in parts for x in drawn.problems)),
        pick=parts[0][1].pick,
    )


def draw_rows(
    updater: Updater,
    snapshot: Snapshot,
    request: Request,
    pick: int,
    space: ActionSpace,
    ahead: int = 0,
) -> Drawn:
    """Decide each request, after so many decisions `ahead` of it that are not in the store yet."""
    settings = updater.settings
    program = snapshot.bound
    draws = 0 if space is not None and isinstance(space, ConvexSet) else settings.draws
    made = updater.store.counters.decisions + ahead
    counters = COUNTERS.pack(settings.seed, made, snapshot.updates)
    count = request.size
    copies = 1
    place: Integers | slice = slice(count)
    if count > 1:
        if draws:
            groups, most, places = _grouped(request)
            if most > 1 and not _reads_step(snapshot, groups, counters):
                request = groups
                copies = most
                place = places
                draws = max(draws, most)
        request = request.padded(16 if copies == 1 else 2)
    if request.usual and space is None:
        inputs = request.usual.inputs
    else:
        inputs = Inputs.of(request.on_device, space, request.reserved(settings))
    sizes = Sizes(request.size, pick, draws, copies)
    words = request.words(counters)
    leaves = snapshot.serving.leaves
    decided, flags = program.run(choosing.decide, leaves, words, inputs, fixed=(sizes,))
    if settings.learning == "background":
        updater.publisher.expect(
            (sizes, request.candidates.arm.shape),
            program.task,
            lambda x: x.bound.run(choosing.decide, x.serving.leaves, words, inputs, fixed=(sizes,)),
        )
    found = np.asarray(decided)[place]
    width = pick * program.layout.row.width
    tallies = None
    if count == 1:  # NumPy would take longer over one row than the decision did
        whole = found.tobytes()
        rows = [whole[: WORD * width]]
        if draws:
            tallies = [whole[WORD * width : -2 * WORD]]
        held = [whole[-2 * WORD] != 0]
        doubtful = any(whole[-WORD:])
    else:
        rows = split_rows(found[:, :width])
        if draws:
            each = split_rows(found[:, width:-2])
            shared: dict[bytes, bytes] = {}  # so that equal requests keep one tally in memory
            tallies = list(map(shared.setdefault, each, each))
        held = found[:, -2].astype(bool).tolist()
        doubtful = bool(found[:, -1].any())
    if request.leader is not None:  # a pause reserves slates as a holdout does, but is none
        held = [False] * count
    return Drawn(rows, tallies, held, flags.problems(found[:, -1]) if doubtful else [], pick)


def chances(
    store: DecisionStore,
    request: Request,
    draws: int,
    common: bool = False,
    pick: int | None = None,
) -> Floats:
    """Return each candidate's chance `[requests, candidates]` of being chosen now.

    Given a `pick`, they are `[requests, pick, candidates]`: those in each position of a slate.
    """
    snapshot = request.snapshot
    size = pick or snapshot.setup.slate_size or 1
    check_room(request.candidates, size)
    if snapshot.bound.budget is not None:
        snapshot = prices.as_next(store, request, size)
    padded = request.padded()
    counters = COUNTERS.pack(store.settings.seed, store.counters.decisions, snapshot.updates)
    found, bits, flags = snapshot.bound.run(
        choosing.chances,
        snapshot.serving.leaves,
        padded.words(counters),
        Inputs.of(padded.on_device, request.reserved(store.settings)),
        fixed=(draws, padded.size, size, common),
    )
    flags.problems(np.asarray(bits))  # which raises any error
    by_position = np.asarray(found)[: request.size]
    return by_position if pick else np.asarray(by_position.sum(1))


def _grouped(request: Request) -> tuple[Request, int, Integers]:
    """Group equal requests. A group that is far larger than the others is cut up.

    Returns a request for each group, the most in a group, and each request's place in the result.
    """
    kind = request.kinds()
    order = kind.argsort(kind="stable")
    counts = np.bincount(kind)
    copies = 1
    while copies < counts.max() and 4 * copies * len(counts) <= 8 * request.size + _SPARE:
        copies *= 4  # so that few sizes compile
    rank = np.arange(request.size) - (counts.cumsum() - counts).repeat(counts)
    first = rank % copies == 0
    place = np.empty(request.size, int)
    place[order] = (first.cumsum() - 1) * copies + rank % copies
    return request.taken(order[first]), copies, place


def _reads_step(snapshot: Snapshot, request: Request, counters: bytes) -> bool:
    inputs = Inputs.of(request.on_device)
    return snapshot.bound.run(choosing.reads_step, snapshot.leaves, request.words(counters), inputs)
