"""Proves which elements of a vector each element of an affine function of it can depend on."""

import math
from collections.abc import Callable, Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.numerics.dissection import Pattern
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Graph, Node, Variables
from ppl_bandits.tracing.primitives.rules import Cast, Contraction, Move, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import HostArray, Integers

MAX_ENTRIES = 2**25
"""The most pairs of a reader and what it reads."""


def pattern_of(rows: Integers, columns: Integers, shape: tuple[int, int]) -> Pattern:
    """Return the pattern that is true at these places."""
    places = np.broadcast_arrays(rows, columns)
    entries = np.ones(places[0].size, bool)
    return sparse.csr_array((entries, [x.ravel() for x in places]), shape=shape)


def composed(outer: Pattern, inner: Pattern) -> Pattern:
    """Return what the readers of `outer` read through `inner`, unless that is too much."""
    _check_entries(int(np.diff(inner.indptr)[outer.indices].sum()))
    return outer @ inner


def _check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise NoProofError(f"over {MAX_ENTRIES:,} pairs of numbers depend on each other")


def dependence(
    graph: Graph, source: int, unknown: Variables, wanted: Sequence[int]
) -> list[Pattern]:
    """Return a pattern `[elements, source]` for each of the variables `wanted`.

    They must be affine in the vector `source`. The patterns hold for any value of the inputs
    `unknown`. A factor that is known to be zero, as in a mask, carries no dependence.
    """
    varying = graph.reached(source)
    unsettled = graph.reached((source, unknown))
    nodes = [node for node in graph.needed(wanted)[0] if node.outputs[0] in varying]

    def tables(first: Array) -> list[list[Array]]:
        return [_tables(graph, node, varying, unsettled, first) for node in nodes]

    size = graph.size(source)
    found = {source: pattern_of(np.arange(size), np.arange(size), (size, size))}
    for node, own in zip(nodes, jax.device_get(once(tables, np.ones(()))), strict=True):
        operands = [found[v] for v in node.inputs if v in varying]
        inner = sparse.vstack(operands, format="csr")
        for variable, links in zip(node.outputs, _links(graph, node, varying, own), strict=True):
            outer = pattern_of(*links, (graph.size(variable), inner.shape[0]))
            found[variable] = composed(outer, inner)
    return [found.get(v, sparse.csr_array((graph.size(v), size), dtype=bool)) for v in wanted]


def _tables(
    graph: Graph, node: Node, varying: Container[int], unsettled: Container[int], first: Array
) -> list[Array]:
    """Return what has to be computed to tell where a node's elements go.

    Elements are numbered from `first`, which is 1. Were it a constant, XLA would do all this work
    in its slow interpreter.
    """
    rule = rule_of(node)

    def numbered(variable: int, skipped: int = 0) -> Array:
        return (first + skipped + jnp.arange(graph.size(variable))).reshape(graph.shapes[variable])

    if any(variable in unsettled for variable in rule.controls(node.inputs)):
        raise NoProofError(f"a latent decides what {node.name!r} takes")
    if isinstance(rule, Product):
        (other,) = (variable for variable in node.inputs if variable not in varying)
        if other in unsettled or rule.divisor is not None:
            return []
        return [graph.run(other, {}) != 0]
    if _is_elementwise(node):
        return []
    if not isinstance(rule, Move | Sum) or rule.carries:
        raise NoProofError(f"the latents pass through {node.name!r}")
    apply = _of_varying(graph, node, varying)
    operands = [variable for variable in node.inputs if variable in varying]
    if isinstance(rule, Move):  # each element of a result has one source
        starts = np.cumsum([0, *map(graph.size, operands)])
        return apply(*map(numbered, operands, starts))
    # Each element of an operand goes into one sum.
    _, transposed = jax.vjp(apply, *map(numbered, operands))
    return list(transposed([numbered(node.outputs[0])]))


