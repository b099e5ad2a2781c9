"""A loop that does only once the work that all its steps share, which XLA would repeat on a CPU."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.extend import core

_T = TypeVar("_T")


def hoisting_loop(first: Array, last: Array, body: Callable[[Array, _T], _T], start: _T) -> _T:
    """Do as `jax.lax.fori_loop`, but take out what reads neither the step nor the carry."""
    traced = jax.make_jaxpr(body)(first, start)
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

    def step(number: Array, carry: _T) -> _T:
        found = jax.core.eval_jaxpr(inside, [], *values, number, *jax.tree.leaves(carry))
        result: _T = jax.tree.unflatten(jax.tree.structure(carry), found)
        return result

    end: _T = jax.lax.fori_loop(first, last, step, start)
    return end
