"""Control flow that stays cheap when a simulation maps it over many runs."""

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.rewrites.loops import hoisting_map
from ppl_bandits.types import Index, Integers, Numbers

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_NUMBERS_AT_ONCE = 2**21


def max_over_runs(x: Numbers) -> Array:
    """Return the largest element of `x`, taken over every enclosing `vmap` too.

    The result is not batched, so a loop bounded by it keeps a plain counter and a branch on
    it stays a branch. Surplus iterations must be harmless to the runs that did not need them.
    """
    result: Array = _max_over_runs(x)
    return result


@jax.custom_batching.custom_vmap
def _max_over_runs(x: Array) -> Array:
    return jnp.max(x)


@_max_over_runs.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return max_over_runs(x), False


def flattened(function: Callable[..., Array]) -> Callable[..., Array]:
    """Give an elementwise function flat arguments, with every enclosing `vmap` folded in.

    XLA vectorises only the last axis on a CPU, which is too short when it holds a few arms.
    """

    @jax.custom_batching.custom_vmap
    def on_flat(*arrays: Array) -> Array:
        return function(*arrays)

    @on_flat.def_vmap
    def _(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        return on_any(*arrays), True

    def on_any(*arrays: Array) -> Array:
        whole = jnp.broadcast_arrays(*arrays)
        result: Array = on_flat(*(x.ravel() for x in whole))
        return result.reshape(whole[0].shape)

    return on_any


def run_by_run(function: Callable[..., _T]) -> Callable[..., _T]:
    """Have an enclosing `vmap` call a function for one run after another, so that none waits.

    The function must take all its arrays as arguments.
    """
    each = jax.custom_batching.custom_vmap(function)

    @each.def_vmap
    def _(size: int, batched: list[object], *arguments: object) -> tuple[_T, object]:
        def of_run(run: Array) -> _T:
            return function(*jax.tree.map(lambda b, x: x[run] if b else x, batched, [*arguments]))

        found = jax.lax.map(of_run, jnp.arange(size))
        return found, jax.tree.map(lambda _: True, found)

    return each


def mapped(function: Callable[..., _T], *arguments: object) -> _T:
    """Map `function` over the first axis; a single item skips `vmap`, and so keeps its branches."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    result: _T = jax.tree.map(lambda x: x[None], function(*take(arguments, 0)))
    return result


def in_batches(
    function: Callable[[_Item], _T], items: _Item, size: int, *, hoist: bool = False
) -> _T:
    """Map `function` over the first axis, a bounded number of `size`-number items at a time.

    With `hoist`, what reads no item is computed once, and not for each batch.
    """
    at_once = max(1, _NUMBERS_AT_ONCE // size)
    count = len(jax.tree.leaves(items)[0])
    if count <= at_once:
        return mapped(function, items)
    # The last batch is filled up with copies, since a shorter one would be compiled apart.
    batches = -(-count // at_once)
    length = -(-count // batches)

    def cut(x: Array) -> Array:
        x = x if is_key(x) else jnp.asarray(x)
        if batches * length > count:
            x = x[jnp.arange(batches * length).clip(max=count - 1)]
        return x.reshape(batches, length, *x.shape[1:])

    each = hoisting_map if hoist else jax.lax.map
    found = each(lambda batch: mapped(function, batch), jax.tree.map(cut, items))
    result: _T = jax.tree.map(lambda x: x.reshape(batches * length, *x.shape[2:])[:count], found)
    return result


def select(condition: Numbers, on_true: _T, on_false: _T) -> _T:
    """Pick between two pytrees of the same shapes by a scalar."""
    picked: _T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)
    return picked


def rarely(condition: Numbers, compute: Callable[[], _T], otherwise: _T) -> _T:
    """Return `compute()` where `condition` holds, and skip the work when no run needs it."""

    def for_those_that_need_it() -> _T:
        # This is `condition`, in a form that XLA sees to be true where there is only one run.
        # It then drops the selection, which would take a kernel for each array.
        own = jnp.asarray(condition).astype(jnp.int32)
        return select(own == max_over_runs(own), compute(), otherwise)

    result: _T = jax.lax.cond(max_over_runs(condition), for_those_that_need_it, lambda: otherwise)
    return result


def take(tree: _T, index: Index) -> _T:
    """Index the first axis of every array in a pytree."""
    taken: _T = jax.tree.map(lambda leaf: leaf[index], tree)
    return taken


def on_host(runs: _T, index: int | slice | Integers | EllipsisType) -> _T:
    """Copy some of a group of runs with NumPy. JAX would compile a program for each shape."""

    def copied(x: Array) -> Numbers:
        if is_key(x):
            data = cast(Array, copied(jax.random.key_data(x)))  # JAX takes NumPy's too
            keys: Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return keys
        return np.array(np.asarray(x)[index])

    found: _T = jax.tree.map(copied, runs)
    return found


def unchunked(tree: _T) -> _T:
    """Join the first two axes of every array in a pytree."""
    joined: _T = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)
    return joined


def parts_of_type(tree: object, kind: type[_T]) -> list[_T]:
    """Return the nodes of a pytree that are of a type."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


def size_of(tree: object) -> int:
    """Return how many numbers a pytree holds."""
    return sum(jnp.size(leaf) for leaf in jax.tree.leaves(tree))


def all_finite(tree: object) -> Array:
    """Tell whether no array in a pytree holds NaN or an infinity."""
    each = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_and, each)


def add_at(target: Array, index: Numbers, amount: Numbers) -> Array:
    """Add `amount` to the vector `target` at `index`; repeated positions accumulate."""
    index = index.ravel()
    amount = amount.ravel()
    if index.size == 1 and target.size <= 128:  # a comparison fuses; a scatter does not
        return target + jnp.where(jnp.arange(target.size) == index, amount, 0)
    return target.at[index].add(amount)
