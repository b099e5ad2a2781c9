"""Proves that a function only rises, or only falls, with one affine form of its argument."""

import math
from collections.abc import Callable

from jax import Array

from ppl_bandits.modeling.graph import Graph
from ppl_bandits.modeling.labels import label_graph

# Primitives that are strictly monotone in the input given, while any others are constant.
_MONOTONE = dict.fromkeys(
    "logistic exp exp2 expm1 log log1p tanh erf erfc atan asinh sinh sqrt neg div "
    "reshape squeeze broadcast_in_dim transpose copy reduce_sum".split(),
    (0,),
) | dict.fromkeys(("add", "sub", "mul"), (0, 1))


def is_monotone_in_affine(function: Callable[[Array], Array], x: Array) -> bool:
    """Tell whether a function with a single result is so proved. It may close over tracers."""
    graph = Graph(function, x, open_ended=True)
    labels = label_graph(graph, {"x": graph.inputs[0]})
    made_by = {variable: node for node in graph.nodes for variable in node.outputs}
    variable = graph.outputs
    while not labels[variable].affine:
        node = made_by[variable]
        varying = [place for place, v in enumerate(node.inputs) if labels[v].sites]
        if len(varying) > 1 or varying[0] not in _MONOTONE.get(node.primitive.name, ()):
            return False
        variable = node.inputs[varying[0]]
        if math.prod(graph.shapes[variable]) != 1:
            return False
    return True
