"""Makes decisions, and gives the chances of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.agent.brain import Brain
from ppl_bandits.agent.core import Core, Request
from ppl_bandits.agent.decisions import Slate
from ppl_bandits.agent.kernels import Way
from ppl_bandits.agent.roster import Menu
from ppl_bandits.inputs.columns import as_columns, count_rows, encode, one_row
from ppl_bandits.inputs.containers import Table, unwrapped
from ppl_bandits.inputs.labels import aligned, labels_of
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.rounds import Problem
from ppl_bandits.sets.convex import ConvexSet


class Decided(NamedTuple):
    """Each decision's id, its slots and propensities `[decisions, positions]`, and any point."""

    ids: Sequence[Any]
    arm: NDArray[np.int64]
    propensity: NDArray[np.float64]
    point: NDArray[np.float64]


def read_request(
    core: Core, context: Any, features: Any, eligible: Any, *, many: bool, count: int | None = None
) -> Request:
    """Check the inputs of one request, or of `many`."""
    categories = dict(core.categories)
    if not many and context is not None:
        context = one_row("context", context, core.brain and core.brain.example.rows.context)
    context = encode("context", context, categories)
    menu = core.roster.menu(eligible, features, categories, many=many)
    requests = _count_requests(menu, context, features, count) if many else 1
    if core.brain is None:
        core.note_columns(context=context, features=as_columns("features", features))
    brain, context, features = core.fitted_to(menu.arm, context, menu.features, categories, lead=2)
    menu = menu if features is menu.features else menu._replace(features=features)
    return Request(brain, categories, menu, context, requests)


def aligned_requests(context: Any, features: Any, eligible: Any, ids: Any) -> list[Any]:
    """Put in one order those of the inputs to `choose_many` that have an entry a request.

    The requests' labels, or None, come last.
    """
    given = {"context": context, "features": features, "eligible": eligible, "ids": ids}
    given = {name: unwrapped(name, x) for name, x in given.items()}
    each = dict(given)
    if isinstance(given["features"], Table | pd.DataFrame):
        del each["features"]
    if not (
        np.iterable(given["eligible"]) and any(map(pd.api.types.is_list_like, given["eligible"]))
    ):
        del each["eligible"]
    each = aligned(**each)
    labels = (index for index in map(labels_of, each.values()) if index is not None)
    return [*(given | each).values(), next(labels, None)]


def _count_requests(menu: Menu, context: Any, features: Any, count: int | None) -> int:
    lengths = {len(x) for x in jax.tree.leaves(menu) if len(x) != 1}
    lengths |= set() if context is None else {count_rows(context=context)}
    lengths |= set() if count is None else {count}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            "The inputs must cover the same requests, at least one, but have the lengths "
            f"{sorted(lengths)}."
        )
    if not lengths and (features is None or isinstance(features, Table | pd.DataFrame)):
        raise ValueError("Say how many decisions to make, with count=, ids= or a context for each.")
    return max(lengths, default=1)


