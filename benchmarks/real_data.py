"""Prints the table of large models, and what ten times their size costs.

Each row runs in a new process, with an empty cache of compiled code. Where compiling counts, it
runs again in one that finds that code. Name rows by their numbers to run only those.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import factorisation
import sparse_models
import wide_and_long

Figures = dict[str, float]


def ratings(items: int = 1682) -> Figures:
    """Fit 100,000 ratings beside a plain NumPy sampler, and then serve recommendations."""
    world = factorisation.World.drawn(items=items)
    seen = world.ratings(100_000, seed=0)
    held_out = world.ratings(20_000, seed=1)
    peer = factorisation.numpy_gibbs(world, seen, held_out)
    ours = factorisation.our_fit(world, seen, held_out)
    return {
        "fit, s": ours.seconds,
        "NumPy, s": peer.seconds,
        "held-out error": ours.error,
        "NumPy's": peer.error,
        "healthy": ours.healthy,
        "round, ms": 1e3 * factorisation.live_round(world, seen, rounds=2000),
        "GB": wide_and_long.peak_gigabytes(),
    }


def _with(case: Callable[..., Figures], **options: object) -> Callable[[], Figures]:
    return functools.partial(case, **options)


ROWS: dict[str, Callable[[], Figures]] = {
    "rank-5 factorisation": ratings,
    "log odds by GaussianRandomWalk": _with(sparse_models.walk, form="walk"),
    "the same by cumsum, against NUTS": sparse_models.against_nuts,
    "Gaussian, with a learnt step size": _with(sparse_models.walk, form="learnt"),
    "add_arm in a catalogue": sparse_models.catalogue,
    "choose_many with 80 levels": wide_and_long.rare_levels,
    "hurdle on 64,000 rows": wide_and_long.hurdle,
    "200 features in place of 20": wide_and_long.many_features,
    "10,000 open levels": sparse_models.open_column,
    "ten times the levels": _with(sparse_models.open_column, levels=100_000),
    "ten times the days": _with(sparse_models.walk, form="walk", days=3650),
    "ten times the catalogue": _with(sparse_models.catalogue, arms=16_820),
    "ten times the items of the factorisation": _with(ratings, items=16_820),
}
_ONCE = (3, 6, 8, 13)


def _in_a_new_process(case: Callable[[], Figures]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(case).result()
    return "; ".join(f"{name}: {figure:.4g}" for name, figure in figures.items())


def main() -> None:
    """Print the rows that were asked for, or all."""
    print("| | work | empty cache | compiled code in the cache |")
    print("| --- " * 4 + "|")
    for number, (name, case) in enumerate(ROWS.items(), 1):
        if sys.argv[1:] and str(number) not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PPL_BANDITS_CACHE"] = folder
            cells = [_in_a_new_process(case) for _ in range(1 if number in _ONCE else 2)]
        print(f"| {number} | {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
