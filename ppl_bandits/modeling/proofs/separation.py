"""Writes a variable as a sum of products: numbers from the row, times numbers from the latents.

`x @ (mean + spread * offset[arm])` and `amplitude * (waves @ weights)` are such sums. The second
factor of each product may depend on the row's key, but on nothing else of the row.
"""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.modeling.proofs.keys import Keys
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Known, Node, carry
from ppl_bandits.tracing.primitives.rules import (
    Cast,
    Choice,
    Contraction,
    Move,
    Power,
    Product,
    Sum,
)
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns, Integers

_MAX_NUMBERS = 2**20  # in the factors of one variable


class Separation:
    """A proof that `variable == (of_row() * of_key()).sum(-1)`, each `[elements, rank]`.

    Both factors come from one walk through the graph, in which the other's leaves are ones.
    """

    def __init__(self, model: Model, keys: Keys, variable: int, site: str) -> None:
        self._model = model
        self._variable = variable
        graph = model.graph
        varying = keys.varying(model)
        keyed = graph.reached((model.inputs.latents, keys.variables))
        self._varying = varying
        ranks = dict[int, int]()
        causes = dict[int, str]()
        for node in graph.needed(variable)[0]:
            result = node.outputs[0]
            latent = bool(model.labels[result].sites)
            # An array that the arm shapes is taken apart too, so that a new arm adds no product.
            mixed = result in varying and result in keyed
            if not (mixed and (latent or graph.size(result) > 1)):
                continue
            rank = self._rank(node, ranks)
            broken = next((causes[v] for v in node.inputs if v in causes), None)
            if broken is None and rank and rank * graph.size(result) <= _MAX_NUMBERS:
                ranks[result] = rank
            elif latent:
                causes |= dict.fromkeys(node.outputs, broken or node.name)
        if variable in causes:
            raise NoProofError(
                f"inputs and latents pass through {causes[variable]!r} together in {site!r}",
                site,
            )
        self._steps, needed = graph.needed(variable, through=lambda node: node.outputs[0] in ranks)
        self._leaves = sorted(needed - ranks.keys())
        self._equal = self._equal_products() if self._steps else np.zeros(1, int)
        self.rank = int(self._equal.max()) + 1

    def _rank(self, node: Node, ranks: dict[int, int]) -> int:
        """Return the number of products in a node's result, or 0 if it is no such sum."""
        graph = self._model.graph
        rule = rule_of(node)
        if not rule.separable:
            return 0
        each = [ranks.get(v, 1) for v in rule.operands(node.inputs)]
        first = node.inputs[0]
        rounds = graph.dtypes[node.outputs[0]] != np.float64
        match rule:
            case Choice():
                mixed = first in self._varying and self._model.labels[first].sites
                return 0 if mixed else sum(each)
            case Move():
                return max(each)
            case Cast() if not rounds:
                return each[0]
            case Sum() if rule.reduces:
                return each[0] * graph.size(first) // max(graph.size(node.outputs[0]), 1)
            case Sum():
                return sum(each)
            case Contraction():
                (summed, _), _ = rule.paired_axes(node)
                return math.prod(each) * math.prod(graph.shapes[first][axis] for axis in summed)
            case Product() if rule.divisor is None or (each[rule.divisor] == 1 and not rounds):
                return math.prod(each)
            case Power() if each == [1] and not rounds:
                return int(all(graph.literal(v) is not None for v in rule.controls(node.inputs)))
        return 0

    def _equal_products(self) -> Integers:
        """Give products one number where their factors from the row are the same expression.

        Each such factor is a product of leaves, so unrelated numbers as leaves tell them apart.
        """
        rng = np.random.default_rng(0)
        graph = self._model.graph
        cases = max(
            (len(n.inputs) for n in self._steps if isinstance(rule_of(n), Choice)), default=0
        )
        leaves = {
            v: rng.uniform(1, 2, (cases + 1, *graph.shapes[v]))
            for v in self._leaves
            if v in self._varying
        }
        found = once(
            lambda x: self._walk(
                lambda v, case: x[v][0 if case is None else case + 1], of_row=True
            ),
            leaves,
        )
        _, first, equal = np.unique(
            np.asarray(found), return_index=True, return_inverse=True, axis=1
        )
        return np.argsort(np.argsort(first))[equal.ravel()]

    def of_row(self, row: Rows, reward: Columns) -> Array:
        """Return the factors that one row gives."""
        wanted = {v: v for v in self._leaves if v in self._varying}
        values = self._model.on_row(wanted, {}, row, reward)
        _, distinct = np.unique(self._equal, return_index=True)
        return self._walk(_reader(values), of_row=True)[:, distinct]

    def of_key(self, known: Mapping[int, Array]) -> Array:
        """Return the factors that the latents and a key give."""
        values = self._model.graph.run(
            {v: v for v in self._leaves if v not in self._varying}, known
        )
        factors = self._walk(_reader(values), of_row=False)
        if self.rank == len(self._equal):
            return factors
        return jax.ops.segment_sum(factors.T, self._equal, self.rank).T

    def _walk(self, read: Callable[[int, int | None], Array], *, of_row: bool) -> Array:
        graph = self._model.graph

        def leaf(variable: int, case: int | None = None) -> Array:
            own = (variable in self._varying) == of_row
            return (read(variable, case) if own else jnp.ones(graph.shapes[variable]))[..., None]

        def step(node: Node, found: Mapping[int, Array]) -> Known:
            rule = rule_of(node)
            operands = [found[v] for v in rule.operands(node.inputs)]
            if isinstance(rule, Choice):
                cases = ((leaf(node.inputs[0], n), x) for n, x in enumerate(operands))
                operands = [jnp.where(taken != 0, taken * x, 0.0) for taken, x in cases]
            else:  # an exponent, which both sides take
                operands += [jnp.array([graph.literal(v)]) for v in rule.controls(node.inputs)]
            result = node.outputs[0]
            return {result: _combined(node, operands, graph.shapes[result], of_row)}

        result = carry({v: leaf(v) for v in self._leaves}, self._steps, step)[self._variable]
        return result.reshape(-1, result.shape[-1])


