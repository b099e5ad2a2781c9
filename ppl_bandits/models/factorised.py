"""A matrix factorisation, for recommending arms to users."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.models.design import Categories
from ppl_bandits.system.arguments import check_integer


def factorised(
    arm: Array,
    context: Mapping[str, Array],
    num_arms: int,
    reward: Array | None = None,
    *,
    rank: int = 5,
    noise: ArrayLike | None = None,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(mean + user's bias + arm's bias + user's factors @ arm's factors, noise)`.

    The user is `context["user"]`, which is text or has `categories`. Users who like the same arms
    teach each other, and a new user or arm starts from the population.

    The biases are `user_spread * user_bias[user]` and `arm_spread * arm_bias[arm]`, and the product
    is `factor_spread * user_factors[user] @ arm_factors[arm] / sqrt(rank)`. Each bias and factor is
    a standard normal, each spread is `HalfNormal(1)`, and `mean ~ Normal(0, 5)`. That suits rewards
    such as ratings from 1 to 5, so rescale much larger ones.

    Parameters
    ----------
    arm, context, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    rank
        The number of factors of each user and of each arm.
    noise
        The known standard deviation of a reward. By default it is learnt, as
        `noise ~ LogNormal(0, 1)`.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.factorised, rank=10, noise=0.9)
    """
    rank = check_integer("rank", rank)
    if not isinstance(context, Mapping) or "user" not in context:
        raise ValueError(
            "factorised needs a column named 'user' in the context, as in context={'user': 'ana'}."
        )
    if "user" not in (categories or {}):
        raise ValueError(
            "factorised needs to know that context['user'] holds names. Pass them as text, or for "
            "numbers add categories={'user': 'open'} or a list of all the users."
        )
    assert categories is not None
    user = context["user"].astype(int)

    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    user_spread = numpyro.sample("user_spread", dist.HalfNormal())
    arm_spread = numpyro.sample("arm_spread", dist.HalfNormal())
    factor_spread = numpyro.sample("factor_spread", dist.HalfNormal())
    sd = numpyro.sample("noise", dist.LogNormal()) if noise is None else noise
    factors = dist.Normal().expand([rank]).to_event(1)
    with numpyro.plate("user", categories["user"]):
        user_bias = jnp.asarray(numpyro.sample("user_bias", dist.Normal()))
        user_factors = jnp.asarray(numpyro.sample("user_factors", factors))
    with numpyro.plate("arm", num_arms):
        arm_bias = jnp.asarray(numpyro.sample("arm_bias", dist.Normal()))
        arm_factors = jnp.asarray(numpyro.sample("arm_factors", factors))
    biases = user_spread * user_bias[user] + arm_spread * arm_bias[arm]
    taste = factor_spread / rank**0.5 * user_factors[user]
    value = mean + biases + (taste * arm_factors[arm]).sum(-1)
    numpyro.sample("reward", dist.Normal(value, sd), obs=reward)
