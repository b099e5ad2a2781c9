"""Questions about a graph that the rules of its primitives answer."""

import jax.numpy as jnp
from jax import Array

from ppl_bandits.tracing.graph import Graph, Node, Traced, Variables, assign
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


def inside(found: list[Lookup], indices: list[Array]) -> Array:
    """Tell whether the values of the lookups' variables are all in range."""
    good = jnp.array(True)
    for index, lookup in zip(indices, found, strict=True):
        good &= ((index >= 0) & (index <= lookup.limit)).all()
    return good


def stays_in_bounds(function: Traced, *args: object) -> Array:
    """Tell whether a traced function indexes within bounds on these arguments."""
    graph = function.graph
    found = lookups(graph, graph.outputs)
    known = function.arrays | assign(graph.inputs, args)
    return inside(found, graph.run([lookup.variable for lookup in found], known))


def written_number(graph: Graph, variable: int) -> float | None:
    """Return the number in every element of a variable, if that is written in the code."""
    while (node := graph.made_by.get(variable)) and rule_of(node).keeps_literal:
        variable = node.inputs[0]
    return graph.literal(variable)
