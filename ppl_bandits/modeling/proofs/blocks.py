"""Finds which latents a row touches, and splits the latents into independent blocks."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import pack, packed_size, unpack
from ppl_bandits.models.design import MOST_COPIED, MOST_DENSE
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.rows import beside_the_arm
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Variables
from ppl_bandits.tracing.primitives.queries import lookup_nodes
from ppl_bandits.types import AnyArray, Columns, HostArray, Integers, Numbers

_MAX_REPEATS = 8  # how often a row may read each of its latents; bounds the proof's memory


class ActiveLatents:
    """The graph cut just after the last operations that only copy latents.

    What crosses the cut is all that `wanted` sees of those latents: `size` numbers a row, at
    positions that the row's inputs decide. Work on them does not grow with the model. An `early`
    cut comes before any copy that reads more of the row than its arm.
    """

    def __init__(
        self, model: Model, wanted: Variables, sites: list[str], *, early: bool = False
    ) -> None:
        self._model = model
        self.early = early
        self.shapes = {name: model.shapes[name] for name in sites}
        self.total = packed_size(self.shapes)
        labels = model.labels
        copies = {v for v, label in enumerate(labels) if label.copy and label.sites <= set(sites)}
        others = beside_the_arm(model.inputs.row)
        if early:
            copies -= model.graph.reached((others, model.inputs.reward))
        crossing = sorted(model.graph.needed(wanted, copies)[1] & copies)
        self._parts: dict[int, tuple[int, ...]] = {v: model.graph.shapes[v] for v in crossing}
        self.size = packed_size(self._parts)
        late = [
            model.graph.size(node.inputs[0])
            for node in lookup_nodes(model.graph, wanted)
            if labels[node.inputs[0]].sites and not labels[node.outputs[0]].copy
        ]
        self.indexed_late = max(late, default=0)
        """The size of the largest array that is indexed beyond the cut, and so crosses it whole."""
        self._by_inputs = not model.graph.depends(crossing, model.inputs.reward)
        self.by_arm_alone = self._by_inputs and not model.graph.depends(crossing, others)

    def saves_work(self, rows: int) -> bool:
        """Tell whether scoring so many rows through the cut touches less than everything."""
        return self._by_inputs and rows * self.size < self.total

    def positions(self, row: Rows, reward: Columns | None = None) -> Array:
        """Return the positions `[size]` that a row touches, among the packed latents."""
        numbered = self._model.given(unpack(jnp.arange(self.total, dtype=float), self.shapes))
        found = self._model.on_row({v: v for v in self._parts}, numbered, row, reward)
        return pack(found, self._parts).astype(int)

    def given(self, touched: Array) -> dict[int, Array]:
        """Name the touched values `[size]` by their variables in the graph."""
        return unpack(touched, self._parts)


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Packed latents as `[count, size]`, such that the posterior factorises over the blocks.

    There is either one block for each arm, or a single block of everything.
    """

    model: Model
    shapes: dict[str, tuple[int, ...]]
    count: int
    size: int
    table: Integers | None = None
    """Each block's positions in the packed latents; None when they simply follow in order."""
    active: ActiveLatents | None = None
    columns: Integers | None = None
    """For each number that crosses the cut, its place in the arm's block."""

    def split(self, vector: AnyArray) -> AnyArray:
        """Arrange a packed vector as `[count, size]`."""
        return vector.reshape(self.count, self.size) if self.table is None else vector[self.table]

    def join(self, blocks: AnyArray) -> AnyArray:
        """Undo `split`."""
        flat = blocks.ravel()
        return flat if self.table is None else flat[np.argsort(self.table.ravel())]

    def of(self, row: Rows) -> Numbers | int:
        """Return the block that a row belongs to."""
        return 0 if self.active is None else row.arm

    def given(self, block: Array) -> dict[int, Array]:
        """Name a block's constrained values `[size]` by the variables that its rows read."""
        if self.active is None:
            return self.model.given(unpack(block, self.shapes))
        return self.active.given(block if self.columns is None else block[self.columns])


def for_each_arm(model: Model, function: Callable[[Rows], Array]) -> HostArray:
    """Evaluate, for every arm, a function of a row that is known to read only `arm`."""
    arms = np.arange(model.num_arms or 1)
    return np.asarray(once(jax.vmap(lambda arm: function(Rows(arm))), arms))


def single_block(model: Model, shapes: dict[str, tuple[int, ...]]) -> Blocks:
    """Put all the latents of `shapes` in one block."""
    return Blocks(model, shapes, count=1, size=packed_size(shapes))


def arm_blocks(model: Model, wanted: Variables, sites: list[str]) -> Blocks | None:
    """Prove that each arm's rows touch their own share of `sites` and nothing else.

    The caller has shown that the priors of `sites` do not depend on each other.
    """
    active = ActiveLatents(model, wanted, sites)
    count = model.num_arms or 1
    if count == 1 or active.total % count:
        return None
    if not active.by_arm_alone:
        if "lookups" in model.withheld:
            return None
        # A row may look a few up among its arm's, as a wide regression's does.
        active = ActiveLatents(model, wanted, sites, early=True)
        if not MOST_DENSE < active.total // count <= MOST_COPIED or active.size >= active.total:
            return None
    if not 0 < active.size <= _MAX_REPEATS * active.total // count:
        return None
    touched = for_each_arm(model, active.positions)
    _, first, columns = np.unique(touched[0], return_index=True, return_inverse=True)
    table = touched[:, first]
    if not np.array_equal(table[:, columns], touched):
        return None
    if not np.array_equal(np.sort(table.ravel()), np.arange(active.total)):
        return None
    owner = np.argsort(table.ravel()) // table.shape[1]
    for name, owners in unpack(owner, active.shapes).items():
        events = owners.reshape(*owners.shape[: owners.ndim - model.forms[name].event_dim], -1)
        if (events != events[..., :1]).any():
            return None  # one multivariate prior spans several arms
    return Blocks(
        model,
        active.shapes,
        count=count,
        size=table.shape[1],
        table=unless_in_order(table),
        active=active,
        columns=unless_in_order(columns),
    )


def unless_in_order(positions: Integers) -> Integers | None:
    """Return positions, or None if they simply count up, so that no lookup has to be compiled."""
    return None if np.array_equal(positions.ravel(), np.arange(positions.size)) else positions