def _is_elementwise(node: Node) -> bool:
    rule = rule_of(node)
    adds = isinstance(rule, Sum) and rule.separable and not rule.reduces
    return adds or isinstance(rule, Cast) or (isinstance(rule, Product) and rule.elementwise)


def _of_varying(graph: Graph, node: Node, varying: Container[int]) -> Callable[..., list[Array]]:
    """Return a node as a function of its varying operands, with zeros for its other data."""
    rule = rule_of(node)

    def apply(*given: Array) -> list[Array]:
        remaining = iter(given)
        operands = []
        for place, variable in enumerate(node.inputs):
            if variable in varying:
                operands.append(next(remaining))
            elif rule.is_data(place):
                operands.append(jnp.zeros(graph.shapes[variable]))
            else:
                operands.append(graph.run(variable, {}))
        return list(node.results(*operands).values())

    return apply


def _links(
    graph: Graph, node: Node, varying: Container[int], tables: list[HostArray]
) -> list[tuple[Integers, Integers]]:
    """Pair the elements of each result with those of the varying operands, laid end to end."""
    rule = rule_of(node)
    operands = [variable for variable in node.inputs if variable in varying]
    if isinstance(rule, Move):
        return [_numbers_in(table) for table in tables]
    if _is_elementwise(node):
        shape = graph.shapes[node.outputs[0]]
        (results,) = np.broadcast_to(tables[0] if tables else True, shape).ravel().nonzero()
        starts = np.cumsum([0, *map(graph.size, operands)])
        each = [
            start + np.broadcast_to(_places(graph.shapes[variable]), shape).ravel()[results]
            for variable, start in zip(operands, starts, strict=False)
        ]
        return [(results, np.stack(each))]
    if isinstance(rule, Contraction):
        return [_contracted(graph, node, node.inputs.index(operands[0]), tables)]
    if isinstance(rule, Product):
        return [_solved(node, graph.shapes[operands[0]])]
    sources, results = _numbers_in(np.concatenate([table.ravel() for table in tables]))
    return [(results, sources)]


def _places(shape: tuple[int, ...]) -> Integers:
    return np.arange(math.prod(shape)).reshape(shape)


def _numbers_in(table: HostArray) -> tuple[Integers, Integers]:
    """Return the places of a table that hold an element's number, and those elements."""
    (places,) = (table.ravel() >= 1).nonzero()
    return places, table.ravel()[places].astype(int) - 1


def _contracted(
    graph: Graph, node: Node, side: int, tables: list[HostArray]
) -> tuple[Integers, Integers]:
    """Link each sum of products to its factors on the varying `side`."""
    rule = rule_of(node)
    assert isinstance(rule, Contraction)
    summed, batch = rule.paired_axes(node)

    def arranged(array: HostArray, place: int) -> HostArray:
        """Give an operand the axes `[batch, summed, free]`."""
        leading = [*batch[place], *summed[place]]
        sizes = [math.prod(array.shape[a] for a in axes[place]) for axes in (batch, summed)]
        return np.moveaxis(array, leading, range(len(leading))).reshape(*sizes, -1)

    other = 1 - side
    nonzero = tables[0] if tables else np.ones(graph.shapes[node.inputs[other]], bool)
    nonzero = arranged(nonzero, other)
    factors = arranged(_places(graph.shapes[node.inputs[side]]), side)
    _check_entries(int(nonzero.sum()) * factors.shape[2])
    free = [factors.shape[2], nonzero.shape[2]]
    results = _places((len(factors), free[side], free[other]))
    if side == 0:
        results = results.swapaxes(1, 2)
    in_batch, in_sum, in_other = nonzero.nonzero()
    return results[in_batch, in_other], factors[in_batch, in_sum]


def _solved(node: Node, shape: tuple[int, ...]) -> tuple[Integers, Integers]:
    """Link each element of a triangular system's solution to all of its right-hand side."""
    systems = np.moveaxis(_places(shape), rule_of(node).solved_axis(node), -1)
    _check_entries(systems.size * systems.shape[-1])
    return systems[..., None], systems[..., None, :]
