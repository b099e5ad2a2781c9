"""Follows a latent from its prior to the numbers that a row reads of it.

On the way it may be moved about, indexed by the row, and shifted or scaled element by element, as
in `mean + spread * raw[user]`. What arrives is its *effect*. An effect is Gaussian if the latent
is, so a centred and a non-centred hierarchy come to the same thing.
"""

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.modeling.alternation.predictors import origin
from ppl_bandits.modeling.guards.contract import some_point
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.keys import Keys
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Graph, Known, Node
from ppl_bandits.tracing.primitives.rules import Cast, Move, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of

NO_KEYS = Keys((), ())


class Route(NamedTuple):
    """The way from one latent to its effects. Each effect follows from one of its elements."""

    site: str
    steps: tuple[tuple[int, int], ...]
    """The place of each node in the graph, and which of its operands carries the latent."""
    reads: tuple[int, ...]
    """The variables of the effects."""
    keys: Keys
    """The indices by which a row picks its block. With none, all rows read the whole latent."""
    shifters: tuple[str, ...]
    """The other latents that shift or scale it."""


def route_of(
    model: Model, site: str, predictors: Collection[int], rivals: Collection[str], *, indexed: bool
) -> Route | None:
    """Return a latent's route, or None if it is to be `indexed` and some row reads it whole.

    The `rivals` are better drawn on their own, so they shift it only where they come before the
    index, and would else cost every row the work of all the levels.
    """
    graph = model.graph
    needed = {node.outputs for node in graph.needed(list(predictors))[0]}
    nodes = [(place, node) for place, node in enumerate(graph.nodes) if node.outputs in needed]
    uses = collections.Counter([*predictors, *(v for _, node in nodes for v in node.inputs)])
    of_rows = graph.reached((model.inputs.row, model.inputs.reward))
    picked = {model.inputs.latents[site]: not indexed}  # whether each has passed its index
    steps = []
    shifters = set[str]()
    keys = set[Keys]()
    for place, node in nodes:
        carrying = [operand for operand, v in enumerate(node.inputs) if v in picked]
        if len(carrying) != 1:
            continue
        variable = node.inputs[carrying[0]]
        others = [v for v in node.inputs if v != variable]
        sites = set[str]().union(*(model.labels[v].sites for v in others))
        if site in sites or not _is_diagonal(graph, node, carrying[0], sites):
            continue
        by_row = not of_rows.isdisjoint(others)
        if picked[variable]:
            whole = graph.size(node.outputs[0]) == graph.size(variable) and uses[variable] == 1
            if by_row or not whole or not sites.isdisjoint(rivals):
                continue
        elif by_row:
            if (found := _keys_of(model, node, of_rows)) is None:
                continue
            keys.add(found)
        steps.append((place, carrying[0]))
        shifters |= sites
        uses[variable] -= 1
        picked |= dict.fromkeys(node.outputs, picked[variable] or by_row)
    reads = tuple(v for v in picked if uses[v])
    if len(keys) != indexed or not all(picked[v] for v in reads):
        return None
    return Route(
        site, tuple(steps), reads, keys.pop() if keys else NO_KEYS, tuple(sorted(shifters))
    )


def _is_diagonal(graph: Graph, node: Node, operand: int, other_sites: Collection[str]) -> bool:
    """Tell whether each element of the result is affine in one element of an operand alone."""
    rule = rule_of(node)
    before = graph.size(node.inputs[operand])
    after = sum(map(graph.size, node.outputs))
    if graph.dtypes[node.outputs[0]] != np.float64 or after > before:
        return False
    if isinstance(rule, Move):
        filled = rule.fill(node)
        alone = rule.operands(range(len(node.inputs))) == [operand]
        return alone and not other_sites and (filled is None or math.isnan(filled))
    adds = isinstance(rule, Sum) and rule.separable and not rule.reduces
    scales = isinstance(rule, Product) and rule.elementwise and rule.divisor != operand
    return adds or scales or isinstance(rule, Cast)


