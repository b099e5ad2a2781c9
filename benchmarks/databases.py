"""A live round on a database: beside bare commits, and from several workers and threads."""

import argparse
import contextlib
import multiprocessing
import pathlib
import secrets
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psycopg
import user_models

import ppl_bandits as pb

COINS = pb.Thompson(user_models.bernoulli)
ARMS = list(range(10))
SPAWN = multiprocessing.get_context("spawn")
ROUNDS = 1000


def _kind(store: str) -> str:
    return "PostgreSQL" if "://" in store else "SQLite"


def _player(agent: pb.Agent) -> Callable[[], None]:
    rng = np.random.default_rng()
    return lambda: agent.observe(agent.choose().id, int(rng.random() < 0.4))


@contextlib.contextmanager
def _two_commits(store: str) -> Iterator[Callable[[], None]]:
    """Yield what commits two rows of one number, each durably, with the bare driver."""
    connection: Any
    if "://" in store:
        connection = psycopg.connect(store.replace("+psycopg", ""), autocommit=True)
    else:
        connection = sqlite3.connect(f"{store}.bare", isolation_level=None)
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
    connection.execute("CREATE TABLE IF NOT EXISTS bare_commits (number INTEGER)")

    def commit_twice() -> None:
        for _ in range(2):
            connection.execute("INSERT INTO bare_commits VALUES (1)")

    with contextlib.closing(connection):
        yield commit_twice
        connection.execute("DROP TABLE bare_commits")


def _microseconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    for _ in range(ROUNDS):
        work()
    return 1e6 * (time.perf_counter() - began) / ROUNDS


def alone(stores: list[str]) -> None:
    """Time one worker's round, in turns with a round in memory and with two bare commits."""
    print("| store | propensities | a round, µs | in memory | two bare commits | ratio |")
    print("| --- " * 6 + "|")
    for store in stores:
        for propensities in (True, False):
            in_memory = pb.Agent(COINS, ARMS, propensities=propensities)
            place = {"store": store, "name": secrets.token_hex(8)}
            with (
                pb.Agent(COINS, ARMS, None, propensities, **place) as agent,
                _two_commits(store) as bare,
            ):
                works = _player(agent), _player(in_memory), bare
                turns = [[_microseconds(work) for work in works] for _ in range(8)][1:]
            medians = [f"{statistics.median(own):,.0f}" for own in zip(*turns, strict=True)]
            ratio = statistics.median(ours / (memory + two) for ours, memory, two in turns)
            cells = _kind(store), "yes" if propensities else "no", *medians, f"{ratio:.1f}"
            print("|", " | ".join(cells), "|", flush=True)


def _rounds_for(agent: pb.Agent, seconds: float) -> list[float]:
    play = _player(agent)
    times = []
    ends = time.perf_counter() + seconds
    while (began := time.perf_counter()) < ends:
        play()
        times.append(time.perf_counter() - began)
    return times


def _work(store: str, name: str, threads: int, seconds: float, start: Any, results: Any) -> None:
    with (
        pb.Agent(COINS, ARMS, store=store, name=name) as agent,
        ThreadPoolExecutor(threads) as pool,
    ):
        for count in (
            64,
            128,
            192,
            256,
            384,
            512,
        ):  # which compiles an update for each size of batch
            agent.observe_many(agent.choose_many(count=count)["id"], np.arange(count) % 5 < 2)
        for length in (1, seconds):  # the first warms up
            start.wait()
            times = list(pool.map(_rounds_for, [agent] * threads, [length] * threads))
    results.put(np.concatenate(times))


def together(stores: list[str], seconds: float) -> None:
    """Time workers whose threads each choose, with propensities, and observe, without a pause."""
    print("| store | workers | threads in each | decisions a second | a round, ms | 99% |")
    print("| --- " * 6 + "|")
    for store in stores:
        for count, threads in [(1, 1), (2, 1), (4, 1), (1, 8)]:
            results = SPAWN.Queue()
            arguments = store, secrets.token_hex(8), threads, seconds, SPAWN.Barrier(count), results
            workers = [SPAWN.Process(target=_work, args=arguments) for _ in range(count)]
            for worker in workers:
                worker.start()
            times = np.concatenate([results.get(timeout=600) for _ in workers])
            for worker in workers:
                worker.join()
            median, slow = 1e3 * np.quantile(times, [0.5, 0.99])
            rate = f"{len(times) / seconds:,.0f}"
            print(
                f"| {_kind(store)} | {count} | {threads} | {rate} | {median:.2g} | {slow:.3g} |",
                flush=True,
            )


def main() -> None:
    """Print the figures of docs/performance.md."""
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["alone", "together"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--postgres", nargs="*", default=[], help="the URL of a scratch database")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stores = [str(pathlib.Path(folder) / "bandits.db"), *options.postgres]
        if "alone" in options.only:
            alone(stores)
        if "together" in options.only:
            together(stores, options.seconds)


if __name__ == "__main__":
    main()
