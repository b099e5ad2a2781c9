"""Proves that a variable is never positive, from bounds on all that it is computed from."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.modeling.model import Model
from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Cast, Move, Power, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of


class _Bounds(NamedTuple):
    """No element of a variable lies outside these."""

    low: float = -math.inf
    high: float = math.inf

    def signs(self) -> "_Bounds":
        """Widen the bounds to those of any positive multiple."""
        return _Bounds(-math.inf if self.low < 0 else 0, math.inf if self.high > 0 else 0)


def is_negative(model: Model, variable: int, ones: Collection[int]) -> bool:
    """Tell whether a variable is at most 0 for any latents, where some others are `ones`."""
    graph = model.graph
    known = dict.fromkeys(ones, _Bounds(1, 1))
    read = graph.needed(variable, known)[1]
    for name, constrained in model.outputs.constrained.items():
        if (latent := model.inputs.latents[name]) in read:
            known[latent] = _followed(graph, constrained, {})
    low, high = _followed(graph, variable, known)
    return low < 0 and high <= 0


def _followed(graph: Graph, variable: int, given: Mapping[int, _Bounds]) -> _Bounds:
    nodes, read = graph.needed(variable, given)
    found = {v: _of_numbers(graph.constants[v]) for v in read & graph.constants.keys()}
    found |= given
    for node in nodes:
        inputs = [found.get(v, _Bounds()) for v in node.inputs]
        found |= dict.fromkeys(node.outputs, _of_result(graph, node, inputs))
    return found.get(variable, _Bounds())


def _of_numbers(numbers: object) -> _Bounds:
    if not isinstance(numbers, np.ndarray) or not numbers.size:  # as a random key
        return _Bounds()
    return _around(numbers.real.astype(float))


def _around(numbers: Sequence[float] | Sequence[_Bounds] | np.ndarray) -> _Bounds:
    """Return the least and the greatest of some numbers, or no bounds if one is NaN."""
    low = float(np.min(numbers))
    return _Bounds() if math.isnan(low) else _Bounds(low, float(np.max(numbers)))


def _times(left: _Bounds, right: _Bounds) -> _Bounds:
    return _around([a * b if a and b else 0 for a in left for b in right])


def _of_result(graph: Graph, node: Node, inputs: list[_Bounds]) -> _Bounds:
    rule = rule_of(node)
    operands = rule.operands(inputs)
    match rule:
        case Move() if (filled := rule.fill(node)) is None or math.isnan(filled):
            return _around(operands)
        case Cast() if graph.dtypes[node.outputs[0]] == np.float64:
            return operands[0]
        case Sum() if rule.separable and rule.reduces:
            return operands[0].signs()
        case Sum() if rule.separable:
            terms = [_around([rule.slope(n) * end for end in x]) for n, x in enumerate(operands)]
            return _around([sum(ends) for ends in zip(*terms, strict=True)])
        case Product() if rule.elementwise and rule.divisor is None:
            return _times(*operands)
        case Product() if rule.separable:
            return _times(*operands).signs()
        case Power() if rule.separable:
            exponent = rule.exponent_of(graph, node)
            if rule.exponent and exponent is None:
                return _Bounds(operands[0].signs().low)
            return operands[0].signs() if exponent and exponent % 2 == 1 else _Bounds(0)
    if rule.picks:
        return _around(operands)
    if rule.on_host is None:
        return _Bounds()
    with np.errstate(all="ignore"):
        return _around(rule.on_host(np.array(operands[0], float)))
