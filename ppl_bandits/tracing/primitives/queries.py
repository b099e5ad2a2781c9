"""Questions about a graph that the rules of its primitives answer."""

from ppl_bandits.tracing.graph import Graph, Node, Variables
from ppl_bandits.tracing.primitives.rules import Lookup
from ppl_bandits.tracing.primitives.table import rule_of


def lookup_nodes(graph: Graph, wanted: Variables) -> list[Node]:
    """Return the operations that read an array at indices, on the way to `wanted`."""
    return [node for node in graph.needed(wanted)[0] if rule_of(node).limits]


def lookups(graph: Graph, wanted: Variables) -> list[Lookup]:
    """Return the indices on the way to `wanted` that JAX would clamp, were they out of range."""
    found = []
    for node in graph.needed(wanted)[0]:
        if limits := rule_of(node).limits:
            found += limits(graph, node)
    return found


def written_number(graph: Graph, variable: int) -> float | None:
    """Return the number in every element of a variable, if that is written in the code."""
    while (node := graph.made_by.get(variable)) and rule_of(node).keeps_literal:
        variable = node.inputs[0]
    return graph.literal(variable)
