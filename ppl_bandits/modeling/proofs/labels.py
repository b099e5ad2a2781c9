"""Proves how each variable of a graph depends on the latents.

Facts are carried forward one primitive at a time. A primitive without a rule keeps none, so
a fact that is stated holds for every input.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from jax.extend import core

from ppl_bandits.families.priors import CountPrior, ScalarPrior
from ppl_bandits.tracing.graph import Graph, Node

# Primitives that only rearrange elements, with the inputs that hold those elements.
MOVES = dict.fromkeys(
    "reshape squeeze broadcast_in_dim transpose slice rev copy tile split unstack "
    "concatenate stack pad".split(),
    slice(None),
) | {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
_SUMS = dict.fromkeys("add add_any sub neg reduce_sum cumsum".split(), slice(None)) | {
    "scatter-add": slice(0, 3, 2)
}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
_LINKS = ("logistic", "exp")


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
    single = {*scalars, *(name for name, v in latents.items() if math.prod(graph.shapes[v]) == 1)}
    return _propagated(graph, seeds, single)


def _propagated(graph: Graph, seeds: Mapping[int, Label], scalars: set[str]) -> list[Label]:
    labels = [seeds.get(variable, Label()) for variable in range(len(graph.shapes))]
    for variable, value in graph.constants.items():
        if isinstance(value, np.ndarray) and not value.ndim and value == 0:
            labels[variable] = Label(zero=True)
    for node in graph.nodes:
        label = _label(graph, node, [labels[v] for v in node.inputs], scalars)
        for variable in node.outputs:
            labels[variable] = seeds.get(variable, label)
    return labels


def _scans_affinely(graph: Graph, node: Node, inputs: list[Label]) -> bool:
    """Tell whether every step of a loop is affine in the latents, as an autoregression's is."""
    jaxpr = node.params["jaxpr"]
    body = Graph(core.jaxpr_as_fun(jaxpr), *jaxpr.in_avals, open_ended=True)

    def unstacked(inner: Iterable[int], outer: tuple[int, ...]) -> int:
        return sum(body.shapes[a] == graph.shapes[b] for a, b in zip(inner, outer, strict=True))

    # The carry comes last of the inputs that have no axis of steps, and first of the results.
    stop = unstacked(body.inputs, node.inputs)
    carried = unstacked(body.outputs, node.outputs)
    carry = body.inputs[stop - carried : stop]
    seeds = {v: Label(x.sites, affine=x.affine) for v, x in zip(body.inputs, inputs, strict=True)}
    while True:
        labels = _propagated(body, seeds, set())
        results = [labels[v] for v in body.outputs]
        grown = {
            v: Label(seeds[v].sites | result.sites)
            for v, result in zip(carry, results, strict=False)
            if not result.sites <= seeds[v].sites
        }
        if not (affine := all(x.affine for x in (*inputs, *results))) or not grown:
            return affine
        seeds |= grown


def _label(graph: Graph, node: Node, inputs: list[Label], scalars: set[str]) -> Label:
    name = node.primitive.name
    sites = frozenset[str]().union(*(label.sites for label in inputs))
    if not sites:
        kept = name in ("broadcast_in_dim", "convert_element_type") and inputs[0].zero
        return Label(zero=kept)
    lost = next((label.cause for label in inputs if not label.affine), name)
    other = Label(sites, affine=False, cause=lost)
    scalar = len(sites) == 1 and sites <= scalars
    first = inputs[0]

    if name == "convert_element_type":
        return first if node.params["new_dtype"] == np.float64 else other
    if name in MOVES or name in _SUMS:
        data = (MOVES | _SUMS)[name]
        operands = inputs[data]
        if sum(bool(x.sites) for x in operands) < sum(bool(x.sites) for x in inputs):
            return other  # a latent decides which elements are taken
        if name in MOVES:
            return _moved(graph, node, operands, other)
        return _linear(operands, other, _common_power(operands, sites) if scalar else None)
    if name in ("mul", "div", "dot_general", "triangular_solve"):
        return _product(name, inputs, other, scalar and not node.params.get("unit_diagonal"))
    if name == "scan" and _scans_affinely(graph, node, inputs):
        return Label(sites, cause=name)
    if name in _LINKS and first.affine:
        single = math.prod(graph.shapes[node.inputs[0]]) == 1
        return dataclasses.replace(other, link=name, source=node.inputs[0] if single else None)
    exponent = 0.5 if name == "cholesky" and scalar else _exponent(graph, node)
    if exponent is not None and first.power is not None:
        return dataclasses.replace(other, power=first.power * exponent)
    return other


