"""Finds the indices in a graph, which JAX would clamp in silence were they out of range."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.tracing.graph import Graph, Node, Traced, Variables, assign
from ppl_bandits.types import Integers

Lookup = tuple[int, Integers]
"""An index variable, and the largest value that it may take."""


def lookups(graph: Graph, wanted: Variables) -> list[Lookup]:
    """Return the lookups on the way to the variables `wanted`."""
    found: list[Lookup] = []
    for node in lookup_nodes(graph, wanted):
        name = node.primitive.name
        params = node.params
        limits = np.subtract(graph.shapes[node.inputs[0]], params["slice_sizes"])
        if name == "dynamic_slice":
            found += zip(node.inputs[1:], limits, strict=True)
        elif params["mode"] != jax.lax.GatherScatterMode.CLIP and params["fill_value"] != 0:
            found.append(
                (node.inputs[1], limits[list(params["dimension_numbers"].start_index_map)])
            )
    return found


def lookup_nodes(graph: Graph, wanted: Variables) -> list[Node]:
    """Return the operations that index an array on the way to the variables `wanted`."""
    return [n for n in graph.needed(wanted)[0] if n.primitive.name in ("gather", "dynamic_slice")]


def inside(found: list[Lookup], indices: list[Array]) -> Array:
    """Tell whether the values of the lookups' variables are all in range."""
    good = jnp.array(True)
    for index, (_, limit) in zip(indices, found, strict=True):
        good &= ((index >= 0) & (index <= limit)).all()
    return good


def stays_in_bounds(function: Traced, *args: object) -> Array:
    """Tell whether a traced function indexes within bounds on these arguments."""
    graph = function.graph
    found = lookups(graph, graph.outputs)
    known = function.arrays | assign(graph.inputs, args)
    return inside(found, graph.run([variable for variable, _ in found], known))
