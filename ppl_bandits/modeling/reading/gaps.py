"""Keeps a missing number out of the derivatives, where a model has masked it out of its results.

In `where(isnan(x), a, w * x)` the slope in `w` is 0 times `x`, which is NaN for a missing `x`.
So each step on the way to such a choice takes its derivatives with 1 in place of any NaN. A NaN
that is not masked out still reaches the result.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits.modeling.reading.program import Inputs
from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Cast, Choice, Move, Sum
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Numbers

_T = TypeVar("_T")


class _Guarded(Node):
    """A node whose derivatives are taken with 1 in place of any NaN among its operands."""

    def apply(self, *values: Numbers) -> Any:
        """Run the primitive."""
        plain = Node(*self).apply
        guarded = jax.custom_jvp(plain)

        @guarded.defjvp
        def _(primals: Sequence[Numbers], tangents: Sequence[Numbers]) -> tuple[Any, Any]:
            known = [jnp.where(x != x, jnp.ones_like(x), x) for x in primals]
            return guarded(*primals), jax.jvp(plain, known, list(tangents))[1]

        return guarded(*values)


def guard_derivatives(graph: Graph) -> None:
    """Guard each step that joins latents with inputs, ahead of a choice that could mask a gap."""
    inputs: Inputs = graph.inputs[0]
    given = jax.tree.leaves((inputs.row.context, inputs.row.features))
    exposed = graph.reached([v for v in given if graph.dtypes[v] == np.float64])
    learnt = graph.reached((inputs.latents, inputs.free, inputs.per_row, inputs.params))
    branches = [
        node.inputs[1:]
        for node in graph.nodes
        if isinstance(rule_of(node), Choice)
        and node.inputs[0] in exposed
        and (node.inputs[0] not in learnt or _tests_itself(graph, node.inputs[0]))
    ]
    guarded = {
        node.outputs: _Guarded(*node)
        for node in graph.needed(branches)[0]
        if node.outputs[0] in exposed and node.outputs[0] in learnt and _is_curved(graph, node)
    }
    graph.nodes = [guarded.get(node.outputs, node) for node in graph.nodes]


def _tests_itself(graph: Graph, condition: int) -> bool:
    """Tell whether a condition reads one array and no other number, as `isnan` does."""
    node = graph.made_by.get(condition)
    if node is None or len(set(node.inputs)) > 1:
        return False
    return graph.dtypes[node.inputs[0]] == np.float64 or _tests_itself(graph, node.inputs[0])


def _is_curved(graph: Graph, node: Node) -> bool:
    """Tell whether a node has derivatives that depend on its operands, and that can be guarded."""
    rule = rule_of(node)
    fractional = all(graph.dtypes[v] == np.float64 for v in node.outputs)
    return fractional and rule.has_curvature and not isinstance(rule, Move | Sum | Cast)


def without_gaps(rows: _T) -> _T:
    """Fill each missing number with the first of its column that is there, or else with 1."""

    def filled(x: Numbers) -> Numbers:
        if x.dtype.kind != "f" or not (gaps := np.isnan(x)).any():
            return x
        first = np.take_along_axis(np.asarray(x), gaps.argmin(0)[None], 0)
        return np.where(gaps, np.where(np.isnan(first), 1.0, first), x)

    found: _T = jax.tree.map(filled, rows)
    return found
