"""How states, counters and other inputs cross into compiled code: as plain arrays."""

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.types import Key, Numbers

Leaves = Sequence[Numbers]
"""A policy's state as plain arrays, in the order of `to_leaves`."""
COUNTERS = struct.Struct("3Q")
"""The seed, the decisions made and the updates made, which fix every random number."""
UPDATE = struct.Struct("3Qd")
"""The same, and the share of their weight that the earlier rows keep."""

DECISIONS, UPDATES, QUERIES, REFITS, BUDGETS = range(5)
"""The streams of random numbers."""

_T = TypeVar("_T")
_as_key: Callable[..., Array] = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
_shape_and_type = operator.attrgetter("shape", "dtype")


def stream_key(counters: Array, stream: int, number: Array) -> Key:
    """Return the key at this place in one stream of the seed."""
    of_seed = random.fold_in(random.key_from_seed(0), counters[0])
    return random.fold_in(random.fold_in(of_seed, stream), number)


def to_leaves(state: object) -> list[Array]:
    """Flatten a state into plain arrays, which cross into compiled code fastest."""
    leaves = jax.tree.leaves(state)
    return [jax.random.key_data(x) if _is_key(x) else _as_array(x) for x in leaves]


def _as_array(x: ArrayLike) -> Array:
    return x if isinstance(x, Array) else jnp.asarray(x)


def _is_key(x: object) -> bool:
    return hasattr(x, "dtype") and is_key(x)


@dataclasses.dataclass(frozen=True)
class StateForm:
    """How a policy's state and an agent's rows are made from plain arrays."""

    layout: Layout
    structure: PyTreeDef
    keys: tuple[bool, ...]
    """Whether each leaf of the state is a random key."""

    @classmethod
    def of(cls, example: Batch, state: object) -> "StateForm":
        """Return the form of rows like `example`, and of states like `state`."""
        leaves, structure = jax.tree.flatten(state)
        return cls(Layout(example), structure, tuple(map(_is_key, leaves)))

    def state(self, leaves: Leaves) -> Any:
        """Undo `to_leaves`."""
        typed = [_as_key(x) if key else x for x, key in zip(leaves, self.keys, strict=True)]
        return jax.tree.unflatten(self.structure, typed)

    @property
    def places(self) -> Any:
        """A state in which each array is replaced by its place among the leaves."""
        return jax.tree.unflatten(self.structure, range(len(self.keys)))

    def part(self, places: _T, leaves: Leaves) -> _T:
        """Copy a part of a state to the host, given that part of the `places`."""

        def copied(place: int) -> Numbers:
            array = np.array(leaves[place])
            return _as_key(array) if self.keys[place] else array

        found: _T = jax.tree.map(copied, places)
        return found


class Inputs(NamedTuple):
    """What a call takes after its words, flattened once for all the calls that take the same."""

    trees: tuple[object, ...]
    arrays: list[Numbers]
    shapes: Hashable
    """All that a program depends on."""

    @classmethod
    def of(cls, *trees: object) -> "Inputs":
        """Flatten pytrees that hold only arrays."""
        arrays, structure = jax.tree_util.default_registry.flatten(trees)
        return cls(trees, arrays, (structure, *map(_shape_and_type, arrays)))
