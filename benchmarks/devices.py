"""The same work in a process that has JAX's accelerator, and in one that has only the CPU."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import user_models
from scipy.special import expit

import ppl_bandits as pb

ARMS = 10
DIM = 20
REPEATS = 3
ENOUGH_SECONDS = 5.0  # of warm calls, after which no more are made

Work = Callable[[], float]
"""Returns a number that both devices should agree on, such as the regret."""


class Measure(NamedTuple):
    """The seconds of a first call and of a warm one, and what the calls returned."""

    work: str
    device: str
    first: float
    warm: float
    results: list[float]


def simulated(env: pb.Environment, policy: pb.Policy, horizon: int, runs: int) -> float:
    """Return the mean regret."""
    result = pb.simulate(env, policy, horizon, runs, progress=False)
    return float(result.regret.values[0, :, -1].mean())


def fitted(method: pb.Inference, rows: int, width: int) -> float:
    """Return the length of a logistic regression's mean weights, whose true length is 1."""
    features, reward = _clicks(rows, width)
    model = user_models.shared_logistic
    posterior = pb.fit(model, method, features=features, reward=reward, progress=False)
    mean, _ = posterior.moments()
    return float(np.linalg.norm(mean["w"]))


@functools.cache
def _clicks(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, width))
    return features, rng.random(rows) < expit(features.sum(1) / width**0.5)


def served(policy: pb.Policy, arms: int, width: int, rounds: int) -> float:
    """Return the mean reward of a new agent, with default settings."""
    rng = np.random.default_rng(0)
    agent = pb.Agent(policy, range(arms), seed=0)
    weights = rng.normal(size=(arms, width + 1))
    total = 0
    for context in rng.normal(size=(rounds, width)):
        decision = agent.choose(context if width else None)
        own = weights[decision.arm]
        reward = int(rng.random() < expit(own[1:] @ context if width else own[0]))
        agent.observe(decision.id, reward)
        total += reward
    return total / rounds


def works() -> Iterator[tuple[str, Work]]:
    """Yield each row's name and its work."""
    bernoulli = pb.Thompson(user_models.bernoulli)
    linear = pb.Thompson(user_models.linear)
    online = pb.Thompson(user_models.logistic, pb.Laplace(online=True))
    for name, env, policy in [
        ("Bernoulli", pb.envs.Bernoulli([0.5] + [0.4] * (ARMS - 1)), bernoulli),
        ("linear", pb.envs.LinearGaussian(ARMS, DIM, 1.0, shared=False), linear),
        ("logistic", pb.envs.Logistic(ARMS, DIM, shared=False), online),
    ]:
        for runs in (100, 4000):
            work = functools.partial(simulated, env, policy, horizon=1000, runs=runs)
            yield f"simulate {name}, {runs:,} runs", work

    env = pb.envs.Logistic(ARMS, 10, shared=True)
    policy = pb.Thompson(user_models.shared_logistic, pb.NUTS())
    work = functools.partial(simulated, env, policy, horizon=100, runs=256)
    yield "simulate NUTS, 256 runs", work

    yield "fit NUTS, 1,000 rows", functools.partial(fitted, pb.NUTS(), rows=1000, width=10)
    work = functools.partial(fitted, pb.Laplace(), rows=100_000, width=50)
    yield "fit Laplace, 100,000 rows", work

    yield "live Bernoulli", functools.partial(served, bernoulli, ARMS, width=0, rounds=1000)
    policy = pb.Thompson(user_models.logistic)
    yield "live logistic", functools.partial(served, policy, arms=5, width=3, rounds=100)
    work = functools.partial(served, bernoulli, arms=10_000, width=0, rounds=5)
    yield "live Bernoulli, 10,000 arms", work


def measured(name: str, work: Work) -> Measure:
    """Repeat the very same call."""
    seconds = []
    results = []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        results.append(work())
        seconds.append(time.perf_counter() - began)
        if sum(seconds[1:]) > ENOUGH_SECONDS:
            break
    device = jax.devices()[0].device_kind
    return Measure(name, device, seconds[0], statistics.median(seconds[1:]), results)


def _in_a_process(settings: dict[str, str]) -> list[Measure]:
    command = [sys.executable, __file__, "--alone", *sys.argv[1:]]
    env = os.environ | {"PPL_BANDITS_CACHE": "off"} | settings
    found = []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr)  # as progress
            found.append(Measure(*json.loads(line)))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return found


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="how the rows' names start")
    parser.add_argument("--alone", action="store_true", help="measure this process only, as JSON")
    options = parser.parse_args()
    if options.alone:
        for name, work in works():
            if name.startswith(tuple(options.only)):
                print(json.dumps(measured(name, work)), flush=True)
        return
    only_cpu = {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_DEVICE": "cpu"}
    pairs = list(zip(_in_a_process({}), _in_a_process(only_cpu), strict=True))
    print(f"JAX {jax.__version__}, {pairs[0][0].device}, {os.cpu_count()} cores\n")
    head = "work,s,on the CPU,speed-up,first call s,on the CPU,results differ by".split(",")
    print("|", " | ".join(head), "|\n" + "| --- " * len(head) + "|")
    for ours, cpu in pairs:
        results = ours.results + cpu.results
        cells = [
            ours.work,
            f"{ours.warm:.2f}",
            f"{cpu.warm:.2f}",
            f"{cpu.warm / ours.warm:.2f}",
            f"{ours.first:.1f}",
            f"{cpu.first:.1f}",
            f"{np.ptp(results) / np.mean(results):.0e}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
