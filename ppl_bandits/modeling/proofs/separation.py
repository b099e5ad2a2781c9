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
from ppl_bandits.tracing.graph import Node
from ppl_bandits.types import Columns, Integers

_MAX_NUMBERS = 2**20  # in the factors of one variable
_REARRANGING = "reshape squeeze broadcast_in_dim transpose slice rev copy concatenate stack".split()
_POWERS = (
    "sqrt",
    "rsqrt",
    "square",
    "integer_pow",
    "pow",
    "abs",
)  # of one product, factor by factor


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
        steps = {}
        causes = dict[int, str]()
        for node in graph.needed(variable)[0]:
            result = node.outputs[0]
            latent = bool(model.labels[result].sites)
            # An array that the arm shapes is taken apart too, so that a new arm adds no product.
            if (
                result not in varying
                or result not in keyed
                or not (latent or self._size(result) > 1)
            ):
                continue
            rank = self._rank(node, ranks, keyed)
            broken = next((causes[v] for v in node.inputs if v in causes), None)
            if broken is None and rank and rank * self._size(result) <= _MAX_NUMBERS:
                ranks[result] = rank
                steps[result] = node
            elif latent:
                causes |= dict.fromkeys(node.outputs, broken or node.primitive.name)
        if variable in causes:
            raise NoProofError(
                f"inputs and latents pass through {causes[variable]!r} together in {site!r}",
                site,
            )
        self._steps: list[Node] = []
        needed = {variable}
        for result, node in reversed(steps.items()):
            if result in needed:
                self._steps.insert(0, node)
                needed.update(node.inputs)
        self._leaves = sorted(needed - steps.keys())
        self._equal = self._equal_products() if self._steps else np.zeros(1, int)
        self.rank = int(self._equal.max()) + 1

    def _size(self, variable: int) -> int:
        return math.prod(self._model.graph.shapes[variable])

    def _rank(self, node: Node, ranks: dict[int, int], keyed: set[int]) -> int:
        """Return the number of products in a node's result, or 0 if it is no such sum."""
        name = node.primitive.name
        each = [ranks.get(v, 1) for v in node.inputs]
        rounds = self._model.graph.dtypes[node.outputs[0]] != np.float64
        if rounds and name in ("div", "convert_element_type"):
            return 0
        if name in _REARRANGING or name in ("neg", "convert_element_type"):
            return max(each)
        if name in ("add", "add_any", "sub"):
            return sum(each)
        if name == "select_n":
            mixed = node.inputs[0] in self._varying and self._model.labels[node.inputs[0]].sites
            return 0 if mixed else sum(each[1:])
        if name == "mul" or (name == "div" and each[1] == 1):
            return math.prod(each)
        if name in _POWERS:
            written = name != "pow" or self._model.graph.literal(node.inputs[1]) is not None
            return int(written and each[0] == 1 and not rounds)
        if name == "reduce_sum":
            return each[0] * self._size(node.inputs[0]) // max(self._size(node.outputs[0]), 1)
        if name == "dot_general":
            shape = self._model.graph.shapes[node.inputs[0]]
            summed = node.params["dimension_numbers"][0][0]
            return math.prod(each) * math.prod(shape[axis] for axis in summed)
        return 0

    def _equal_products(self) -> Integers:
        """Give products one number where their factors from the row are the same expression.

        Each such factor is a product of leaves, so unrelated numbers as leaves tell them apart.
        """
        rng = np.random.default_rng(0)
        graph = self._model.graph
        cases = max(
            (len(n.inputs) for n in self._steps if n.primitive.name == "select_n"), default=0
        )
        leaves = {
            v: rng.uniform(1, 2, (cases + 1, *graph.shapes[v]))
            for v in self._leaves
            if v in self._varying
        }
        found = once(
            lambda x: self._walk(True, lambda v, case: x[v][0 if case is None else case + 1]),
            leaves,
        )
        _, first, equal = np.unique(np.asarray(found), True, True, axis=1)
        return np.argsort(np.argsort(first))[equal.ravel()]

    def of_row(self, row: Rows, reward: Columns) -> Array:
        """Return the factors that one row gives."""
        wanted = {v: v for v in self._leaves if v in self._varying}
        values = self._model.on_row(wanted, {}, row, reward)
        return self._walk(True, _reader(values))[:, np.unique(self._equal, True)[1]]

    def of_key(self, known: Mapping[int, Array]) -> Array:
        """Return the factors that the latents and a key give."""
        values = self._model.graph.run(
            {v: v for v in self._leaves if v not in self._varying}, known
        )
        factors = self._walk(False, _reader(values))
        if self.rank == len(self._equal):
            return factors
        return jax.ops.segment_sum(factors.T, self._equal, self.rank).T

    def _walk(self, of_row: bool, read: Callable[[int, int | None], Array]) -> Array:
        shapes = self._model.graph.shapes

        def leaf(variable: int, case: int | None = None) -> Array:
            own = (variable in self._varying) == of_row
            return (read(variable, case) if own else jnp.ones(shapes[variable]))[..., None]

        found: dict[int, Array] = {}
        for node in self._steps:
            operands = [found[v] if v in found else leaf(v) for v in node.inputs]
            if node.primitive.name == "pow":
                operands[1] = jnp.array([self._model.graph.literal(node.inputs[1])])
            if node.primitive.name == "select_n":
                cases = ((leaf(node.inputs[0], n), x) for n, x in enumerate(operands[1:]))
                operands = [jnp.where(taken != 0, taken * x, 0.0) for taken, x in cases]
            found[node.outputs[0]] = _combined(node, operands, shapes[node.outputs[0]], of_row)
        result = found[self._variable] if self._steps else leaf(self._variable)
        return result.reshape(-1, result.shape[-1])


def _reader(values: dict[int, Array]) -> Callable[[int, int | None], Array]:
    """Read a leaf's value, or as 0 or 1 whether it picks a case of a `select_n`."""
    return lambda v, case: (values[v] if case is None else values[v] == case).astype(float)


def _combined(node: Node, operands: list[Array], shape: tuple[int, ...], of_row: bool) -> Array:
    """Apply a node to one side's factors, which have a last axis of products."""
    name = node.primitive.name
    first = operands[0]
    last = operands[-1]
    if name in _REARRANGING:
        rank = max(x.shape[-1] for x in operands)
        padded = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, rank - x.shape[-1])]) for x in operands)
        moved: Array = jax.vmap(node.apply, -1, -1)(*padded)
        return moved
    if name == "reduce_sum":
        axes = node.params["axes"]
        return jnp.moveaxis(first, axes, range(-1 - len(axes), -1)).reshape(*shape, -1)
    if name == "dot_general":
        (left, right), (left_batch, right_batch) = node.params["dimension_numbers"]
        kept = ((), ()), ((*left_batch, *left), (*right_batch, *right))
        every = jax.lax.dot_general(first, last, kept)
        axes = *range(len(left_batch), len(left_batch) + len(left)), first.ndim - 1
        return jnp.moveaxis(every, axes, range(-1 - len(axes), -1)).reshape(*shape, -1)
    if name in ("neg", "sub") and not of_row:
        operands = [*operands[:-1], -last]
    operands = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in operands]
    if name in _POWERS:
        powered: Array = node.apply(*operands)
        return powered
    if name == "div":
        return operands[0] / operands[1]
    if name == "mul":
        return (operands[0][..., None] * operands[1][..., None, :]).reshape(*shape, -1)
    return jnp.concatenate(operands, -1)
