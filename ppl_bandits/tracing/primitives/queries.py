"""Questions about a graph that the rules of its primitives answer."""

from collections.abc import Hashable

import jax

from ppl_bandits.tracing.content import digest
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


def first_equals(graph: Graph, wanted: Variables) -> dict[int, int]:
    """Map each variable on the way to `wanted` to the first one that is computed in the same way.

    The graph merges repeated work itself, but not a node that holds a program, nor equal arrays.
    """
    nodes, variables = graph.needed(wanted)
    seen: dict[Hashable, tuple[int, ...]] = {}
    first = {variable: variable for variable in variables}
    for variable in sorted(variables & graph.arrays.keys()):
        content = (
            graph.shapes[variable],
            graph.dtypes[variable],
            digest([graph.constants[variable]]),
        )
        (first[variable],) = seen.setdefault(content, (variable,))
    for node in nodes:
        like = [jax.ShapeDtypeStruct(graph.shapes[v], graph.dtypes[v]) for v in node.inputs]
        key = Graph(node.apply, *like).fingerprint(), tuple(first[v] for v in node.inputs)
        first |= zip(node.outputs, seen.setdefault(key, node.outputs), strict=True)
    return first


def written_number(graph: Graph, variable: int) -> float | None:
    """Return the number in every element of a variable, if that is written in the code."""
    while (node := graph.made_by.get(variable)) and rule_of(node).keeps_literal:
        variable = node.inputs[0]
    return graph.literal(variable)
