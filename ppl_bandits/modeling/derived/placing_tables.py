"""Finds where the sums of a summary lie among those that it has with more levels.

As for the latents, the new keys and columns are those that only rows with new levels reach.
"""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from ppl_bandits.modeling.derived.placing import Probes, Runs, fits_within, index_of, runs_between
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.summaries import Summary
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import Booleans, HostArray

_ROWS_FOR_EACH = 16  # key or column, where one of them may stand for a pair of levels


def placed_tables(small: Model, large: Model, example: Batch) -> dict[str, Runs]:
    """Return the place of each site's table, if rows of the old levels give the same sums there."""
    probes = Probes(small, large, example)
    before = _summaries(small)
    found = {}
    for site, summary in _summaries(large).items():
        if site not in before or type(before[site]) is not type(summary):
            continue
        shapes = [(*x.keys.sizes, *x.shape) for x in (before[site], summary)]
        if not fits_within(*shapes):
            continue
        count = _ROWS_FOR_EACH * max(shapes[1])
        by_old = _reached(large, site, probes.of_old(count))
        by_all = _reached(large, site, probes.of_all(count))
        spare = [every & ~old for old, every in zip(by_old, by_all, strict=True)]
        runs = runs_between(shapes[0], shapes[1], spare)
        if all(_agree(small, large, site, runs, batch) for batch in probes.to_compare()):
            found[site] = runs
    return found


def _summaries(model: Model) -> dict[str, Summary]:
    reduced = (reduction_of(part) for part in model.parts or (model,) if part.reduction)
    return {site: summary for x in reduced for site, summary in x.summaries.items()}


@compiled_quickly
def _terms(model: Model, site: str, batch: Batch) -> tuple[Array, Array, Array]:
    return jax.vmap(_summaries(model)[site].of_row)(batch)


def _of_rows(model: Model, site: str, batch: Batch) -> tuple[list[HostArray], HostArray, HostArray]:
    """Return each digit of the rows' keys, their weights and their statistics."""
    key, weight, statistics = map(np.asarray, _terms(model, site, batch))
    keys = _summaries(model)[site].keys
    digits = np.unravel_index(key.clip(0, keys.total - 1), keys.sizes) if keys.sizes else ()
    return list(digits), weight, statistics


def _reached(model: Model, site: str, batches: Iterable[Batch]) -> list[Booleans]:
    """Mark, along each axis of a table's sums, the indices to which some rows add."""
    summary = _summaries(model)[site]
    of_keys = [np.zeros(size, bool) for size in summary.keys.sizes]
    columns = np.zeros(summary.shape[-1], bool)
    for batch in batches:
        digits, _, statistics = _of_rows(model, site, batch)
        for marks, digit in zip(of_keys, digits, strict=True):
            marks[digit] = True
        columns |= statistics.any((0, 1))
    return [*of_keys, np.ones(summary.shape[0], bool), *[columns] * (len(summary.shape) - 1)]


def _agree(small: Model, large: Model, site: str, runs: Runs, batch: Batch) -> bool:
    summary = _summaries(small)[site]
    index = [x.ravel() for x in index_of(runs, (*summary.keys.sizes, *summary.shape))]
    old_digits, old_weight, old = _of_rows(small, site, batch)
    digits, weight, new = _of_rows(large, site, batch)
    if weight.shape != old_weight.shape:
        return False
    moved = np.zeros_like(new)
    moved[..., index[-1]] = old
    counted = np.isfinite(old).all(-1) & np.isfinite(new).all(-1)
    return (
        all(np.array_equal(at[a], b) for at, a, b in zip(index, old_digits, digits, strict=False))
        and np.allclose(old_weight, weight, equal_nan=True)
        and np.allclose(moved[counted], new[counted], 1e-8, 1e-11)
    )
