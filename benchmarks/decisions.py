"""Prints how often slates are learnt, and what a live round of each kind costs."""

import itertools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import linear_sum_assignment

import ppl_bandits as pb

RATES = np.array([0.5, 0.4, 0.3, 0.2, 0.1])
SEEN = np.array([1, 1 / 3, 2 / 3])
PRICES = np.array([9.0, 8.0, 7.5, 6.0, 5.0, 4.0, 3.0, 2.5, 2.0, 1.0])


def by_cell(arm, position, num_arms, reward=None):
    """Give each arm a rate of its own in each position, so that no sorting will do."""
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms, 3]))
    numpyro.sample("reward", dist.Bernoulli(rate[arm, position]), obs=reward)


def assortment(slate, num_arms, reward=None):
    """Let a customer buy one product or none, by a multinomial logit."""
    utility = numpyro.sample("utility", dist.Normal(0.0, 1.5).expand([num_arms]))
    logits = jnp.pad(utility[slate], ((0, 0), (1, 0)))
    numpyro.deterministic("value", (jax.nn.softmax(logits)[:, 1:] * PRICES[slate]).sum(-1))
    numpyro.sample("reward", dist.Categorical(logits=logits), obs=reward)


def true_orders(model: Callable[..., None], runs: int = 100) -> int:
    """Count the runs of 3,000 slates after which an agent most often shows the best one."""
    found = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        agent = pb.Agent(pb.Thompson(model), range(len(RATES)), seed, propensities=False)
        for _ in range(30):
            shown = agent.choose_many(count=100, size=3)
            chance = RATES[shown["arm"]] * SEEN[shown["position"]]
            agent.observe_many(shown["id"], rng.random(len(shown)) < chance)
        slates = agent.choose_many(count=100, size=3)["arm"].to_numpy().reshape(-1, 3)
        found += statistics.mode(map(tuple, slates)) == (0, 2, 1)
    return found


def assortment_regret(seed: int) -> float:
    """Return the regret of the last 500 of 3,000 slates, as a share of a random slate's."""
    rng = np.random.default_rng(seed)
    weight = np.exp(rng.normal(np.linspace(-2, 1, 10), 0.7))

    def revenue(slates: np.ndarray) -> np.ndarray:
        return (weight * PRICES)[slates].sum(-1) / (1 + weight[slates].sum(-1))

    agent = pb.Agent(pb.Thompson(assortment), range(10), seed, propensities=False)
    played = []
    for _ in range(3000):
        slate = agent.choose_slate(3)
        odds = np.append(1, weight[slate.arms])
        agent.observe(slate.id, rng.choice(4, p=odds / odds.sum()))
        played.append(slate.arms)
    every = revenue(np.array(list(itertools.combinations(range(10), 3))))
    return float(
        (every.max() - revenue(np.array(played[-500:])).mean()) / (every.max() - every.mean())
    )


def median_ms(call: Callable[[], object], count: int = 100) -> float:
    """Return the median time of a call, once it has compiled."""
    times = []
    for _ in range(count + 1):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[1:])


def round_ms(model: Callable[..., None], arms: int, size: int, propensities: bool) -> float:
    """Return the median time to choose a slate and observe it."""
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(model), range(arms), 0, propensities)

    def play() -> None:
        reward = rng.integers(4) if model is assortment else rng.random(size) < 0.3
        agent.observe(agent.choose_slate(size).id, reward)

    return median_ms(play)


def scipy_round_ms() -> float:
    """Return the same for `by_cell` in NumPy and SciPy, with a tally of 1,000 draws."""
    rng = np.random.default_rng(0)
    counts = np.ones((2, 3, 10))

    def play() -> None:
        draws = rng.beta(*counts, (1000, 3, 10))
        tally = [linear_sum_assignment(draw, maximize=True)[1] for draw in draws]
        counts[(rng.random(3) > 0.3).astype(int), range(3), tally[0]] += 1

    return median_ms(play)


def main() -> None:
    """Print the times, and then the figures of learning."""
    print(f"NumPy and SciPy, a rate for each cell, 3 of 10: {scipy_round_ms():.2f} ms")
    for model, arms, size in [
        (pb.models.bernoulli, 10, 3),
        (pb.models.bernoulli, 150, 100),
        (by_cell, 10, 3),
        (pb.models.position_based, 10, 3),
        (assortment, 10, 3),
    ]:
        times = [f"{round_ms(model, arms, size, tallied):.2f}" for tallied in (True, False)]
        print(f"{model.__name__}, {size} of {arms}: {times[0]} ms; {times[1]} without propensities")
    print("assortment, share of regret left:", [round(assortment_regret(x), 3) for x in range(5)])
    for model in (pb.models.bernoulli, pb.models.position_based):
        print(f"{model.__name__} found the best slate in {true_orders(model)} of 100 runs")


if __name__ == "__main__":
    main()