def _keys_of(model: Model, node: Node, of_rows: Collection[int]) -> Keys | None:
    """Return the parts of a lookup's index that follow the row, if each is a single number."""
    graph = model.graph
    lookup = rule_of(node)
    ranges = lookup.index_sizes(graph, node) if isinstance(lookup, Move) else None
    if ranges is None:
        return None
    _, index = node.inputs
    digits: tuple[int, ...] = (index,)
    joiner = graph.made_by.get(index)
    if joiner and isinstance(rule := rule_of(joiner), Move) and rule.joins:
        digits = joiner.inputs
    single = all(graph.size(digit) == 1 for digit in digits)
    if len(digits) != len(ranges) or not single or graph.depends(index, model.inputs.reward):
        return None
    sizes = {digit: size for digit, size in zip(digits, ranges, strict=True) if digit in of_rows}
    return Keys(tuple(sizes), tuple(sizes.values()))


def positions(model: Model, route: Route) -> Array:
    """Return, for each block's effects `[blocks, size]`, their elements in the flat latent."""
    graph = model.graph
    shape = model.shapes[route.site]
    numbered = jnp.arange(math.prod(shape), dtype=float).reshape(shape)

    def of_block(key: Known) -> Array:
        moved = {model.inputs.latents[route.site]: numbered}
        for place, operand in route.steps:
            node = graph.nodes[place]
            own = moved[node.inputs[operand]]
            if isinstance(rule_of(node), Move):
                moved |= node.results(own, *graph.run(list(node.inputs[1:]), key))
            else:
                moved[node.outputs[0]] = own.reshape(graph.shapes[node.outputs[0]])
        return jnp.concatenate([moved[v].ravel() for v in route.reads])

    return route.keys.each(model, of_block, jnp.arange(route.keys.total)).astype(int)


def shared_root(model: Model, site: str) -> int | None:
    """Return the variable of a multivariate Normal's `scale_tril`, if all its vectors share it."""
    if model.forms[site].family is not dist.MultivariateNormal:
        return None
    root = origin(model, model.outputs.sites[site].params["scale_tril"])
    return root if model.graph.size(root) == model.shapes[site][-1] ** 2 else None


def is_partition(model: Model, route: Route) -> bool:
    """Tell, by trying every key, whether each element is read in exactly one place of one block.

    Under a multivariate prior, each block must also be one whole vector, in its order.
    """
    shape = model.shapes[route.site]
    total = math.prod(shape)
    if route.keys.total * sum(map(model.graph.size, route.reads)) != total:
        return False
    vectors = shared_root(model, route.site) is not None
    rules = [rule_of(model.graph.nodes[place]) for place, _ in route.steps]
    if not (vectors or route.keys.variables or any(rule.indexes for rule in rules)):
        return True  # its steps neither drop nor repeat an element
    found = np.asarray(once(lambda: positions(model, route)))
    if vectors and not np.array_equal(found.T, found[:, 0] + np.arange(shape[-1])[:, None]):
        return False
    return bool(np.array_equal(np.sort(found, None), np.arange(total)))


def may_pin_a_hyper(model: Model, route: Route) -> bool:
    """Tell whether an effect can lose all its spread and then be shifted, as by `mean + 0 * raw`.

    It is then a function of the hypers, so those cannot be moved while the effects are held.
    """
    graph = model.graph
    factors = []
    shifted: list[int] = []
    for place, operand in route.steps:
        node = graph.nodes[place]
        rule = rule_of(node)
        if isinstance(rule, Product):
            factors.append(origin(model, node.inputs[1 - operand]))
        elif isinstance(rule, Sum) and len(node.inputs) > 1:
            shifted = [v for v in factors if not model.labels[v].copy]  # a latent is never just 0
    if not (shifted and route.shifters):
        return False

    def vanishes(shift: Array) -> Array:
        known = model.given(model.constrain(some_point(model, shift)))
        return jnp.array([(x == 0).any() for x in graph.run(shifted, known)]).any()

    # A mask is 0 everywhere, and a scale that is cut off at 0 is so on one side.
    return bool(np.any(once(jax.vmap(vanishes), np.array([-3.0, 0.0, 3.0]))))
