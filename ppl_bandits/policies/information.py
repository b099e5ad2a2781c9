"""Information-directed sampling."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top, promoted
from ppl_bandits.policies.posterior_policy import PosteriorPolicy, Values
from ppl_bandits.types import Key

_PAIRED = 32  # candidates, among which the best mixture of two is sought
_TINY = 1e-150


class IDS(PosteriorPolicy):
    """Pay the least squared regret for each unit of information (Russo and Van Roy, 2014).

    An arm's information is how much the mean of its value varies with which arm is the best. So an
    arm that cannot be the best is still played if it tells the others apart. The policy mixes at
    most two arms, and with no `floor` the rest have a propensity of 0.

    Parameters
    ----------
    model, inference, floor, discount
        As for `PosteriorPolicy`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.IDS(pb.models.bernoulli), ["a", "b"])
    >>> agent.learn(["a", "b"], [90, 10], trials=100)
    >>> agent.choose().arm
    'a'
    """

    draws: ClassVar[int] = 256

    def score(self, values: Values, key: Key) -> Array:
        """Put one of the two arms of the best mixture first."""
        sample = values.sample.T
        key_ties, key_coin = random.split(key)
        mean = sample.mean(-1)
        usable = values.eligible & (mean > -jnp.inf)
        ranked = jnp.where(usable[:, None], sample, -jnp.inf)
        top = ranked.max(0)
        regret = jnp.where(usable, (top - sample).mean(-1), 0.0)
        best = jnp.where(ranked == top, jnp.arange(len(mean))[:, None], 0).max(0)
        information = (
            _explained(jnp.where(usable[:, None], sample - mean[:, None], 0), best) + _TINY
        )
        kept = jnp.arange(len(mean))
        if len(mean) > _PAIRED:
            alone = jnp.where(usable, regret**2 / information, jnp.inf)
            kept = jax.lax.top_k(-alone.at[ranked.mean(-1).argmax()].set(-1.0), _PAIRED)[1]
        share, ratio = _mixtures(regret[kept], information[kept])
        possible = (usable[kept][:, None] & usable[kept]).ravel()
        pair = fair_top(key_ties, -jnp.nan_to_num(ratio).ravel(), possible)[0]
        first, second = jnp.divmod(pair, len(kept))
        chosen = jnp.where(random.uniform(key_coin) < share[first, second], first, second)
        # A fresh draw orders the other places of a slate.
        return promoted(values.draw(random.fold_in(key, -1)), kept[chosen])


def _explained(centred: Array, best: Array) -> Array:
    """Return the variance of each value's mean given the best arm, from draws `[arms, draws]`."""
    arms, draws = centred.shape
    if arms > draws:  # number only the arms that win a draw
        best = jnp.searchsorted(jnp.sort(best), best)
    groups = (best == jnp.arange(min(arms, draws))[:, None]).astype(float)
    return ((centred @ groups.T) ** 2 / groups.sum(-1).clip(1)).sum(-1) / draws


def _mixtures(regret: Array, information: Array) -> tuple[Array, Array]:
    """Return, for each pair of arms, the best share of the first, and the ratio that it gives."""
    more_regret = regret[:, None] - regret
    more_information = information[:, None] - information
    # The ratio is convex in the share, and the pair in its other order covers the other end.
    stationary = regret / more_regret - 2 * information / more_information
    share = jnp.nan_to_num(stationary, posinf=0.0).clip(0, 1)
    return share, (regret + share * more_regret) ** 2 / (information + share * more_information)
