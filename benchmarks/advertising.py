"""One hour of Chapelle and Li's traffic through a live agent, at 2^18 and at 2^24 weights.

Each size runs in its own process, so that its peak memory is its own.
"""

import functools
import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import user_models

import ppl_bandits as pb

ADS, CONTEXTS, MOST, MEAN, NON_ZEROS = 66_373, 13_000, 5910, 1364, 20


def traffic(num_weights: int, contexts: int = CONTEXTS) -> Iterator[tuple[Any, Any]]:
    """Yield each impression's eligible ads and their hashed features.

    Half of an ad's indices are its own. The rest are conjunctions with the context, and so differ
    on every impression.
    """
    rng = np.random.default_rng(0)
    sizes = 1 + (MOST - 1) * np.linspace(0, 1, contexts) ** ((MOST - MEAN) / (MEAN - 1))
    hashes = rng.integers(2**40, size=(ADS, NON_ZEROS))
    for size in rng.permutation(sizes.round().astype(int)):
        ads = (rng.integers(ADS) + 11 * np.arange(size)) % ADS
        context = rng.integers(2**40, size=NON_ZEROS) * (np.arange(NON_ZEROS) >= NON_ZEROS // 2)
        yield ads, (hashes[ads] ^ context) % num_weights


def serve(agent: pb.Agent, num_weights: int, contexts: int) -> tuple[float, int]:
    """Return the seconds spent in the agent, the update included, and the candidates scored."""
    seconds, scored, ids = 0.0, 0, []
    for ads, features in traffic(num_weights, contexts):
        began = time.perf_counter()
        ids.append(agent.choose(features=features, eligible=ads).id)
        seconds, scored = seconds + time.perf_counter() - began, scored + len(ads)
    began = time.perf_counter()
    agent.observe_many(ids, np.random.default_rng(0).random(contexts) < 0.02)
    return seconds + time.perf_counter() - began, scored


def new_agent(num_weights: int, seed: int = 0) -> pb.Agent:
    """Return an agent that runs Algorithm 3."""
    model = functools.partial(user_models.hashed, size=num_weights)
    policy = pb.Thompson(model, pb.Laplace("diagonal", online=True))
    return pb.Agent(policy, range(ADS), seed, propensities=False, keep_log=False)


def hour(num_weights: int) -> tuple[float, float, int, float]:
    """Return the seconds of the first hour and of the second, the candidates, and peak GB."""
    agent = new_agent(num_weights)
    cold, (warm, scored) = (
        serve(agent, num_weights, CONTEXTS)[0],
        serve(agent, num_weights, CONTEXTS),
    )
    return cold, warm, scored, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    """Print the time and memory at both sizes, and their ratio."""
    seconds = []
    for power in (18, 24):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cold, warm, scored, peak = process.submit(hour, 2**power).result()
        seconds.append(warm)
        print(
            f"2^{power} weights: {warm:.1f} s ({cold:.1f} s with compilation), "
            f"{scored / CONTEXTS:.0f} ads a context, peak {peak:.2f} GB"
        )
    print(f"2^24 weights take {seconds[1] / seconds[0]:.2f} times as long")


if __name__ == "__main__":
    main()
