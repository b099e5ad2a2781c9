"""The kinds of primitive, and what can be known of each. `table.py` gives each its rule."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from ppl_bandits.tracing.graph import Graph, Known, Node
from ppl_bandits.types import Integers, Numbers

_T = TypeVar("_T")
_Axes = tuple[Sequence[int], Sequence[int]]
Shape = tuple[int, ...]
KeepsLastAxis = Callable[[Node, Shape, Shape], bool]
"""Tells from a node and the shapes before and after it whether a last axis that keeps its length
also stays complete and in order."""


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
    jumps: bool = False
    """It is a step function."""
    folds: bool = False
    """It gives the same result for inputs that lie apart, even if they have the same sign."""
    is_less: bool = False
    """It tells whether its first operand is below its second."""
    indexes: bool = False
    """The operands that steer it are indices."""
    limits: Callable[[Graph, Node], list[Lookup]] | None = None
    """If it reads an array at indices, gives those that JAX would clamp in silence."""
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Move(Rule):
    """Each element of the result is a copy of one in the `data`. So it always spreads NaN."""

    keeps_last_axis: KeepsLastAxis | None = None
    joins: bool = False
    """It lays its operands end to end."""

    def fill(self, node: Node) -> float | None:
        """Return any number that it is told to give for an index out of range."""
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
    """Gives that power, if the result is the operand raised to it."""
    elementwise: bool = True


class Loop(Rule):
    """It runs a body once for each step."""

    def body(self, graph: Graph, node: Node) -> tuple[Graph, list[int]]:
        """Return the graph of one step, and those of its inputs that its first results become."""
        jaxpr = node.params["jaxpr"]
        body = Graph(core.jaxpr_as_fun(jaxpr), *jaxpr.in_avals, open_ended=True)

        def unstacked(inner: Iterable[int], outer: tuple[int, ...]) -> int:
            return sum(body.shapes[a] == graph.shapes[b] for a, b in zip(inner, outer, strict=True))

        # The carry comes last of the inputs that have no axis of steps, and first of the results.
        stop = unstacked(body.inputs, node.inputs)
        carried = unstacked(body.outputs, node.outputs)
        return body, list(body.inputs[stop - carried : stop])
