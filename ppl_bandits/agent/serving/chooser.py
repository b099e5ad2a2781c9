"""Takes a snapshot and a request, and makes decisions or gives the chances of them."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.clock import STRAY
from ppl_bandits.agent.state.compiled import choosing as compiled
from ppl_bandits.agent.state.compiled.choosing import ActionSpace, Holdout, Sizes
from ppl_bandits.agent.state.packed_rows import WORD, Words, as_words, split_rows
from ppl_bandits.agent.state.records import Offered, Record
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import OutdatedError
from ppl_bandits.agent.worker import Worker, unused_id
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.rounds import CheckFlags, Problem
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.tracing.devices import placed
from ppl_bandits.types import Floats, HostArray, Integers, Name

_SPARE = 2**15  # decisions that a batch may make for nothing, beyond seven times its own
_new_record = functools.partial(tuple.__new__, Record)


class _Packed(NamedTuple):
    """Requests as compiled code takes them. One first row may serve them all."""

    candidates: CandidateBatch
    context: Words | None
    size: int

    def taken(self, index: Integers) -> "_Packed":
        """Return some of the requests."""
        candidates, context = jax.tree.map(lambda x: x if len(x) == 1 else x[index], self[:2])
        return _Packed(candidates, context, len(index))

    def padded(self, least: int = 16) -> "_Packed":
        """Round the number of requests up, so that few sizes compile."""
        count = self.size
        step = 1 if count == 1 else max(least, 2 ** (count.bit_length() - 2))
        if count % step == 0:
            return self
        return self.taken(np.minimum(np.arange(-(-count // step) * step), count - 1))

    def words(self, counters: bytes) -> Words:
        """Return the counters, followed by the contexts."""
        return as_words(counters, b"" if self.context is None else self.context.tobytes())


def _packed(worker: Worker, request: Request) -> tuple[_Packed, list[Offered | None]]:
    """Pack requests, and return for the log what was on offer to each, or to all."""
    snapshot = request.snapshot
    candidates = request.candidates
    layout = snapshot.bound.layout
    arms = snapshot.setup.arms
    usual = worker.usual
    context = None if request.context is None else layout.context.pack(request.context)
    if usual and usual[0] is candidates and usual[1] is layout:
        return _Packed(usual[2], context, request.size), usual[3]
    packed = candidates._replace(features=layout.features.pack(candidates.features, lead=2))
    offers: list[Offered | None] = [None]
    if worker.settings.keep_log:
        offers = list(_offers(packed if arms.features is None else packed._replace(features=None)))
    if candidates is arms.everything:
        packed = placed(packed)
        worker.usual = candidates, layout, packed, offers
    return _Packed(packed, context, request.size), offers


def _offers(candidates: CandidateBatch) -> Iterable[Offered]:
    arm, eligible, features = candidates
    for request in range(max(len(arm), 1 if features is None else len(features))):
        real = eligible[request % len(arm)]
        arms = arm[request % len(arm)][real].tobytes()
        if features is None:
            yield _without_features(arms)
        else:
            yield Offered(arms, features[request % len(features)][real].tobytes())


@functools.lru_cache(maxsize=256)
def _without_features(arms: bytes) -> Offered:
    """Let the decisions that had the same arms on offer share one object."""
    return Offered(arms, b"")


def _problems(flags: CheckFlags, bits: HostArray) -> list[Problem]:
    """Raise any error among the findings, and return the problems."""
    found = flags.decode(int(np.bitwise_or.reduce(bits)))
    for flag in found:
        if isinstance(flag, str):
            raise ValueError(flag)
    return [flag for flag in found if isinstance(flag, Problem)]


def _holdout(worker: Worker, snapshot: Snapshot) -> Holdout:
    if worker.settings.holdout is None:
        return None
    names, shares = zip(*worker.settings.holdout, strict=True)
    return np.array(snapshot.setup.arms.slot_of.find(names)), np.array(shares)


def distinct(request: Request) -> tuple[Request, Integers, Integers]:
    """Return the different requests, each request's place among them, and how often each came."""
    inputs = request.candidates, request.context
    layout = request.snapshot.bound.layout
    features = layout.features.pack(request.candidates.features, lead=2)
    kind = _kinds(
        (request.candidates[:2], features, layout.context.pack(request.context)), request.size
    )
    _, first, counts = np.unique(kind, return_index=True, return_counts=True)
    candidates, context = jax.tree.map(lambda x: x if len(x) == 1 else x[first], inputs)
    return request._replace(candidates=candidates, context=context, size=len(first)), kind, counts


