"""Carries marks through one operation, element by element."""

import functools
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Cast, Choice, Contraction, Move, Product
from ppl_bandits.tracing.primitives.table import rule_of

Marks = Mapping[int, Array]
"""Booleans in the shape of each variable that can have a marked element."""

Evaluate = Callable[[int], Array | None]
"""Gives a variable's value, or None if that is not known, as where a latent reaches it."""


def _of(graph: Graph, marks: Marks, variable: int) -> Array:
    return marks[variable] if variable in marks else jnp.zeros(graph.shapes[variable], bool)


def copied(graph: Graph, evaluate: Evaluate, node: Node, marks: Marks) -> Marks:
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


def spread(graph: Graph, evaluate: Evaluate, node: Node, marks: Marks) -> Marks:
    """Mark the node's outputs wherever a marked element of its inputs can change them."""
    rule = rule_of(node)
    marked = [marks[v] for v in node.inputs if v in marks]
    anywhere = jnp.array([x.any() for x in marked]).any()
    moved: Marks = {}
    if isinstance(rule, Choice) and evaluate(node.inputs[0]) is None:
        result = functools.reduce(operator.or_, marked)
    elif isinstance(rule, Move):
        if not marks.keys().isdisjoint(rule.operands(node.inputs)):
            moved = copied(graph, evaluate, node, marks) or dict.fromkeys(node.outputs, anywhere)
        steering = [marks[v] for v in rule.controls(node.inputs) if v in marks]
        result = rule.steered(node, steering) if steering else jnp.array(False)
    elif isinstance(rule, Contraction) or (
        isinstance(rule, Product) and rule.elementwise and rule.divisor is None
    ):
        result = _product(graph, evaluate, node, marks)
    elif rule.settled_by is not None and graph.dtypes[node.outputs[0]] == np.bool_:
        result = _product(graph, evaluate, node, marks, settled_by=rule.settled_by)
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


def _product(
    graph: Graph, evaluate: Evaluate, node: Node, marks: Marks, settled_by: bool = False
) -> Array:
    """Mark a product, except where the other factor is a zero that is not itself marked.

    An `or` is like that, but `settled_by` True.
    """
    rule = rule_of(node)

    def counts(variable: int) -> Array:
        value = evaluate(variable)
        return _of(graph, marks, variable) | (True if value is None else value != settled_by)

    def times(left: Array, right: Array) -> Array:
        if isinstance(rule, Contraction):
            return jax.lax.dot_general(1.0 * left, 1.0 * right, rule.paired_axes(node)) > 0
        return left & right

    a, b = node.inputs
    return times(_of(graph, marks, a), counts(b)) | times(counts(a), _of(graph, marks, b))
