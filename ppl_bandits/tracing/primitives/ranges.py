"""The range that each primitive's indices must keep to, and what one outside it decides."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Lookup
from ppl_bandits.types import Integers

_Evaluate = Callable[[int], Array | None]


def limits_of_slice(graph: Graph, node: Node) -> list[Lookup]:
    """Return the starts of a `dynamic_slice`."""
    return _starts(graph, node.inputs[0], node.inputs[1:], node.params["slice_sizes"])


def limits_of_gather(graph: Graph, node: Node) -> list[Lookup]:
    """Return the index of a `gather`, unless it clips or fills in zeros."""
    if node.params["mode"] == GatherScatterMode.CLIP or node.params["fill_value"] == 0:
        return []  # the author has said what an index out of range means
    return [gathered(graph, node)]


def strays_of_slice(graph: Graph, node: Node, evaluate: _Evaluate) -> Array | None:
    """Mark all of a `dynamic_slice` that was moved back into range."""
    return _any_outside(limits_of_slice(graph, node), evaluate)


def strays_of_update(graph: Graph, node: Node, evaluate: _Evaluate) -> Array | None:
    """Mark all of an array whose `dynamic_update_slice` was moved back into range."""
    operand, update, *starts = node.inputs
    return _any_outside(_starts(graph, operand, starts, graph.shapes[update]), evaluate)


def strays_of_gather(graph: Graph, node: Node, evaluate: _Evaluate) -> Array | None:
    """Mark what a `gather` reads out of range."""
    axes = node.params["dimension_numbers"]
    # `vmap` turns `w[i]` into a gather that clips. Unlike an author's, it collapses no axis.
    clips = node.params["mode"] == GatherScatterMode.CLIP and axes.collapsed_slice_dims
    variable, limit = gathered(graph, node)
    if clips or _fills_as_told(graph, node) or (index := evaluate(variable)) is None:
        return None
    return jnp.expand_dims(outside(index, limit).any(-1), axes.offset_dims)


def strays_of_scatter(graph: Graph, node: Node, evaluate: _Evaluate) -> Array | None:
    """Mark the elements nearest to where a `scatter` writes out of range."""
    operand, variable, updates = node.inputs
    axes = node.params["dimension_numbers"]
    clips = node.params["mode"] == GatherScatterMode.CLIP
    # JAX's own `nonzero`, `unique` and `repeat` write at a running total, and count on the drop.
    totalled = any(step.name == "cumsum" for step in graph.needed(variable)[0])
    if totalled or (clips and axes.inserted_window_dims) or (index := evaluate(variable)) is None:
        return None
    shape = graph.shapes[operand]
    sizes = np.ones(len(shape), int)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    windows = [axis for axis in range(len(shape)) if axis not in single]
    sizes[windows] = [graph.shapes[updates][axis] for axis in axes.update_window_dims]
    limit = np.subtract(shape, sizes)[list(axes.scatter_dims_to_operand_dims)]
    if not clips:  # a negative id is the padding of `segment_sum`
        index = index.clip(0)
    lost = jnp.expand_dims(outside(index, limit).any(-1), axes.update_window_dims)
    lost = jnp.broadcast_to(lost, graph.shapes[updates])
    if node.name == "scatter-add" and (amounts := evaluate(updates)) is not None:
        lost &= amounts != 0
    nowhere = jnp.zeros(shape, np.int8)
    return jax.lax.scatter_max(nowhere, index, lost.astype(np.int8), axes, mode="clip") > 0


def outside(index: Array, limit: Integers) -> Array:
    """Tell which elements of an index are out of range."""
    return (index < 0) | (index > limit)


def _starts(
    graph: Graph, operand: int, starts: Sequence[int], sizes: Sequence[int]
) -> list[Lookup]:
    limits = np.subtract(graph.shapes[operand], sizes)
    return [Lookup(*each) for each in zip(starts, limits, strict=True)]


def gathered(graph: Graph, node: Node) -> Lookup:
    """Return the index of a `gather`."""
    limits = np.subtract(graph.shapes[node.inputs[0]], node.params["slice_sizes"])
    return Lookup(node.inputs[1], limits[list(node.params["dimension_numbers"].start_index_map)])


def _any_outside(found: list[Lookup], evaluate: _Evaluate) -> Array | None:
    indices = ((evaluate(variable), limit) for variable, limit in found)
    marks = [outside(index, limit) for index, limit in indices if index is not None]
    return jnp.array(marks).any() if marks else None


def _fills_as_told(graph: Graph, node: Node) -> bool:
    """Tell whether a gather's filling is its author's, and not JAX's NaN or extreme number."""
    filled = node.params["fill_value"]
    kind = graph.dtypes[node.outputs[0]]
    if filled is None:
        return False
    if kind == np.bool_:
        return not filled
    if jnp.issubdtype(kind, jnp.integer):
        return filled == 0 or filled not in (np.iinfo(kind).min, np.iinfo(kind).max)
    return not np.isnan(filled)
