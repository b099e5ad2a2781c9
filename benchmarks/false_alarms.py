"""How often health misses a wrong posterior, and how often it accuses a right one.

Each generated problem is fitted by every method and by a long run of NUTS. The error is that of
`compare_posteriors`: the worst mean in sd, and the worst factor in an sd in any direction. A fit is
wrong over 0.3 sd or a factor of 1.3, and right under 0.15 sd and 1.1.
"""

import argparse
import functools
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import expit

import ppl_bandits as pb

ROWS, DIM, ARMS = 256, 4, 4
METHODS = {
    "Auto": pb.Auto(),
    "Laplace": pb.Laplace(),
    "SVI": pb.SVI(),
    "mean-field": pb.SVI("meanfield"),
    "SMC": pb.SMC(),
    "Langevin": pb.Langevin(),
    "NUTS": pb.NUTS(),
}


def counts(features: Array, reward: Array | None = None) -> None:
    """Poisson regression."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    numpyro.sample("reward", dist.Poisson(jnp.exp(features @ w)), obs=reward)


def unknown_noise(features: Array, reward: Array | None = None) -> None:
    """Linear regression with a noise level to learn."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    numpyro.sample("reward", dist.Normal(features @ w, noise), obs=reward)


def clicks(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm's log odds a wide prior."""
    logit = numpyro.sample("logit", dist.Normal(0, 5).expand([num_arms]))
    numpyro.sample("reward", dist.Bernoulli(logits=logit[arm]), obs=reward)


def problem(number: int) -> tuple[Any, dict[str, Any]]:
    """Return one of five models, with 10 to 256 rows whose features may be correlated."""
    rng = np.random.default_rng(number)
    count = int(np.exp(rng.uniform(np.log(10), np.log(ROWS))))
    x = rng.normal(size=(count, DIM)) + rng.choice([0, 0.3, 1]) * rng.normal(size=(count, 1))
    signal, arm = x @ rng.normal(0, 0.4, DIM), np.arange(count) % ARMS
    views = np.full(count, rng.choice([1, 10, 100]))
    clicked = rng.binomial(views, expit(rng.normal(rng.uniform(-4, 0), 0.7, ARMS))[arm])
    totals = {"reward": np.bincount(arm, clicked), "trials": np.bincount(arm, views)}
    by_arm = totals | {"arm": np.arange(ARMS), "num_arms": ARMS}
    # Rows of next to no weight pad the regressions to one length, so that each compiles once.
    tiny = {
        "features": np.resize(x, (ROWS, DIM)),
        "weight": np.where(np.arange(ROWS) < count, 1, 1e-12),
    }
    rewards = functools.partial(np.resize, new_shape=ROWS)
    return [
        (pb.models.logistic, tiny | {"reward": rewards(rng.binomial(1, expit(signal)))}),
        (counts, tiny | {"reward": rewards(rng.poisson(np.exp(signal)))}),
        (unknown_noise, tiny | {"reward": rewards(rng.normal(signal))}),
        (clicks, by_arm),
        (pb.models.hierarchical_bernoulli, by_arm),
    ][number % 5]


def main() -> None:
    """Print each method's counts of wrong and right fits, and the shares that were flagged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options, tables = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    methods = {name: METHODS[name] for name in options.methods}
    reference = pb.NUTS(num_samples=2500, target_accept_prob=0.95)
    for number in range(options.problems):
        model, data = problem(number)
        table = pb.compare_posteriors(
            model, methods, reference, number, progress=False, **data
        ).table
        if table.healthy["reference"]:
            tables[number] = table.drop("reference")
    fits = pd.concat(tables, names=["problem"])
    factor = np.maximum(fits.sd_ratio_max, 1 / fits.sd_ratio_min)
    wrong = ~((fits.mean_error <= 0.3) & (factor <= 1.3))
    right, flagged = (fits.mean_error < 0.15) & (factor < 1.1), ~fits.healthy
    columns = {
        "wrong": wrong,
        "missed": wrong & ~flagged,
        "right": right,
        "accused": right & flagged,
    }
    print(f"{len(tables)} problems had a healthy reference.")
    print(pd.DataFrame(columns).groupby("method", sort=False).sum().to_string())
    print("\nThe misses and false alarms:")
    print(fits[columns["missed"] | columns["accused"]].iloc[:, :3].round(2).to_string())


if __name__ == "__main__":
    main()
