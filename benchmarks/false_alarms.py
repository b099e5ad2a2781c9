"""How often each method warns on 50 random, well-behaved problems of five kinds."""

import collections
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

import ppl_bandits as pb

ROWS, DIM, ARMS = 250, 6, 5


def counts(features: Array, reward: Array | None = None) -> None:
    """Poisson regression."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    numpyro.sample("reward", dist.Poisson(jnp.exp(features @ w)), obs=reward)


def unknown_noise(features: Array, reward: Array | None = None) -> None:
    """Linear regression with a noise level to learn."""
    w = numpyro.sample("w", dist.Normal().expand([DIM]))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    numpyro.sample("reward", dist.Normal(features @ w, noise), obs=reward)


def problem(number: int) -> tuple[Any, dict[str, Any]]:
    """Return a model and data for it."""
    rng = np.random.default_rng(number)
    x, arm = rng.normal(size=(ROWS, DIM)), rng.integers(ARMS, size=ROWS)
    signal, arms = x @ rng.normal(0, 0.4, DIM), {"arm": arm, "num_arms": ARMS}
    return [
        (pb.models.logistic, {"features": x, "reward": rng.binomial(1, expit(signal))}),
        (counts, {"features": x, "reward": rng.poisson(np.exp(signal))}),
        (unknown_noise, {"features": x, "reward": rng.normal(signal)}),
        (pb.models.bernoulli, arms | {"reward": rng.binomial(1, rng.uniform(0.1, 0.9, ARMS)[arm])}),
        (pb.models.poisson, arms | {"reward": rng.poisson(rng.uniform(0.3, 5, ARMS)[arm])}),
    ][number % 5]


def main() -> None:
    """Print each method's count of fits that warned, and the causes."""
    warnings.simplefilter("ignore", pb.InferenceWarning)
    for method in (pb.Laplace(), pb.SVI(), pb.NUTS(), pb.SMC()):
        fits = [pb.fit(model, method, **data) for model, data in map(problem, range(50))]
        causes = collections.Counter(cause for fit in fits for cause in fit.health.problems)
        print(f"{method.name}: {sum(not fit.health.ok for fit in fits)} of 50", dict(causes))


if __name__ == "__main__":
    main()
