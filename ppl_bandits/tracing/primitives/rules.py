"""The kinds of primitive, and what can be known of each. `table.py` gives each its rule."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from ppl_bandits.tracing.graph import Graph, Known, Node
from ppl_bandits.types import Floats, Integers, Numbers

_T = TypeVar("_T")
_Axes = tuple[Sequence[int], Sequence[int]]
Shape = tuple[int, ...]
KeepsLastAxis = Callable[[Node, Shape, Shape], bool]
"""Tells from a node and the shapes before and after it whether a last axis that keeps its length
also stays complete and in order."""
Strays = Callable[[Graph, Node, Callable[[int], Array | None]], Array | None]
"""Takes a node, and a function for the values that are known. Gives booleans that broadcast to the
result, or None if the indices are unknown or their author has said what any value means."""


class Lookup(NamedTuple):
    """A variable that indexes an array, and the largest value that it may take."""

    variable: int
    limit: Integers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """What is known of a primitive of no special kind. Each default claims nothing."""

    data: tuple[int, ...] | None = None
    """The operands that hold its numbers, if the others only steer it, as indices do."""
    slopes: tuple[Literal[-1, 0, 1], ...] = ()
    """For each operand of one element, whether the result strictly rises or falls with it while
    the others are constant. For a product, that is at a positive factor."""
    spreads_nan: bool = False
    """Each element that reads a NaN is NaN, whatever the other operands are."""
    keeps_infinity: bool = False
    """A result of one element is not finite if an operand is infinite."""
    separable: bool = False
    """It can be applied factor by factor to sums of products, in the way of its kind."""
    reshapes: bool = False
    """It keeps the numbers of its one operand, in their order, though it may repeat them."""
    keeps_literal: bool = False
    """It is a step by which JAX turns a number that is written in the code into an array."""
    link: Literal["logistic", "exp"] | None = None
    """The inverse link of a generalised linear model that it computes."""
    on_host: Callable[[Floats], Floats] | None = None
    """NumPy's form of it, if it only rises with its one operand."""
    jumps: bool = False
    """It is a step function."""
    folds: bool = False
    """It gives the same result for inputs that lie apart, even if they have the same sign."""
    picks: bool = False
    """Each element of the result is that of one operand or the other."""
    is_less: bool = False
    """It tells whether its first operand is below its second."""
    indexes: bool = False
    """The operands that steer it are indices."""
    clamps: bool = False
    """It moves its second operand between the other two, as `lax.switch` does its index."""
    limits: Callable[[Graph, Node], list[Lookup]] | None = None
    """If it reads an array at indices, gives those that JAX would clamp in silence."""
    strays: Strays | None = None
    """If it reads or writes at indices, marks what one that is out of range has decided."""
    settled_by: bool | None = None
    """One of its two boolean operands decides the result alone, if it has this value."""
    reduces: bool = False
    """It combines the elements along some `axes` into one."""
    mixes: bool = False
    """It keeps its operand's shape, but not each element to itself."""
    carries: bool = False
    """It passes a state along an axis."""
    factorises: bool = False
    """It factorises or solves a matrix."""
    has_curvature: bool = True
    """False if JAX cannot take its second derivative."""

    def is_data(self, place: int) -> bool:
        """Tell whether an operand holds numbers that reach the result."""
        return self.data is None or place in self.data

    def operands(self, inputs: Iterable[_T]) -> list[_T]:
        """Pick, of something for each operand, those for the `data`."""
        return [x for place, x in enumerate(inputs) if self.is_data(place)]

    def controls(self, inputs: Iterable[_T]) -> list[_T]:
        """Pick the others."""
        return [x for place, x in enumerate(inputs) if not self.is_data(place)]

    def slope(self, place: int) -> int:
        """Return one of the `slopes`, or 0 if it is not known."""
        return self.slopes[place] if place < len(self.slopes) else 0

    def axes(self, node: Node) -> tuple[int, ...]:
        """Return the axes that it `reduces`."""
        return tuple(node.params["axes"])

    def running_axis(self, node: Node) -> int | None:
        """Return the axis of a running total or the like."""
        return node.params.get("axis") if self.carries else None

    def runs_backwards(self, node: Node) -> bool:
        """Tell whether it `carries` its state from the end to the start."""
        return bool(node.params.get("reverse"))

    def solved_axis(self, node: Node) -> int:
        """Return the axis of the right-hand side along which it solves a system."""
        return -2 if node.params["left_side"] else -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Move(Rule):
    """Each element of the result is a copy of one in the `data`. So it always spreads NaN."""

    keeps_last_axis: KeepsLastAxis | None = None
    joins: bool = False
    """It lays its operands end to end."""

    def fill(self, node: Node) -> float | None:
        """Return any number that it is told to give for an index out of range."""
        return None

    def index_sizes(self, graph: Graph, node: Node) -> list[int] | None:
        """Return how many values each part of its index can take, if it has one index."""
        return None

    def moved(self, node: Node, operands: Sequence[Numbers]) -> Known:
        """Run it with booleans for the data. What copies nothing is False."""
        return node.results(*operands)

    def steered(self, node: Node, marks: list[Array]) -> Array:
        """Mark the elements of the result that marked elements of its controls decide."""
        return jnp.array(marks).any()


