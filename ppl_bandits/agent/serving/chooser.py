"""Gives each request a decision with an id, and opens it in the store."""

import functools
import itertools
import secrets
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ppl_bandits.agent.errors import OutdatedError, UnavailableError
from ppl_bandits.agent.feedback.windows import pass_time
from ppl_bandits.agent.learning import revising
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.serving import returning, steady
from ppl_bandits.agent.serving.candidates import check_room, logged_offers
from ppl_bandits.agent.serving.drawing import Drawn, draw_rows
from ppl_bandits.agent.serving.neighbours import Neighbours
from ppl_bandits.agent.serving.on_host import HostChooser
from ppl_bandits.agent.serving.pausing import while_paused
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.serving.solving import OwnSolver, solve_rows
from ppl_bandits.agent.serving.spending import Spender
from ppl_bandits.agent.state.clock import STRAY, Moment
from ppl_bandits.agent.state.compiled.choosing import ActionSpace
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.growing import with_slates_of
from ppl_bandits.agent.state.packed_rows import WORD
from ppl_bandits.agent.state.records import Offered, Record
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.sticky_ids import id_before, read_id
from ppl_bandits.agent.store.overview import DOUBT_LASTS
from ppl_bandits.policies.budgets.pacing import EXCEEDED, NOT_PRICED
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.system.collector import untracked_tuples
from ppl_bandits.types import Name

_STILL_OPEN = tuple(Record._field_defaults.values())[2:]  # the fields after `held_out`


def _unused_id() -> int:
    """Return a number from which to count ids that no caller or other life of an agent has used.

    It is random whatever the seed, and has 15 digits, so that a float or a spreadsheet keeps it.
    """
    return 10**14 + secrets.randbelow(9 * 10**14 - 10**12)


