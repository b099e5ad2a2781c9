"""One rule for each primitive. A proof keeps no fact through a primitive that has none."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.tracing.graph import Graph, Known, Node
from ppl_bandits.tracing.primitives import ranges
from ppl_bandits.tracing.primitives.rules import (
    Branch,
    Call,
    Cast,
    Choice,
    Contraction,
    KeepsLastAxis,
    Loop,
    Move,
    Power,
    Product,
    Rule,
    Shape,
    Sum,
    While,
)
from ppl_bandits.types import Floats, Numbers


class _Gather(Move):
    def fill(self, node: Node) -> float | None:
        filled: float | None = node.params["fill_value"]
        return filled

    def index_sizes(self, graph: Graph, node: Node) -> list[int]:
        return [int(limit) + 1 for limit in ranges.gathered(graph, node).limit]

    def moved(self, node: Node, operands: Sequence[Numbers]) -> Known:
        return node._replace(params=node.params | {"fill_value": False}).results(*operands)

    def steered(self, node: Node, marks: list[Array]) -> Array:
        return jnp.expand_dims(marks[0].any(-1), node.params["dimension_numbers"].offset_dims)


class _Solve(Product):
    def is_homogeneous(self, node: Node) -> bool:
        return not node.params["unit_diagonal"]


def _always(node: Node, before: Shape, after: Shape) -> bool:
    return True


def _gathers_last_axis(node: Node, before: Shape, after: Shape) -> bool:
    offsets = node.params["dimension_numbers"].offset_dims
    return bool(node.params["slice_sizes"][-1] == before[-1] and offsets[-1:] == (len(after) - 1,))


def _reshaping(keeps_last_axis: KeepsLastAxis, keeps_literal: bool = False) -> Move:
    return Move(
        reshapes=True,
        slopes=(1,),
        keeps_infinity=True,
        separable=True,
        keeps_last_axis=keeps_last_axis,
        keeps_literal=keeps_literal,
    )


def _power(exponent: float, slope: Literal[0, 1] = 0) -> Power:
    return Power(
        exponent=lambda graph, node: exponent, slopes=(slope,), spreads_nan=True, separable=True
    )


def _logistic(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)))


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    # Moves. One with several results, a filling or indices is not separable.
    **_each("squeeze copy", _reshaping(_always)),
    "reshape": _reshaping(lambda node, before, after: node.params["dimensions"] is None),
    "broadcast_in_dim": _reshaping(
        lambda node, before, after: node.params["broadcast_dimensions"][-1] == len(after) - 1,
        keeps_literal=True,
    ),
    "transpose": Move(slopes=(1,), separable=True),
    "slice": Move(separable=True, keeps_last_axis=_always),
    "rev": Move(
        separable=True,
        keeps_last_axis=lambda node, before, after: (
            len(before) - 1 not in node.params["dimensions"]
        ),
    ),
    "concatenate": Move(separable=True, joins=True),
    "stack": Move(separable=True),
    **_each("tile split unstack pad", Move()),
    "select_n": Choice(separable=True),
    "convert_element_type": Cast(
        reshapes=True, keeps_literal=True, spreads_nan=True, keeps_infinity=True, separable=True
    ),
    # Reading and writing at indices.
    "gather": _Gather(
        data=(0,),
        indexes=True,
        limits=ranges.limits_of_gather,
        strays=ranges.strays_of_gather,
        keeps_last_axis=_gathers_last_axis,
    ),
    "dynamic_slice": Move(
        data=(0,),
        indexes=True,
        limits=ranges.limits_of_slice,
        strays=ranges.strays_of_slice,
        keeps_last_axis=_always,
    ),
    "dynamic_update_slice": Move(data=(0, 1), indexes=True, strays=ranges.strays_of_update),
    **_each(
        "scatter scatter-sub scatter-mul scatter-min scatter-max",
        Rule(data=(0, 2), indexes=True, strays=ranges.strays_of_scatter),
    ),
    "scatter-add": Sum(data=(0, 2), indexes=True, strays=ranges.strays_of_scatter),
    # Sums and products.
    **_each(
        "add add_any", Sum(slopes=(1, 1), spreads_nan=True, keeps_infinity=True, separable=True)
    ),
    "sub": Sum(slopes=(1, -1), spreads_nan=True, keeps_infinity=True, separable=True),
    "neg": Sum(slopes=(-1,), spreads_nan=True, separable=True),
    "reduce_sum": Sum(slopes=(1,), spreads_nan=True, separable=True, reduces=True),
    "cumsum": Sum(spreads_nan=True, mixes=True, carries=True),
    "mul": Product(slopes=(1, 1), elementwise=True, spreads_nan=True, separable=True),
    "div": Product(divisor=1, slopes=(1, 0), elementwise=True, spreads_nan=True, separable=True),
    "dot_general": Contraction(spreads_nan=True, separable=True),
    "triangular_solve": _Solve(divisor=0, spreads_nan=True, factorises=True),
    # Powers.
    "sqrt": _power(0.5, slope=1),
    "rsqrt": _power(-0.5),
    "square": _power(2.0),
    "integer_pow": Power(
        exponent=lambda graph, node: float(node.params["y"]), spreads_nan=True, separable=True
    ),
    "pow": Power(
        data=(0,),
        exponent=lambda graph, node: graph.literal(node.inputs[1]),
        spreads_nan=True,
        separable=True,
    ),
    "abs": Power(spreads_nan=True, separable=True),
    "cholesky": Power(
        exponent=lambda graph, node: 0.5, elementwise=False, spreads_nan=True, factorises=True
    ),
    # Other functions of each element.
    "exp": Rule(link="exp", slopes=(1,), spreads_nan=True, on_host=np.exp),
    "logistic": Rule(link="logistic", slopes=(1,), spreads_nan=True, on_host=_logistic),
    **{
        function.__name__: Rule(slopes=(1,), spreads_nan=True, on_host=function)
        for function in (np.expm1, np.log, np.log1p, np.tanh)
    },
    **_each("exp2 erf atan asinh sinh", Rule(slopes=(1,))),
    "erfc": Rule(slopes=(-1,)),
    **_each("sin cos", Rule(spreads_nan=True, folds=True)),
    **_each("tan rem", Rule(folds=True)),
    **_each("max min", Rule(picks=True)),
    "clamp": Rule(clamps=True),
    "lt": Rule(jumps=True, is_less=True),
    **_each("gt ge le sign floor ceil round", Rule(jumps=True)),
    "and": Rule(settled_by=False),
    "or": Rule(settled_by=True),
    # Other functions along an axis, or of a matrix.
    **_each(
        "reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor", Rule(reduces=True)
    ),
    **_each("cumprod cummax cummin cumlogsumexp", Rule(mixes=True, carries=True)),
    **_each("argmax argmin", Rule(reduces=True, jumps=True)),
    "sort": Rule(mixes=True),
    "lu": Rule(factorises=True),
    # Loops, branches and calls.
    "scan": Loop(holds=("jaxpr",), mixes=True, carries=True),
    "while": While(holds=("cond_jaxpr", "body_jaxpr"), mixes=True, carries=True),
    "cond": Branch(holds=("branches",)),
    **_each("remat2 checkpoint", Call(holds=("jaxpr",))),
    **_each("closed_call custom_jvp_call", Call(holds=("call_jaxpr",))),
    "custom_vjp_call": Call(holds=("call_jaxpr",), has_curvature=False),
    "custom_vmap_call": Call(holds=("call",)),
}
_UNKNOWN = Rule()


def rule_of(node: Node) -> Rule:
    """Return what is known of a node's primitive."""
    return RULES.get(node.primitive.name, _UNKNOWN)
