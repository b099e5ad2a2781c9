"""Time and memory at ten times the usual arms, features, horizon, runs and history.

Each case runs in its own process, so that its peak memory is its own.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import user_models

import ppl_bandits as pb

Work = Callable[[], Any]


def bernoulli(arms: int = 10, horizon: int = 10_000, runs: int = 100) -> Work:
    """Simulate an exact Bernoulli bandit."""
    env, policy = pb.envs.Bernoulli([0.5] + [0.4] * (arms - 1)), pb.Thompson(user_models.bernoulli)
    return lambda: pb.simulate(env, policy, horizon, runs, progress=False)


def linear(arms: int = 10, features: int = 20, horizon: int = 1000) -> Work:
    """Simulate an exact linear bandit with weights for each arm."""
    env = pb.envs.LinearGaussian(arms, features, 1.0, shared=False)
    return lambda: pb.simulate(env, pb.Thompson(user_models.linear), horizon, 100, progress=False)


def _agent(inference: pb.Inference, arms: int, history: int, rounds: int) -> Work:
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(user_models.logistic, inference), range(arms), 0, False)
    x = rng.normal(size=(history, 5))
    agent.learn(rng.integers(arms, size=history), rng.integers(2, size=history), x)
    return lambda: [agent.observe(agent.choose(x[i]).id, i % 2) for i in range(rounds)]


def online_agent(arms: int = 10, history: int = 10_000) -> Work:
    """Choose and observe 1,000 times under online Laplace."""
    return _agent(pb.Laplace(online=True), arms, history, 1000)


def refitting_agent(history: int = 10_000) -> Work:
    """Choose and observe 20 times under Laplace, which refits on every row."""
    return _agent(pb.Laplace(), 10, history, 20)


# For each tenfold size: its value, and by how much the algorithm's own work grows.
CASES = {
    bernoulli: {"arms": (100, 10), "horizon": (100_000, 10), "runs": (1000, 10)},
    linear: {"arms": (100, 10), "features": (200, 100), "horizon": (10_000, 10)},
    online_agent: {"arms": (100, 10), "history": (100_000, 1)},
    refitting_agent: {"history": (100_000, 10)},
}


def _measure(case: Callable[..., Work], sizes: dict[str, int]) -> tuple[float, float]:
    work = case(**sizes)
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(case: Callable[..., Work], **sizes: int) -> tuple[float, float]:
    """Return the seconds of a warm call, and the process's peak MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, case, sizes).result()


def main() -> None:
    """Print each tenfold case against its usual one."""
    print("| work | ten times the | time | the algorithm's work | peak MB, usual and tenfold |")
    print("| --- " * 5 + "|")
    for case, larger in CASES.items():
        usual, usual_peak = measure(case)
        for name, (size, needed) in larger.items():
            seconds, peak = measure(case, **{name: size})
            cells = case.__name__.replace("_", " "), name, f"{seconds / usual:.1f}", str(needed)
            print("|", " | ".join(cells), f"| {usual_peak:.0f}, {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
