"""Memory over a million live decisions with no log, and the time to read and evaluate logs."""

import pathlib
import resource
import tempfile
import time

import numpy as np
import pandas as pd

import ppl_bandits as pb


def main() -> None:
    """Print peak memory as decisions accumulate, and seconds for logs of two sizes."""
    rng = np.random.default_rng(0)
    agent = pb.Agent(
        pb.Thompson(pb.models.bernoulli), range(10), propensities=False, keep_log=False
    )
    for done in range(100, 1_000_001, 100):
        agent.observe_many(agent.choose_many(count=100)["id"], rng.random(100) < 0.3)
        if done % 250_000 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{done:>9,} decisions: peak memory {peak:.0f} MB")
    for rows in (100_000, 1_000_000):
        table = {"arm": rng.integers(80, size=rows), "reward": rng.integers(2, size=rows)}
        table |= {
            "p": 1 / 80,
            "x": rng.normal(size=rows),
            "time": pd.date_range("2025", periods=rows, freq="s"),
        }
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "log.csv")
            pd.DataFrame(table).to_csv(path, index=False)
            began = time.perf_counter()
            pb.evaluate(
                np.full(80, 1 / 80), pb.read_log(path, propensity="p", context="x", time="time")
            )
            print(f"{rows:>9,} rows read and evaluated in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
