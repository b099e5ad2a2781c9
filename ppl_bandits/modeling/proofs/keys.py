"""Finds the few whole numbers, such as the arm, by which a site's rows can be grouped."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Graph, Known, Variables
from ppl_bandits.tracing.primitives.queries import lookup_nodes, lookups
from ppl_bandits.tracing.primitives.rules import (
    Move,
)
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Numbers

_T = TypeVar("_T")


class Keys(NamedTuple):
    """Variables of one integer each, with their ranges. A key is a value for every one."""

    variables: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def total(self) -> int:
        """The number of keys."""
        return math.prod(self.sizes)

    def by_arm(self, model: Model) -> bool:
        """Tell whether the arm is part of the key, in which case it comes first."""
        return self.variables[:1] == (model.inputs.arm,)

    def varying(self, model: Model) -> set[int]:
        """Return the variables that can differ between two rows with one key."""
        return model.graph.reached((model.inputs.row, model.inputs.reward), self.variables)

    def of(self, model: Model, row: Batch) -> Array:
        """Return the number of a row's key."""
        number = jnp.zeros((), int)
        digits = model.on_row(self.variables, {}, row.rows, row.reward)
        for digit, size in zip(digits, self.sizes, strict=True):
            number = number * size + digit.reshape(())
        return number

    def each(self, model: Model, function: Callable[[Known], _T], numbers: Numbers) -> _T:
        """Map over the keys with these `numbers`; `function` gets the values of the variables."""
        graph = model.graph

        def one(number: Numbers) -> _T:
            known = {}
            for variable, size in zip(self.variables[::-1], self.sizes[::-1], strict=True):
                digit = jax.lax.rem(number, np.int64(size)) if len(self.sizes) > 1 else number
                known[variable] = jnp.full(graph.shapes[variable], digit, graph.dtypes[variable])
                number = jax.lax.div(number, np.int64(size))
            return function(known)

        return jax.vmap(one)(numbers)


def find_keys(model: Model, wanted: Variables) -> Keys:
    """Return the arm, and each other single index into latents, on the way to `wanted`."""
    graph = model.graph
    arm = model.inputs.arm
    of_arm = graph.reached(arm) if model.num_arms else set()
    found = {arm: model.num_arms} if model.num_arms and graph.depends(wanted, arm) else {}
    found |= {v: size for v, size in indices_into_latents(model, wanted).items() if v not in of_arm}
    return Keys(tuple(found), tuple(found.values()))


def indices_into_latents(model: Model, wanted: Variables) -> dict[int, int]:
    """Return the range of each single index that a row computes, on the way to `wanted`."""
    graph = model.graph
    of_row = graph.reached((model.inputs.row, model.inputs.reward))
    found: dict[int, int] = {}
    into_latents = {
        variable
        for node in lookup_nodes(graph, wanted)
        if model.labels[node.inputs[0]].sites
        for variable in node.inputs[1:]
    }
    for index, limit in lookups(graph, wanted):
        digits = _digits(graph, index)
        limits = np.ravel(limit).tolist()
        if index in into_latents and len(digits) == len(limits):
            for digit, largest in zip(digits, limits, strict=True):
                single = graph.size(digit) == 1 and not model.labels[digit].sites
                if single and digit in of_row:
                    found[digit] = min(largest + 1, found.get(digit, largest + 1))
    return found


def _digits(graph: Graph, index: int) -> tuple[int, ...]:
    """Return the parts of an index, which JAX lays end to end where it runs over several axes."""
    node = graph.made_by.get(index)
    if node and isinstance(rule := rule_of(node), Move) and rule.joins:
        return node.inputs
    return (index,)
