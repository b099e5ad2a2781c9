"""Traces a model forwards, from its latents to draws for one row."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Self

import equinox as eqx
import jax
from jax import Array

from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.modeling.reading.discovery import shaped
from ppl_bandits.modeling.reading.sites import Slot
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Graph, Variables, assign
from ppl_bandits.tracing.sharing import shared
from ppl_bandits.types import Columns, Key, Numbers

Params = Mapping[str, object]
"""The value of each `numpyro.param` site, which may be a pytree."""


class ForwardInputs(NamedTuple, Generic[Slot]):
    """The inputs of a `forward_graph`, in order."""

    latents: dict[str, Slot]
    params: dict[str, list[Slot]]
    """The leaves of each parameter."""
    row: Rows
    reward: Any
    key: Slot


def forward_graph(
    model: Model, draw: Callable[[Latents, Params, Rows, Columns, Key], object]
) -> Graph:
    """Trace `draw(latents, params, row, reward, key)`, for a row with a first axis of 1."""
    _, row, reward = as_read(model)

    def of_leaves(
        latents: Latents, leaves: dict[str, list[Array]], row: Rows, reward: Columns, key: Key
    ) -> object:
        return draw(latents, model.unknowns.param_trees(leaves), row, reward, key)

    latents = {name: jax.ShapeDtypeStruct(x, float) for name, x in model.shapes.items()}
    leaves = {name: param.first for name, param in model.unknowns.params.items()}
    return Graph(of_leaves, latents, leaves, shaped(row, 1), reward, random.key_from_seed(0))


class Forwards(eqx.Module):
    """A model with a `forward_graph` of it, whose array constants are passed as data."""

    model: Model = eqx.field(static=True)
    graph: Graph = eqx.field(static=True)
    arrays: dict[int, Numbers]

    @classmethod
    def of(cls, model: Model) -> Self:
        """Trace the model, unless that has been done; not under a trace."""
        return shared(lambda: cls._traced(model), cls.__qualname__, model)

    @classmethod
    @abc.abstractmethod
    def _traced(cls, model: Model) -> Self: ...

    def run(
        self,
        wanted: Variables,
        latents: Latents,
        row: Rows,
        reward: Columns | None,
        key: Key,
    ) -> Any:
        """Compute variables for a row with no leading axis, at the parameters the model is `at`.

        The reward may be None if none of them reads it.
        """
        leaves = self.model.graph.run(self.model.inputs.params, {})
        known = dict(self.arrays)
        own = {name: latents[name] for name in self.model.shapes}
        row, reward = take((self.model.taken(row), reward), None)
        given = ForwardInputs(latents=own, params=leaves, row=row, reward=reward, key=key)
        for variables, values in zip(self.graph.inputs, given, strict=True):
            if values is not None:
                known |= assign(variables, values)
        return self.graph.run(wanted, known)
