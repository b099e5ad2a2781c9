"""Seconds that a new process takes, with an empty cache of compiled code and with a filled one.

With --release, another checkout of the library takes turns with this one, and the table ends with
how many times as fast this one is. To make one: git worktree add ../release COMMIT
"""

import argparse
import importlib
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

ROOT = pathlib.Path(__file__).parents[1]
ROUNDS = 200
# Each model's module and function, and the kind of world that it plays in.
MODELS = {
    "Bernoulli": ("user_models", "bernoulli", "clicks"),
    "linear": ("user_models", "linear", "linear"),
    "pooled": ("structured_models", "pooled_rates", "clicks"),
    "random slopes": ("structured_models", "pooled_slopes", "linear"),
    "logistic": ("user_models", "logistic", "logistic"),
}


def importing(name: str) -> float:
    """Time the import of a package."""
    began = time.perf_counter()
    importlib.import_module(name)
    return time.perf_counter() - began


def first_rounds(name: str, propensities: bool) -> float:
    """Time an agent from its creation through its first rounds, after the imports."""
    from no_cliff import World

    import ppl_bandits as pb

    module, function, kind = MODELS[name]
    model = getattr(importlib.import_module(module), function)
    world = World(kind, seed=0)
    warnings.simplefilter("ignore", pb.InferenceWarning)
    began = time.perf_counter()
    agent = pb.Agent(pb.Thompson(model), range(world.arms), seed=0, propensities=propensities)
    for _ in range(ROUNDS):
        context = world.context(1)
        decision = agent.choose(None if context is None else context[0])
        agent.observe(decision.id, world.reward([decision.arm], context)[0])
    return time.perf_counter() - began


def in_a_new_process(checkout: pathlib.Path, cache: str, *arguments: str) -> float:
    """Run this script on the library in `checkout`, and return the seconds that it prints."""
    env = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env |= {"PYTHONPATH": str(checkout), "PPL_BANDITS_CACHE": cache}
    return float(subprocess.check_output([sys.executable, __file__, *arguments], env=env))


def compare_imports(release: pathlib.Path | None, repeats: int) -> None:
    """Print the time of each import, and its ratio to that of NumPyro."""
    jobs = {"NumPyro": (ROOT, "numpyro"), "ours": (ROOT, "ppl_bandits")}
    if release:
        jobs["the release"] = release, "ppl_bandits"
    times: dict[str, list[float]] = {title: [] for title in jobs}
    for _ in range(1 + repeats):
        for title, (checkout, name) in jobs.items():
            times[title].append(in_a_new_process(checkout, "off", "--import", name))
    # The first turn writes Python's bytecode.
    medians = {title: statistics.median(seconds[1:]) for title, seconds in times.items()}
    for title, seconds in medians.items():
        print(f"Importing {title}: {seconds:.2f} s, {seconds / medians['NumPyro']:.2f} of NumPyro")


def compare_rounds(name: str, options: argparse.Namespace) -> None:
    """Print a model's row of the table."""
    job = ["--rounds", name, *["--no-propensities"] * options.no_propensities]
    turns = []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as cache:
            turn = [in_a_new_process(ROOT, cache, *job) for _ in range(2)]
        if options.release:
            before = in_a_new_process(options.release, "off", *job)
            turn += [before, before / turn[0], before / turn[1]]
        turns.append(turn)
    cells = [f"{statistics.median(column):.1f}" for column in zip(*turns, strict=True)]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main() -> None:
    """Print the table, or one figure for it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=pathlib.Path, help="a checkout to compare with")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-propensities", action="store_true")
    parser.add_argument("--rounds", choices=MODELS, help=argparse.SUPPRESS)
    parser.add_argument("--import", dest="package", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.package:
        print(importing(options.package))
        return
    if options.rounds:
        print(first_rounds(options.rounds, not options.no_propensities))
        return
    compare_imports(options.release, 2 * options.repeats + 1)
    titles = ["model", "empty cache", "second process"]
    if options.release:
        titles += ["the release", "speed-up, empty", "speed-up, second"]
    print(f"\nThe first {ROUNDS} rounds, in seconds:\n")
    print("|", " | ".join(titles), "|\n" + "| --- " * len(titles) + "|")
    for name in options.models:
        compare_rounds(name, options)


if __name__ == "__main__":
    main()
