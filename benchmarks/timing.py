"""What a benchmark measures, and the live loop that most peers are measured in."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from players import ARMS, DIM, Player
from scipy.special import expit

RATES = [0.5] + [0.4] * (ARMS - 1)

Trial = Callable[[int], tuple[float, Sequence[float]]]
"""Given a seed, returns the seconds that one unit of work took, and each run's regret."""


class Cost(NamedTuple):
    """The median seconds of a unit, how much longer the first trial took, and all regrets."""

    seconds: float
    first_call: float
    regrets: list[float]


def measure(trials: Sequence[Trial], repeats: int) -> list[Cost]:
    """Warm each trial up, then take turns, so that a slow spell of the machine hits all alike."""

    def clocked(trial: Trial, seed: int) -> tuple[float, float, Sequence[float]]:
        began, result = time.perf_counter(), trial(seed)
        return time.perf_counter() - began, *result

    rounds = [[clocked(trial, seed) for trial in trials] for seed in range(repeats + 1)]
    costs = []
    for own in zip(*rounds, strict=True):
        whole, unit, regrets = zip(*own, strict=True)
        extra = max(whole[0] - statistics.median(whole[1:]), 0)
        costs.append(Cost(statistics.median(unit[1:]), extra, [x for r in regrets for x in r]))
    return costs


def world(model: str, steps: int, seed: int) -> tuple[Any, Any, Any]:
    """Return contexts, and every arm's values and rewards, distributed as in `pb.envs`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(steps, DIM))
    values = x @ rng.normal(size=(DIM, ARMS)) / DIM**0.5
    if model == "linear":
        return x, values, values + rng.normal(size=(steps, 1))
    if model == "bernoulli":
        x, values = [None] * steps, np.tile(RATES, (steps, 1))
    else:
        values = expit(values)
    return x, values, (rng.random((steps, 1)) < values).astype(int)


def serve(player: Player, contexts: Any, values: Any, rewards: Any) -> tuple[float, list[float]]:
    """Choose and observe at each step; return the seconds of a step, and the regret."""
    rewards, arms, began = rewards.tolist(), [], time.perf_counter()
    for context, paid in zip(contexts, rewards, strict=True):
        arm, receipt = player.choose(context)
        player.observe(receipt, context, paid[arm])
        arms.append(arm)
    return (time.perf_counter() - began) / len(arms), [regret(values, arms)]


def regret(values: Any, arms: Any) -> float:
    """Return the expected regret of playing `arms`."""
    return (values.max(1) - values[np.arange(len(values)), arms]).sum()
