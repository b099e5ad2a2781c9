"""Finds in a graph any statistic over rows that each row then reads.

Trial rows would miss one that waits for other data, as `x / maximum(x.max(), 1000)` does.
"""

import jax

from ppl_bandits.tracing.graph import Graph, Node, Variables
from ppl_bandits.tracing.primitives.rules import Contraction, Nested, Sum
from ppl_bandits.tracing.primitives.table import rule_of


def coupled_variables(graph: Graph, rows: Variables) -> set[int]:
    """Return the variables in which a row has read a statistic of the others.

    `rows` are inputs with a first axis of rows, whose length is that of no other axis of theirs.
    The rows are followed for as long as an axis has that length.
    """
    by_row = set(jax.tree.leaves(rows))
    count = graph.shapes[min(by_row)][0]
    statistics = set[int]()
    pooled = set[int]()
    coupled = set[int]()
    for node in graph.nodes:
        read = [v for v in node.inputs if v in by_row]
        keeps_rows = bool(read) and count in graph.shapes[node.outputs[0]]
        if keeps_rows:
            by_row.update(v for v in node.outputs if count in graph.shapes[v])
        if read and _runs_over_rows(graph, node, read, count):
            (coupled if keeps_rows else statistics).update(node.outputs)
        elif keeps_rows and _may_cancel(graph, node, statistics):
            continue
        elif not (statistics.isdisjoint(node.inputs) and pooled.isdisjoint(node.inputs)):
            (coupled if keeps_rows else pooled).update(node.outputs)
    return graph.reached(list(coupled))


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
    return rule.carries and node.params.get("axis") == shapes[0].index(count)


def _may_cancel(graph: Graph, node: Node, statistics: set[int]) -> bool:
    """Tell whether a node uses a statistic in a way that often changes nothing.

    A branch may only check its input, and `x - x.max()` cancels in a softmax. Trial rows decide.
    """
    rule = rule_of(node)
    if isinstance(rule, Sum) and rule.slope(1) < 0 and node.inputs[1] in statistics:
        return graph.made_by[node.inputs[1]].inputs == node.inputs[:1]
    return isinstance(rule, Nested)
