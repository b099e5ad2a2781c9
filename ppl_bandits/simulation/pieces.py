"""Plays a sweep in pieces, which an executor can run and a folder can keep."""

import contextlib
import dataclasses
import os
import pathlib
import pickle
import uuid
import warnings
from collections.abc import Generator
from concurrent.futures import Executor, as_completed
from typing import Any

import cloudpickle
import equinox as eqx
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.rounds import CheckFlags
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.compiling import runs_at_once
from ppl_bandits.simulation.result import Result, joined, renamed
from ppl_bandits.simulation.sweep import PolicyJob, Sweep
from ppl_bandits.system.progress import bar
from ppl_bandits.tracing.content import digest
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.tracing.sameness import Outline, fingerprint
from ppl_bandits.types import Key

_Piece = tuple[PolicyJob, list[int]]


def check_executor(executor: object) -> None:
    """Raise unless `executor` is None or one that can run JAX."""
    if not isinstance(executor, Executor | None):
        raise ValueError(
            "executor must be a concurrent.futures executor, such as Dask's "
            f"client.get_executor(), but got {executor!r}."
        )
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise ValueError(
            "This executor forks its workers, and JAX hangs in a fork. Make it with "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )


def check_folder(folder: object) -> pathlib.Path | None:
    """Return `folder` as a path, or raise unless it is None or can name a folder."""
    if folder is None:
        return None
    if isinstance(folder, str | os.PathLike):
        path = pathlib.Path(folder).expanduser()
        if not path.is_file():
            return path
    raise ValueError(f"folder must be the path of a folder, new or not, but got {folder!r}.")


def play_in_pieces(
    sweep: Sweep,
    runs: int,
    size: int,
    workers: int,
    executor: Executor | None,
    folder: pathlib.Path | None,
    progress: bool,
) -> Result:
    """Play the runs that the folder lacks, `size` to a piece, and join them to those it has."""
    jobs = sweep.prepare(range(runs))
    pieces = []
    found: dict[str, list[Result]] = {}
    stems = {job.name: _stem(sweep, job) for job in jobs if folder}
    for job in jobs:
        runs_at_once(job.spec, job.task)  # refuses here what no worker could hold
        missing = np.arange(runs)
        found[job.name] = []
        for path in sorted(folder.glob(f"{stems[job.name]}-*.nc")) if folder else ():
            kept = renamed(Result.load(path), job.name, missing.tolist())
            found[job.name].append(kept)
            missing = np.setdiff1d(missing, kept.regret["run"])
        pieces += [(job, missing[i : i + size].tolist()) for i in range(0, len(missing), size)]
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    if executor:
        played = _remotely(sweep, pieces, workers, executor)
    else:
        played = (((job, own), sweep.play([job], own, workers, progress)[0]) for job, own in pieces)
    with contextlib.closing(played):
        for (job, numbers), result in bar("pieces", len(pieces), progress, played):
            if folder:
                result.save(folder / f"{stems[job.name]}-{numbers[0]}-{numbers[-1]}.nc")
            found[job.name].append(result)
    return joined([joined(parts, "run") for parts in found.values()], "policy")


def _as_function(job: PolicyJob) -> tuple[Any, ...]:
    """Return one run and its checkpoints as a function, and then its arguments."""
    spec = job.spec
    schedule = job.spec.schedule
    if schedule.draw is not None:  # the ring's length depends on the runs, and changes no result
        spec = dataclasses.replace(spec, schedule=dataclasses.replace(schedule, longest=1))
    evaluator = job.evaluator
    arrays, static = eqx.partition(
        (spec, job.task, evaluator and evaluator.reference), eqx.is_array
    )

    def run(arrays: object, key: Key, *span: Array) -> object:
        spec, task, reference = eqx.combine(arrays, static)
        played = loop.advance(CheckFlags(), spec, loop.start(spec, task, key), key, *span)
        return (played, evaluator.computations(reference, played, key)) if evaluator else played

    return run, arrays, random.key_from_seed(0), 0, 0


def _stem(sweep: Sweep, job: PolicyJob) -> str:
    """Name a policy's files by all that decides their contents, so that none is ever stale."""
    program = fingerprint(*_as_function(job))
    if program is None:
        warnings.warn(
            f"The runs of {job.name!r} are saved, but cannot be resumed: they go through a "
            "solver, a callback or a custom_vmap rule, and a change to it would not be seen. Only "
            "code that is written with jax.numpy can be resumed.",
            stacklevel=2,
        )
        program = uuid.uuid4().hex
    compared = None
    if job.evaluator:
        compared = sweep.checkpoint_steps, sweep.checkpoint_runs, job.evaluator.reference.name
    return digest([repr((program, sweep.seed, compared))])[:20]


def _remotely(
    sweep: Sweep, pieces: list[_Piece], workers: int, executor: Executor
) -> Generator[tuple[_Piece, Result]]:
    try:
        packed = {}
        for name, job in {job.name: job for job, _ in pieces}.items():
            alone = dataclasses.replace(sweep, policies={name: sweep.policies[name]})
            packed[name] = cloudpickle.dumps((alone, Outline.of(*_as_function(job))))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f"The environment or a policy cannot be sent to the workers: {error}. Keep locks, "
            "files and connections out of what they close over."
        ) from error
    futures = {executor.submit(_work, packed[p[0].name], p[1], workers): p for p in pieces}
    try:
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        for future in futures:
            future.cancel()


@in_float64
def _work(packed: bytes, runs: list[int], workers: int) -> Result:
    sent: tuple[Sweep, Outline] = pickle.loads(packed)
    sweep, expected = sent
    jobs = sweep.prepare(runs)
    if not expected.matches(Outline.of(*_as_function(jobs[0]))):
        raise ValueError(
            f"A worker would play {jobs[0].name!r} differently. Workers import modules afresh, "
            "so they miss a global that was set since: bind it with functools.partial. Otherwise "
            "restart them with the same code and library versions as here."
        )
    return sweep.play(jobs, runs, workers, progress=False)[0]
