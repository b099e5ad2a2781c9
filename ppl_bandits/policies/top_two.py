"""Top-two Thompson sampling."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import by_weight, fair_top, promoted
from ppl_bandits.policies.base import Task
from ppl_bandits.policies.posterior_policy import PosteriorPolicy, Values
from ppl_bandits.system.arguments import number_field
from ppl_bandits.types import Key

_MANY = 200


class TopTwo(PosteriorPolicy):
    """Find the best arm soon, at the price of more regret (Russo, 2016).

    The leader is the best arm under a fresh posterior draw. It is played with probability `beta`.
    Otherwise another arm is, in proportion to its chance of being the best.

    Parameters
    ----------
    model, inference, floor, discount
        As for `PosteriorPolicy`.
    beta
        The share of decisions that go to the leader.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.TopTwo(pb.models.bernoulli), ["a", "b"])
    >>> agent.learn(["a", "b"], [90, 10], trials=100)
    >>> agent.probabilities().round(1).tolist()
    [0.5, 0.5]
    """

    beta: float = number_field("beta", 0.5, 1.0, above=True)
    draws: ClassVar[int] = 64

    def _sample_size(self, task: Task) -> int:
        # Where many decisions share a sample, its noise does not average out over updates.
        return self.draws * (8 if task.update_every > _MANY else 1)

    def score(self, values: Values, key: Key) -> Array:
        """Put the leader or its challenger first."""
        key_draw, key_ties, key_coin, key_rival = random.split(key, 4)
        drawn = values.draw(key_draw)
        sample = values.sample
        usable = values.eligible & (sample[0] > -jnp.inf)
        leader = fair_top(key_ties, jnp.nan_to_num(drawn), usable)[0]
        rivals = usable & (jnp.arange(len(drawn)) != leader)
        sample = jnp.where(usable, sample, -jnp.inf)
        best = sample == sample.max(-1, keepdims=True)
        wins = (best / best.sum(-1, keepdims=True)).sum(0)
        # Once no draw shows a rival winning, its chance is taken from a Gaussian's tail.
        gaps = sample.max(-1, keepdims=True) - sample
        z = jnp.nan_to_num(gaps.mean(0) / gaps.std(0)).clip(1e-3, 1e9)
        log_chance = jnp.where((wins * rivals).any(), jnp.log(wins), -(z**2) / 2 - jnp.log(z))
        log_chance = jnp.where(rivals, log_chance, -jnp.inf)
        rival = by_weight(key_rival, jnp.exp(log_chance - log_chance.max()))
        challenged = (random.uniform(key_coin) >= self.beta) & rivals.any()
        return promoted(drawn, jnp.where(challenged, rival, leader))
