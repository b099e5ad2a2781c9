"""How often the 95% intervals of `compare_policies` and `replay` hold the truth.

    python benchmarks/off_policy.py                      # every case
    python benchmarks/off_policy.py revenue --runs 1000  # those whose name holds a word

A case is a world with a known value for a target and a baseline. `given` is the share of runs that
had an interval, and the coverages count only those. `error` is the bias of `ips`. `plain error` and
`Student` are the bias and the coverage of the textbook mean(w r). `width` is the median ratio of
the two intervals' widths, and `wide` the share of runs in which that is over 2.
"""

import argparse
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import ppl_bandits as pb

Array = NDArray[Any]
Rewards = Callable[[np.random.Generator, Array], Array]
BATCH = 50
TALLY = 1000


class Run(NamedTuple):
    """A log, with the true expected rewards `[rows, arms]`."""

    log: pb.Log
    means: Array


class Case(NamedTuple):
    """A way to make logs, and two policies to judge on them."""

    make: Callable[[np.random.Generator], Run]
    target: list[float]
    baseline: list[float]


def clicks(rng: np.random.Generator, mean: Array) -> Array:
    """Draw 0 or 1."""
    return (rng.random(len(mean)) < mean) * 1.0


def sales(rng: np.random.Generator, mean: Array, spread: float = 1.0) -> Array:
    """Draw a log-normal amount in 1.5% of the rows."""
    amount = rng.lognormal(-(spread**2) / 2, spread, len(mean)) * mean / 0.015
    return (rng.random(len(mean)) < 0.015) * amount


def normal(rng: np.random.Generator, mean: Array) -> Array:
    """Draw with a standard deviation of 1."""
    return rng.normal(mean)


def drawn(rng: np.random.Generator, chances: Array) -> Array:
    """Draw an arm for each row."""
    return np.asarray((chances.cumsum(1)[:, :-1] <= rng.random((len(chances), 1))).sum(1))


def log_of(arm: Array, reward: Array, chances: Array, known: bool) -> pb.Log:
    """Return a log that has either every arm's chance, or only the propensities."""
    table = {"arm": arm, "reward": reward, "p": chances[np.arange(len(arm)), arm]}
    log = pb.read_log(table, propensity="p", categories={"arm": range(chances.shape[1])})
    return dataclasses.replace(log, _chances=chances) if known else log


def fixed(
    chances: list[Any], means: list[Any], rows: int, rewards: Rewards = clicks, known: bool = False
) -> Callable[[np.random.Generator], Run]:
    """Log with fixed chances. Lists of lists give the chances and the means of some segments."""

    def make(rng: np.random.Generator) -> Run:
        all_chances, all_means = np.broadcast_arrays(np.atleast_2d(chances), np.atleast_2d(means))
        segment = rng.integers(len(all_chances), size=rows)
        arm = drawn(rng, all_chances[segment])
        reward = rewards(rng, all_means[segment, arm])
        return Run(log_of(arm, reward, all_chances[segment], known), all_means)

    return make


def thompson(
    rates: list[float], known: bool, later: list[float] | None = None, floor: float = 0.0
) -> Callable[[np.random.Generator], Run]:
    """Log 3,000 rows by Thompson sampling. The rates may change to `later` after a third."""

    def make(rng: np.random.Generator) -> Run:
        arms = len(rates)
        means = np.repeat([rates, later or rates, later or rates], 1000, axis=0)
        counts = np.ones((2, arms))
        parts = []
        for mean in means[::BATCH]:
            winners = rng.beta(counts[1], counts[0], (TALLY, arms)).argmax(1)
            tally = np.bincount(winners, minlength=arms) / TALLY
            chances = np.tile((1 - floor) * tally + floor / arms, (BATCH, 1))
            arm = drawn(rng, chances)
            reward = clicks(rng, mean[arm])
            np.add.at(counts, (reward.astype(int), arm), 1)
            parts.append((arm, reward, chances))
        arm, reward, chances = map(np.concatenate, zip(*parts, strict=True))
        return Run(log_of(arm, reward, chances, known), means)

    return make


