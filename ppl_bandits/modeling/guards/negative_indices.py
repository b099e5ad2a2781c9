"""Finds rows whose own negative numbers index an array, which JAX would count from the end.

Marks pass through the graph element by element, in two stages: from the negative numbers of the
inputs to the indices that copy them, and from what those indices look up to the result. Only
variables that no latent reaches are ever computed.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.proofs.labels import MOVES
from ppl_bandits.tracing.graph import Graph, Node, Variables

Marks = dict[int, Array]
"""Booleans in the shape of each variable that can have a marked element."""

Evaluate = Callable[[int], Array | None]
"""Gives a variable's value for the row, or None if a latent reaches it."""

_COPIES = MOVES | {"convert_element_type": slice(None)}
_LOOKUPS = ("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add")
# These keep their input's shape, but not each element to itself.
_MIXING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "scan", "while")


def counts_from_end(
    graph: Graph, wanted: Variables, inputs: Variables, evaluate: Evaluate
) -> Array:
    """Tell whether `wanted` depends on a lookup by a negative number copied from `inputs`.

    An index that the model computes does not count, nor does a lookup that it masks out.
    """
    nodes = graph.needed(wanted)[0]
    wraps = _wraps(graph, nodes)
    sources = {v: evaluate(v) for v in jax.tree.leaves(inputs) if graph.depends(wraps, v)}
    negative = {v: x < 0 for v, x in sources.items() if x is not None}
    for node in graph.needed(wraps)[0]:
        data = node.inputs[_COPIES.get(node.primitive.name, slice(0))]
        if not negative.keys().isdisjoint(data):
            negative |= _copied(graph, node, negative, evaluate)
    marks: Marks = {}
    for node in nodes:
        if not marks.keys().isdisjoint(node.inputs):
            marks |= _spread(graph, node, marks, evaluate)
        if (wrapped := node.outputs[0]) in wraps and node.inputs[1] in negative:
            below = evaluate(node.inputs[0])
            if below is not None:
                marks[wrapped] = marks.get(wrapped, False) | (below & negative[node.inputs[1]])
    return jnp.array([marks[v].any() for v in jax.tree.leaves(wanted) if v in marks], bool).any()


def _wraps(graph: Graph, nodes: list[Node]) -> list[int]:
    """Return the results of the `where(i < 0, i + size, i)` that JAX puts before a lookup."""
    made_by = {variable: node for node in nodes for variable in node.outputs}
    indices = set[int]()
    found = []
    for node in reversed(nodes):
        name = node.primitive.name
        if name in _LOOKUPS:
            indices.update(node.inputs[2 if name == "dynamic_update_slice" else 1 :])
        elif indices.isdisjoint(node.outputs):
            continue
        elif name == "select_n":
            test = made_by.get(node.inputs[0])
            if test and test.primitive.name == "lt" and test.inputs[0] == node.inputs[1]:
                found.append(node.outputs[0])
        elif name in _COPIES:
            indices.update(node.inputs)
    return found


def _of(graph: Graph, marks: Marks, variable: int) -> Array:
    return marks[variable] if variable in marks else jnp.zeros(graph.shapes[variable], bool)


def _copied(graph: Graph, node: Node, marks: Marks, evaluate: Evaluate) -> Marks:
    """Move the marks as the node moves elements; give none if a latent decides where to."""
    name = node.primitive.name
    params = node.params
    if name == "convert_element_type":
        return {node.outputs[0]: marks[node.inputs[0]]}
    data = range(len(node.inputs))[MOVES[name]]
    operands = [
        _of(graph, marks, v) if place in data else evaluate(v)
        for place, v in enumerate(node.inputs)
    ]
    if any(operand is None for operand in operands):
        return {}
    if name == "gather":
        params = params | {"fill_value": False}
    result = node.primitive.bind(*operands, **params)
    results = result if node.primitive.multiple_results else [result]
    return dict(zip(node.outputs, results, strict=True))


def _spread(graph: Graph, node: Node, marks: Marks, evaluate: Evaluate) -> Marks:
    """Mark the node's outputs wherever a marked element of its inputs can change them."""
    name = node.primitive.name
    params = node.params
    shape = graph.shapes[node.outputs[0]]
    marked = [marks[v] for v in node.inputs if v in marks]
    anywhere = jnp.array([x.any() for x in marked]).any()
    elementwise = name not in _MIXING and all(
        len(graph.shapes[v]) in (0, len(shape))
        and all(a in (1, b) for a, b in zip(graph.shapes[v], shape, strict=False))
        for v in node.inputs
    )
    if name in MOVES:
        data = node.inputs[MOVES[name]]
        moved = {}
        if not marks.keys().isdisjoint(data):
            moved = _copied(graph, node, marks, evaluate) or dict.fromkeys(node.outputs, anywhere)
        choosing = [marks[v] for v in node.inputs if v in marks and v not in data]
        if not choosing:
            result = jnp.array(False)
        elif name == "gather":
            result = jnp.expand_dims(choosing[0].any(-1), params["dimension_numbers"].offset_dims)
        else:
            result = choosing[0] if name == "select_n" else jnp.array(choosing).any()
        return {
            v: jnp.broadcast_to(result | moved.get(v, False), graph.shapes[v]) for v in node.outputs
        }
    if name in ("mul", "dot_general"):
        result = _product(graph, node, marks, evaluate)
    elif name.startswith("reduce_") and "axes" in params:
        result = marked[0].any(params["axes"])
    elif elementwise and len(node.outputs) == 1:
        result = functools.reduce(operator.or_, marked)
    else:
        result = anywhere
    return {v: jnp.broadcast_to(result, graph.shapes[v]) for v in node.outputs}


def _product(graph: Graph, node: Node, marks: Marks, evaluate: Evaluate) -> Array:
    """Mark a product, except where the other factor is a zero that is not itself marked."""

    def counts(variable: int) -> Array:
        value = evaluate(variable)
        return _of(graph, marks, variable) | (True if value is None else value != 0)

    def times(left: Array, right: Array) -> Array:
        if node.primitive.name == "mul":
            return left & right
        return jax.lax.dot_general(1.0 * left, 1.0 * right, node.params["dimension_numbers"]) > 0

    a, b = node.inputs
    return times(_of(graph, marks, a), counts(b)) | times(counts(a), _of(graph, marks, b))
