"""Coordinates of the Gaussian latents, in which each step of a prior and each cell reads few.

A random walk that is written as `cumsum(steps)` ties each day to all the steps before it. With the
running totals as coordinates in place of the steps, a step is the difference of two, and a day is
one. So the states of every recurrence join the latents in one long vector. Each state obeys one
affine constraint, which is solved for an element that no other constraint reads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.modeling.reading.program import packed_size, unpack
from ppl_bandits.modeling.sparsity.dependence import composed, dependence, pattern_of
from ppl_bandits.modeling.sparsity.recurrences import Recurrence, is_recurrence
from ppl_bandits.numerics.dissection import Pattern
from ppl_bandits.tracing.graph import Graph
from ppl_bandits.tracing.primitives.queries import first_equals
from ppl_bandits.types import Integers

_MAX_LAYERS = 16


class Layer(NamedTuple):
    """Some `constraints`, each of which is solved for one of the `elements`."""

    constraints: Integers
    elements: Integers


class Point(NamedTuple):
    """What follows from the coordinates."""

    latents: Latents
    arrays: list[Array]
    """Each group of the wanted variables, as one vector."""
    log_jacobian: Array
    """That of the map from the coordinates to the latents."""


class Coordinates:
    """Coordinates of the latents `sites`, in which some groups of variables are affine."""

    def __init__(self, model: Model, sites: list[str], wanted: list[list[int]]) -> None:
        graph = model.graph
        self._model = model
        self._wanted = wanted
        self._latents = {name: model.shapes[name] for name in sites}
        varying = graph.reached([model.inputs.latents[name] for name in sites])
        nodes = [node for node in graph.needed(wanted)[0] if node.outputs[0] in varying]
        loops = [node for node in nodes if is_recurrence(node)]
        # The model is traced once for its density and once for its value.
        self._first = first_equals(graph, [node.outputs for node in loops])
        distinct = [node for node in loops if self._first[node.outputs[0]] == node.outputs[0]]
        self._recurrences = [Recurrence(graph, node, varying) for node in distinct]
        self._states = {
            (number, place): shape
            for number, recurrence in enumerate(self._recurrences)
            for place, shape in enumerate(recurrence.shapes)
        }
        self.size = packed_size(self._latents)
        self._length = self.size + packed_size(self._states)
        others = {n: _floats(shape) for n, shape in model.shapes.items() if n not in sites}
        flat = Graph(self._unrolled, _floats((self._length,)), others, open_ended=True)
        vector, unknown = flat.inputs
        constraints, *arrays = dependence(flat, vector, unknown, flat.outputs)
        self._layers = _layers(constraints)
        solved = [layer.elements for layer in self._layers]
        self._free = np.setdiff1d(np.arange(self._length), np.concatenate([[], *solved]))
        elements = self._pattern_of_elements(constraints)
        self.patterns = [composed(array, elements) for array in arrays]
        """Which coordinates each element of each group reads."""

    def at(self, coordinates: Array, others: Latents) -> Point:
        """Return the point of these coordinates, given the model's other latents."""
        vector = coordinates
        if self._layers:
            vector = jnp.zeros(self._length).at[self._free].set(coordinates)
        log_jacobian = jnp.zeros(())
        for layer in self._layers:
            direction = jnp.zeros(self._length).at[layer.elements].set(1.0)
            found = jax.jvp(lambda x: self._unrolled(x, others)[0], (vector,), (direction,))
            error, slope = (x[layer.constraints] for x in found)
            vector = vector.at[layer.elements].set(-error / slope)
            log_jacobian -= jnp.log(jnp.abs(slope)).sum()
        _, *arrays = self._unrolled(vector, others)
        return Point(unpack(vector, self._latents), arrays, log_jacobian)

    def _unrolled(self, vector: Array, others: Latents) -> list[Array]:
        """Return the errors of the constraints, and then the groups, with no loop."""
        graph = self._model.graph
        known = self._model.given(unpack(vector, self._latents) | others)
        states = unpack(vector[self.size :], self._states)
        errors = [jnp.zeros(0)]
        for number, recurrence in enumerate(self._recurrences):
            own = [states[number, place] for place in range(len(recurrence.shapes))]
            operands = graph.run(list(recurrence.node.inputs), known)
            results, following = recurrence.unrolled(own, operands)
            found = dict(zip(recurrence.node.outputs, results, strict=True))
            known |= {v: found[first] for v, first in self._first.items() if first in found}
            errors += [(a - b).ravel() for a, b in zip(own, following, strict=True)]
        groups = graph.run(self._wanted, known)
        joined = [jnp.concatenate([x.ravel() for x in group]) for group in groups]
        return [jnp.concatenate(errors), *joined]

    def _pattern_of_elements(self, constraints: Pattern) -> Pattern:
        """Return which coordinates each element of the long vector reads."""
        elements = pattern_of(self._free, np.arange(self.size), (self._length, self.size))
        for layer in self._layers:
            solves = pattern_of(layer.elements, layer.constraints, constraints.shape[::-1])
            elements += composed(composed(solves, constraints), elements)
        return elements


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, float)


def _layers(constraints: Pattern) -> list[Layer]:
    """Give each constraint an element to solve for, in an order in which that can be done."""
    layers: list[Layer] = []
    left = np.arange(constraints.shape[0])
    while len(left):
        if len(layers) == _MAX_LAYERS:
            raise NoProofError("the steps of a running total or a loop share their latents")
        entries = constraints[left].sorted_indices().tocoo()
        private = np.bincount(entries.col)[entries.col] == 1
        # The first of several is a latent rather than a state, which keeps the rest local.
        rows, first = np.unique(entries.row[private], return_index=True)
        layers.insert(0, Layer(left[rows], entries.col[private][first]))
        left = np.delete(left, rows)
    return layers