def _kinds(arrays: object, count: int) -> Integers:
    """Give equal requests the same number. One first row may serve them all."""
    own = [x.reshape(len(x), -1) for x in jax.tree.leaves(arrays) if len(x) > 1]
    keys = split_rows(np.hstack([x.astype(np.uint64) for x in own])) if own else [b""] * count
    kinds: dict[bytes, int] = {}
    return np.array([kinds.setdefault(key, len(kinds)) for key in keys])


def chances(worker: Worker, request: Request, draws: int, common: bool = False) -> Floats:
    """Return each candidate's chance `[requests, candidates]` of being chosen now."""
    snapshot = request.snapshot
    (arm, eligible, features) = request.candidates
    program = snapshot.bound
    candidates = CandidateBatch(arm, eligible, program.layout.features.pack(features, lead=2))
    packed = _Packed(
        candidates, program.layout.context.pack(request.context), request.size
    ).padded()
    words = packed.words(worker.counters(snapshot))
    found, bits, flags = program.kernels.run(
        compiled.chances,
        snapshot.serving.leaves,
        words,
        packed.candidates,
        _holdout(worker, snapshot),
        fixed=(draws, packed.size, common),
    )
    _problems(flags, np.asarray(bits))
    return np.asarray(found)[: request.size]


def _sharing(packed: _Packed) -> tuple[_Packed, int, Integers]:
    """Group equal requests. A group that is far larger than the others is cut up.

    Returns a request for each group, the most in a group, and each request's place in the result.
    """
    kind = _kinds(packed[:2], packed.size)
    order = kind.argsort(kind="stable")
    counts = np.bincount(kind)
    copies = 1
    while copies < counts.max() and 4 * copies * len(counts) <= 8 * packed.size + _SPARE:
        copies *= 4  # so that few sizes compile
    rank = np.arange(packed.size) - (counts.cumsum() - counts).repeat(counts)
    first = rank % copies == 0
    place = np.empty(packed.size, int)
    place[order] = (first.cumsum() - 1) * copies + rank % copies
    return packed.taken(order[first]), copies, place


def _decided(
    worker: Worker, sizes: Sizes, inputs: tuple[object, ...], snapshot: Snapshot
) -> tuple[Array, CheckFlags]:
    leaves = snapshot.serving.leaves
    holdout = _holdout(worker, snapshot)
    return snapshot.bound.kernels.run(compiled.decide, leaves, *inputs, holdout, fixed=(sizes,))


def _rows(
    worker: Worker, snapshot: Snapshot, packed: _Packed, pick: int, space: ActionSpace
) -> tuple[list[bytes], list[Problem]]:
    """Decide each request. Return the words of its rows, and any problems."""
    draws = 0 if isinstance(space, ConvexSet) else worker.settings.draws
    program = snapshot.bound
    counters = worker.counters(snapshot)
    count = packed.size
    copies = 1
    place = None
    if draws and count > 1:
        groups, most, places = _sharing(packed)
        grouped = snapshot.leaves, groups.words(counters), groups.candidates
        if most > 1 and not program.kernels.run(compiled.reads_step, *grouped):
            packed = groups
            copies = most
            place = places
            draws = max(draws, most)
    packed = packed.padded(16 if copies == 1 else 2)
    sizes = Sizes(packed.size, pick, draws, copies)
    inputs = packed.words(counters), packed.candidates, space
    decided, flags = _decided(worker, sizes, inputs, snapshot)
    found = np.asarray(decided)
    if worker.settings.learning == "background":
        again = functools.partial(_decided, worker, sizes, inputs)
        worker.updater.expect((sizes, packed.candidates.arm.shape), snapshot, again)
    found = found[:count] if place is None else found[place]
    if count == 1:  # NumPy would take longer over one row than the decision did
        whole = found.tobytes()
        rows = [whole[:-WORD]]
        doubtful = any(whole[-WORD:])
    else:
        rows = split_rows(found[:, :-1])
        doubtful = bool(found[:, -1].any())
    return rows, _problems(flags, found[:, -1]) if doubtful else []


def _earlier(worker: Worker, ids: list[Name], pick: int) -> dict[Name, Record | None]:
    """Return any decision that each id already has, or raise unless the agent is sticky."""
    found = dict(zip(ids, worker.store.find(ids), strict=True))
    if not worker.settings.sticky and (len(found) < len(ids) or any(found.values())):
        seen: set[Name] = set()
        for id in ids:
            if id in seen or found[id]:
                raise ValueError(
                    f"The id {id!r} has been used before. Give each decision its own, or create "
                    "the agent with sticky=True to get the earlier decision again."
                )
            seen.add(id)
    for id, record in found.items():
        if record and not (record.size == pick and record.rows):
            raise ValueError(
                f"The id {id!r} has a decision of {record.size} arm(s), which cannot be given "
                f"again as one of {pick}. Use another id."
            )
    return found


