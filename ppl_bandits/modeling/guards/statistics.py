"""Finds in a graph any statistic over rows that each row then reads.

Trial rows would miss one that waits for other data, as `x / maximum(x.max(), 1000)` does.
"""

from typing import NamedTuple

import jax

from ppl_bandits.tracing.graph import Graph, Node, Variables
from ppl_bandits.tracing.primitives.rules import Contraction, Nested, Sum
from ppl_bandits.tracing.primitives.table import rule_of


class Links(NamedTuple):
    """The variables of a graph in which rows meet."""

    certain: set[int]
    """A row has read a statistic of the others."""
    possible: set[int]
    """The rows have been cut up or rearranged, as for a lag, so that only a trial can tell."""


def links_between(graph: Graph, rows: Variables) -> Links:
    """Follow some inputs with a first axis of rows, for as long as an axis has that length."""
    by_row = set(jax.tree.leaves(rows))
    count = graph.shapes[min(by_row)][0]
    pooled = set[int]()
    certain: list[int] = []
    possible: list[int] = []
    for node in graph.nodes:
        read = [v for v in node.inputs if v in by_row]
        if not read:
            if not pooled.isdisjoint(node.inputs):
                pooled.update(node.outputs)
            continue
        kept = [v for v in node.outputs if count in graph.shapes[v]]
        by_row.update(kept)
        rule = rule_of(node)
        if _runs_over_rows(graph, node, read, count):
            certain += kept
            pooled.update(node.outputs)
        elif not pooled.isdisjoint(node.inputs):
            if _may_cancel(graph, node):
                possible += node.outputs
            else:
                certain += kept
        elif not kept or rule.mixes or (rule.indexes and node.inputs[0] in by_row):
            possible += node.outputs
    return Links(graph.reached(certain), graph.reached(possible))


def _runs_over_rows(graph: Graph, node: Node, read: list[int], count: int) -> bool:
    """Tell whether a node combines the rows. One with two axes of their length may not."""
    rule = rule_of(node)
    shapes = [graph.shapes[v] for v in read]
    if any(shape.count(count) > 1 for shape in shapes):
        return False
    if isinstance(rule, Contraction):
        return count not in graph.shapes[node.outputs[0]]
    if rule.reduces:
        return shapes[0].index(count) in rule.axes(node)
    return rule.running_axis(node) == shapes[0].index(count)


def _may_cancel(graph: Graph, node: Node) -> bool:
    """Tell whether a node uses a statistic in a way that often changes nothing.

    A branch may only check its input, and `x - x.max()` cancels in a softmax. Trial rows decide.
    """
    rule = rule_of(node)
    if isinstance(rule, Sum) and rule.slope(1) < 0:
        source = graph.made_by.get(node.inputs[1])
        return source is not None and source.inputs == node.inputs[:1]
    return isinstance(rule, Nested)
