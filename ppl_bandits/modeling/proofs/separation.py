"""Writes a variable as a sum of products: numbers from the row, times numbers from the latents.

`x @ (mean + spread * offset[arm])` and `amplitude * (waves @ weights)` are such sums. The second
factor of each product may depend on the row's key, but on nothing else of the row.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.modeling.proofs.expressions import ONE, ZERO, Expressions
from ppl_bandits.modeling.proofs.keys import Keys
from ppl_bandits.modeling.proofs.signs import is_negative
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Graph, Known, Node, carry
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

    def __init__(
        self, model: Model, keys: Keys, variable: int, site: str, *, positive: bool = False
    ) -> None:
        """Raise `NoProofError`, unless the proof holds. A rate or a scale is `positive`."""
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
        self._ranks = ranks
        self.row_leaves = [v for v in self._leaves if v in varying]
        """The variables from which the row's factors are made."""
        conditions = {n.inputs[0] for n in self._steps if isinstance(rule_of(n), Choice)}
        self._by_key = {v for v in conditions - varying if not model.labels[v].sites}
        # A root, a rate and a scale need both factors positive, as those of -b * log(u) are not.
        rooted = [n.inputs[0] for n in self._steps if _is_root(graph, n)]
        self._turned = {v for v in rooted if is_negative(model, v, self.row_leaves)}
        self._turned_whole = positive and is_negative(model, variable, self.row_leaves)
        expressions = Expressions()
        products = self._row_expressions(expressions).T if self._steps else np.full((1, 1), ONE)
        # Products are added up where their factors from the row are the same expression.
        self._equal = _in_order_met(x.tobytes() for x in products)
        self.rank = int(self._equal.max()) + 1
        _, distinct = np.unique(self._equal, return_index=True)
        self.if_positive = _in_order_met(map(expressions.if_positive, products[distinct]))
        """One number for the products that are equal where all their leaves are positive."""
        powers = (
            r.exponent_of(graph, n) for n in self._steps if isinstance(r := rule_of(n), Power)
        )
        self.drops_signs = any(power is None or power % 1 for power in powers)
        """Whether an absolute value or a root may make two of those differ elsewhere."""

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

    def _row_expressions(self, expressions: Expressions) -> Integers:
        """Return the factors from the row, `[elements, products]`, as numbered expressions."""
        graph = self._model.graph
        wired = [node for node in self._steps if _is_wired(node)]
        wiring = {}
        if wired:
            wiring = jax.device_get(once(lambda: {n.outputs[0]: self._wiring(n) for n in wired}))

        def leaf(variable: int, case: int | None = None) -> Integers:
            shape = (*graph.shapes[variable], 1)
            if variable in self._varying:
                return expressions.symbols((variable, case), shape)
            return np.full(shape, ONE)

        def step(node: Node, found: Mapping[int, Integers]) -> dict[int, Integers]:
            rule = rule_of(node)
            result = node.outputs[0]
            operands = [found[v] for v in rule.operands(node.inputs)]
            if isinstance(rule, Choice):
                cases = ((leaf(node.inputs[0], n), x) for n, x in enumerate(operands))
                operands = [expressions.product(taken, x) for taken, x in cases]
            if result in wiring:
                sources = np.concatenate([[ZERO], *(x.ravel() for x in operands)])
                factors = (sources[places] for places in wiring[result])
                made = functools.reduce(expressions.product, factors)
            elif isinstance(rule, Power):
                base = operands[0]
                if node.inputs[0] in self._turned and _is_root(graph, node):
                    base = expressions.product(base, expressions.symbols("minus one", ()))
                made = expressions.power(base, rule.exponent_of(graph, node))
            else:
                assert isinstance(rule, Product)
                assert rule.divisor is not None
                made = expressions.quotient(operands[1 - rule.divisor], operands[rule.divisor])
            return {result: np.broadcast_to(made, (*graph.shapes[result], made.shape[-1]))}

        found = carry({v: leaf(v) for v in self._leaves}, self._steps, step)[self._variable]
        return found.reshape(-1, found.shape[-1])

    def _wiring(self, node: Node) -> list[Array]:
        """Return where each factor of a result comes from, among the operands laid end to end.

        Places count from 1, and 0 is padding. A product has two sources, and anything else one.
        """
        shapes = self._model.graph.shapes
        rule = rule_of(node)
        numbered = []
        start = 1
        for variable in rule.operands(node.inputs):
            shape = (*shapes[variable], self._ranks.get(variable, 1))
            numbered.append(start + jnp.arange(math.prod(shape), dtype=float).reshape(shape))
            start += math.prod(shape)
        sides = [numbered]
        if isinstance(rule, Product):
            left, right = numbered
            sides = [[left, jnp.ones_like(right)], [jnp.ones_like(left), right]]
        shape = shapes[node.outputs[0]]
        return [_combined(node, x, shape, of_row=True).astype(int) for x in sides]

    def of_row(self, row: Rows, reward: Columns) -> Array:
        """Return the factors that one row gives."""
        wanted = {v: v for v in self._leaves if v in self._varying or v in self._by_key}
        values = self._model.on_row(wanted, {}, row, reward)
        _, distinct = np.unique(self._equal, return_index=True)
        factors = self._walk(_reader(values), of_row=True)
        if not self._by_key or self.rank == len(self._equal):
            return factors[:, distinct]
        # Of equal products, one in a branch that is taken may be undefined while another is not.
        undefined = jax.ops.segment_max(~jnp.isfinite(factors.T), self._equal, self.rank).T
        return jnp.where(undefined, jnp.nan, factors[:, distinct])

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
                if of_row and node.inputs[0] in self._by_key:
                    # The key's side zeroes a branch that is not taken, but cannot zero a NaN.
                    operands = [
                        jnp.where(jnp.isfinite(x) | (read(node.inputs[0], n)[..., None] != 0), x, 0)
                        for n, x in enumerate(operands)
                    ]
            else:  # an exponent, which both sides take
                operands += [jnp.array([graph.literal(v)]) for v in rule.controls(node.inputs)]
            if node.inputs[0] in self._turned and _is_root(graph, node):
                operands[0] = -operands[0]
            result = node.outputs[0]
            return {result: _combined(node, operands, graph.shapes[result], of_row)}

        result = carry({v: leaf(v) for v in self._leaves}, self._steps, step)[self._variable]
        if self._turned_whole:
            result = -result
        return result.reshape(-1, result.shape[-1])


def _is_wired(node: Node) -> bool:
    """Tell whether a node only copies or multiplies its operands' factors."""
    rule = rule_of(node)
    divides = isinstance(rule, Product) and rule.divisor is not None
    return not (divides or isinstance(rule, Power))


def _is_root(graph: Graph, node: Node) -> bool:
    rule = rule_of(node)
    return isinstance(rule, Power) and bool((rule.exponent_of(graph, node) or 0) % 1)


def _in_order_met(items: Iterable[Hashable]) -> Integers:
    """Give equal items one number, counting up from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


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
