"""The cost of `log()` for a million decisions, and of weighing 100,000 open ones under `delay`."""

import argparse
import contextlib
import gc
import pathlib
import secrets
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import ppl_bandits as pb

ARMS = [f"arm {number}" for number in range(10)]
BATCH = 4096
WINDOW = 1000
PAUSE = 0.002  # seconds between the other thread's choices


class Case(NamedTuple):
    """An agent's model and options, and what its requests hold."""

    model: Callable[..., object]
    options: dict[str, Any]
    contexts: bool = False
    """Whether each has a context and an id of its own. The context gives it its own tally."""
    size: int | None = None


CASES = {
    "plain": Case(pb.models.bernoulli, {}),
    "contexts": Case(
        pb.models.linear_per_arm, {"propensities": 32, "window": WINDOW}, contexts=True
    ),
    "slates": Case(
        pb.models.linear_per_arm, {"propensities": 32, "window": WINDOW}, contexts=True, size=3
    ),
}


def new_agent(store: str | None, name: str, case: Case) -> pb.Agent:
    """Return an agent with ten arms."""
    where = {} if store is None else {"store": store, "name": name}
    return pb.Agent(pb.Thompson(case.model), ARMS, seed=0, **where, **case.options)


def fill(agent: pb.Agent, case: Case, count: int) -> None:
    """Make and close so many decisions."""
    rng = np.random.default_rng(0)
    now = None
    for done in range(0, count, BATCH):
        requests = min(BATCH, count - done)
        if case.contexts:
            now = done / BATCH
            context = {"age": rng.normal(size=requests), "land": rng.choice(["de", "fr"], requests)}
            ids = [f"visitor {number}" for number in range(done, done + requests)]
            chosen = agent.choose_many(context, ids=ids, time=now, size=case.size)
        else:
            chosen = agent.choose_many(count=requests)
        agent.observe_many(chosen["id"], rng.random(len(chosen)) < 0.3, time=now)
    if case.contexts:
        agent.update(time=count / BATCH + WINDOW)


def chooser(agent: pb.Agent, case: Case, now: float) -> Callable[[], object]:
    """Return a call that makes one more decision."""
    context = {"age": 0.5, "land": "de"}
    if case.size:
        return lambda: agent.choose_slate(case.size, context, time=now)
    return (lambda: agent.choose(context, time=now)) if case.contexts else agent.choose


@contextlib.contextmanager
def choosing(choose: Callable[[], object]) -> Iterator[list[float]]:
    """Choose on another thread, and list the seconds from when each choice was due to its end."""
    delays: list[float] = []
    stopped = threading.Event()

    def run() -> None:
        while not stopped.is_set():
            due = time.perf_counter() + PAUSE  # so that a wait for the interpreter counts too
            time.sleep(PAUSE)
            choose()
            delays.append(time.perf_counter() - due)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield delays
    finally:
        stopped.set()
        thread.join()


def peak_memory(work: Callable[[], object]) -> float:
    """Return the most megabytes that Python and NumPy hold for some work, with its result."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def report(label: str, work: Callable[[], object], choose: Callable[[], object]) -> None:
    """Print the cost of some work, alone and beside a thread that chooses."""
    choose()  # which compiles
    gc.collect()  # or else the collection that making the decisions has left due might count
    began = time.perf_counter()
    work()
    alone = time.perf_counter() - began
    with choosing(choose) as usual:
        time.sleep(1)
    with choosing(choose) as delays:
        began = time.perf_counter()
        work()
        beside = time.perf_counter() - began
    print(
        f"{label:<28} {alone:5.2f} s alone, {beside:5.2f} s beside choices, "
        f"{peak_memory(work):5.0f} MB; longest choice {1000 * max(delays):4.0f} ms, "
        f"and {1000 * max(usual):.0f} ms without it",
        flush=True,
    )


def measure_log(kind: str, store: str | None, name: str, count: int) -> None:
    """Print the cost of the log of one of the `CASES`."""
    case = CASES[name]
    with new_agent(store, f"{name} {secrets.token_hex(4)}", case) as agent:
        fill(agent, case, count)
        report(f"log, {name}, {kind}", agent.log, chooser(agent, case, count / BATCH + WINDOW))


def measure_weighing(kind: str, store: str | None, count: int) -> None:
    """Print the cost of an update that weighs so many open decisions, and has nothing else to do.

    The agent learns in the background, since otherwise choices wait for any update.
    """
    rng = np.random.default_rng(0)
    options = {"window": WINDOW, "delay": rng.exponential(100, 1000), "learning": "background"}
    case = Case(pb.models.bernoulli, options)
    with new_agent(store, f"open {secrets.token_hex(4)}", case) as agent:
        now = 0.0
        for done in range(0, count, BATCH):
            now = done / BATCH
            ids = agent.choose_many(count=min(BATCH, count - done), time=now)["id"][::20]
            agent.observe_many(ids, np.ones(len(ids)), time=now)

        def weigh() -> None:
            nonlocal now
            now += 0.01  # too little for the agent's thread to weigh them too
            agent.update(time=now)

        weigh()  # which compiles
        report(f"weighing, {kind}", weigh, lambda: agent.choose(time=now))


def main() -> None:
    """Print both costs for each kind of store."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--postgres", metavar="URL", help="a scratch database, which keeps the rows"
    )
    parser.add_argument("--decisions", type=int, default=1_000_000, help="in each log")
    parser.add_argument("--open", type=int, default=100_000, help="decisions to weigh")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES), help="of logs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stores = {"memory": None, "SQLite": str(pathlib.Path(folder, "logs.db"))}
        if given.postgres:
            stores["PostgreSQL"] = given.postgres
        for kind, store in stores.items():
            measure_weighing(kind, store, given.open)
            for name in given.cases:
                measure_log(kind, store, name, given.decisions)


if __name__ == "__main__":
    main()
