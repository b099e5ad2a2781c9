"""How often health misses a wrong posterior, and how often it accuses a right one.

Each generated problem is fitted by every method and by a long run of NUTS. The error is the worst
mean in sd, and the worst factor in an sd in any direction, in unconstrained space. A fit is wrong
over 0.3 sd or a factor of 1.3, and right under 0.15 sd and 1.1.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.special import expit

import ppl_bandits as pb

ROWS, DIM, ARMS, DRAWS = 64, 4, 4, 10_000
METHODS = {
    "Auto": pb.Auto(),
    "Laplace": pb.Laplace(),
    "SVI": pb.SVI(),
    "mean-field": pb.SVI("meanfield"),
    "SMC": pb.SMC(),
    "Langevin": pb.Langevin(),
    "NUTS": pb.NUTS(),
}
REFERENCE = pb.NUTS(num_warmup=500, num_samples=DRAWS // 4, target_accept_prob=0.95)


def counts(features: Array, reward: Array | None = None) -> None:
    """Poisson regression."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    numpyro.sample("reward", dist.Poisson(jnp.exp(features @ w)), obs=reward)


def unknown_noise(features: Array, reward: Array | None = None) -> None:
    """Linear regression with a noise level to learn."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))
    numpyro.sample("reward", dist.Normal(features @ w, scale), obs=reward)


def clicks(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm's log odds a wide prior."""
    odds = numpyro.sample("odds", dist.Normal(0, 5).expand([num_arms]))
    numpyro.sample("reward", dist.Bernoulli(logits=odds[arm]), obs=reward)


def pooled(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Pool the arms' log odds, in a non-centred hierarchy."""
    mean = numpyro.sample("mean", dist.Normal(-1, 2))
    scale = numpyro.sample("scale", dist.LogNormal(-0.5, 0.6))
    own = numpyro.sample("own", dist.Normal().expand([num_arms]))
    numpyro.sample("reward", dist.Bernoulli(logits=mean + scale * own[arm]), obs=reward)


def problem(number: int) -> tuple[Any, dict[str, Any]]:
    """Return one of five models with its data. Each has one padded shape, and compiles once."""
    rng = np.random.default_rng(number)
    count = round(np.exp(rng.uniform(np.log(8), np.log(ROWS))))
    x = rng.normal(size=(count, DIM)) + rng.choice([0, 0.3, 1]) * rng.normal(size=(count, 1))
    signal = x @ rng.normal(0, 0.4, DIM)
    rows = {"features": x, "weight": rng.choice([1, 1, 4])}
    views = np.exp(rng.uniform(np.log(3), np.log(3000)) + rng.normal(0, 0.3, ARMS)).astype(int) + 1
    clicked = rng.binomial(views, expit(rng.normal(rng.uniform(-4, 0), 0.7, ARMS)))
    by_arm = {"arm": np.arange(ARMS), "num_arms": ARMS, "reward": clicked, "trials": views}
    return [
        (pb.models.logistic, rows | {"reward": rng.binomial(1, expit(signal))}),
        (counts, rows | {"reward": rng.poisson(np.exp(signal))}),
        (unknown_noise, rows | {"reward": rng.normal(signal)}),
        (clicks, by_arm),
        (pooled, by_arm),
    ][number % 5]


def unconstrained(posterior: pb.Posterior) -> NDArray[Any]:
    """Return draws `[DRAWS, latents]`."""
    draws = posterior.sample(DRAWS)
    return np.column_stack([np.log(x) if name == "scale" else x for name, x in draws.items()])


def fits(number: int, methods: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each method's errors and verdict on one problem, if its reference is healthy."""
    model, data = problem(number)
    reference = pb.fit(model, REFERENCE, 2 * number, progress=False, **data)
    truth = unconstrained(reference)
    for name in methods if reference.health.ok else ():
        posterior = pb.fit(model, METHODS[name], 2 * number + 1, progress=False, **data)
        z = unconstrained(posterior)
        ratios = np.sqrt(eigh(np.cov(z.T), np.cov(truth.T), eigvals_only=True))
        yield {
            "problem": number,
            "model": model.__name__,
            "method": name,
            "mean_error": (np.abs(z.mean(0) - truth.mean(0)) / truth.std(0)).max(),
            "sd_factor": max(ratios.max(), 1 / ratios.min()),
            "flagged": not posterior.health.ok,
        }


def tell(table: pd.DataFrame) -> None:
    """Print each method's counts of wrong and right fits, and of the mistakes about them."""
    wrong = ~((table.mean_error <= 0.3) & (table.sd_factor <= 1.3))
    right = (table.mean_error < 0.15) & (table.sd_factor < 1.1)
    missed, accused = wrong & ~table.flagged, right & table.flagged
    columns = {"wrong": wrong, "missed": missed, "right": right, "accused": accused}
    print(f"{table.problem.nunique()} problems had a healthy reference.")
    print(pd.DataFrame(columns).groupby(table.method, sort=False).sum().to_string())
    print("\nThe misses and false alarms:")
    print(table[missed | accused].round(2).to_string(index=False))


def main() -> None:
    """Fit the problems, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=220)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tell(pd.DataFrame([x for n in range(options.problems) for x in fits(n, options.methods)]))


if __name__ == "__main__":
    main()
