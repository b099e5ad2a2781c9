"""The public entry point of simulation."""

import numbers
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ppl_bandits.envs.base import Environment
from ppl_bandits.numerics import random
from ppl_bandits.numerics.arguments import check_integer, check_seed
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.simulation.arena import Arena
from ppl_bandits.simulation.compiling import compile_game
from ppl_bandits.simulation.loop import RECORDS, Game
from ppl_bandits.simulation.pending import Schedule, random_schedule
from ppl_bandits.simulation.result import Result
from ppl_bandits.simulation.runner import Outcome, available_cores, play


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
    named = _named(policies)
    horizon, runs = check_integer("horizon", horizon), check_integer("runs", runs)
    update_every = min(check_integer("update_every", update_every), horizon)
    workers = available_cores() if workers is None else check_integer("workers", workers)
    run_keys = random.key_array(random.key_from_seed(check_seed(seed)), runs)
    if isinstance(delay, numbers.Number):
        schedule = Schedule(update_every, min(check_integer("delay", delay, 0), horizon), None)
    else:
        schedule = random_schedule(delay, update_every, horizon, run_keys)

    arena = Arena(env)
    rows = horizon * len(arena.respond.graph.result[1].weight)
    # A capacity rounded up to a power of two lets nearby horizons share compiled code.
    task = Task(arena.examples(), arena.num_arms, 2 ** (rows - 1).bit_length(), update_every)
    steps = recorded_steps(horizon)
    recorded = np.pad(steps, (0, RECORDS - len(steps)), constant_values=horizon + 1)
    games = [
        Game(arena, policy.prepare(task), schedule, np.asarray(horizon), recorded)
        for policy in named.values()
    ]
    with ThreadPoolExecutor(workers) as threads:
        compile_one = in_float64(lambda game: compile_game(game, task, run_keys, workers))
        compiled = list(threads.map(compile_one, games))

    batches = -(-horizon // update_every)
    outcomes = {
        name: play(program, run_keys, batches, workers, str(name) if progress else None)
        for name, program in zip(named, compiled, strict=True)
    }
    _warn(outcomes, batches)
    done = outcomes.values()
    data = xr.Dataset(
        {
            "regret": (("policy", "run", "step"), [o.record[:, : len(steps)] for o in done]),
            "unhealthy": (("policy", "run"), [o.troubled / batches for o in done]),
            "seconds": ("policy", [o.seconds for o in done]),
            "compile_seconds": ("policy", [program.seconds for program in compiled]),
        },
        {"policy": list(named), "run": np.arange(runs), "step": steps},
    )
    return Result(data, {name: [p.message for p in o.problems] for name, o in outcomes.items()})


def recorded_steps(horizon: int) -> NDArray[np.int64]:
    """Return 100 even steps, and a logarithmic grid of round numbers, up to the horizon."""
    even = -(-horizon * np.arange(1, 101, dtype=object) // 100)
    round_ = (m * 10**e for e in range(len(str(horizon))) for m in (1, 2, 3, 4, 5, 6, 8))
    return np.array(sorted({*even, *(step for step in round_ if step <= horizon)}), np.int64)


def _named(policies: object) -> dict[str, Policy]:
    named = {type(policies).__name__: policies} if isinstance(policies, Policy) else policies
    if not isinstance(named, Mapping) or not named:
        raise ValueError(
            f"policies must be a dict such as {{'ts': pb.Thompson(model)}}, but got {policies!r}."
        )
    for name, policy in named.items():
        if not isinstance(name, str) or not isinstance(policy, Policy):
            raise ValueError(
                f"policies must map names to policies, but maps {name!r} to {policy!r}. Use a "
                "string, and a policy such as pb.Thompson(model) or pb.UCB()."
            )
    return dict(named)


def _warn(outcomes: dict[str, Outcome], batches: int) -> None:
    affected: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        share = 100 * outcome.troubled.mean() / batches
        for problem in outcome.problems:
            affected.setdefault(problem.message, []).append(f"{name!r} ({share:.3g}%)")
    for message, names in affected.items():
        warnings.warn(
            f"{message} Policies affected, with the share of their updates that had any "
            f"problem: {', '.join(names)}.",
            InferenceWarning,
            stacklevel=4,
        )