def _exponent(graph: Graph, node: Node) -> float | None:
    name = node.primitive.name
    if name == "integer_pow":
        return float(node.params["y"])
    if name == "pow" and node.inputs[1] in graph.constants.keys() - graph.arrays.keys():
        return float(graph.constants[node.inputs[1]])
    return _EXPONENTS.get(name)


def _common_power(operands: list[Label], sites: frozenset[str]) -> float | None:
    powers = {label.power for label in operands if not label.zero}
    return powers.pop() if len(powers) == 1 and len(sites) == 1 else None


def _linear(operands: list[Label], other: Label, power: float | None) -> Label:
    if not all(label.affine for label in operands):
        return dataclasses.replace(other, power=power)
    cause = next((label.cause for label in operands if label.cause), other.cause)
    return Label(other.sites, power=power, cause=cause)


def _moved(graph: Graph, node: Node, operands: list[Label], other: Label) -> Label:
    label = _linear(operands, other, _common_power(operands, other.sites))
    first = operands[0]
    filled = node.params.get("fill_value")
    if filled is not None and not math.isnan(filled):  # an index out of range gives a constant
        return dataclasses.replace(label, power=None, cause=other.cause)
    if all(operand.copy for operand in operands):
        whole = len(operands) == 1 and first.whole and _keeps_last_axis(graph, node)
        return dataclasses.replace(label, copy=True, whole=whole, cause="")
    if len(operands) == 1 and first.link:
        return dataclasses.replace(label, link=first.link, source=first.source)
    return label


def _product(name: str, inputs: list[Label], other: Label, scalar: bool) -> Label:
    left, right = inputs[::-1] if name == "triangular_solve" else inputs
    sign = -1 if name in ("div", "triangular_solve") else 1
    left_power, right_power = (x.power if x.sites else 0.0 for x in (left, right))
    one_sided = not (left.sites and right.sites)
    power = None
    # Elementwise, a constant factor keeps each element tied to one element of the latent.
    keeps_power = scalar or (one_sided and name in ("mul", "div"))
    if keeps_power and left_power is not None and right_power is not None:
        power = left_power + sign * right_power
    if not one_sided or (right.sites and sign < 0):
        return dataclasses.replace(other, power=power)
    label = _linear([left, right], other, power)
    if name in ("mul", "div") and "exp" in (left.link, right.link):
        return dataclasses.replace(label, link="exp")
    return label


def _keeps_last_axis(graph: Graph, node: Node) -> bool:
    before = graph.shapes[node.inputs[0]]
    after = graph.shapes[node.outputs[0]]
    if not before or before[-1:] != after[-1:]:
        return False
    name = node.primitive.name
    params = node.params
    if name == "broadcast_in_dim":
        return bool(params["broadcast_dimensions"][-1] == len(after) - 1)
    if name == "gather":
        offsets = params["dimension_numbers"].offset_dims
        return bool(params["slice_sizes"][-1] == before[-1] and offsets[-1:] == (len(after) - 1,))
    if name == "rev":
        return len(before) - 1 not in params["dimensions"]
    if name == "reshape":
        return params["dimensions"] is None
    return name in ("squeeze", "slice", "dynamic_slice", "copy")
