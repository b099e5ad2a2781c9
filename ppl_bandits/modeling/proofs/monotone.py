"""Proves that a score only rises, or only falls, with one affine form of the features."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.proofs.labels import label_graph
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows, Score
from ppl_bandits.tracing.graph import Graph, Node, assign

# Primitives that are strictly monotone in an input while any other is constant: which way they go.
_MONOTONE = {
    (name, 0): 1
    for name in "logistic exp exp2 expm1 log log1p tanh erf atan asinh sinh sqrt div add sub mul "
    "reshape squeeze broadcast_in_dim transpose copy reduce_sum".split()
} | {("add", 1): 1, ("mul", 1): 1, ("sub", 1): -1, ("neg", 0): -1, ("erfc", 0): -1}


def _is_nan(graph: Graph, made_by: dict[int, Node], variable: int) -> bool:
    node = made_by.get(variable)
    if node is not None:
        kept = node.primitive.name in ("broadcast_in_dim", "convert_element_type")
        return kept and _is_nan(graph, made_by, node.inputs[0])
    value = graph.literal(variable)
    return value is not None and math.isnan(value)


def uphill(score: Score, rows: Rows) -> Array | None:
    """Return the direction `[rows, dim]` in which the score rises, or None without a proof.

    It is the slope of the affine form itself, so a link that has saturated does not hide it.
    """
    graph = Graph(score, take(rows, slice(1)), open_ended=True)
    labels = label_graph(graph, {"features": graph.inputs[0].features})
    made_by = {variable: node for node in graph.nodes for variable in node.outputs}
    variable = graph.outputs
    sign = 1
    factors = []
    while not labels[variable].affine:
        node = made_by[variable]
        name = node.primitive.name
        if name == "select_n":  # a choice of NaN ranks nothing, and is reported where it is met
            kept = [v for v in node.inputs[1:] if not _is_nan(graph, made_by, v)]
            if len(kept) == 1:
                variable = kept[0]
                continue
        varying = [place for place, v in enumerate(node.inputs) if labels[v].sites]
        if len(varying) > 1 or (name, varying[0]) not in _MONOTONE:
            return None
        variable = node.inputs[varying[0]]
        sign = sign * _MONOTONE[name, varying[0]]
        if math.prod(graph.shapes[variable]) != 1:
            return None
        if name in ("mul", "div"):
            factors.append(node.inputs[1 - varying[0]])

    def form(features: Array, row: Rows) -> Array:
        known = assign(graph.inputs[0], take(row._replace(features=features), None))
        affine, constants = graph.run((variable, factors), known)
        signed: Array = sign * math.prod(jnp.sign(x).sum() for x in constants) * affine.sum()
        return signed.astype(float)

    slopes: Array = jax.vmap(jax.grad(form))(rows.features, rows)
    return slopes
