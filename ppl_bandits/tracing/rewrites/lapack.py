"""Keeps compiled code from waiting on its own thread pool.

On a CPU, jaxlib shares a large batch of matrices out over XLA's threads, and blocks the thread
that it runs on until they finish. Once every thread blocks so, as when two runs do it on two
cores, the process hangs for good. A batch that is cut into small pieces is never shared out.
"""

import math
from typing import Any, cast

import jax
from jax import Array
from jax.extend import core

_SHARED_OUT = 200_000  # floating-point operations in a batch, from which jaxlib does it
# An upper bound on each routine's operations, in units of elements times the shorter side.
_COSTS = dict.fromkeys(("cholesky", "lu", "triangular_solve"), 2) | dict.fromkeys(
    ("qr", "geqrf", "householder_product", "eigh", "svd"), 20
)


def never_blocking(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Cut up the large batches of matrices in a program. One that has none is returned itself."""
    return cast(core.ClosedJaxpr, _rewritten(traced))


def _rewritten(item: object) -> object:
    """Rewrite a jaxpr, or those in an equation's parameter. What has no large batch is kept."""
    if isinstance(item, core.Jaxpr):
        old = item.eqns
        new = [_equation(eqn) for eqn in item.eqns]
        return item if all(map(_same, old, new)) else item.replace(eqns=new)
    if isinstance(item, core.ClosedJaxpr):
        inner = _rewritten(item.jaxpr)
        return item if inner is item.jaxpr else item.replace(jaxpr=inner)
    if isinstance(item, tuple):
        parts = [_rewritten(part) for part in item]
        return item if all(map(_same, item, parts)) else getattr(item, "_make", tuple)(parts)
    return item


def _equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name not in _COSTS:
        params = {name: _rewritten(value) for name, value in eqn.params.items()}
        unchanged = all(map(_same, params.values(), eqn.params.values()))
        return eqn if unchanged else eqn.replace(params=params)
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    batch = avals[0].shape[:-2]
    side = min(avals[0].shape[-2:])
    cost = _COSTS[eqn.primitive.name] * side * max(math.prod(x.shape[len(batch) :]) for x in avals)
    if math.prod(batch) <= (at_once := max(1, _SHARED_OUT // max(cost, 1))):
        return eqn

    def in_pieces(*operands: Array) -> object:
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
        found = jax.lax.map(
            lambda x: eqn.primitive.bind(*x, **eqn.params), flat, batch_size=at_once
        )
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), found)

    (call,) = jax.make_jaxpr(jax.jit(in_pieces))(*avals).eqns
    replaced: core.JaxprEqn = call.replace(invars=eqn.invars, outvars=eqn.outvars)
    return replaced


def _same(a: object, b: object) -> bool:
    return a is b
