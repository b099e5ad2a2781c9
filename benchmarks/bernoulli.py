"""Decisions per second on a 10-arm Bernoulli bandit, updated every step, beside River."""

import platform
import random
import statistics
import time

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array
from river import bandit, proba

import ppl_bandits as pb

RATES = [0.5] + [0.4] * 9
HORIZON, RUNS, RIVER_RUNS, REPEATS = 10_000, 100, 10, 3


def clicks(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Model each arm's rate, as a user would."""
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def ours(seed: int) -> tuple[float, list[float]]:
    """Return the seconds of a whole `simulate` call, and each run's regret."""
    began = time.perf_counter()
    env = pb.envs.Bernoulli(RATES)
    result = pb.simulate(env, pb.Thompson(clicks), HORIZON, RUNS, seed=seed, progress=False)
    return time.perf_counter() - began, result.regret.values[0, :, -1].tolist()


def river(seed: int) -> tuple[float, list[float]]:
    """Return the seconds of River's runs, and each run's regret."""
    began, regrets, arms = time.perf_counter(), [], list(range(len(RATES)))
    for run in range(seed * RIVER_RUNS, (seed + 1) * RIVER_RUNS):
        policy = bandit.ThompsonSampling(reward_obj=proba.Beta(), seed=run)
        world, regret = random.Random(-1 - run), 0.0
        for _ in range(HORIZON):
            arm = policy.pull(arms)
            policy.update(arm, world.random() < RATES[arm])
            regret += RATES[0] - RATES[arm]
        regrets.append(regret)
    return time.perf_counter() - began, regrets


def main() -> None:
    """Print the median cost of a decision, the regret and the ratio."""
    print(f"Python {platform.python_version()}, JAX {jax.__version__}")
    cold, cost = ours(REPEATS)[0], {}
    for name, play, runs in (("ppl_bandits", ours, RUNS), ("River", river, RIVER_RUNS)):
        seconds, regrets = zip(*map(play, range(REPEATS)), strict=True)
        cost[name] = statistics.median(seconds) / (runs * HORIZON)
        pooled = [regret for repeat in regrets for regret in repeat]
        mean, error = statistics.mean(pooled), statistics.stdev(pooled) / len(pooled) ** 0.5
        print(f"{name:12} {1e6 * cost[name]:6.2f} µs a decision, regret {mean:.0f} ± {error:.0f}")
    print(f"{cost['River'] / cost['ppl_bandits']:.1f} times River's decisions per second")
    print(f"Compilation, once: {cold - cost['ppl_bandits'] * RUNS * HORIZON:.1f} s")


if __name__ == "__main__":
    main()
