"""The public entry point of simulation."""

import collections
import dataclasses
import numbers
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ppl_bandits.envs.base import Environment
from ppl_bandits.inference.base import Inference
from ppl_bandits.numerics import random
from ppl_bandits.numerics.arguments import check_integer, check_seed
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.policies.base import Policy, Task, named_policies
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.simulation.arena import Arena
from ppl_bandits.simulation.checkpoints import Inspector, as_dataset, checkpoint_steps
from ppl_bandits.simulation.compiling import compile_game
from ppl_bandits.simulation.loop import RECORDS, Game
from ppl_bandits.simulation.pending import Schedule, random_schedule
from ppl_bandits.simulation.result import Result
from ppl_bandits.simulation.runner import Checkpoints, Outcome, available_cores, play


@in_float64
def simulate(
    env: Environment,
    policies: Mapping[str, Policy] | Policy,
    horizon: int = 10_000,
    runs: int = 100,
    update_every: int = 1,
    seed: int = 0,
    *,
    delay: Any = 0,
    checkpoints: int | Iterable[int] | None = None,
    checkpoint_runs: int = 10,
    reference: Inference | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Result:
    """Play each policy in the same worlds, run for run, and record expected regret.

    Parameters
    ----------
    env
        The environment.
    policies
        Policies by name, or a single one.
    horizon
        Decisions in each run.
    runs
        Independent runs. Run r is the same whatever `runs`, `workers` and the other policies.
    update_every
        Decisions between updates. The posterior is frozen meanwhile, but each decision still
        gets its own draw.
    seed
        A non-negative integer.
    delay
        Further decisions made before a reward arrives: a whole number, or a NumPyro distribution
        that is drawn for each decision and rounded up. The reward is learnt at the first update
        after that.
    checkpoints
        Steps at which to compare each policy's posterior with the reference on that policy's
        own history, for `result.fidelity`; or how many, on a logarithmic grid from step 10.
        Every run then keeps its rows.
    checkpoint_runs
        How many of the runs to compare. Each costs one reference fit for each checkpoint.
    reference
        As for `compare_posteriors`.
    workers
        Threads to use; by default one for each core.
    progress
        Whether work longer than a few seconds shows a progress bar.

    Warns
    -----
    InferenceWarning
        Once for each kind of problem that any policy's inference reported.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> result = pb.simulate(env, {"ts": pb.Thompson(pb.models.bernoulli)}, horizon=500, runs=10)
    >>> result.regret.dims
    ('policy', 'run', 'step')
    """
    named = named_policies(policies)
    horizon, runs = check_integer("horizon", horizon), check_integer("runs", runs)
    update_every = min(check_integer("update_every", update_every), horizon)
    workers = available_cores() if workers is None else check_integer("workers", workers)
    run_keys = random.key_array(random.key_from_seed(check_seed(seed)), runs)
    stops = checkpoint_steps(checkpoints, horizon)
    inspected = min(check_integer("checkpoint_runs", checkpoint_runs), runs)
    if isinstance(delay, numbers.Number):
        schedule = Schedule(update_every, min(check_integer("delay", delay, 0), horizon), None)
    else:
        schedule = random_schedule(delay, update_every, horizon, run_keys)

    arena = Arena(env)
    rows = horizon * len(arena.respond.graph.result[1].weight)
    # A capacity rounded up to a power of two lets nearby horizons share compiled code.
    task = Task(arena.examples(), arena.num_arms, 2 ** (rows - 1).bit_length(), update_every)
    steps = recorded_steps(horizon, update_every)
    recorded = np.pad(steps, (0, RECORDS - len(steps)), constant_values=horizon + 1)
    prepared, watched = {name: policy.prepare(task) for name, policy in named.items()}, {}
    for name, policy in prepared.items():
        if stops and isinstance(policy, Learner):
            prepared[name] = dataclasses.replace(policy, records=True)
            inspector = Inspector(arena, policy, task, reference)
            watched[name] = Checkpoints(inspector, stops, update_every, inspected)
    games = [Game(arena, p, schedule, np.asarray(horizon), recorded) for p in prepared.values()]
    with ThreadPoolExecutor(workers) as threads:
        compile_one = in_float64(lambda game: compile_game(game, task, run_keys, workers))
        compiled = list(threads.map(compile_one, games))

    batches = -(-horizon // update_every)
    outcomes = {
        name: play(
            program, run_keys, batches, workers, name if progress else None, watched.get(name)
        )
        for name, program in zip(named, compiled, strict=True)
    }
    problems = _report(outcomes, batches)
    done = outcomes.values()
    data = xr.Dataset(
        {
            "regret": (("policy", "run", "step"), [o.record[:, : len(steps), 0] for o in done]),
            "reward": (("policy", "run", "step"), [o.record[:, : len(steps), 1] for o in done]),
            "unhealthy": (("policy", "run"), [o.troubled / batches for o in done]),
            "seconds": ("policy", [o.seconds for o in done]),
            "compile_seconds": ("policy", [program.seconds for program in compiled]),
        },
        {"policy": list(named), "run": np.arange(runs), "step": steps},
    )
    readings = {name: outcomes[name].readings for name in watched}
    return Result(data, problems, as_dataset(readings, stops) if readings else None)


def recorded_steps(horizon: int, update_every: int) -> NDArray[np.int64]:
    """Return 100 even steps, and a logarithmic grid of round numbers, up to the horizon.

    Where there are 10 to 120 batches, the even steps are their ends.
    """
    even = [-(-horizon * part // 100) for part in range(1, 101)]
    if 10 * update_every <= horizon <= 120 * update_every:
        even = [*range(update_every, horizon, update_every), horizon]
    round_ = (m * 10**e for e in range(len(str(horizon))) for m in (1, 2, 3, 4, 5, 6, 8))
    return np.array(sorted({*even, *(step for step in round_ if step <= horizon)}), np.int64)


def _report(outcomes: dict[str, Outcome], batches: int) -> dict[str, list[str]]:
    """Warn once for each cause, and return each policy's causes."""
    affected: dict[str, list[str]] = {}
    problems = {}
    for name, outcome in outcomes.items():
        share = f"{100 * outcome.troubled.mean() / batches:.3g}% of updates had a problem"
        extent = {problem.message: share for problem in outcome.problems}
        readings = [reading for run in outcome.readings for reading in run]
        counts = collections.Counter(message for r in readings for message in r.problems)
        extent |= {m: f"{count} of {len(readings)} checkpoints" for m, count in counts.items()}
        problems[name] = list(extent)
        for message, amount in extent.items():
            affected.setdefault(message, []).append(f"{name!r} ({amount})")
    for message, names in affected.items():
        warnings.warn(f"{message} Affected: {', '.join(names)}.", InferenceWarning, stacklevel=4)
    return problems
