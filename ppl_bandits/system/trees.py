"""Walks tuples, lists and dicts of arrays in JAX's order, for code that must not load it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


def mapped(function: Callable[..., object], tree: Any, *others: Any) -> Any:
    """Do as `jax.tree.map`. So None stays None, and a dict's keys come out sorted."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: mapped(function, tree[key], *(x[key] for x in others)) for key in sorted(tree)}
    if isinstance(tree, tuple | list):
        parts = [mapped(function, *each) for each in zip(tree, *others, strict=True)]
        if isinstance(tree, list):
            return parts
        return tuple.__new__(type(tree), parts)  # which also makes a named one
    return function(tree, *others)


def leaves(tree: object) -> list[Any]:
    """Do as `jax.tree.leaves`."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def unflattened(like: _T, arrays: Iterable[object]) -> _T:
    """Undo `leaves`, for a tree of the same form as `like`."""
    each = iter(arrays)
    tree: _T = mapped(lambda _: next(each), like)
    return tree


def take(tree: _T, index: object) -> _T:
    """Index every array."""
    taken: _T = mapped(lambda leaf: leaf[index], tree)
    return taken
