"""Independent arms, and linear and logistic regression."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.models.design import Categories, Design


def bernoulli(
    arm: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
) -> None:
    """Rewards of 0 or 1, with `rate[arm] ~ Beta(alpha, beta)`.

    Parameters
    ----------
    arm, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    alpha, beta
        The prior counts of successes and of failures. Each is one number, or one for each arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.bernoulli, alpha=2.0, beta=50.0)
    """
    with numpyro.plate("arm", num_arms):
        rate = jnp.asarray(numpyro.sample("rate", dist.Beta(alpha, beta)))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def gaussian(
    arm: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    noise: ArrayLike = 1.0,
    prior_mean: ArrayLike = 0.0,
    prior_sd: ArrayLike = 1.0,
) -> None:
    """Real rewards of known sd `noise`, with `mean[arm] ~ Normal(prior_mean, prior_sd)`.

    Parameters
    ----------
    arm, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The known standard deviation of a reward.
    prior_mean, prior_sd
        The mean and standard deviation of the prior on an arm's mean. Each is one number, or one
        for each arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.gaussian, noise=5.0, prior_mean=20.0, prior_sd=10.0)
    """
    with numpyro.plate("arm", num_arms):
        mean = jnp.asarray(numpyro.sample("mean", dist.Normal(prior_mean, prior_sd)))
    numpyro.sample("reward", dist.Normal(mean[arm], noise), obs=reward)


def poisson(
    arm: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    prior_shape: ArrayLike = 1.0,
    prior_rate: ArrayLike = 1.0,
) -> None:
    """Rewards that are counts, with `rate[arm] ~ Gamma(prior_shape, prior_rate)`.

    Parameters
    ----------
    arm, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    prior_shape, prior_rate
        The Gamma prior on an arm's rate, whose mean is `prior_shape / prior_rate`. Each is one
        number, or one for each arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.poisson, prior_shape=3.0, prior_rate=1.0)
    """
    with numpyro.plate("arm", num_arms):
        rate = jnp.asarray(numpyro.sample("rate", dist.Gamma(prior_shape, prior_rate)))
    numpyro.sample("reward", dist.Poisson(rate[arm]), obs=reward)


def linear(
    features: Array,
    reward: Array | None = None,
    *,
    noise: ArrayLike = 1.0,
    prior_sd: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(features @ weights, noise)`, with one weight vector for all arms.

    Parameters
    ----------
    features, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The known standard deviation of a reward.
    prior_sd
        The standard deviation of the Normal prior on each weight, whose mean is 0. It is one
        number, or one for each column, the intercept included.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.linear, noise=0.5, intercept=True)
    """
    predictor = _shared(Design("features", features, categories, intercept, missing), prior_sd)
    numpyro.sample("reward", dist.Normal(predictor, noise), obs=reward)


def linear_per_arm(
    arm: Array,
    context: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    noise: ArrayLike = 1.0,
    prior_sd: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(context @ weights[arm], noise)`, with a weight vector for each arm.

    Parameters
    ----------
    arm, context, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The known standard deviation of a reward.
    prior_sd
        The standard deviation of the Normal prior on each weight, whose mean is 0. It is one
        number, or one for each column, the intercept included.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.linear_per_arm, noise=0.5, intercept=True)
    """
    design = Design("context", context, categories, intercept, missing)
    predictor = _per_arm(design, arm, num_arms, prior_sd)
    numpyro.sample("reward", dist.Normal(predictor, noise), obs=reward)


def logistic(
    features: Array,
    reward: Array | None = None,
    *,
    prior_sd: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards of 0 or 1 with log odds `features @ weights`, one weight vector for all arms.

    Parameters
    ----------
    features, reward
        The inputs that the library passes in, as described in `pb.models`.
    prior_sd
        The standard deviation of the Normal prior on each weight, whose mean is 0. It is one
        number, or one for each column, the intercept included.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.logistic, prior_sd=2.0, intercept=True)
    """
    predictor = _shared(Design("features", features, categories, intercept, missing), prior_sd)
    numpyro.sample("reward", dist.Bernoulli(logits=predictor), obs=reward)


def logistic_per_arm(
    arm: Array,
    context: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    prior_sd: ArrayLike = 1.0,
    intercept: bool = False,
    missing: bool = False,
    categories: Categories = None,
) -> None:
    """Rewards of 0 or 1 with log odds `context @ weights[arm]`, a weight vector for each arm.

    Parameters
    ----------
    arm, context, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    prior_sd
        The standard deviation of the Normal prior on each weight, whose mean is 0. It is one
        number, or one for each column, the intercept included.
    intercept
        Whether to add a weight for a constant term, which comes first.
    missing
        Whether to add a weight for the missing cells of each column of numbers. Those come last.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.logistic_per_arm, prior_sd=2.0, intercept=True)
    """
    design = Design("context", context, categories, intercept, missing)
    predictor = _per_arm(design, arm, num_arms, prior_sd)
    numpyro.sample("reward", dist.Bernoulli(logits=predictor), obs=reward)


def hashed_logistic(
    features: Array,
    reward: Array | None = None,
    *,
    num_weights: int = 2**24,
    prior_sd: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
) -> None:
    """Rewards of 0 or 1 with log odds `offset + weights[features].sum(-1)`, for hashed indices.

    Pad a row that has fewer indices with -1, which adds nothing.

    Parameters
    ----------
    features, reward
        The inputs that the library passes in, as described in `pb.models`.
    num_weights
        The number of weights. Use the same number in `pb.hash_features`, which makes the indices.
    prior_sd
        The standard deviation of the Normal prior on each weight, whose mean is 0.
    offset
        A fixed term in the log odds, such as the log odds of the usual click rate.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.hashed_logistic, num_weights=2**18, offset=-4.0)
    """
    if not isinstance(features, dict) and features.ndim < 2:  # the sum would run over the rows
        raise ValueError("features must be indices [rows, terms], as from pb.hash_features.")
    weights = jnp.asarray(
        numpyro.sample("weights", dist.Normal(0.0, prior_sd).expand((num_weights,)))
    )
    logits = offset + jnp.where(features == -1, 0.0, weights[features]).sum(-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def _shared(design: Design, prior_sd: ArrayLike) -> Array:
    prior = dist.Normal(0.0, design.for_each_weight(prior_sd)).expand((design.width,)).to_event(1)
    return design.times(jnp.asarray(numpyro.sample("weights", prior)))


def _per_arm(design: Design, arm: Array, num_arms: int, prior_sd: ArrayLike) -> Array:
    sd = design.for_each_weight(prior_sd)
    prior = dist.Normal(0.0, sd).expand((num_arms, design.width)).to_event(1)
    with numpyro.plate("arm", num_arms):
        weights = jnp.asarray(numpyro.sample("weights", prior))
    return design.times(weights, arm)