def _padded(request: Request, core: Core, brain: Brain) -> tuple[Any, ...]:
    """Return a kernel's arguments, with the requests rounded up so that few sizes compile."""
    count, inputs = request.requests, (request.menu, request.context)
    step = 1 if count == 1 else max(16, 2 ** (count.bit_length() - 2))
    size = -(-count // step) * step
    if size > count:
        index = np.minimum(np.arange(size), count - 1)
        inputs = jax.tree.map(lambda x: x if len(x) == 1 else x.take(index, 0), inputs)
    return size, brain.numbers, brain.leaves, core.clock, *inputs


def _doubts(request: Request, bits: NDArray[Any]) -> list[Problem]:
    """Raise any error among the findings, and return the problems."""
    if not bits.any():
        return []
    found = request.brain.kernels.findings.decode(int(np.bitwise_or.reduce(bits.astype(int))))
    for finding in found:
        if isinstance(finding, str):
            raise ValueError(finding)
    return [finding for finding in found if isinstance(finding, Problem)]


def chances(core: Core, request: Request, draws: int) -> NDArray[np.float64]:
    """Return each candidate's chance `[requests, candidates]` of being chosen now."""
    brain = request.brain
    found, bits = brain.kernels.chances(draws, *_padded(request, core, brain))
    _doubts(request, np.asarray(bits))
    return np.asarray(found)[: request.requests]


def _new_ids(core: Core, given: list[Any] | None, count: int) -> Sequence[Any]:
    ledger, first = core.ledger, core.counters.decisions + 1
    if given is None:
        numbers = range(first, first + count)
        if all(not ids or ids.keys().isdisjoint(numbers) for ids in (ledger.open, ledger.settled)):
            return numbers
        given = [f"decision-{id}" for id in numbers]  # the caller's own ids took these numbers
    ids, seen = [plain_name(id, "An id") for id in given], set()
    for id in ids:
        if id in seen or id in ledger.open or id in ledger.settled:
            raise ValueError(f"The id {id!r} has been used before. Give each decision its own.")
        seen.add(id)
    return ids


def decide(
    core: Core, request: Request, pick: int, given_ids: list[Any] | None, time: Any, way: Way = None
) -> Decided:
    """Make a decision of `pick` arms for each request, and open it in the ledger."""
    settings, ledger, count, menu = core.settings, core.ledger, request.requests, request.menu
    when = core.time(time)
    if settings.window is not None and time is None:
        raise ValueError("With a window, every decision needs its time. Pass time=.")
    if pick > 1 and pick > menu.eligible.sum(-1).min():
        raise ValueError(
            f"A slate of {pick} needs as many eligible arms, but got {menu.eligible.sum()}."
        )
    closing = ledger.due(when[0], settings.window) if settings.window is not None else []
    if len(ledger.open) - len(closing) + count > settings.max_pending:
        raise ValueError(
            f"{len(ledger.open):,} decisions are pending and {count:,} more are asked for, but the "
            "limit is "
            f"{settings.max_pending:,}. "
            "Observe their rewards, set a window so that they close, or raise max_pending."
        )
    ids = _new_ids(core, given_ids, count)

    in_set = isinstance(way, ConvexSet)
    draws = 0 if in_set else settings.draws

    def run(brain: Brain) -> tuple[NDArray[Any], list[Problem]]:
        arguments = _padded(request, core, brain)
        result = np.asarray(brain.kernels.decide(pick, draws, *arguments, way))[:count]
        return result, _doubts(request, result[:, -1])

    result, doubts = run(request.brain)
    core.adopt(request.brain, request.categories)
    if time is not None:
        core.receive(request.brain, {}, when)
    # If windows closed, the first run only checked the inputs.
    if core.brain is not None and core.brain is not request.brain:
        result, doubts = run(core.brain)
    position, propensity = result[:, :pick].astype(int), result[:, pick : 2 * pick]
    point = result[:, 2 * pick : -1]
    each = np.arange(count).repeat(pick)

    def played(x: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(x[each if len(x) > 1 else 0, position.ravel()])

    arm = played(menu.arm)
    features = point if in_set else jax.tree.map(played, menu.features)
    inputs = jax.tree.leaves((request.context, features))
    if in_set:  # the log knows only the point that was played
        menu = Menu(arm[:, None], np.ones((count, 1), bool), point[:, None])
    columns = {f"input{i}": x for i, x in enumerate(inputs)} | {
        "step": core.counters.decisions + 1 + each,
        "size": pick,
        "arm": arm,
        "propensity": propensity.ravel(),
        "time": when[0],
    }
    if pick > 1:
        columns["position"] = np.tile(np.arange(pick), count)
    if settings.keep_log:
        offers = core.offers(menu)
        columns["offer"] = offers[0] if len(offers) == 1 else np.array(offers)[each]
    ledger.add(list(ids), pick, columns, timed=settings.window is not None)
    core.counters.decisions += count
    core.report(doubts)
    return Decided(ids, arm.reshape(count, pick), propensity, point)


def slate(core: Core, request: Request, size: int, id: Any, time: Any, way: Way = None) -> Slate:
    """Make one decision, and return it with its arms by name."""
    ids, arm, propensity, _ = decide(core, request, size, None if id is None else [id], time, way)
    names = [core.roster.names[slot] for slot in arm[0].tolist()]
    return Slate(ids[0], names, propensity[0].tolist() if core.settings.draws else None)
