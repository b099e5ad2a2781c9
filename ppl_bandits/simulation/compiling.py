"""Sizes the groups of runs, and compiles the loop for one."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.refits import refits
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import mapped, parts_of_type
from ppl_bandits.policies.base import Task
from ppl_bandits.policies.learner import Learner, LearnerState
from ppl_bandits.rounds import CheckFlags
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.traced_env import TracedEnvironment
from ppl_bandits.system import memory
from ppl_bandits.tracing.boundary import arrays_of
from ppl_bandits.tracing.compiling import Options, program
from ppl_bandits.tracing.devices import on_cpu
from ppl_bandits.tracing.footprint import SURE_TO_FIT, bytes_of, largest_latent
from ppl_bandits.tracing.user_code import TRACING
from ppl_bandits.types import Key

_MAX_GROUP = 256
_GROUP_BYTES = 2**28
_CACHED_BYTES = 2**22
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


def _check_room(needed: int, parts: dict[str, int]) -> None:
    if needed > _MAX_BYTES:
        largest = max(parts, key=lambda part: parts[part])
        raise ValueError(
            f"One run needs {needed / 2**30:,.0f} GB, past the limit of {_MAX_BYTES // 2**30} GB. "
            f"Much of it is its {largest}."
        )


def check_world(traced_env: TracedEnvironment) -> None:
    """Refuse a world that cannot fit, before any round of it is played."""
    needed = bytes_of(traced_env.offer.graph.result)
    _check_room(needed, {_WORLD: needed})


def runs_at_once(spec: loop.SimulationSpec, task: Task) -> tuple[loop.Run, int, int]:
    """Return the shapes of a run, how many suit one group, and how many fit in memory."""
    one = eqx.filter_eval_shape(loop.start, spec, task, random.key_from_seed(0))
    needed = bytes_of((one, spec.traced_env.offer_shapes))
    parts = {
        "history. Shorten the horizon, drop checkpoints, or use an exact or online method": (
            bytes_of(histories(one.state))
        ),
        "pending rewards. Lower update_every or delay": bytes_of(one.pending),
        _WORLD: bytes_of(spec.traced_env.offer.graph.result),
    }
    posterior = one.state.posterior if isinstance(one.state, LearnerState) else one.state
    if isinstance(spec.policy, Learner):
        name = f"posterior. {largest_latent(spec.policy.model.shapes)} Make it smaller"
        parts[name] = bytes_of(posterior) - bytes_of(histories(posterior))
    _check_room(needed, parts)
    if not on_cpu():
        return one, _MAX_BYTES // 4 // needed, 1
    # A refit's loops differ in length from run to run, and all would wait.
    group = 1 if refits(posterior) else min(_MAX_GROUP, _GROUP_BYTES // needed)
    # Each step reads every covariance, which is quick only while they stay in the cache.
    covariances = bytes_of(parts_of_type(posterior, BlockGaussian))
    group = min(group, _CACHED_BYTES // max(covariances, 1))
    return one, group, _MAX_BYTES // needed


def compile_spec(spec: loop.SimulationSpec, task: Task, run_keys: Key, workers: int) -> Compiled:
    """Compile `spec` for groups of runs that keep every worker busy and fit in memory."""
    began = time.perf_counter()
    one, largest, fitting = runs_at_once(spec, task)
    largest = max(largest, 1)
    workers = min(workers, fitting)
    size = math.ceil(len(run_keys) / (workers * math.ceil(len(run_keys) / (workers * largest))))
    runs, keys = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), (one, run_keys[0])
    )
    span = np.int64(0), np.int64(0)
    offer = spec.traced_env.offer_shapes
    with TRACING:
        start = program(_start, spec, task, keys)
        start.begin()
        advance = program(_advance, spec, runs, keys, *span, options=Options(donate=1), uses=offer)
    # Compiling holds no lock, so several policies compile side by side.
    advance.ready()
    start.ready()
    if (of_group := start.memory + advance.memory) > SURE_TO_FIT:
        workers = int(np.clip(memory.room() / of_group, 1, workers))
    fixed, examples = jax.device_put((arrays_of(spec), arrays_of(task)))

    def advanced(*arguments: object) -> loop.Run:
        group: loop.Run = advance.run(*fixed, *arrays_of(arguments))[0]
        jax.block_until_ready(group.flags)
        spec.traced_env.raise_any_solver_error()
        return group

    return Compiled(
        size=size,
        workers=workers,
        start=lambda keys: start.run(*fixed, *examples, keys),
        advance=advanced,
        flags=advance.outline()[1],
        seconds=time.perf_counter() - began,
    )


def _start(spec: loop.SimulationSpec, task: Task, keys: Key) -> loop.Run:
    return mapped(functools.partial(loop.start, spec, task), keys)


def _advance(
    spec: loop.SimulationSpec, runs: loop.Run, keys: Key, *span: Array
) -> tuple[loop.Run, CheckFlags]:
    flags = CheckFlags()
    return mapped(lambda run, key: loop.advance(flags, spec, run, key, *span), runs, keys), flags