def _check_room(worker: Worker, count: int, when: tuple[float, bool] | None) -> None:
    store = worker.store
    settings = worker.settings
    pending = store.counters.pending
    clock = store.clock
    if when is not None and settings.window is not None:
        clock = clock.at(*when, settings.span)
        pending -= 0 if clock.now is None else store.count_ended(clock.now)
    if pending + count > settings.max_pending:
        if clock.leap is not None:  # so that the next call can confirm it
            store.clock = store.clock._replace(leap=clock.leap)
        raise ValueError(
            f"{store.counters.pending:,} decisions are pending and {count:,} more are asked for, "
            f"but the limit is {settings.max_pending:,}. Observe their rewards, set a window so "
            "that they close, or raise max_pending." + f" {STRAY}" * (clock.leap is not None)
        )


def decide(
    worker: Worker,
    request: Request,
    pick: int,
    given_ids: Sequence[object] | None,
    time: object,
    space: ActionSpace = None,
) -> list[Record]:
    """Return a decision of `pick` arms for each request. The new ones are opened in the store."""
    store = worker.store
    settings = worker.settings
    snapshot = request.snapshot
    when = None if time is None else store.clock.read(time)
    if time is None and settings.span is not None:
        option = "window" if settings.window else "half_life"
        raise ValueError(f"With a {option}, every decision needs its time. Pass time=.")
    if settings.holdout and (pick > 1 or space is not None):
        raise ValueError(
            "A holdout reserves decisions of one arm, so it cannot serve a slate or a point. "
            "Use choose, or hold those visitors out before you call the agent."
        )
    if pick > 1 and pick > (eligible := request.candidates.eligible.sum(-1).min()):
        raise ValueError(f"A slate of {pick} needs as many eligible arms, but got {eligible}.")
    packed, offers = _packed(worker, request)
    ids: Sequence[Name] = range(worker.next_id, worker.next_id + request.size)
    if given_ids is not None:
        given_ids = [plain_name(id, "An id") for id in given_ids]
        earlier = _earlier(worker, given_ids, pick)
        ids = [id for id, record in earlier.items() if record is None]
        if not ids:
            if when is not None:
                worker.pass_time(*when)
            return [record for id in given_ids if (record := earlier[id])]
        if len(ids) < request.size:
            first = {id: place for place, id in reversed(list(enumerate(given_ids)))}
            packed = packed.taken(np.array([first[id] for id in ids]))
            offers = [offers[first[id] % len(offers)] for id in ids]
    if store.counters.pending + len(ids) > settings.max_pending:
        _check_room(worker, len(ids), when)

    rows, problems = _rows(worker, snapshot, packed, pick, space)
    if snapshot is not request.published:
        worker.revise(request.published, snapshot)
    if when is not None:
        worker.pass_time(*when)
        newer = store.snapshot
        # If windows closed and were learnt, the first run only checked the inputs.
        if newer is not snapshot and settings.learning == "inline":
            if newer.setup is not snapshot.setup or newer.bound.task is not snapshot.bound.task:
                raise OutdatedError
            rows, problems = _rows(worker, newer, packed, pick, space)
    layout = snapshot.bound.layout
    if isinstance(space, ConvexSet) and settings.keep_log:  # the log knows only the point played
        offers = [Offered(row[:WORD], row[-WORD * layout.features.width :]) for row in rows]
    stamp = when and when[0]
    kinds = layout.kinds
    steps = itertools.count(store.counters.decisions + 1)
    records: list[Record] = [
        _new_record((id, step, stamp, pick, row, kinds, offered, False, None, False))
        for id, step, row, offered in zip(ids, steps, rows, itertools.cycle(offers), strict=False)
    ]
    try:
        store.add(records)
    except OutdatedError:
        if given_ids is None:  # a caller's own id, or another process, has one of these numbers
            worker.next_id = unused_id()
        raise
    worker.next_id += len(records)
    if problems:
        worker.doubt(problems)
    if given_ids is None or len(records) == len(given_ids):
        return records
    found = earlier | {record.id: record for record in records}
    return [record for id in given_ids if (record := found[id])]
