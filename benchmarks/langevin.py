"""What a live round costs under Langevin: as history grows, and against NUTS on a small network.

A round is an agent's `choose` and `observe`. Refits come when the rows have grown by half, so the
regression plays that many rounds, and its mean holds the refit and any copying of the history.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

ARMS, COLUMNS, HIDDEN, NOISE = 10, 8, 24, 0.3
DIRECTIONS = np.random.default_rng(0).normal(size=(2, COLUMNS)) / COLUMNS**0.5


def regression(features: Any, reward: Any = None) -> None:
    """Draw rewards around a linear mean."""
    pb.models.linear(features, reward, noise=NOISE)


def network(features: Any, reward: Any = None) -> None:
    """Draw rewards around a network with one hidden layer and 240 weights."""
    inner = numpyro.sample("inner", dist.Normal(0, COLUMNS**-0.5).expand([COLUMNS, HIDDEN]))
    bias = numpyro.sample("bias", dist.Normal(0, 1).expand([HIDDEN]))
    outer = numpyro.sample("outer", dist.Normal(0, HIDDEN**-0.5).expand([HIDDEN]))
    mean = jnp.tanh(features @ inner + bias) @ outer
    numpyro.sample("reward", dist.Normal(mean, NOISE), obs=reward)


def straight(x: Any) -> Any:
    """Return the true values in the regression."""
    return x @ DIRECTIONS[0]


def curved(x: Any) -> Any:
    """Return the true values for the network."""
    return np.sin(2 * x @ DIRECTIONS[0]) + np.abs(x @ DIRECTIONS[1]) - 0.8


def taught(policy: pb.Policy, truth: Callable[[Any], Any], rows: int) -> pb.Agent:
    """Return an agent that has learnt so many rows at once."""
    rng, agent = np.random.default_rng(0), pb.Agent(policy, range(ARMS), seed=0)
    x = rng.normal(size=(rows, COLUMNS))
    agent.learn(np.zeros(rows, int), truth(x) + NOISE * rng.normal(size=rows), features=x)
    return agent


def play(agent: pb.Agent, truth: Callable[[Any], Any], rounds: int) -> Any:
    """Return the seconds of each round."""
    rng, seconds = np.random.default_rng(1), []
    for _ in range(rounds):
        x = rng.normal(size=(ARMS, COLUMNS))
        rewards = truth(x) + NOISE * rng.normal(size=ARMS)
        began = time.perf_counter()
        decision = agent.choose(features=x)
        agent.observe(decision.id, rewards[decision.arm])
        seconds.append(time.perf_counter() - began)
    return np.array(seconds)


def cost(name: str, policy: pb.Policy, truth: Callable[[Any], Any], rows: int, rounds: int) -> Any:
    """Print and return the mean seconds of a round, apart from compiling."""
    if rows + rounds > 2048:  # an agent's first buffer; each larger one compiles again
        play(taught(policy, truth, rows + rounds), truth, 1)
    agent = taught(policy, truth, rows)
    seconds = play(agent, truth, 1 + rounds)[1:]
    print(
        f"{name}, {rounds:,} rounds from {rows:,} rows: mean {1e3 * seconds.mean():.2f} ms, median "
        f"{1e3 * np.median(seconds):.2f} ms, longest {1e3 * seconds.max():.0f} ms, "
        f"{'warns' if agent._worker.doubts.warned else 'no warning'}",
        flush=True,
    )
    return seconds.mean()


def fidelity(rows: int) -> None:
    """Print how the network's values at new inputs compare with those under a long run of NUTS."""
    rng = np.random.default_rng(2)
    x, new = rng.normal(size=(rows, COLUMNS)), rng.normal(size=(200, COLUMNS))
    y = curved(x) + NOISE * rng.normal(size=rows)
    agent = pb.Agent(pb.Thompson(network, pb.Langevin()), range(ARMS), seed=0)
    for part in np.array_split(np.arange(rows), rows // 4):
        agent.learn(np.zeros(len(part), int), y[part], features=x[part])
    reference = pb.fit(network, pb.NUTS(300, 300, 2), features=x, reward=y, progress=False)
    ours, theirs = (
        np.einsum("snh,sh->sn", np.tanh(new @ w["inner"] + w["bias"][:, None]), w["outer"])
        for w in (agent.posterior.sample(600), reference.sample(600))
    )
    error = np.abs(ours.mean(0) - theirs.mean(0)) / theirs.std(0)
    low, middle, high = np.quantile(ours.std(0) / theirs.std(0), [0.05, 0.5, 0.95])
    print(
        f"network's values at {rows} rows, against NUTS: median error {np.median(error):.2f} sd, "
        f"sd ratio {middle:.2f} (90% from {low:.2f} to {high:.2f})"
    )


def main() -> None:
    """Print each cost, and their ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["history", "network", "fidelity"])
    parser.add_argument("--nuts-rounds", type=int, default=5)
    options = parser.parse_args()
    parts = options.parts or ["history", "network", "fidelity"]
    warnings.simplefilter("ignore", pb.InferenceWarning)
    if "history" in parts:
        policy = pb.Thompson(regression, pb.Langevin())
        few, many = (cost("regression", policy, straight, n, n // 2 + 10) for n in (1000, 100_000))
        print(f"100,000 rows against 1,000: {many / few:.2f}")
    if "network" in parts:
        ours = cost("network by Langevin", pb.Thompson(network, pb.Langevin()), curved, 300, 160)
        policy = pb.Thompson(network, pb.NUTS())
        theirs = cost("network by NUTS", policy, curved, 300, options.nuts_rounds)
        print(f"NUTS against Langevin: {theirs / ours:.1f}")
    if "fidelity" in parts:
        fidelity(300)


if __name__ == "__main__":
    main()
