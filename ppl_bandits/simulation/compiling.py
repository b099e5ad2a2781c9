"""Compiles the loop for a group of runs, and remembers the result."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ppl_bandits.inference.history import histories
from ppl_bandits.inference.lazy.base import refits
from ppl_bandits.modeling.graph import TRACING
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import mapped
from ppl_bandits.numerics.lapack import never_blocking
from ppl_bandits.numerics.sharing import shared
from ppl_bandits.numerics.types import Key
from ppl_bandits.policies.base import Task
from ppl_bandits.rounds import CheckFlags
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.traced_env import TracedEnvironment

_R = TypeVar("_R")
_MAX_GROUP = 256
_GROUP_BYTES = 2**28
_MAX_BYTES = 2**33  # of all the runs in play
_WORLD = "world. Use fewer arms or features"


class Compiled(NamedTuple):
    """A policy's loop, ready for any group of `size` runs, on up to `workers` threads."""

    size: int
    workers: int
    start: Callable[[Key], loop.Run]
    advance: Callable[[loop.Run, Key, np.int64, np.int64], loop.Run]
    flags: CheckFlags
    seconds: float


def _bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _check_room(needed: int, parts: dict[str, object]) -> None:
    if needed > _MAX_BYTES:
        largest = max(parts, key=lambda part: _bytes(parts[part]))
        raise ValueError(
            f"One run needs {needed / 2**30:,.0f} GB, past the limit of {_MAX_BYTES // 2**30} GB. "
            f"Much of it is its {largest}."
        )


def check_world(traced_env: TracedEnvironment) -> None:
    """Refuse a world that cannot fit, before any round of it is played."""
    _check_room(_bytes(traced_env.offer.graph.result), {_WORLD: traced_env.offer.graph.result})


def runs_at_once(spec: loop.SimulationSpec, task: Task) -> tuple[loop.Run, int, int]:
    """Return the shapes of a run, how many suit one group, and how many fit in memory."""
    one = eqx.filter_eval_shape(loop.start, spec, task, random.key_from_seed(0))
    needed = _bytes((one, spec.traced_env.offer.graph.result[1]))
    parts = {
        "history. Shorten the horizon, drop checkpoints, or use an exact or online method": (
            histories(one.state)
        ),
        "pending rewards. Lower update_every or delay": one.pending,
        _WORLD: spec.traced_env.offer.graph.result,
    }
    _check_room(needed, parts)
    if jax.default_backend() != "cpu":
        return one, _MAX_BYTES // 4 // needed, 1
    # A refit's loops differ in length from run to run, and all would wait.
    group = (
        1
        if refits(getattr(one.state, "posterior", one.state))
        else min(_MAX_GROUP, _GROUP_BYTES // needed)
    )
    return one, group, _MAX_BYTES // needed


def compile_spec(spec: loop.SimulationSpec, task: Task, run_keys: Key, workers: int) -> Compiled:
    """Compile `spec` for groups of runs that keep every worker busy and fit in memory."""
    began = time.perf_counter()
    one, largest, fitting = runs_at_once(spec, task)
    largest, workers = max(largest, 1), min(workers, fitting)
    size = math.ceil(len(run_keys) / (workers * math.ceil(len(run_keys) / (workers * largest))))
    runs, keys = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), (one, run_keys[0])
    )
    start, _ = executable(_start, (spec, task), keys)
    span, offer = (np.int64(0), np.int64(0)), spec.traced_env.offer.graph.result[1]
    advance, flags = executable(_advance, spec, runs, keys, *span, donate=True, modules=offer)
    return Compiled(size, workers, start, advance, flags, time.perf_counter() - began)


def _start(flags: CheckFlags, fixed: tuple[loop.SimulationSpec, Task], keys: Key) -> loop.Run:
    return mapped(functools.partial(loop.start, *fixed), keys)


def _advance(
    flags: CheckFlags, spec: loop.SimulationSpec, runs: loop.Run, keys: Key, *span: Array
) -> loop.Run:
    return mapped(lambda run, key: loop.advance(flags, spec, run, key, *span), runs, keys)


def executable(
    function: Callable[..., _R],
    fixed: object,
    *arguments: object,
    donate: bool = False,
    modules: object = None,
) -> tuple[Callable[..., _R], CheckFlags]:
    """Compile `function(findings, fixed, *arguments)`, and bind the first two.

    `modules` holds any others whose methods the function runs.
    """
    arrays, static = eqx.partition(fixed, lambda x: isinstance(x, np.ndarray | Array))

    def make() -> tuple[jax.stages.Compiled, CheckFlags]:
        flags = CheckFlags()
        with TRACING:
            lowered = jax.jit(
                never_blocking(
                    lambda arrays, *rest: function(flags, eqx.combine(arrays, static), *rest)
                ),
                donate_argnums=(1,) if donate else (),
            ).lower(arrays, *arguments)
        # Compiling releases the GIL, so several policies compile side by side.
        return lowered.compile(), flags

    program, flags = shared(make, executable, function, fixed, arguments, donate, modules)
    return functools.partial(program, jax.device_put(arrays)), flags
