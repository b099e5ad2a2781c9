"""Finds rows whose own negative numbers index an array, which JAX would count from the end.

Marks pass through the graph element by element, in two stages: from the negative numbers of the
inputs to the indices that copy them, and from what those indices look up to the result. Only
variables that no latent reaches are ever computed.
"""

import functools
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.tracing.graph import Graph, Node, Variables, carry
from ppl_bandits.tracing.primitives.rules import (
    Cast,
    Choice,
    Contraction,
    Move,
    Product,
)
from ppl_bandits.tracing.primitives.table import rule_of

Marks = Mapping[int, Array]
"""Booleans in the shape of each variable that can have a marked element."""

Evaluate = Callable[[int], Array | None]
"""Gives a variable's value for the row, or None if a latent reaches it."""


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
    negative = carry(negative, graph.needed(wraps)[0], functools.partial(_copied, graph, evaluate))
    wrapped = {}
    for variable in wraps:
        test, index, *_ = graph.made_by[variable].inputs
        if index in negative and (below := evaluate(test)) is not None:
            wrapped[variable] = below & negative[index]

    def step(node: Node, marks: Marks) -> Marks:
        spread = _spread(graph, evaluate, node, marks)
        return {v: x | wrapped[v] if v in wrapped else x for v, x in spread.items()}

    marks = carry(wrapped, nodes, step)
    return jnp.array([marks[v].any() for v in jax.tree.leaves(wanted) if v in marks], bool).any()


def _wraps(graph: Graph, nodes: list[Node]) -> list[int]:
    """Return the results of the `where(i < 0, i + size, i)` that JAX puts before a lookup."""
    indices = [rule_of(node).controls(node.inputs) for node in nodes if rule_of(node).indexes]

    def passes_on(node: Node) -> bool:
        rule = rule_of(node)
        return isinstance(rule, Move | Cast) and not (rule.indexes or isinstance(rule, Choice))

    def is_wrap(node: Node | None) -> bool:
        if node is None or not isinstance(rule_of(node), Choice):
            return False
        test = graph.made_by.get(node.inputs[0])
        return test is not None and rule_of(test).is_less and test.inputs[0] == node.inputs[1]

    sources = graph.needed(indices, through=passes_on)[1]
    return [variable for variable in sorted(sources) if is_wrap(graph.made_by.get(variable))]


def _of(graph: Graph, marks: Marks, variable: int) -> Array:
    return marks[variable] if variable in marks else jnp.zeros(graph.shapes[variable], bool)


def _copied(graph: Graph, evaluate: Evaluate, node: Node, marks: Marks) -> Marks:
    """Move the marks as the node moves elements; give none if a latent decides where to."""
    rule = rule_of(node)
    if isinstance(rule, Cast):
        return {node.outputs[0]: marks[node.inputs[0]]}
    if not isinstance(rule, Move) or marks.keys().isdisjoint(rule.operands(node.inputs)):
        return {}
    operands = []
    for place, variable in enumerate(node.inputs):
        operand = _of(graph, marks, variable) if rule.is_data(place) else evaluate(variable)
        if operand is None:
            return {}
        operands.append(operand)
    return rule.moved(node, operands)


def _spread(graph: Graph, evaluate: Evaluate, node: Node, marks: Marks) -> Marks:
    """Mark the node's outputs wherever a marked element of its inputs can change them."""
    rule = rule_of(node)
    marked = [marks[v] for v in node.inputs if v in marks]
    anywhere = jnp.array([x.any() for x in marked]).any()
    moved: Marks = {}
    if isinstance(rule, Move):
        if not marks.keys().isdisjoint(rule.operands(node.inputs)):
            moved = _copied(graph, evaluate, node, marks) or dict.fromkeys(node.outputs, anywhere)
        steering = [marks[v] for v in rule.controls(node.inputs) if v in marks]
        result = rule.steered(node, steering) if steering else jnp.array(False)
    elif isinstance(rule, Contraction) or (
        isinstance(rule, Product) and rule.elementwise and rule.divisor is None
    ):
        result = _product(graph, evaluate, node, marks)
    elif rule.reduces:
        result = marked[0].any(rule.axes(node))
    elif not rule.mixes and _looks_elementwise(graph, node):
        result = functools.reduce(operator.or_, marked)
    else:
        result = anywhere
    return {
        v: jnp.broadcast_to(result | moved[v] if moved else result, graph.shapes[v])
        for v in node.outputs
    }


def _looks_elementwise(graph: Graph, node: Node) -> bool:
    """Tell whether a node has one result, to whose shape each input broadcasts."""
    result = graph.shapes[node.outputs[0]]
    return len(node.outputs) == 1 and all(
        len(graph.shapes[v]) in (0, len(result))
        and all(a in (1, b) for a, b in zip(graph.shapes[v], result, strict=False))
        for v in node.inputs
    )


def _product(graph: Graph, evaluate: Evaluate, node: Node, marks: Marks) -> Array:
    """Mark a product, except where the other factor is a zero that is not itself marked."""
    rule = rule_of(node)

    def counts(variable: int) -> Array:
        value = evaluate(variable)
        return _of(graph, marks, variable) | (True if value is None else value != 0)

    def times(left: Array, right: Array) -> Array:
        if isinstance(rule, Contraction):
            return jax.lax.dot_general(1.0 * left, 1.0 * right, rule.paired_axes(node)) > 0
        return left & right

    a, b = node.inputs
    return times(_of(graph, marks, a), counts(b)) | times(counts(a), _of(graph, marks, b))