def _reader(values: dict[int, Array]) -> Callable[[int, int | None], Array]:
    """Read a leaf's value, or as 0 or 1 whether it picks a case of a `Choice`."""
    return lambda v, case: (values[v] if case is None else values[v] == case).astype(float)


def _combined(node: Node, operands: list[Array], shape: tuple[int, ...], of_row: bool) -> Array:
    """Apply a node to one side's factors, which have a last axis of products."""
    rule = rule_of(node)
    first = operands[0]
    last = operands[-1]
    if isinstance(rule, Move) and not isinstance(rule, Choice):
        rank = max(x.shape[-1] for x in operands)
        padded = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, rank - x.shape[-1])]) for x in operands)
        moved: Array = jax.vmap(node.apply, -1, -1)(*padded)
        return moved
    if rule.reduces:
        axes = rule.axes(node)
        return jnp.moveaxis(first, axes, range(-1 - len(axes), -1)).reshape(*shape, -1)
    if isinstance(rule, Contraction):
        (left, right), (left_batch, right_batch) = rule.paired_axes(node)
        kept = ((), ()), ((*left_batch, *left), (*right_batch, *right))
        every = jax.lax.dot_general(first, last, kept)
        axes = *range(len(left_batch), len(left_batch) + len(left)), first.ndim - 1
        return jnp.moveaxis(every, axes, range(-1 - len(axes), -1)).reshape(*shape, -1)
    if isinstance(rule, Sum) and not of_row:  # one side takes the signs
        operands = [-x if rule.slope(place) < 0 else x for place, x in enumerate(operands)]
    operands = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in operands]
    if isinstance(rule, Power):
        powered: Array = node.apply(*operands)
        return powered
    if isinstance(rule, Product) and rule.divisor is not None:
        return operands[1 - rule.divisor] / operands[rule.divisor]
    if isinstance(rule, Product):
        return (operands[0][..., None] * operands[1][..., None, :]).reshape(*shape, -1)
    return jnp.concatenate(operands, -1)
