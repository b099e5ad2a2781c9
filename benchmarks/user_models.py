"""The benchmarks' models, written as a user would write them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def bernoulli(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm a rate."""
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def _predictor(arm: Array, context: Array, num_arms: int) -> Array:
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(context.shape[1]), 1).to_event(1))
    return (w[arm] * context).sum(-1)


def linear(arm: Array, context: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm linear weights."""
    numpyro.sample("reward", dist.Normal(_predictor(arm, context, num_arms), 1), obs=reward)


def logistic(arm: Array, context: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm logistic weights."""
    numpyro.sample("reward", dist.Bernoulli(logits=_predictor(arm, context, num_arms)), obs=reward)


def shared_logistic(features: Array, reward: Array | None = None) -> None:
    """Share one vector of logistic weights."""
    w = numpyro.sample("w", dist.Normal(jnp.zeros(features.shape[1]), 1).to_event(1))
    numpyro.sample("reward", dist.Bernoulli(logits=features @ w), obs=reward)


def hashed(features: Array, reward: Array | None = None, *, size: int = 2**24) -> None:
    """Add up hashed logistic weights, around a click rate of 8%."""
    w = numpyro.sample("w", dist.Normal(0, 0.2).expand([size]))
    numpyro.sample("reward", dist.Bernoulli(logits=w[features].sum(-1) - 2.5), obs=reward)
