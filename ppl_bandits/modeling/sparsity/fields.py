"""Cuts a model's graph between what all the rows share and what one row computes.

A *field* is an array that follows from the latents alone, such as a latent itself, `spread * raw`
or `cumsum(steps)`. Its elements are *cells*. It is computed once for all the rows, and a row's work
then depends only on the few cells that it reads.
"""

from collections.abc import Collection

import jax.numpy as jnp

from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import packed_size, unpack
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Known, Variables
from ppl_bandits.tracing.primitives.rules import Move
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns


class Fields:
    """The fields through which the variables `wanted` of a row depend on the latents `sites`."""

    def __init__(self, model: Model, wanted: Variables, sites: Collection[str]) -> None:
        self._model = model
        graph = model.graph
        inputs = model.inputs
        of_rows = graph.reached((inputs.row, inputs.reward, inputs.unseen, inputs.per_row))
        shared = graph.reached([inputs.latents[name] for name in sites]) - of_rows
        fields = sorted(graph.needed(wanted, shared)[1] & shared)
        self.shapes: dict[int, tuple[int, ...]] = {v: graph.shapes[v] for v in fields}
        """The shape of each field, by its variable."""
        self.total = packed_size(self.shapes)
        """The number of cells."""
        copies = {v: v for v in fields}
        labels = label_graph(graph, {str(v): v for v in fields} | inputs.latents)
        for node in graph.needed(wanted, fields)[0]:
            rule = rule_of(node)
            operands = rule.operands(node.inputs)
            picks = isinstance(rule, Move) and len(operands) == 1 and operands[0] in copies
            if picks and labels[node.outputs[0]].copy:
                copies |= dict.fromkeys(node.outputs, copies[operands[0]])
        crossing = sorted(graph.needed(wanted, copies)[1] & copies.keys())
        self.field_of = {v: copies[v] for v in crossing}
        """The field from which each of the `reads` comes."""
        self.reads: dict[int, tuple[int, ...]] = {v: graph.shapes[v] for v in crossing}
        """The shape of each array of cells that a row picks out, by its variable."""

    def positions_by_read(self, row: Rows, reward: Columns | None = None) -> Known:
        """Return the cells of each read apart, so that `vmap` sees which all the rows share."""
        numbered = unpack(jnp.arange(self.total, dtype=float), self.shapes)
        found = self._model.on_row({v: v for v in self.reads}, numbered, row, reward)
        return {v: cells.astype(int) for v, cells in found.items()}
