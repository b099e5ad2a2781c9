"""Proves that variables are never positive, or never negative."""

import math
from collections.abc import Mapping

import numpy as np

from ppl_bandits.modeling.model import Model
from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Cast, Move, Power, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of

Signs = frozenset[int]
"""Which of -1 and 1 the sign of an element can be. Any element may be 0."""

POSITIVE = frozenset({1})
NEGATIVE = frozenset({-1})
_EITHER = POSITIVE | NEGATIVE


def signs_of(model: Model, variable: int, given: Mapping[int, Signs]) -> Signs:
    """Return the signs that a variable can have for any latents, where some others are `given`."""
    graph = model.graph
    known = dict(given)
    read = graph.needed(variable, known)[1]
    for name, constrained in model.outputs.constrained.items():
        if (latent := model.inputs.latents[name]) in read:
            known[latent] = _followed(graph, constrained, {})
    return _followed(graph, variable, known)


def _followed(graph: Graph, variable: int, given: Mapping[int, Signs]) -> Signs:
    nodes, read = graph.needed(variable, given)
    found = {v: _of_numbers(graph.constants[v]) for v in read & graph.constants.keys()}
    found |= given
    for node in nodes:
        inputs = [found.get(v, _EITHER) for v in node.inputs]
        found |= dict.fromkeys(node.outputs, _of_result(graph, node, inputs))
    return found.get(variable, _EITHER)


def _of_numbers(numbers: object) -> Signs:
    if not isinstance(numbers, np.ndarray):  # a random key
        return _EITHER
    return frozenset(sign for sign in _EITHER if (sign * numbers.astype(float) > 0).any())


def _of_result(graph: Graph, node: Node, inputs: list[Signs]) -> Signs:
    rule = rule_of(node)
    operands = rule.operands(inputs)
    together = Signs().union(*operands)
    match rule:
        case Move() if (filled := rule.fill(node)) is None or math.isnan(filled):
            return together
        case Cast() if graph.dtypes[node.outputs[0]] == np.float64:
            return together
        case Sum() if rule.separable:
            return frozenset(rule.slope(n) * x for n, signs in enumerate(operands) for x in signs)
        case Product() if rule.separable:
            return frozenset(left * right for left in operands[0] for right in operands[1])
        case Power() if rule.separable:
            exponent = rule.exponent_of(graph, node)
            if rule.exponent and exponent is None:
                return POSITIVE | together
            return together if exponent and exponent % 2 == 1 else POSITIVE
    if rule.picks:
        return together
    return POSITIVE if rule.link else _EITHER
