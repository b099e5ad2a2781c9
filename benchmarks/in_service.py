"""An agent in service: learning in the background, and many arms."""

import argparse
import multiprocessing
import pathlib
import time
from typing import Any

import numpy as np
import user_models

import ppl_bandits as pb

COINS, ARMS = pb.Thompson(user_models.bernoulli), list(range(10))
SPAWN = multiprocessing.get_context("spawn")


def _milliseconds(seconds: Any, *levels: float) -> str:
    return " | ".join(
        f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in 1e3 * np.quantile(seconds, levels)
    )


def background(seconds: float) -> None:
    """Time rounds, one every 2 ms, while plain NUTS refits a logistic model on 20,000 rows."""
    rng, weights = np.random.default_rng(0), np.linspace(-1, 1, 5)
    x, policy = rng.normal(size=(20_000, 5)), pb.Thompson(user_models.shared_logistic, pb.NUTS())

    def clicks(features: Any) -> Any:
        return rng.logistic(size=features.shape[:-1]) < features @ weights

    with pb.Agent(policy, ARMS, learning="background") as agent:
        agent.learn([0] * len(x), clicks(x), features=x)
        agent.update()
        agent.observe(agent.choose(features=x[:10]).id, 0)
        times, snapshots, ends = [], set(), time.perf_counter() + seconds
        while time.perf_counter() < ends:
            offer, began = rng.normal(size=(10, 5)), time.perf_counter()
            decision = agent.choose(features=offer)
            agent.observe(decision.id, clicks(offer[decision.arm]))
            times.append(time.perf_counter() - began)
            snapshots.add(agent._worker.store.snapshot.updates)
            time.sleep(0.002)
    refits = len(snapshots) - 1
    print(f"{len(times):,} rounds beside {refits} refits, in ms: median | 95% | 99% | most")
    print(
        _milliseconds(times, 0.5, 0.95, 0.99, 1),
        f"; {np.mean(np.array(times) < 0.02):.1%} under 20 ms",
    )


def _peak_megabytes() -> float:
    """Read this process's own peak. That of `getrusage` starts from its parent's."""
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _add_arms(name: str) -> None:
    contextual = name in ("linear_per_arm", "logistic_per_arm")
    agent, context = pb.Agent(pb.Thompson(getattr(pb.models, name)), [0, 1]), [1.0, 0.5]
    agent.observe(agent.choose(context if contextual else None).id, 1)
    began, before = time.perf_counter(), _peak_megabytes()
    for arm in range(2, 302):
        agent.add_arm(arm)
        agent.observe(agent.choose(context if contextual else None).id, arm % 2)
    grown = _peak_megabytes() - before
    print(f"300 arms, {name}: {time.perf_counter() - began:.0f} s and {grown:.0f} MB", flush=True)


def many_arms(models: list[str]) -> None:
    """Add arms one by one with a round after each, and time propensities among 10,000."""
    for name in models:
        process = SPAWN.Process(target=_add_arms, args=(name,))
        process.start()
        process.join()
    rng = np.random.default_rng(0)
    for views in (1000, 100, 0):
        agent = pb.Agent(COINS, range(10_000))
        agent.learn(np.arange(10_000), rng.binomial(views, rng.beta(2, 50, 10_000)), trials=views)
        times = []
        for _ in range(8):
            began = time.perf_counter()
            agent.choose()
            times.append(time.perf_counter() - began)
        print(f"10,000 arms with {views} views each: {_milliseconds(times[1:], 0.5)} ms a decision")


def main() -> None:
    """Print the figures of docs/performance.md."""
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["background", "arms"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--models", nargs="*", default=["bernoulli", "linear_per_arm"])
    options = parser.parse_args()
    if "background" in options.only:
        background(8 * options.seconds)
    if "arms" in options.only:
        many_arms(options.models)


if __name__ == "__main__":
    main()
