"""Proves how each variable of a graph depends on the latents.

Facts are carried forward one primitive at a time. A primitive without a rule keeps none, so
a fact that is stated holds for every input.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np

from ppl_bandits.families.priors import CountPrior, ScalarPrior
from ppl_bandits.tracing.graph import Graph, Node, carry
from ppl_bandits.tracing.primitives.rules import (
    Cast,
    Loop,
    Move,
    Power,
    Product,
    Sum,
)
from ppl_bandits.tracing.primitives.table import rule_of


@dataclasses.dataclass(frozen=True)
class Label:
    """What is proved about every element of one variable."""

    sites: frozenset[str] = frozenset()
    """The latents that it depends on; none for a constant."""
    zero: bool = False
    copy: bool = False
    """It equals one element of a latent."""
    whole: bool = False
    """It is a copy that keeps its latent's last axis complete and in order."""
    affine: bool = True
    power: float | None = None
    """It is a constant times this power of one element of its only latent."""
    link: str | None = None
    """It is this function of an affine term (for `exp`, times a constant)."""
    source: int | None = None
    """The variable of that affine term, where it is a single number and there is no factor."""
    cause: str = ""
    """The primitive at which it stopped being a copy, or later stopped being affine."""

    def is_conjugate(self, prior: CountPrior) -> bool:
        """Tell whether a likelihood that takes this as its argument keeps a prior's family."""
        if not isinstance(prior, ScalarPrior):
            return self.whole
        return self.copy or (prior.takes_exposure and self.power == 1 and self.affine)


def label_graph(
    graph: Graph, latents: Mapping[str, int], scalars: Collection[str] = ()
) -> list[Label]:
    """Label every variable, treating all inputs but `latents` as constants.

    The powers of `scalars` are those that hold when all their elements are equal.
    """
    seeds = {
        variable: Label(frozenset({name}), copy=True, whole=True, power=1.0)
        for name, variable in latents.items()
    }
    single = {name for name, variable in latents.items() if graph.size(variable) == 1}
    return _propagated(graph, seeds, single.union(scalars))


def _propagated(graph: Graph, seeds: Mapping[int, Label], scalars: set[str]) -> list[Label]:
    constant = Label()

    def step(node: Node, labels: Mapping[int, Label]) -> dict[int, Label]:
        label = _label(graph, node, [labels.get(v, constant) for v in node.inputs], scalars)
        return {variable: seeds.get(variable, label) for variable in node.outputs}

    zeros = {
        variable: Label(zero=True)
        for variable, value in graph.constants.items()
        if isinstance(value, np.ndarray) and not value.ndim and value == 0
    }
    found = carry({**seeds, **zeros}, graph.nodes, step)
    return [found.get(variable, constant) for variable in range(len(graph.shapes))]


def _loops_affinely(body: Graph, carried: list[int], inputs: list[Label]) -> bool:
    """Tell whether every step of a loop is affine in the latents, as an autoregression's is."""
    seeds = {v: Label(x.sites, affine=x.affine) for v, x in zip(body.inputs, inputs, strict=True)}
    while True:
        labels = _propagated(body, seeds, set())
        results = [labels[v] for v in body.outputs]
        grown = {
            v: Label(seeds[v].sites | result.sites)
            for v, result in zip(carried, results, strict=False)
            if not result.sites <= seeds[v].sites
        }
        if not (affine := all(x.affine for x in (*inputs, *results))) or not grown:
            return affine
        seeds |= grown


def _label(graph: Graph, node: Node, inputs: list[Label], scalars: set[str]) -> Label:
    rule = rule_of(node)
    sites = frozenset[str]().union(*(label.sites for label in inputs))
    first = inputs[0]
    if not sites:
        return Label(zero=rule.keeps_literal and first.zero)
    lost = next((label.cause for label in inputs if not label.affine), node.name)
    other = Label(sites, affine=False, cause=lost)
    if any(label.sites for label in rule.controls(inputs)):
        return other  # a latent decides which elements are taken, or their power
    operands = rule.operands(inputs)
    scalar = len(sites) == 1 and sites <= scalars

    match rule:
        case Cast() if graph.dtypes[node.outputs[0]] == np.float64:
            return first
        case Move():
            return _moved(graph, node, rule, operands, other)
        case Sum():
            return _linear(operands, other, _common_power(operands, sites) if scalar else None)
        case Product():
            return _product(rule, operands, other, scalar and rule.is_homogeneous(node))
        case Loop() if _loops_affinely(*rule.body(graph, node), inputs):
            return Label(sites, cause=node.name)
        case Power() if rule.exponent and (rule.elementwise or scalar):
            exponent = rule.exponent(graph, node)
            if exponent is not None and first.power is not None:
                return dataclasses.replace(other, power=first.power * exponent)
    if rule.link and first.affine:
        source = node.inputs[0] if graph.size(node.inputs[0]) == 1 else None
        return dataclasses.replace(other, link=rule.link, source=source)
    return other


def _common_power(operands: list[Label], sites: frozenset[str]) -> float | None:
    powers = {label.power for label in operands if not label.zero}
    return powers.pop() if len(powers) == 1 and len(sites) == 1 else None


def _linear(operands: list[Label], other: Label, power: float | None) -> Label:
    if not all(label.affine for label in operands):
        return dataclasses.replace(other, power=power)
    cause = next((label.cause for label in operands if label.cause), other.cause)
    return Label(other.sites, power=power, cause=cause)


def _moved(graph: Graph, node: Node, rule: Move, operands: list[Label], other: Label) -> Label:
    label = _linear(operands, other, _common_power(operands, other.sites))
    first = operands[0]
    filled = rule.fill(node)
    if filled is not None and not math.isnan(filled):  # an index out of range gives a constant
        return dataclasses.replace(label, power=None, cause=other.cause)
    if all(operand.copy for operand in operands):
        whole = len(operands) == 1 and first.whole and _keeps_last_axis(graph, node, rule)
        return dataclasses.replace(label, copy=True, whole=whole, cause="")
    if len(operands) == 1 and first.link:
        return dataclasses.replace(label, link=first.link, source=first.source)
    return label


def _product(rule: Product, inputs: list[Label], other: Label, scalar: bool) -> Label:
    left, right = inputs[::-1] if rule.divisor == 0 else inputs
    sign = 1 if rule.divisor is None else -1
    left_power, right_power = (x.power if x.sites else 0.0 for x in (left, right))
    one_sided = not (left.sites and right.sites)
    power = None
    # Elementwise, a constant factor keeps each element tied to one element of the latent.
    keeps_power = scalar or (one_sided and rule.elementwise)
    if keeps_power and left_power is not None and right_power is not None:
        power = left_power + sign * right_power
    if not one_sided or (right.sites and sign < 0):
        return dataclasses.replace(other, power=power)
    label = _linear([left, right], other, power)
    if rule.elementwise and "exp" in (left.link, right.link):
        return dataclasses.replace(label, link="exp")
    return label


def _keeps_last_axis(graph: Graph, node: Node, rule: Move) -> bool:
    before = graph.shapes[node.inputs[0]]
    after = graph.shapes[node.outputs[0]]
    if not before or before[-1:] != after[-1:] or rule.keeps_last_axis is None:
        return False
    return rule.keeps_last_axis(node, before, after)
