"""Proves that a score only rises, or only falls, with one affine form of the features."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows, Score
from ppl_bandits.tracing.graph import Graph, assign
from ppl_bandits.tracing.primitives.queries import written_number
from ppl_bandits.tracing.primitives.rules import (
    Choice,
    Product,
)
from ppl_bandits.tracing.primitives.table import rule_of


def _is_nan(graph: Graph, variable: int) -> bool:
    value = written_number(graph, variable)
    return value is not None and math.isnan(value)


def uphill(score: Score, rows: Rows) -> Array | None:
    """Return the direction `[rows, dim]` in which the score rises, or None without a proof.

    It is the slope of the affine form itself, so a link that has saturated does not hide it.
    """
    graph = Graph(score, take(rows, slice(1)), open_ended=True)
    labels = label_graph(graph, {"features": graph.inputs[0].features})
    variable = graph.outputs
    sign = 1
    factors = []
    while not labels[variable].affine:
        node = graph.made_by[variable]
        rule = rule_of(node)
        # A choice of NaN ranks nothing, and is reported where it is met.
        if isinstance(rule, Choice):
            kept = [v for v in rule.operands(node.inputs) if not _is_nan(graph, v)]
            if len(kept) == 1:
                variable = kept[0]
                continue
        place, *others = (place for place, v in enumerate(node.inputs) if labels[v].sites)
        variable = node.inputs[place]
        sign *= rule.slope(place)
        if others or not sign or graph.size(variable) != 1:
            return None
        if isinstance(rule, Product):
            factors.append(node.inputs[1 - place])

    def form(features: Array, row: Rows) -> Array:
        known = assign(graph.inputs[0], take(row._replace(features=features), None))
        affine, constants = graph.run((variable, factors), known)
        signed: Array = sign * math.prod(jnp.sign(x).sum() for x in constants) * affine.sum()
        return signed.astype(float)

    slopes: Array = jax.vmap(jax.grad(form))(rows.features, rows)
    return slopes
