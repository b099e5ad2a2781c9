"""Refuses a missing number unless the model's density and value stay finite with it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.guards.contract import some_point
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.gaps import without_gaps
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.padding import padded, padded_size
from ppl_bandits.rounds.slates import filled
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Booleans, Columns, HostArray, Integers, Numbers

_AT_ONCE = 1024  # rows
_Cell = tuple[str, Hashable]
"""What a user calls a number of a row, and the key of its array in `categories`."""


def gaps_in(inputs: object) -> Booleans:
    """Tell which rows have a missing number. Without any fractions, there is one False for all."""
    found = np.zeros(1, bool)
    for x in jax.tree.leaves(inputs):
        if x.dtype.kind == "f":
            found = found | np.isnan(x).any(tuple(range(1, x.ndim)))
    return found


def by_column(rows: Rows) -> dict[Hashable, Numbers]:
    """Return the arrays of the context and the features, under their keys in `categories`."""
    found: dict[Hashable, Numbers] = {}
    for name, inputs in (("context", rows.context), ("features", rows.features)):
        if inputs is not None:
            found |= inputs if isinstance(inputs, dict) else {name: inputs}
    return found


def blank_columns(rows: Rows) -> list[Hashable]:
    """Return the columns that hold nothing but missing cells, and so may be numbers or text."""
    return [key for key, x in by_column(rows).items() if x.dtype == float and np.isnan(x).all()]


def check_missing(
    model: Model, rows: Rows, reward: Columns, where: Callable[[int], str] = lambda row: ""
) -> None:
    """Raise about the first row whose missing numbers the model cannot take.

    `reward` has an entry for each row, or one for all. `where` describes a row for the message.
    """
    rows = model.taken(rows)
    places = np.flatnonzero(gaps_in(rows))
    for start in range(0, len(places), _AT_ONCE):
        some = places[start : start + _AT_ONCE]
        batch = jax.tree.map(
            lambda x, some=some: np.asarray(x)[some % len(x)], Batch(rows, reward, np.ones(1))
        )
        if not _takes(model, batch):
            place = _first_refused(model, batch)
            cell = _to_blame(model, take(batch, slice(place, place + 1)))
            raise ValueError(_message(cell, where(int(some[place]))))


def check_offers(model: Model, offers: Rows, reward: Columns) -> None:
    """Do as `check_missing` for contexts `[requests]` and candidates `[requests, candidates]`.

    One first row of any of them may serve all the requests.
    """
    requests = np.flatnonzero(gaps_in(offers))
    width = offers.arm.shape[1]
    step = max(64 * _AT_ONCE // width, 1)
    several = max(map(len, jax.tree.leaves(offers))) > 1
    for start in range(0, len(requests), step):
        request = requests[start : start + step].repeat(width)
        candidate = np.arange(len(request)) % width
        arm, features = jax.tree.map(
            lambda x, at=request, of=candidate: x[at % len(x), of], (offers.arm, offers.features)
        )
        context = jax.tree.map(lambda x, at=request: x[at % len(x)], offers.context)

        def where(row: int, request: HostArray = request) -> str:
            return f"in row {request[row]}" if several else ""

        check_missing(model, filling_slates(model, Rows(arm, context, features)), reward, where)


def filling_slates(model: Model, rows: Rows) -> Rows:
    """Return the rows of single arms as the model takes them: as slates, if it names `slate`."""
    size = model.slate_size
    return rows if size is None else filled(rows, size)


def rows_by_pool(offers: Rows, pool: Integers) -> Rows:
    """Give each context its own `pool` of candidates, unless one serves all or there is none."""
    if len(offers.arm) == 1 or offers.context is None:
        return offers
    return Rows(offers.arm[pool], offers.context, take(offers.features, pool))


@contextlib.contextmanager
def blaming_gaps(rows: Rows) -> Iterator[None]:
    """Name any missing number in the error of a model that fails on its inputs' types."""
    try:
        yield
    except ContractError as error:
        for name, key in _missing_cells(rows):
            raise ContractError(
                f"{error}\n{name} has a missing value, so it came as fractions, with NaN. If that "
                "is the cause, fill the value in, or for a column of names declare "
                f"categories={{{key!r}: 'open'}}."
            ) from error
        raise


@compiled
def _are_numbers(model: Model, batch: Batch) -> tuple[Array, Array]:
    """Tell whether rows have a density and values, and a slope, at latents with no symmetry.

    An infinite density means an impossible reward, which is for another check to find.
    """
    z = some_point(model)
    density, slope = jax.value_and_grad(model.log_likelihood)(z, batch)
    good = ~jnp.isnan(density)
    if not model.unscorable:
        good &= ~jnp.isnan(model.value(model.constrain(z), batch.rows)).any()
    return good, ~jnp.isnan(slope).any()


def _takes(model: Model, batch: Batch) -> bool:
    batch = padded(batch, padded_size(len(batch.weight), growth=4))
    good, smooth = jax.device_get(_are_numbers(model, batch))
    if not good or smooth:
        return bool(good)
    # An exact model may have no slope in any case, and needs none.
    return not _are_numbers(model, batch._replace(rows=without_gaps(batch.rows)))[1]


def _first_refused(model: Model, batch: Batch) -> int:
    half = len(batch.weight) // 2
    if not half:
        return 0
    if not _takes(model, take(batch, slice(half))):
        return _first_refused(model, take(batch, slice(half)))
    return half + _first_refused(model, take(batch, slice(half, None)))


def _missing_cells(rows: Rows) -> Iterator[_Cell]:
    for kind in ("context", "features"):
        for path, x in jax.tree.leaves_with_path(getattr(rows, kind)):
            name = kind + jax.tree_util.keystr(path)
            gaps = np.isnan(x).any(0) if x.dtype.kind == "f" else np.zeros(1, bool)
            for place in np.flatnonzero(gaps).tolist():
                at = list(map(int, np.unravel_index(place, gaps.shape))) if gaps.ndim else ""
                yield f"{name}{at}", path[0].key if path else kind


def _to_blame(model: Model, row: Batch) -> _Cell:
    """Fill a row's gaps one by one, and return the one after which the model takes it."""
    rows = jax.tree.map(np.array, row.rows)
    cells = list(_missing_cells(rows))
    gaps = [(x, at) for x in jax.tree.leaves(rows) for at in np.flatnonzero(x != x)]
    for cell, (x, at) in zip(cells, gaps, strict=True):
        x.flat[at] = 1.0
        if _takes(model, row._replace(rows=rows)):
            return cell
    return cells[0]


def _message(cell: _Cell, where: str) -> str:
    name, key = cell
    return (
        f"{name} is missing (NaN){where and ' ' + where}, and the model's density or value is not "
        "finite with that. Fill the value in, give a ready-made regression missing=True, or "
        "handle it in the model, as in jnp.where(jnp.isnan(x), 0, x). If the column holds text, "
        f"declare categories={{{key!r}: 'open'}}."
    )
