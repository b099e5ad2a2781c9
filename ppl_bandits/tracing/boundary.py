"""How arguments enter a program and results leave it. Only plain arrays cross."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ppl_bandits.tracing.arrays import is_key

_ARRAYS = (np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct)


def arrays_of(tree: object) -> list[Any]:
    """Return the leaves of a pytree that a program takes as inputs."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, _ARRAYS)]


class _Input(NamedTuple):
    """What a program knows of an array."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool


class Signature(NamedTuple):
    """Arguments without the contents of their arrays."""

    structure: PyTreeDef
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, args: Sequence[object]) -> "Signature":
        """Describe the arguments of a call."""
        leaves, structure = jax.tree.flatten(tuple(args))
        return cls(structure, tuple(map(_without_content, leaves)))

    @property
    def inputs(self) -> list[_Input]:
        """The arrays among the arguments, in order."""
        return [leaf for leaf in self.leaves if type(leaf) is _Input]

    def filled(self, arrays: Sequence[object]) -> tuple[object, ...]:
        """Return the arguments, with these arrays in them."""
        given = iter(arrays)
        leaves = [next(given) if type(x) is _Input else x[1] for x in self.leaves]
        args: tuple[object, ...] = self.structure.unflatten(leaves)
        return args

    def places_in(self, argument: int | None) -> tuple[int, ...]:
        """Return where the arrays of one argument lie among all the arrays."""
        sizes = [part.num_leaves for part in self.structure.children()]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        of_arrays = [x for x, leaf in zip(owners, self.leaves, strict=True) if type(leaf) is _Input]
        return tuple(place for place, owner in enumerate(of_arrays) if owner == argument)

    def described(self) -> object:
        """Return the same in terms that `Call` knows, which the type of a random key is not."""
        return self.structure, [
            x._replace(dtype=str(x.dtype)) if type(x) is _Input else x[1] for x in self.leaves
        ]


def _without_content(leaf: object) -> Hashable:
    if isinstance(leaf, _ARRAYS):
        return _Input(leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
    return type(leaf), leaf  # 1, 1.0 and True are equal, but trace differently


def incoming(array: _Input) -> jax.ShapeDtypeStruct:
    """Describe an array as it enters a program, at the precision in force."""
    if is_key(array):
        return jax.ShapeDtypeStruct((*array.shape, *array.dtype._impl.key_shape), np.uint32)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=array.weak)


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A result that is no array. It rides in the structure, and comes out as its value."""

    value: Any


jax.tree_util.register_pytree_node(_Fixed, lambda x: ((), x), lambda x, _: x.value)


@dataclasses.dataclass(frozen=True)
class _KeyData:
    """Random keys in a result, which leave the program as plain numbers and come out as keys.

    Keys enter so too. A stored program would bring its own copy of their generator, and on JAX 0.10
    that stops `jax.random.poisson` from working anywhere in the process.
    """

    data: Any
    generator: Any


def _as_keys(generator: Any, parts: Any) -> Any:
    (data,) = parts
    return None if data is None else jax.random.wrap_key_data(data, impl=generator)


jax.tree_util.register_pytree_node(_KeyData, lambda x: ((x.data,), x.generator), _as_keys)


def outgoing(leaf: Any) -> object:
    """Wrap a leaf of a result, so that only a plain array is left of it when it is flattened."""
    if not isinstance(leaf, _ARRAYS):
        return _Fixed(leaf)
    if is_key(leaf):
        keys: Any = leaf
        return _KeyData(jax.random.key_data(keys), jax.random.key_impl(keys))
    return leaf