def live(rates: list[float]) -> Callable[[np.random.Generator], Run]:
    """Log 3,000 rows by an agent with the default floor of 0."""

    def make(rng: np.random.Generator) -> Run:
        policy = pb.Thompson(pb.models.bernoulli)
        agent = pb.Agent(policy, range(len(rates)), seed=int(rng.integers(2**31)))
        for _ in range(3000 // BATCH):
            made = agent.choose_many(count=BATCH)
            agent.observe_many(made["id"], clicks(rng, np.take(rates, made["arm"])))
        return Run(agent.log(), np.array([rates]))

    return make


EVEN = [0.5, 0.5]
FIRST = [1.0, 0.0]
SECOND = [0.0, 1.0]
THIRDS = [1 / 3] * 3
BEST = [0.0, 0.0, 1.0]
RATES = [0.1, 0.3, 0.5]
SEGMENTS = [[0.5, 0.5, 0.0], [0.2, 0.3, 0.5]]
SEGMENT_RATES = [[0.2, 0.3, 0.9], [0.2, 0.3, 0.1]]
SMALL_GAP = [[0.6, 0.4, 0.0]] + [[0.2, 0.3, 0.5]] * 9
SMALL_GAP_RATES = [[0.2, 0.3, 0.9]] + [[0.2, 0.3, 0.3]] * 9
HIDDEN_GAP = SMALL_GAP[:1] + SMALL_GAP[-1:] * 29
HIDDEN_GAP_RATES = [[0.05, 0.05, 0.9]] + [[0.05, 0.05, 0.05]] * 29

CASES = {
    "rates near 0.3": Case(fixed([0.7, 0.3], [0.3, 0.35], 2000), SECOND, FIRST),
    "segments with full support": Case(
        fixed([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]], [0.02, 0.03, 0.04], 5000), BEST, THIRDS
    ),
    "normal amounts": Case(fixed([0.7, 0.3], [5.0, 5.2], 2000, normal), SECOND, FIRST),
    "normal amounts, 30 rows": Case(fixed(EVEN, [5.0, 5.2], 30, normal), SECOND, FIRST),
    "rates near 1": Case(fixed(EVEN, [0.98, 0.995], 600), SECOND, FIRST),
    "rates near 0": Case(fixed(EVEN, [0.006, 0.002], 2000), SECOND, FIRST),
    "rates with mostly no spread": Case(fixed(EVEN, [0.997, 0.999], 400), SECOND, FIRST),
    "revenue, one arm": Case(fixed(EVEN, [0.4, 0.6], 2000, sales), SECOND, FIRST),
    "revenue, all rows": Case(fixed(EVEN, [0.5, 0.5], 2000, sales), EVEN, FIRST),
    "revenue, uneven split": Case(fixed([0.9, 0.1], [0.4, 0.6], 2000, sales), SECOND, FIRST),
    **{
        f"revenue, all rows, log sd {spread}": Case(
            fixed(EVEN, [0.5, 0.5], 2000, functools.partial(sales, spread=spread)), EVEN, FIRST
        )
        for spread in (1.5, 2.0)
    },
    "an arm never played": Case(fixed([0.5, 0.5, 0.0], [0.1, 0.2, 0.9], 2000), THIRDS, [1, 0, 0]),
    "amounts, an arm never played": Case(
        fixed([0.5, 0.5, 0.0], [5.0, 5.0, 50.0], 2000, normal), THIRDS, [1, 0, 0]
    ),
    "agent, worse of two arms": Case(live([0.3, 0.5]), FIRST, SECOND),
    "agent, even split": Case(live(RATES), THIRDS, BEST),
}
for known, route in ((True, "chances known"), (False, "chances inferred")):
    CASES |= {
        f"Thompson, worse of two arms, {route}": Case(thompson([0.3, 0.5], known), FIRST, SECOND),
        f"Thompson, close arms, {route}": Case(thompson([0.3, 0.35], known), FIRST, SECOND),
        f"Thompson, even split, {route}": Case(thompson(RATES, known), THIRDS, BEST),
        f"Thompson, best arm, {route}": Case(thompson(RATES, known), BEST, THIRDS),
        f"Thompson, a dropped arm improves, {route}": Case(
            thompson(RATES, known, later=[0.9, 0.3, 0.5]), THIRDS, BEST
        ),
        f"Thompson, floor 0.1, {route}": Case(thompson(RATES, known, floor=0.1), THIRDS, BEST),
        f"a segment lacks an arm, {route}": Case(
            fixed(SEGMENTS, SEGMENT_RATES, 2000, known=known), THIRDS, [1, 0, 0]
        ),
        f"a tenth lacks an arm, {route}": Case(
            fixed(SMALL_GAP, SMALL_GAP_RATES, 2000, known=known), BEST, [1, 0, 0]
        ),
        f"a thirtieth lacks an arm that excels there, {route}": Case(
            fixed(HIDDEN_GAP, HIDDEN_GAP_RATES, 2000, known=known), BEST, [1, 0, 0]
        ),
    }


