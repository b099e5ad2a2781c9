"""Compute the regret figures that the tests compare with, without using the library.

    python benchmarks/regret_references.py
    python benchmarks/regret_references.py --only mushroom --mushroom mushroom.csv.gz

Each line gives the mean regret, its standard error and the standard deviation of one run, in the
order that `matches_reference` takes them. Regret is expected regret: the best arm's mean reward
minus the chosen arm's.
"""

import argparse
import csv
import gzip
import pathlib
from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import rel_entr

Floats = NDArray[np.float64]
Figures = Iterator[tuple[str, Floats]]
"""Labels, each with the regret of every run."""


def batch_plays(
    rng: Generator, policy: str, wins: Floats, plays: Floats, age: Floats, size: int
) -> Floats:
    """Count how often each run plays each arm in `size` decisions with no update between them."""
    runs, arms = wins.shape
    if policy == "UCB":  # Chapelle and Li's equation 1; one choice, ties included, for the batch
        mean, bonus = (x / np.maximum(plays, 1) for x in (wins, np.log(np.maximum(age, 1))))
        index = np.where(plays > 0, mean + np.sqrt(mean * bonus) + bonus, np.inf)
        tied = index == index.max(1, keepdims=True)
        return size * np.eye(arms)[(tied * rng.random(tied.shape)).argmax(1)]
    draws = rng.beta(1 + wins, 1 + plays - wins, (size, runs, arms))
    if policy == "optimistic":
        draws = np.maximum(draws, (1 + wins) / (2 + plays))
    # Optimistic draws tie when arms with equal counts all fall back on their means.
    tied = draws == draws.max(-1, keepdims=True)
    chosen = (tied * rng.random(tied.shape) if policy == "optimistic" else tied).argmax(-1)
    cells = (chosen + arms * np.arange(runs)).ravel()
    return np.bincount(cells, minlength=runs * arms).reshape(runs, arms).astype(float)


def coins(
    rng: Generator, policy: str, rates: Floats, horizon: int, batch: int, retire: float = 0.0
) -> Floats:
    """Play Bernoulli arms `[runs, arms]`, with an update after every `batch` decisions.

    At each step one arm retires with probability `retire`. At the next update its counts are
    dropped, and an arm with a rate from Beta(4, 4) takes its place.
    """
    runs, arms = rates.shape
    wins, plays, age = np.zeros((3, runs, arms))
    regret = np.zeros(runs)
    for start in range(0, horizon, batch):
        size = min(batch, horizon - start)
        played = batch_plays(rng, policy, wins, plays, age, size)
        regret += (played * (rates.max(1, keepdims=True) - rates)).sum(1)
        wins, plays, age = (
            wins + rng.binomial(played.astype(int), rates),
            plays + played,
            age + size,
        )
        if retire:
            gone = rng.multinomial(rng.binomial(size, retire, runs), np.full(arms, 1 / arms)) > 0
            rates = np.where(gone, rng.beta(4, 4, rates.shape), rates)
            wins, plays, age = wins * ~gone, plays * ~gone, age * ~gone
    return regret


def bernoulli(rng: Generator) -> Figures:
    """Play the 10 arms of Chapelle and Li's Figures 1 and 2."""
    for policy, gap, horizon, runs in [
        ("Thompson", 0.1, 10_000, 400),
        ("UCB", 0.1, 10_000, 400),
        ("Thompson", 0.1, 100_000, 200),
        ("UCB", 0.1, 100_000, 200),
        ("optimistic", 0.02, 10_000, 400),
    ]:
        rates = np.tile([0.5] + [0.5 - gap] * 9, (runs, 1))
        yield f"{policy}, gap {gap}, {horizon:,} steps", coins(rng, policy, rates, horizon, 100)


def changing(rng: Generator) -> Figures:
    """Play the items of Chapelle and Li's Table 1, with an update every 316 steps."""
    for policy in ("Thompson", "UCB"):
        yield policy, coins(rng, policy, rng.beta(4, 4, (40, 10)), 10**6, 316, retire=1e-3)


def on_sphere(rng: Generator, *shape: int) -> Floats:
    """Draw uniformly random unit vectors along the last axis."""
    x = rng.standard_normal(shape)
    return x / np.sqrt(np.einsum("...i,...i->...", x, x))[..., None]