class Chooser:
    """Every decision of a process is made here."""

    def __init__(self, updater: Updater, doubts: Doubts) -> None:
        self._updater = updater
        self._store = updater.store
        self._settings = updater.settings
        self._doubts = doubts
        self._neighbours = Neighbours()
        self._on_host = HostChooser(self._settings)
        self._spender = Spender(updater)
        self._next_id = _unused_id()
        self.is_steady = False
        """Whether small batches keep to the shapes that `rehearse` compiles."""
        self.rehearsed: set[int] = set()
        """The sizes of slate that it has been called for."""

    def rehearse(self, request: Request, pick: int) -> None:
        """Decide one request and batches of it, also as if paused, and keep no decision."""
        self._check_offer(request, pick, None)
        snapshot = request.snapshot
        # NumPy may take the usual request, and still leave some others to compiled code.
        draw_rows(self._updater, snapshot, request, pick, None)
        own_offers = jax.tree.map(lambda x: x.repeat(2, 0), request.candidates)
        batches = [request._replace(size=size) for size in (1, 2, steady.TOGETHER)]
        batches.append(request._replace(size=2, usual=None, candidates=own_offers))
        arms = snapshot.setup.arms
        any_arm = arms.names[arms.active.index(True)]
        for batch in batches:
            self._draw(snapshot, batch, pick, None)
            self._draw(snapshot, while_paused(batch, any_arm, pick), pick, None)
        self.rehearsed.add(pick)

    def decide(
        self,
        request: Request,
        ids: Sequence[object] | None,
        time: object,
        *,
        pick: int = 1,
        space: ActionSpace | OwnSolver = None,
    ) -> list[Record]:
        """Return a decision of `pick` arms for each request: a new one, unless one stands.

        A solver picks as many as it will.
        """
        settings = self._settings
        when = None if time is None else self._store.reader.read(time, settings)
        if time is None and (settings.window or settings.half_life):
            option = "window" if settings.window else "half_life"
            raise ValueError(f"With a {option}, every decision needs its time. Pass time=.")
        if pick > 1 or space is not None or request.snapshot.setup.slate_size:
            self._check_offer(request, pick, space)
        if (paused := self._store.paused) is not None:
            if isinstance(space, OwnSolver):
                raise ValueError(
                    f"The experiment is paused on the arm {paused!r}, which cannot be put into a "
                    "solver's answer. Serve your own fallback, or call resume()."
                )
            request = while_paused(request, paused, pick)
        if ids is None:
            return self._open(request, None, {}, when, pick, space)

        given = list(map(read_id, ids))
        size = space.size if isinstance(space, OwnSolver) else pick
        found = returning.earlier(self._store, given, size)
        stale = returning.outdated(request, given, found) if settings.sticky else {}
        new = [id for id in dict.fromkeys(given) if id not in found or id in stale]
        if new:
            if len(new) < request.size:
                first = {id: place for place, id in reversed(list(enumerate(given)))}
                request = request.taken(np.array([first[id] for id in new]))
            records = self._open(request, new, stale, when, pick, space)
            if len(records) == len(given):
                return records
            found |= {record.id: record for record in records}
        elif when is not None and pass_time(self._updater, self._doubts, when):
            self._updater.prompt()
        return [found[id] for id in given]

    def _check_offer(self, request: Request, pick: int, space: ActionSpace | OwnSolver) -> None:
        if self._settings.holdout and isinstance(space, ConvexSet | OwnSolver):
            raise ValueError(
                "A holdout puts its arm first, which it cannot do for a point or in a solver's "
                "answer. Hold those visitors out before you call the agent."
            )
        if isinstance(space, OwnSolver):
            pick = space.size or request.snapshot.setup.slate_size or 1
        with_slates_of(request.snapshot, pick)
        check_room(request.candidates, pick)

    def _draw(
        self, snapshot: Snapshot, request: Request, pick: int, space: ActionSpace | OwnSolver
    ) -> Drawn:
        if snapshot.bound.budget is not None:
            if space is not None:
                raise ValueError(NOT_PRICED)
            return self._spender.draw(snapshot, request, pick, self._draw_batch)
        if isinstance(space, OwnSolver):
            return solve_rows(self._updater, snapshot, request, space)
        if request.size == 1:
            return self._draw_at_once(snapshot, pick, space, request, 0)
        return self._draw_batch(snapshot, pick, space, request, 0)

    def _draw_batch(
        self, snapshot: Snapshot, pick: int, space: ActionSpace, request: Request, ahead: int
    ) -> Drawn:
        draw = functools.partial(self._draw_at_once, snapshot, pick, space)
        if self.is_steady and request.size <= steady.LARGEST:
            return steady.steadily(draw, request, ahead)
        return draw(request, ahead)

    def _draw_at_once(
        self, snapshot: Snapshot, pick: int, space: ActionSpace, request: Request, ahead: int
    ) -> Drawn:
        # The first look at the arms compiles, so it waits for a request that NumPy could take.
        suits_host = pick == 1 and space is None and self._on_host.takes(request)
        if suits_host and (arms := snapshot.bound.independent_arms):
            made = self._store.drawn + ahead
            drawn = self._on_host.draw(arms, snapshot.serving.leaves, request, made)
            if drawn is not None:
                return drawn
        return draw_rows(self._updater, snapshot, request, pick, space, ahead)

    def _open(
        self,
        request: Request,
        given_ids: list[Name] | None,
        stale: Mapping[Name, Record],
        when: Moment | None,
        pick: int,
        space: ActionSpace | OwnSolver,
    ) -> list[Record]:
        """Make a new decision for each request, and store it in place of any `stale` one."""
        store = self._store
        settings = self._settings
        updater = self._updater
        snapshot = request.snapshot
        if store.counters.pending + request.size > settings.max_pending:
            self._check_room(request.size, when)

        drawn = self._draw(snapshot, request, pick, space)
        if snapshot is not request.published:
            revising.revise(updater, request.published, snapshot)
        if when is not None:
            if pass_time(updater, self._doubts, when, several=request.size > 1):
                updater.prompt()
            newer = store.snapshot
            # If windows closed and were learnt, the first run only checked the inputs.
            if newer is not snapshot and settings.learning == "inline":
                if newer.setup is not snapshot.setup or newer.bound.task is not snapshot.bound.task:
                    raise OutdatedError
                drawn = self._draw(newer, request, pick, space)

        rows = drawn.rows
        pick = drawn.pick
        tallies = drawn.tallies or self._neighbours.tallies(request, rows, pick)
        layout = snapshot.bound.layout
        if space is not None and isinstance(space, ConvexSet) and settings.keep_log:
            point = WORD * layout.features.width  # the log knows only the point played
            offers: list[Offered | None] = [Offered(row[:WORD], row[-point:]) for row in rows]
        elif request.usual:
            offers = request.usual.offered
        else:
            offers = logged_offers(request.candidates, snapshot.setup.arms, settings)
        ids = given_ids or range(self._next_id, self._next_id + request.size)
        time = None if when is None else when.time
        kinds = layout.kinds
        made = store.counters.decisions
        if stale:  # another process may have made them just now, and their steps tell them apart
            made = max(made, *(record.step for record in stale.values()))
        if len(rows) == 1:
            fields = ids[0], made + 1, time, pick, rows[0], kinds, offers[0], tallies[0]
            records = [tuple.__new__(Record, (*fields, drawn.held_out[0], *_STILL_OPEN))]
        else:
            columns = (
                ids,
                itertools.count(made + 1),
                itertools.repeat(time),
                itertools.repeat(pick),
                rows,
                itertools.repeat(kinds),
                itertools.cycle(offers),
                tallies,
                drawn.held_out,
                *map(itertools.repeat, _STILL_OPEN),
            )
            records = untracked_tuples(Record, zip(*columns, strict=False))
        spent = drawn.spent
        if spent is not None and spent.charged:
            records = [r._replace(charged=x) for r, x in zip(records, spent.charged, strict=True)]
        replaced = [(stale[x.id], id_before(x)) for x in records if x.id in stale] if stale else ()
        if request.levels:
            store.add_levels(request.levels)
        if given_ids is None:  # now, as other threads go on while this one's commit waits
            self._next_id += len(records)
        try:
            store.add(records, replaced, None if spent is None else spent.entry)
        except OutdatedError:
            if given_ids is None:  # a caller's own id, or another process, has one of these numbers
                self._next_id = _unused_id()
            raise
        if spent is not None and spent.exceeded:
            self._doubts.noticed.append(EXCEEDED)
        for problem in drawn.problems:
            self._doubts.of_decisions[problem] = store.counters.decisions + DOUBT_LASTS
        return records

    def _check_room(self, count: int, when: Moment | None) -> None:
        """Raise unless the windows that have ended leave room for so many more decisions."""
        store = self._store
        settings = self._settings
        pending = store.counters.pending
        clock = store.clock
        if when is not None and settings.window is not None:
            clock = clock.at(when.time, when.dated, settings.span)
            pending -= 0 if clock.now is None else store.count_ended(clock.now)
        if pending + count <= settings.max_pending:
            return
        message = (
            f"{store.counters.pending:,} decisions are pending and {count:,} more are asked for, "
            f"but the limit is {settings.max_pending:,}. Observe their rewards, set a window so "
            "that they close, or raise max_pending."
        )
        if clock.leap is not None:
            store.clock = store.clock._replace(leap=clock.leap)  # for the next call to confirm
            message += f" {STRAY.message}"
        raise UnavailableError(message)
