"""Seconds from a new process to its first decision, without and with JAX's persistent cache."""

import argparse
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

STAGES = ["import", "first decision", "first reward", "second agent", "simulate", "simulate again"]


def ours(model: str) -> list[float]:
    """Return the clock after each stage."""
    clock = [time.perf_counter()]
    pb, models = map(importlib.import_module, ("ppl_bandits", "user_models"))
    clock.append(time.perf_counter())
    inference = pb.Laplace(online=True) if model == "logistic" else pb.Auto()
    policy = pb.Thompson(getattr(models, model), inference)
    context = None if model == "bernoulli" else np.ones(20)
    for seed in range(2):
        agent = pb.Agent(policy, range(10), seed, propensities=False)
        decision = agent.choose(context)
        clock += [] if seed else [time.perf_counter()]
        agent.observe(decision.id, 1)
        clock.append(time.perf_counter())
    linear = functools.partial(pb.envs.LinearGaussian, noise=1.0)
    world = pb.envs.Logistic if model == "logistic" else linear
    env = pb.envs.Bernoulli([0.5] * 10) if context is None else world(10, 20, shared=False)
    for seed in range(2):
        pb.simulate(env, policy, 100, 10, seed=seed)
        clock.append(time.perf_counter())
    return clock


def peer() -> list[float]:
    """Return the clock after the first three stages, for bayesianbandits' linear agent."""
    clock, x = [time.perf_counter()], np.ones((1, 20))
    bb = importlib.import_module("bayesianbandits")
    clock.append(time.perf_counter())
    arms = [bb.Arm(k, learner=bb.NormalRegressor(1.0, 1.0)) for k in range(10)]
    agent = bb.ContextualAgent(arms, bb.ThompsonSampling())
    agent.pull(x)
    clock.append(time.perf_counter())
    agent.update(x, np.ones(1))
    return [*clock, time.perf_counter()]


def row(title: str, model: str, cache: str | None = None) -> str:
    """Time one new process."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command, env = [sys.executable, __file__, model], os.environ | (settings if cache else {})
    return f"| {title} | {subprocess.check_output(command, env=env, text=True).strip()} |"


def main() -> None:
    """Print the table, or one row's cells."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=["bernoulli", "linear", "logistic", "peer"])
    model = parser.parse_args().model
    if model:
        print(" | ".join(f"{x:.2f}" for x in np.diff(peer() if model == "peer" else ours(model))))
        return
    print("| |", " | ".join(STAGES), "|\n" + "| --- " * (len(STAGES) + 1) + "|")
    for model in ("bernoulli", "linear", "logistic"):
        print(row(model, model), flush=True)
        with tempfile.TemporaryDirectory() as cache:
            row(model, model, cache)  # fills the cache
            print(row(f"{model}, cached", model, cache), flush=True)
    print(row("bayesianbandits, linear", "peer"))


if __name__ == "__main__":
    main()
