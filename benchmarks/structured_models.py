"""Models that are not conjugate, written as a user would write them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def pooled_rates(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Draw the arms' rates from a Beta whose mean and concentration are learnt."""
    mean = numpyro.sample("mean", dist.Beta(1, 1))
    concentration = numpyro.sample("concentration", dist.LogNormal(2, 1))
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(mean * concentration, (1 - mean) * concentration))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def unknown_noise(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm a mean, and all of them one unknown noise."""
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(mean[arm], noise), obs=reward)


def hurdle(arm: Array, num_arms: int, reward: dict[str, Array | None] | None = None) -> None:
    """Observe whether a visitor bought, and if so for how much."""
    bought, amount = (None, None) if reward is None else (reward["bought"], reward["amount"])
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        basket = numpyro.sample("basket", dist.Normal(1, 1))
    numpyro.deterministic("value", rate[arm] * jnp.exp(basket[arm] + 0.5**2 / 2))
    bought = numpyro.sample("bought", dist.Bernoulli(rate[arm]), obs=bought)
    numpyro.sample("amount", dist.LogNormal(basket[arm], 0.5).mask(bought == 1), obs=amount)


def pooled_slopes(arm: Array, context: Array, num_arms: int, reward: Array | None = None) -> None:
    """Shrink the arms' slopes towards common ones, with every scale unknown."""
    common = numpyro.sample("common", dist.Normal(0, 1).expand(context.shape[1:]).to_event(1))
    spread = numpyro.sample("spread", dist.HalfNormal(1).expand(context.shape[1:]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("arm", num_arms):
        slopes = numpyro.sample("slopes", dist.Normal(common, spread).to_event(1))
    numpyro.sample("reward", dist.Normal((slopes[arm] * context).sum(-1), noise), obs=reward)


def robust(arm: Array, context: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm linear weights, under heavy-tailed noise of unknown scale."""
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(context.shape[1]), 1).to_event(1))
    numpyro.sample("reward", dist.StudentT(4, (w[arm] * context).sum(-1), noise), obs=reward)
