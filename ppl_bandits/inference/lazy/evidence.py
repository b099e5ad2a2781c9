"""What is kept of the rows of a reduced part."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.base import OVERFLOW
from ppl_bandits.inference.conjugate import counts
from ppl_bandits.inference.history import History
from ppl_bandits.inference.merging import merged, no_hashes
from ppl_bandits.inference.nesting import (
    NOT_NESTED,
    OTHER_PLAN,
    NotCarriedError,
    check_nested,
    placement_in_force,
)
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.placing import index_of
from ppl_bandits.modeling.derived.sameness import for_arm, summarise_alike, telling_row
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import Reduction, reduction_of
from ppl_bandits.modeling.proofs.ownership import in_plate_of
from ppl_bandits.modeling.proofs.summaries import Table
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.tracing.compiling import compiled_quickly


class Evidence(NamedTuple):
    """All that a part's posterior depends on."""

    counts: counts.State | None
    """What the rows have added to the collapsed Beta, Gamma and Dirichlet latents."""
    tables: dict[str, Table]
    history: History | None
    """The rows, if any site has no summary."""
    hashes: Array | None
    """Those of the history's first rows."""
    played: Array | None
    """Whether each arm has a row, where that is worth knowing."""

    @classmethod
    def empty(cls, model: Model, plan: Plan) -> "Evidence":
        """Return the evidence of no rows."""
        reduction = reduction_of(model)
        keeps_rows = bool(reduction.sampled.observed)
        return cls(
            counts.no_counts(reduction.counted) if reduction.counted else None,
            {site: summary.empty() for site, summary in reduction.summaries.items()},
            History._for_merging(plan) if keeps_rows else None,
            no_hashes() if keeps_rows else None,
            jnp.zeros(model.num_arms, bool) if reduction.untouched else None,
        )

    def added(self, model: Model, batch: Batch, fade: Array | None) -> tuple["Evidence", Problems]:
        """Fade the old rows, and take in `batch`."""
        reduction = reduction_of(model)
        counted, tables, history, hashes, played = self
        tables = {}
        lost = jnp.array(False)
        if reduction.counted and counted:
            counted, problems = counts.added(reduction.counted, counted, batch, fade)
            lost |= problems.get(OVERFLOW, False)
        for site, summary in reduction.summaries.items():
            tables[site], left_out = summary.added(self.tables[site], batch, fade)
            lost |= left_out
        if history is not None and hashes is not None:
            history, hashes = merged(history, hashes, batch, fade)
        if played is not None:
            played = played.at[batch.rows.arm].max(batch.weight > 0)
        return Evidence(counted, tables, history, hashes, played), {OVERFLOW: lost}

    def without(self, model: Model, arms: Array) -> "Evidence":
        """Drop the rows of the arms marked `[num_arms]`, as far as they can be told apart."""
        reduction = reduction_of(model)
        counted, tables, history, hashes, played = self
        if reduction.counted and counted:
            kept = ~in_plate_of(reduction.counted, arms, reduction.counted.shapes)
            counted = kept * counted[0], kept * counted[1]
        tables = tables | {
            site: Table(*((x.T * ~arms).T for x in table))
            for site, table in tables.items()
            if reduction.summaries[site].keys.by_arm(model)
        }
        played = None if played is None else played & ~arms
        return Evidence(counted, tables, history and history.without(arms), hashes, played)

    def carried(self, old: Model, model: Model, empty: "Evidence") -> "Evidence":
        """Put the evidence of `old` into the `empty` one of `model`, which is larger."""
        counted = self.counts
        played = empty.played
        if counted:
            before, after = (reduction_of(m).counted for m in (old, model))
            assert before is not None
            assert after is not None
            counted = counts.carried_over(after, before, counted)
        placement = placement_in_force()
        tables = {}
        for site, table in self.tables.items():
            runs = None if placement is None else placement.tables[site]
            pairs = zip(empty.tables[site], table, strict=True)
            tables[site] = Table(*(new.at[index_of(runs, x.shape)].set(x) for new, x in pairs))
        if played is not None:
            played = played.at[: old.num_arms].set(True if self.played is None else self.played)
        return self._replace(counts=counted, tables=tables, played=played)


def check_carried(old: Model, model: Model, example: Batch) -> None:
    """Raise unless the evidence of `old` means the same under `model`, which is larger."""
    before = reduction_of(old)
    after = reduction_of(model)
    if _layout(before) != _layout(after):
        raise NotCarriedError(OTHER_PLAN)
    if before.counted and after.counted:
        check_nested(before.counted, after.counted, example)
    if (placement := placement_in_force()) is not None:
        if not before.summaries.keys() <= placement.tables.keys():
            raise NotCarriedError(OTHER_PLAN)
        return
    for site, summary in before.summaries.items():
        if summary.shape != after.summaries[site].shape:
            raise NotCarriedError(OTHER_PLAN)
        if not np.less_equal(summary.keys.sizes, after.summaries[site].keys.sizes).all():
            raise ValueError(NOT_NESTED)
    if before.summaries and not _same_statistics(old, model, example):
        raise ValueError(NOT_NESTED)


def _layout(reduction: Reduction | None) -> object:
    return reduction and (
        reduction.sampled.observed,
        reduction.counted and list(reduction.counted.forms),
        {site: len(x.keys.sizes) for site, x in reduction.summaries.items()},
    )


@compiled_quickly
def _same_statistics(old: Model, model: Model, example: Batch) -> Array:
    row = telling_row(example)

    def both(arm: Array) -> Array:
        own = row._replace(rows=for_arm(row.rows, arm, old))
        found = [
            [
                (m.on_row(x.keys.variables, {}, *own[:2]), x.of_row(own)[1:])
                for x in reduction_of(m).summaries.values()
            ]
            for m in (old, model)
        ]
        same = jax.tree.map(lambda a, b: jnp.isclose(a, b, equal_nan=True).all(), *found)
        return jnp.array(jax.tree.leaves(same)).all()

    on_this_row = jax.vmap(both)(jnp.arange(old.num_arms or 1)).all()
    return on_this_row & summarise_alike(old, model, example)
