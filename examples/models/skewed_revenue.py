"""A Gaussian model of skewed revenue is caught, mended and compared.

Each order is worth a log-normal amount. The Gaussian model's inference is exact and healthy, but
its check fails. A model of the right shape passes, and predicts left-out orders far better.
"""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

import ppl_bandits as pb
from examples import running

OFFERS = {"plain": 3.0, "bundle": 3.3, "coupon": 2.9}  # the mean of an order's logarithm


def gaussian(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each offer a mean, with Gaussian noise of unknown size."""
    sd = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(2.0, 500.0)))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(30.0, 2 * sd))
    numpyro.sample("reward", dist.Normal(mean[arm], sd), obs=reward)


def log_normal(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Do the same for the logarithm of an order."""
    sd = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(2.0, 1.0)))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(3.0, 2 * sd))
    numpyro.sample("reward", dist.LogNormal(mean[arm], sd), obs=reward)


def main(arguments: list[str] | None = None) -> tuple[dict[str, pb.ModelCheck], pd.DataFrame]:
    """Fit both models to the same orders, check them, and compare them with ArviZ."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    offer = rng.choice(list(OFFERS), 300 if options.quick else 600)
    revenue = rng.lognormal([OFFERS[name] for name in offer], 0.8)

    reports, exported = {}, {}
    for model in (gaussian, log_normal):
        name = model.__name__
        posterior = pb.fit(model, arm=offer, reward=revenue, arms=list(OFFERS))
        reports[name], exported[name] = posterior.check(), posterior.to_arviz(log_likelihood=True)
        print(f"{name}: {posterior}\n{reports[name]}")
        running.save(pb.plots.predictive(reports[name]), options, f"skewed_revenue_{name}")

    import arviz as az

    with warnings.catch_warnings():
        # The largest orders are so unlikely under the Gaussian that ArviZ may doubt their terms.
        warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
        ranking: pd.DataFrame = az.compare(exported)
    print(ranking.to_string())
    return reports, ranking


if __name__ == "__main__":
    main()
