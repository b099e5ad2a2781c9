"""Keeps saved summaries meaningful when an equal model is traced differently.

The columns of a summary follow the way a model is written, and the way JAX traces it. So a file
holds the statistics of some probe rows too, from which the old columns are turned into the new.
"""

import jax
import numpy as np
from jax import Array

from ppl_bandits.modeling.derived import sameness
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.summaries import Gram, Summary
from ppl_bandits.rounds import Batch, Problem
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import HostArray

SIGNS_IGNORED = Problem(
    "The agent was saved with a summary that took an input and its absolute value for one term. "
    "What it had learnt by then is wrong if that input was ever negative. If so, let a new agent "
    "learn from its log.",
    code="summary.signs",
    lasting=True,
)


def _summaries(model: Model) -> dict[str, Summary]:
    reductions = (reduction_of(part) for part in model.parts or (model,) if part.reduction)
    return {site: x for found in reductions for site, x in found.summaries.items()}


def probes(model: Model, example: Batch, num_arms: int) -> Batch | None:
    """Return more rows than any summary has columns, or None if the model has no summary."""
    columns = [summary.shape[-1] for summary in _summaries(model).values()]
    if not columns:
        return None
    count = 2 * max(columns) + 16
    rows, reward = sameness.varied((example.rows, example.reward), count)
    rows = sameness.stretched(rows)._replace(arm=np.arange(count) % num_arms)
    return Batch(rows, reward, np.ones(count))


@compiled_quickly
def statistics(model: Model, rows: Batch) -> dict[str, list[Array]]:
    """Return each row's key and statistics, for each summarised site."""
    return {site: list(jax.vmap(x.of_row)(rows))[::2] for site, x in _summaries(model).items()}


def translated(
    model: Model, rows: Batch, saved: dict[str, list[HostArray]], state: dict[str, HostArray]
) -> tuple[dict[str, HostArray], list[Problem]]:
    """Return a saved state with its summaries in the columns of `model`, and any doubt of them."""
    found = jax.device_get(statistics(model, rows))
    state = dict(state)
    problems = []
    for site in found.keys() & saved.keys():
        old_key, old = saved[site]
        key, new = found[site]
        _require(np.array_equal(old_key, key), site)
        if _same(old, new):
            continue
        name = next(name for name in state if name.endswith(f"evidence.tables.{site}.sums"))
        summary = _summaries(model)[site]
        change = None
        # Formats 1 and 2 have one column for terms that are equal where the inputs are positive.
        if isinstance(summary, Gram) and old.shape[-1] < summary.rank:
            merged = summary.residual.if_positive
            _, first = np.unique(merged, return_index=True)
            if _same(old, new[..., first]):
                change = np.eye(len(first))[:, merged]
            if summary.residual.drops_signs and len(first) < summary.rank:
                problems.append(SIGNS_IGNORED)
        sums = state[name] @ (_change_of_columns(old, new, site) if change is None else change)
        if isinstance(summary, Gram):
            square = np.zeros((*sums.shape[:-2], new.shape[-1], new.shape[-1]))
            sums = np.asarray(np.linalg.qr(np.concatenate([sums, square], -2), mode="r"))
        state[name] = sums
    return state, problems


def _same(old: HostArray, new: HostArray) -> bool:
    """Compare statistics, but for those that were undefined, whose rows were left out."""
    return old.shape == new.shape and bool(
        (np.isclose(old, new, 1e-10, 0) | ~np.isfinite(old)).all()
    )


def _change_of_columns(old: HostArray, new: HostArray, site: str) -> HostArray:
    old = old.reshape(-1, old.shape[-1])
    new = new.reshape(-1, new.shape[-1])
    _require(len(old) == len(new), site)
    finite = np.isfinite(old).all(-1) & np.isfinite(new).all(-1)
    largest = np.abs(old[finite]).max(-1, keepdims=True).clip(1e-300)
    old = old[finite] / largest
    new = new[finite] / largest
    sizes = np.linalg.norm(old, axis=0).clip(1e-300)
    change, _, rank, _ = np.linalg.lstsq(old / sizes, new, 1e-9)
    errors = np.linalg.norm(old / sizes @ change - new, axis=0)
    _require(rank == old.shape[1] < len(old), site)
    _require((errors <= 1e-9 * np.linalg.norm(new, axis=0)).all(), site)
    found: HostArray = change / sizes[:, None]
    return found


def _require(holds: object, site: str) -> None:
    if not holds:
        raise ValueError(
            f"The agent was saved with a model that summarises the rows of {site!r} in another "
            "way. Load it with the model as it was written; a new agent can then learn from its "
            "log."
        )