class Choice(Move):
    """The first operand says, for each element, which of the others it copies."""

    def is_data(self, place: int) -> bool:
        """Leave out the first operand."""
        return place > 0

    def steered(self, node: Node, marks: list[Array]) -> Array:
        """Keep each mark in its place."""
        return marks[0]


class Cast(Rule):
    """It changes the type, which loses nothing if the result is a float64."""


class Sum(Rule):
    """It is linear in its `data` together, whose elements it adds or subtracts.

    One that is `separable` either `reduces`, or works element by element with its `slopes`.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Rule):
    """It multiplies two operands, or divides by one, so it is linear in each factor alone."""

    divisor: Literal[0, 1] | None = None
    elementwise: bool = False

    def is_homogeneous(self, node: Node) -> bool:
        """Tell whether scaling all of an operand scales the result, by that or by its inverse."""
        return True


class Contraction(Product):
    """A product that is summed over some axes."""

    def paired_axes(self, node: Node) -> tuple[_Axes, _Axes]:
        """Return the axes that are summed, and those of a batch, each for both operands."""
        summed, batch = node.params["dimension_numbers"]
        return summed, batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Power(Rule):
    """Scaling its operand by a positive number scales the result by a power of that number."""

    exponent: Callable[[Graph, Node], float | None] | None = None
    """Gives that power, if the result is the operand raised to it. Without this, a
    `separable` one is the absolute value."""
    elementwise: bool = True

    def exponent_of(self, graph: Graph, node: Node) -> float | None:
        """Return the `exponent`, if it is known."""
        return self.exponent(graph, node) if self.exponent else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nested(Rule):
    """It runs other programs."""

    holds: tuple[str, ...]
    """The parameters that hold them."""

    def programs(self, node: Node) -> list[core.ClosedJaxpr]:
        """Return those programs."""
        found: list[Any] = []
        for name in self.holds:
            held = node.params[name]
            found += held if isinstance(held, tuple) else [held]
        return [x if hasattr(x, "consts") else core.ClosedJaxpr(x, ()) for x in found]

    def graphs(self, node: Node) -> list[Graph]:
        """Return their graphs."""
        return [
            Graph(core.jaxpr_as_fun(x), *x.in_avals, open_ended=True) for x in self.programs(node)
        ]


class Call(Nested):
    """It runs one program on its operands."""


class Branch(Nested):
    """Its first operand says which program is run on the others."""


class While(Nested):
    """It runs its second program for as long as the first says so."""

    def parts(self, node: Node, operands: list[_T]) -> tuple[list[_T], list[_T], list[_T]]:
        """Split the operands into those of the test, those of the body, and the carry."""
        first = node.params["cond_nconsts"]
        last = first + node.params["body_nconsts"]
        return operands[:first], operands[first:last], operands[last:]


class Loop(Nested):
    """It runs a body once for each step."""

    def steps(self, node: Node) -> tuple[int, bool]:
        """Return the number of steps, and whether they run backwards."""
        return node.params["length"], node.params["reverse"]

    def body(self, graph: Graph, node: Node) -> tuple[Graph, list[int]]:
        """Return the graph of one step, and those of its inputs that its first results become."""
        (body,) = self.graphs(node)
        carry = self.carry(graph, node, body)
        return body, list(body.inputs[carry])

    def carry(self, graph: Graph, node: Node, body: Graph) -> slice:
        """Return where the carry lies among the operands. Those after it have an axis of steps."""

        def unstacked(inner: Iterable[int], outer: tuple[int, ...]) -> int:
            return sum(body.shapes[a] == graph.shapes[b] for a, b in zip(inner, outer, strict=True))

        # The carry comes last of the inputs that have no axis of steps, and first of the results.
        stop = unstacked(body.inputs, node.inputs)
        return slice(stop - unstacked(body.outputs, node.outputs), stop)
