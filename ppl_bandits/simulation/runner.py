"""Spreads a policy's runs over threads."""

import os
import threading
import time
from typing import NamedTuple

import numpy as np

from ppl_bandits.health.verdict import distinct
from ppl_bandits.numerics.batching import on_host
from ppl_bandits.rounds import Problem
from ppl_bandits.simulation.checkpoints import CheckpointEvaluator, CheckpointResult, SpotChecker
from ppl_bandits.simulation.compiling import Compiled
from ppl_bandits.simulation.loop import Run
from ppl_bandits.simulation.misfit import LastRewards
from ppl_bandits.system import progress
from ppl_bandits.system.threads import thread_pool
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import HostArray, Key

_CHUNK_SECONDS = 0.25  # how often a worker reports progress and can be interrupted


class Outcome(NamedTuple):
    """What the runs of one policy produced."""

    record: HostArray
    unhealthy_updates: HostArray
    problems: list[list[Problem]]
    """By run."""
    seconds: float
    checkpoint_results: list[list[CheckpointResult]]
    """By run and checkpoint."""
    verdicts: list[HostArray]
    """The fields of each run's `StopRecord`, if there is a stopping rule."""


class Checkpoints(NamedTuple):
    """The steps at which `evaluator` reads each of the first runs."""

    evaluator: CheckpointEvaluator | SpotChecker
    steps: list[list[int]]
    update_every: int


def available_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def next_length(length: int, began: float) -> int:
    """Return how many batches to play next, given that the last `length` began then."""
    pace = _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-6)
    return max(1, int(length * min(pace, 8)))


def play(
    compiled: Compiled,
    run_keys: Key,
    batches: int,
    title: str | None,
    checkpoints: Checkpoints | None,
    last_rewards: LastRewards,
    last_look: bool,
) -> Outcome:
    """Play every run to its end. A `title` asks for a progress bar on long work.

    `last_look` says whether an update falls on the last step, for a stopping rule to be tried at.
    """
    runs = len(run_keys)
    workers = compiled.workers
    stop = threading.Event()
    groups = {
        first: on_host(run_keys, np.minimum(first + np.arange(compiled.size), runs - 1))
        for first in range(0, runs, compiled.size)
    }
    began = time.perf_counter()
    counting = threading.Lock()
    paused: dict[tuple[int, int], Run] = {}
    shown = title is not None
    bar = progress.bar(title, runs * batches, shown)

    @in_float64
    def play_group(first: int) -> list[HostArray]:
        real = min(compiled.size, runs - first)
        keys = groups[first]
        run = compiled.start(keys)
        done = 0
        length = 1
        own = checkpoints.steps[first : first + real] if checkpoints else []
        due = sorted(set().union(*own))
        while done < batches and not stop.is_set():
            end = -(-due[0] // checkpoints.update_every) if checkpoints and due else batches
            end = min(end, last_rewards.next_pause(first, done))
            clock = time.perf_counter()
            length = min(length, end - done)
            run = compiled.advance(run, keys, np.int64(done), np.int64(done + length))
            try:
                compiled.flags.problems(np.array(run.flags))
            except ValueError:  # an input was refused, so the other groups stop too
                stop.set()
                raise
            done += length
            last_rewards.note(run, first, real, done)
            with counting:
                bar.update(real * length)
            length = next_length(length, clock)
            while checkpoints and due and due[0] <= done * checkpoints.update_every:
                step = due.pop(0)
                for place in (place for place, steps in enumerate(own) if step in steps):
                    paused[first + place, step] = on_host(run, place)
        kept = [np.array(x)[:real] for x in (run.record, run.unhealthy_updates, run.flags)]
        if run.stop_state and last_look and not stop.is_set():
            run = compiled.advance(run, keys, np.int64(done), np.int64(done + 1))
        if run.stop_state:
            kept += [np.array(x)[:real] for x in run.stop_state.verdict]
        return kept

    with bar, thread_pool(workers) as threads:
        try:
            each_group = zip(*threads.map(play_group, groups), strict=True)
            records, unhealthy_updates, bits, *verdicts = map(np.concatenate, each_group)
        finally:
            stop.set()
    problems = [distinct(compiled.flags.problems(run)) if run else [] for run in bits.tolist()]
    seconds = time.perf_counter() - began
    checkpoint_results = []
    if checkpoints:
        # Reading them only now keeps their cost out of the policy's time.
        read = checkpoints.evaluator.read
        steps = checkpoints.steps

        @in_float64
        def read_run(number: int) -> list[CheckpointResult]:
            key = on_host(run_keys, number)
            return [read(paused[number, step], step, key) for step in steps[number]]

        with thread_pool(workers) as threads:
            each = threads.map(read_run, range(len(steps)))
            checkpoint_results = list(
                progress.bar(f"{title}: checkpoints", len(steps), shown, each)
            )
    return Outcome(records, unhealthy_updates, problems, seconds, checkpoint_results, verdicts)
