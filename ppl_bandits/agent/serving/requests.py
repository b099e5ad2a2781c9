"""Reads the contexts, features and eligible arms that a caller gives."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.preparing import fitted_to, with_columns
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.worker import Worker
from ppl_bandits.inputs.columns import as_columns, count_rows, encode, has_many_rows, one_row
from ppl_bandits.inputs.containers import Table, is_list_like, unwrapped
from ppl_bandits.inputs.labels import aligned, labels_of
from ppl_bandits.rounds import Rows
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns

_NO_INPUTS = Rows(np.zeros(1, int))


class Request(NamedTuple):
    """Checked inputs for `count` decisions. One first row may serve them all."""

    published: Snapshot
    snapshot: Snapshot
    """The same, unless these inputs are the first or have wider types."""
    candidates: CandidateBatch
    context: Columns | None
    size: int


def read_request(
    worker: Worker,
    context: object,
    features: object,
    eligible: object,
    many: bool = False,
    count: int | None = None,
) -> Request:
    """Check the inputs of one request, or of `many`."""
    published = snapshot = worker.store.snapshot
    setup = snapshot.setup
    program = snapshot.program
    categories = dict(setup.categories)
    if context is not None:
        if not many:
            context = one_row("context", context, program and program.example.rows.context)
        context = encode("context", context, categories)
    candidates = setup.arms.candidates(eligible, features, categories, many=many)
    size = _count_requests(candidates, context, features, count) if many else 1
    if program is None:
        snapshot = with_columns(
            snapshot, context=context, features=as_columns("features", features)
        )
    rows = Rows(candidates.arm, context, candidates.features)
    snapshot, rows = fitted_to(snapshot, worker.settings, rows, categories, lead=2)
    if features is not None:
        candidates = candidates._replace(features=rows.features)
    return Request(published, snapshot, candidates, rows.context, size)


def read_population(
    worker: Worker, context: object, features: object, eligible: object
) -> tuple[Request, pd.Index | None]:
    """Check the inputs of one occasion or of many. The labels of many come second."""
    program = worker.store.snapshot.program
    known = program.example.rows if program else _NO_INPUTS
    if not (has_many_rows(context, known.context) or has_many_rows(features, known.features, 1)):
        return read_request(worker, context, features, eligible), None
    *inputs, _, labels = aligned_requests(context, features, eligible, None)
    request = read_request(worker, inputs[0], inputs[1], inputs[2], many=True)
    return request, pd.RangeIndex(request.size) if labels is None else labels


def aligned_requests(context: object, features: object, eligible: object, ids: object) -> list[Any]:
    """Put in one order those of the inputs to `choose_many` that have an entry a request.

    The requests' labels, or None, come last.
    """
    given = {"context": context, "features": features, "eligible": eligible, "ids": ids}
    given = {name: unwrapped(name, x) for name, x in given.items()}
    each = dict(given)
    if isinstance(given["features"], Table | pd.DataFrame):
        del each["features"]
    if not (np.iterable(given["eligible"]) and any(map(is_list_like, given["eligible"]))):
        del each["eligible"]
    each = aligned(**each)
    labels = (index for index in map(labels_of, each.values()) if index is not None)
    return [*(given | each).values(), next(labels, None)]


def _count_requests(
    candidates: CandidateBatch, context: object, features: object, count: int | None
) -> int:
    lengths = {len(x) for x in jax.tree.leaves(candidates) if len(x) != 1}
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
