"""Models of slates, which several files share so that they compile once."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

PRICES = (9.0, 8.0, 7.5, 6.0, 5.0, 4.0, 3.0, 2.5, 2.0, 1.0)


def by_cell(arm, position, num_arms, reward=None):
    """Each arm has a rate of its own in each of three positions, so the posterior is exact."""
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms, 3]))
    numpyro.sample("reward", dist.Bernoulli(rate[arm, position]), obs=reward)


def duel(slate, num_arms, reward=None):
    """The first arm's margin over the second is seen. A pair is worth the sum of its skills."""
    skill = numpyro.sample("skill", dist.Normal(0.0, 1.0).expand([num_arms]))
    numpyro.deterministic("value", skill[slate].sum(-1))
    numpyro.sample("reward", dist.Normal(skill[slate[:, 0]] - skill[slate[:, 1]], 1.0), obs=reward)


def assortment(slate, num_arms, reward=None):
    """The reward is 0 for no sale, and else the place of the product that was bought, from 1."""
    utility = numpyro.sample("utility", dist.Normal(0.0, 1.5).expand([num_arms]))
    logits = jnp.pad(utility[slate], ((0, 0), (1, 0)))
    revenue = jax.nn.softmax(logits)[:, 1:] * jnp.array(PRICES)[slate]
    numpyro.deterministic("value", revenue.sum(-1))
    numpyro.sample("reward", dist.Categorical(logits=logits), obs=reward)
