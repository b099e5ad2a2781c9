"""Compiles the loop for a group of runs, and remembers the result."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ppl_bandits.inference.history import histories
from ppl_bandits.modeling.graph import TRACING
from ppl_bandits.numerics.batching import mapped
from ppl_bandits.policies.base import Task
from ppl_bandits.rounds import Findings
from ppl_bandits.simulation import loop

_REMEMBERED = 64
_MAX_GROUP = 256
_GROUP_BYTES = 2**28
_executables: collections.OrderedDict[Any, tuple[Any, Findings]] = collections.OrderedDict()


class Compiled(NamedTuple):
    """A policy's loop, ready for any group of `size` runs."""

    size: int
    start: Callable[[Array], loop.Run]
    advance: Callable[[loop.Run, Array, Any, Any], loop.Run]
    findings: Findings
    seconds: float


def compile_game(game: loop.Game, task: Task, run_keys: Array, workers: int) -> Compiled:
    """Compile `game` for groups of runs that keep every worker busy and fit in memory."""
    began = time.perf_counter()
    one = eqx.filter_eval_shape(loop.start, game, task, run_keys[0])
    run_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
    largest = max(1, min(_MAX_GROUP, _GROUP_BYTES // run_bytes))
    if histories(one.state) and jax.default_backend() == "cpu":
        largest = 1  # a refit's loops differ in length from run to run, and all would wait
    size = math.ceil(len(run_keys) / (workers * math.ceil(len(run_keys) / (workers * largest))))
    runs, keys = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), (one, run_keys[0])
    )
    start, _ = executable(_start, (game, task), keys)
    advance, findings = executable(
        _advance, game, runs, keys, np.int64(0), np.int64(0), donate=True
    )
    return Compiled(size, start, advance, findings, time.perf_counter() - began)


def _start(findings: Findings, fixed: tuple[loop.Game, Task], keys: Array) -> loop.Run:
    return mapped(functools.partial(loop.start, *fixed), keys)


def _advance(
    findings: Findings, game: loop.Game, runs: loop.Run, keys: Array, *span: Array
) -> loop.Run:
    return mapped(lambda run, key: loop.advance(findings, game, run, key, *span), runs, keys)


def executable(
    function: Callable[..., Any], fixed: Any, *arguments: Any, donate: bool = False
) -> tuple[Any, Findings]:
    """Compile `function(findings, fixed, *arguments)`, and bind the first two."""
    arrays, static = eqx.partition(fixed, lambda x: isinstance(x, np.ndarray | Array))
    shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves((arrays, arguments)))
    identity = (function, jax.tree.structure((static, arguments)), *jax.tree.leaves(static), shapes)
    with TRACING:
        entry = _executables.get(identity)
        if entry is None:
            findings = Findings()
            lowered = jax.jit(
                lambda arrays, *rest: function(findings, eqx.combine(arrays, static), *rest),
                donate_argnums=(1,) if donate else (),
            ).lower(arrays, *arguments)
    # Compiling releases the GIL, so several policies compile side by side.
    entry = entry or (lowered.compile(), findings)
    with TRACING:
        _executables[identity] = entry
        _executables.move_to_end(identity)
        if len(_executables) > _REMEMBERED:
            _executables.popitem(last=False)
    return functools.partial(entry[0], jax.device_put(arrays)), entry[1]
