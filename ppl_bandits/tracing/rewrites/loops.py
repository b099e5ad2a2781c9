"""A loop that does only once the work that all its steps share, which XLA would repeat on a CPU."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.extend import core

_T = TypeVar("_T")
_Item = TypeVar("_Item")


def hoisting_loop(first: Array, last: Array, body: Callable[[Array, _T], _T], start: _T) -> _T:
    """Do as `jax.lax.fori_loop`, but take out what reads neither the step nor the carry."""
    end: _T = jax.lax.fori_loop(first, last, hoisted(body, first, start), start)
    return end


def hoisting_map(function: Callable[[_Item], _T], items: _Item) -> _T:
    """Do as `jax.lax.map`, but take out what reads no item."""
    first = jax.tree.map(lambda x: x[0], items)
    found: _T = jax.lax.map(hoisted(function, first), items)
    return found


def hoisted(function: Callable[..., _T], *like: object) -> Callable[..., _T]:
    """Compute now all that reads no argument, and return the function that does the rest."""
    traced, result_shapes = jax.make_jaxpr(function, return_shape=True)(*like)
    whole = traced.jaxpr
    varying = set(traced.jaxpr.invars)
    once = []
    each = []
    for eqn in whole.eqns:
        if eqn.effects or any(isinstance(x, core.Var) and x in varying for x in eqn.invars):
            varying.update(eqn.outvars)
            each.append(eqn)
        else:
            once.append(eqn)
    read = [*whole.outvars, *(x for eqn in each for x in eqn.invars)]
    fixed = list(dict.fromkeys(x for x in read if isinstance(x, core.Var) and x not in varying))
    info = whole.debug_info.with_unknown_names()
    before = core.Jaxpr(whole.constvars, [], fixed, once, debug_info=info)
    inside = core.Jaxpr([], [*fixed, *whole.invars], whole.outvars, each, whole.effects, info)
    values = jax.core.eval_jaxpr(before, traced.consts)

    def rest(*arguments: object) -> _T:
        found = jax.core.eval_jaxpr(inside, [], *values, *jax.tree.leaves(arguments))
        result: _T = jax.tree.unflatten(jax.tree.structure(result_shapes), found)
        return result

    return rest
