"""Clicks on a list, whose positions are not all seen as often."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.system.arguments import check_integer


def position_based(
    arm: Array,
    position: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    positions: int = 10,
) -> None:
    """Rewards of 0 or 1, with the chance `rate[arm] * seen[position]` (Richardson et al., 2007).

    `rate[arm] ~ Beta(alpha, beta)` and `seen[position] ~ Beta(1, 1)`, so any position may turn out
    to be the best. Rewards show only the products, so compare arms by their values, and positions
    by `relative`, which is `seen / seen[0]`.

    Parameters
    ----------
    arm, position, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    alpha, beta
        The prior counts of successes and of failures. Each is one number, or one for each arm.
    positions
        How many positions have a `seen` of their own. Past the last of those, it falls as a power
        of the rank, with the exponent `decay ~ Gamma(2, 2)`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> policy = pb.Thompson(partial(pb.models.position_based, positions=3))
    """
    count = check_integer("positions", positions)
    with numpyro.plate("arm", num_arms):
        rate = jnp.asarray(numpyro.sample("rate", dist.Beta(alpha, beta)))
    with numpyro.plate("position", count):
        seen = jnp.asarray(numpyro.sample("seen", dist.Beta(1.0, 1.0)))
    decay = jnp.asarray(numpyro.sample("decay", dist.Gamma(2.0, 2.0)))
    numpyro.deterministic("relative", seen / seen[0])
    further_down = jnp.maximum((position + 1) / count, 1.0)
    chance_seen = seen[jnp.minimum(position, count - 1)] * further_down**-decay
    numpyro.sample("reward", dist.Bernoulli(rate[arm] * chance_seen), obs=reward)