def linear_regret(rng: Generator, policy: str, horizon: int, runs: int = 60) -> Floats:
    """Play 100 fresh unit arms a round in 10 dimensions, with noise and prior sd of 0.5."""
    dim, noise, delta, each = 10, 0.5, 0.05, np.arange(runs)
    truth, gram = on_sphere(rng, runs, dim)[..., None], np.tile(np.eye(dim), (runs, 1, 1))
    total, regret = np.zeros((runs, dim, 1)), np.zeros(runs)
    for step in range(1, horizon + 1):
        x, inverse = on_sphere(rng, runs, 100, dim), np.linalg.inv(gram)
        mean = inverse @ total
        if policy in {"LinUCB", "OFUL"}:
            width = np.full(runs, 2 * noise)
            if policy == "OFUL":
                width = noise * np.sqrt(np.linalg.slogdet(gram)[1] - 2 * np.log(delta)) + 1
            spread = np.sqrt(np.einsum("rai,rai->ra", x @ inverse, x))
            score = (x @ mean)[..., 0] + width[:, None] * spread
        else:
            scale = {"Thompson": 1, "doubled": 2, "g_t": np.sqrt(9 * dim * np.log(step / delta))}
            shift = np.linalg.cholesky(inverse) @ rng.standard_normal(mean.shape)
            score = (x @ (mean + scale[policy] * noise * shift))[..., 0]
        values, chosen = (x @ truth)[..., 0], score.argmax(1)
        regret += values.max(1) - values[each, chosen]
        row, reward = x[each, chosen, :, None], rng.normal(values[each, chosen], noise)
        gram += row * row.transpose(0, 2, 1)
        total += row * reward[:, None, None]
    return regret


def linear(rng: Generator) -> Figures:
    """Play Agrawal's linear setting. LinUCB's bonus is two posterior sds."""
    horizons = {"Thompson": 10_000, "doubled": 10_000, "LinUCB": 10_000, "g_t": 1000, "OFUL": 1000}
    for policy, horizon in horizons.items():
        yield f"{policy}, {horizon:,} steps", linear_regret(rng, policy, horizon)


def mushroom(rng: Generator, path: pathlib.Path, runs: int = 60, noise: float = 0.3) -> Figures:
    """Guess the UCI mushrooms' `edibility`, with N(0, 1) weights for each label on one-hot rows."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        header, *cells = csv.reader(file)
    codes = {
        name: np.unique(column, return_inverse=True)[1]
        for name, column in zip(header, np.transpose(cells), strict=True)
    }
    labels = codes.pop("edibility")
    table = np.hstack([np.eye(code.max() + 1)[code] for code in codes.values()])
    regret, dim = np.zeros(runs), table.shape[1]
    for run in range(runs):
        mean, covariance = np.zeros((2, dim)), np.tile(np.eye(dim), (2, 1, 1))
        for row in rng.integers(len(table), size=5000):
            x = table[row]
            gain = covariance @ x
            arm = (mean @ x + np.sqrt(gain @ x) * rng.standard_normal(2)).argmax()
            reward, variance = float(arm == labels[row]), gain[arm] @ x + noise**2
            mean[arm] += gain[arm] * (reward - mean[arm] @ x) / variance
            covariance[arm] -= np.outer(gain[arm], gain[arm] / variance)
            regret[run] += 1 - reward
    yield "Thompson, 5,000 steps", regret


def main() -> None:
    """Print every figure. Each setting has its own generator, so `--only` changes none."""
    settings: dict[str, Callable[[Generator], Figures]] = {
        "bernoulli": bernoulli,
        "changing": changing,
        "linear": linear,
        "mushroom": lambda rng: mushroom(rng, options.mushroom),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(settings), default=list(settings))
    parser.add_argument("--mushroom", type=pathlib.Path, help="the UCI Mushroom data, as a CSV")
    options = parser.parse_args()
    for name in options.only:
        if name == "mushroom" and not options.mushroom:
            print("mushroom: skipped, since --mushroom names no file")
            continue
        for label, regret in settings[name](np.random.default_rng(0)):
            sd = regret.std(ddof=1)
            figures = f"{regret.mean():.1f}, {sd / len(regret) ** 0.5:.1f}, {sd:.1f}"
            print(f"{name}, {label}: {figures} ({len(regret)} runs)", flush=True)
    divergence = rel_entr(0.48, 0.5) + rel_entr(0.52, 0.5)
    print(f"Lai and Robbins' constant, 100 arms, gap 0.02: {99 * 0.02 / divergence:.2f}")


if __name__ == "__main__":
    main()
