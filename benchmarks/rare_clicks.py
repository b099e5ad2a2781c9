"""How far `Auto`'s chance that the first of two arms is best lies from quadrature, on rare clicks.

The log odds have a Normal(0, 5) prior. A fit takes the totals at once. An agent and a simulation
learn them over 100 updates, and the simulation's chance is the share of its next 20,000 choices.
"""

import argparse
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from false_alarms import clicks
from jax import Array
from numpy.typing import NDArray
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.extend import Batch, Candidates, Rows

UPDATES, EVERY, CHOICES = 100, 10, 20_000
CASES = [
    ([1, 30], [100, 1000]),
    ([0, 3], [100, 1000]),
    ([0, 0], [200, 2000]),
    ([2, 1], [300, 200]),
    ([5, 60], [1000, 10_000]),
    ([20, 2000], [1000, 100_000]),
    ([50, 5000], [1000, 100_000]),
]
ARM, REWARD = np.array([0, 0, 1, 1]), np.array([1.0, 0.0, 1.0, 0.0])


class Script(pb.Environment):
    """Reveals fixed rows whatever is played. Playing the first arm earns 1."""

    weights: NDArray[Any]
    num_arms: int = 2

    def init(self, key: Array) -> Any:
        """Return the number of earlier steps."""
        return jnp.array(0)

    def offer(self, world: Any, step: Array, key: Array) -> tuple[Any, Candidates]:
        """Offer both arms."""
        return step - 1, Candidates(jnp.arange(2))

    def value(self, world: Any, rows: Rows) -> Array:
        """Count only the choices that follow the script."""
        return 1.0 * (rows.arm == 0) * (world >= UPDATES * EVERY)

    def reward(self, world: Any, rows: Rows, key: Array) -> Array:
        """Return rewards that are never used."""
        return 0.0 * rows.arm

    def respond(self, world: Any, offer: Any, choice: Any, key: Array) -> tuple[Any, Batch]:
        """Reveal one part of the script in each batch."""
        weight = jnp.asarray(self.weights).at[world // EVERY].get(mode="fill", fill_value=0)
        rows = Rows(jnp.asarray(ARM))
        return world, Batch(rows, jnp.asarray(REWARD), weight * (world % EVERY == 0))


def exact(hits: list[int], views: list[int]) -> float:
    """Return the first arm's chance of being best, on a grid."""
    grid = np.linspace(-30, 10, 16_001)
    log_likelihood = stats.binom.logpmf(np.c_[hits], np.c_[views], special.expit(grid))
    first, second = special.softmax(log_likelihood + stats.norm.logpdf(grid, 0, 5), 1)
    return float((first * (second.cumsum() - second / 2)).sum())


def chances(hits: list[int], views: list[int], seeds: int) -> dict[str, Any]:
    """Return that chance under `Auto` for each seed, by each way of using it."""
    rng, even = np.random.default_rng(0), np.full(UPDATES, 1 / UPDATES)
    totals = hits[0], views[0] - hits[0], hits[1], views[1] - hits[1]
    weights = np.column_stack([rng.multinomial(x, even) for x in totals]).astype(float)
    found: dict[str, Any] = {"fit": [], "Agent": []}
    for seed in range(seeds):
        posterior = pb.fit(clicks, seed=seed, arm=[0, 1], reward=hits, trials=views, num_arms=2)
        odds = posterior.sample(40_000, seed)["odds"]
        found["fit"].append(np.mean(odds[:, 0] > odds[:, 1]))
        agent = pb.Agent(pb.Thompson(clicks), [0, 1], seed, propensities=False)
        for weight in weights:
            agent.learn(ARM, REWARD, weight=weight)
        found["Agent"].append(agent.summary()["prob_best"][0])
    horizon, policy = UPDATES * EVERY + CHOICES, pb.Thompson(clicks)
    result = pb.simulate(Script(weights), policy, horizon, seeds, EVERY, progress=False)
    return found | {"simulate": result.reward.values[0, :, -1] / CHOICES}


def main() -> None:
    """Print the error of the mean over seeds, and the worst error of one seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds, rows = parser.parse_args().seeds, {}
    for hits, views in CASES:
        truth = exact(hits, views)
        rows[f"{hits} of {views}"] = row = {"exact": truth}
        for way, found in chances(hits, views, seeds).items():
            errors = np.asarray(found) - truth
            row |= {f"{way} mean": errors.mean(), f"{way} worst": np.abs(errors).max()}
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