def covers(low: Any, high: Any, truth: float) -> Any:
    """Return 1 or 0, or NaN where there is no interval."""
    return np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high))


def measure(case: Case, runs: int) -> dict[str, float]:
    """Return a case's figures. The predictions behind `dr` are a tenth too low."""
    rng = np.random.default_rng(0)
    found = []
    for _ in range(runs):
        log, means = case.make(rng)
        mean = means.mean(0)
        value = mean @ case.target
        lift = value - mean @ case.baseline
        targets = {"target": case.target, "baseline": case.baseline}
        table = pb.compare_policies(targets, log, "baseline", 0.9 * mean, progress=False)
        own = table.loc["target"].drop("dm")
        rows = log.to_frame()
        terms = np.take(case.target, rows["arm"]) / rows["propensity"] * rows["reward"]
        half = 1.96 * terms.sem()
        ips = own.loc["ips"]
        figures = {"given": ips[["low"]].notna().mean(), "error": ips["value"] - value}
        figures["plain error"] = terms.mean() - value
        figures["Student"] = abs(terms.mean() - value) <= half
        figures |= zip(own.index, covers(own["low"], own["high"], value), strict=True)
        lifts = covers(own["lift_low"], own["lift_high"], lift)
        figures |= zip("lift " + own.index, lifts, strict=True)
        figures["width"] = (ips["high"] - ips["low"]) / (2 * half) if half else np.nan
        found.append(figures)
    table = pd.DataFrame(found, dtype=float)
    return dict(table.mean()) | {
        "width": table["width"].median(),
        "wide": (table["width"] > 2).mean(),
    }


def measure_replay(case: Case, runs: int) -> dict[str, float]:
    """Return how often the interval of a replay of `Uniform` holds its value."""
    rng = np.random.default_rng(0)
    covered = []
    for seed in range(runs):
        log, means = case.make(rng)
        row = pb.replay(pb.Uniform(), log, len(log), seed=seed).summary().iloc[0]
        covered.append(covers(row["low"], row["high"], means.mean()))
    return {"replay": float(np.mean(covered))}


REPLAYED = ("rates near 1", "rates near 0", "rates with mostly no spread", "revenue, one arm")


def main() -> None:
    """Print a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--runs", type=int, default=500)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.InferenceWarning)
    rows = {}
    for name, case in CASES.items():
        if options.word not in name:
            continue
        rows[name] = measure(case, options.runs)
        if name in REPLAYED:
            rows[name] |= measure_replay(case, options.runs)
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
