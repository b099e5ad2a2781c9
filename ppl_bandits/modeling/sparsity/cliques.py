"""Proves which coordinates one row can read together, whatever its inputs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.modeling.proofs.keys import Keys, indices_into_latents
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.modeling.sparsity.dependence import MAX_ENTRIES, composed, pattern_of
from ppl_bandits.modeling.sparsity.fields import Fields
from ppl_bandits.numerics.dissection import Pattern
from ppl_bandits.rounds.rows import beside_the_arm
from ppl_bandits.tracing.compiling import once
from ppl_bandits.types import HostArray, Integers


class Cliques(NamedTuple):
    """Any row's coordinates lie within one row of `pattern`, or among the `shared` ones."""

    pattern: Pattern
    shared: HostArray


def keys_of_reads(model: Model, fields: Fields) -> dict[int, Keys | None]:
    """Return the indices that decide which cells each read takes, where they can all be tried."""
    keys = {read: _keys_of(model, fields, read) for read in fields.reads}
    if not any(own.variables for own in keys.values() if own is not None):
        raise NoProofError("no single index picks the latents that a row reads")
    return keys


def row_cliques(
    model: Model, fields: Fields, keys: dict[int, Keys | None], cells: Pattern
) -> Cliques:
    """Return the cliques of the rows, given which coordinates each of the `cells` reads.

    There is one for each value of the indices that have the most values, such as the arm and the
    day. What other indices pick may be anything within their range.
    """
    known = {read: own for read, own in keys.items() if own is not None}
    leading = max(known.values(), key=lambda own: own.total)
    picked = _picked(model, fields, known)
    whole = unpack(np.arange(fields.total), fields.shapes)
    pattern = pattern_of(np.zeros(0, int), np.zeros(0, int), (leading.total, cells.shape[1]))
    shared = np.zeros(cells.shape[1], bool)
    for read, own in keys.items():
        reach = whole[fields.field_of[read]] if own is None else picked[read]
        common = [v for v in leading.variables if own is not None and v in own.variables]
        if own is None or not common:
            shared[cells[np.unique(reach)].indices] = True
            continue
        sizes = [max(x.sizes[x.variables.index(v)] for x in (own, leading)) for v in common]
        count = int(np.prod(sizes))
        by_common = pattern_of(_numbers(own, common, sizes)[:, None], reach, (count, fields.total))
        numbers = _numbers(leading, common, sizes)
        to_common = pattern_of(np.arange(leading.total), numbers, (leading.total, count))
        pattern += composed(to_common, composed(by_common, cells))
    return Cliques(pattern, shared)


def _keys_of(model: Model, fields: Fields, read: int) -> Keys | None:
    graph = model.graph
    row = model.inputs.row
    arm = model.inputs.arm
    # Without a number of arms to try, what the arm picks counts as any other index does.
    unlisted = None if model.num_arms else arm
    of_others = graph.reached((unlisted, beside_the_arm(row), model.inputs.reward))
    found = {v: size for v, size in indices_into_latents(model, read).items() if v in of_others}
    if model.num_arms and arm in graph.needed(read, found)[1]:
        found = {arm: model.num_arms} | found
    keys = Keys(tuple(found), tuple(found.values()))
    few = keys.total * graph.size(read) <= MAX_ENTRIES
    return keys if few and read not in keys.varying(model) else None


def _picked(model: Model, fields: Fields, keys: dict[int, Keys]) -> dict[int, Integers]:
    """Return the cells `[keys, size]` that each read takes."""

    def every_key(numbers: Array, counts: dict[int, Array]) -> dict[int, Array]:
        cells = unpack(numbers, fields.shapes)

        def of_read(read: int) -> Array:
            def taken(key: dict[int, Array]) -> Array:
                found: Array = model.graph.run(read, cells | key)
                return jnp.nan_to_num(found).astype(jnp.int32).ravel()

            return keys[read].each(model, taken, counts[read])

        return {read: of_read(read) for read in keys}

    counts = {read: np.arange(own.total) for read, own in keys.items()}
    found = once(every_key, np.arange(fields.total, dtype=float), counts)
    return {read: np.asarray(cells) for read, cells in found.items()}


def _numbers(keys: Keys, common: list[int], sizes: list[int]) -> Integers:
    """Return a number for each key, from the values that it gives to some of its variables."""
    digits = np.unravel_index(np.arange(keys.total), keys.sizes)
    return np.asarray(
        np.ravel_multi_index([digits[keys.variables.index(v)] for v in common], sizes)
    )
