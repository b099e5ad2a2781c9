"""Measures how often `check` finds an effect of position, and intervals on slates hold the truth.

Run `python benchmarks/positions.py --runs 40`.
"""

import argparse

import numpy as np
import pandas as pd

import ppl_bandits as pb

SLATES = 1000
FADING = np.array([1, 0.6, 0.33])
CASES = {
    "8 arms, no effect": (np.linspace(0.1, 0.6, 8), np.ones(3)),
    "10 equal arms, all shown, no effect": (np.full(10, 0.4), np.ones(10)),
    "20 arms from 0.1 to 0.3": (np.linspace(0.1, 0.3, 20), FADING),
    "8 arms from 0.1 to 0.6": (np.linspace(0.1, 0.6, 8), FADING),
    "5 arms from 0.1 to 0.9": (np.linspace(0.1, 0.9, 5), FADING),
}


def flagged(rates: np.ndarray, seen: np.ndarray, seed: int) -> list[bool]:
    """Tell whether any of an agent's five checks blames the position, and whether a fit's does."""
    rng = np.random.default_rng(seed)
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), range(len(rates)), seed, propensities=False)
    live = []
    for number in range(1, SLATES + 1):
        slate = agent.choose_slate(len(seen))
        agent.observe(slate.id, rng.random(len(seen)) < rates[list(slate.arms)] * seen)
        if number % (SLATES // 5) == 0:
            live += agent.check().problems
    fitted = pb.fit(pb.models.bernoulli, log=agent.log(), seed=seed).check().problems
    return ["the position" in " ".join(problems) for problems in (live, fitted)]


def covered(seed: int) -> list[bool]:
    """Judge uniform slates of 5 from 6, at which only a third of the visitors look."""
    rng = np.random.default_rng(seed)
    rates = np.linspace(0.5, 0.9, 6)
    arm = rng.random((SLATES, 6)).argsort()[:, :5]
    clicks = (rng.random(arm.shape) < rates[arm]) & (rng.random((SLATES, 1)) < 1 / 3)
    table = pd.DataFrame({"arm": arm.ravel(), "reward": clicks.ravel(), "at": [*range(5)] * SLATES})
    apart, together = (pb.read_log(table, propensity=1 / 6, position=x) for x in (None, "at"))
    found = [pb.evaluate([1 / 6] * 6, log).loc["ips"] for log in (apart, together)]
    found.append(pb.replay(pb.Uniform(), together, seed=seed).summary().iloc[0])
    return [row["low"] < rates.mean() / 3 < row["high"] for row in found]


def main() -> None:
    """Print the shares of runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    runs = parser.parse_args().runs
    print(f"{'flagged':40}   agent     fit")
    for name, case in CASES.items():
        shares = np.mean([flagged(*case, seed) for seed in range(runs)], 0)
        print(f"{name:40}" + "".join(f"{share:8.0%}" for share in shares), flush=True)
    shares = np.mean([covered(seed) for seed in range(10 * runs)], 0)
    print("covered: as separate rows {:.0%}, as slates {:.0%}, in a replay {:.0%}".format(*shares))


if __name__ == "__main__":
    main()
