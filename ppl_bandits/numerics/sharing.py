"""Decides what may share compiled code with earlier calls.

JAX knows a module by its class and fields. That is enough for the library's own classes, but a
user's methods may read globals that have changed since, so each new use traces them again.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

_T = TypeVar("_T")


def _is_foreign(node: Any) -> bool:
    package = type(node).__module__.partition(".")[0]
    return isinstance(node, eqx.Module) and package not in ("ppl_bandits", "equinox")


def has_user_code(tree: Any) -> bool:
    """Tell whether a pytree holds an instance of a user's class."""
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))


def kept_apart(model: _T, methods: Any) -> _T:
    """Return `model`, or for a user's `methods` a copy, which no compiled code knows yet."""
    return copy.copy(model) if has_user_code(methods) else model


def jitted(function: Callable[..., _T], tree: Any) -> Callable[..., _T]:
    """Compile `function`, anew if it is to run a user's code in `tree`."""
    return eqx.filter_jit(functools.partial(function) if has_user_code(tree) else function)
