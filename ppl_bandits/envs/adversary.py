"""A linear world whose offers are chosen against the learner."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.envs.base import Environment
from ppl_bandits.envs.linear import unit
from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top
from ppl_bandits.numerics.square_root import absorb_row
from ppl_bandits.rounds import Batch, Candidates, Choice, Offer, Rows
from ppl_bandits.system.arguments import integer_field, number_field
from ppl_bandits.types import Key


class World(NamedTuple):
    """The true weights, the pool's features, and the ridge fit to what the policy has seen."""

    weights: Array
    features: Array
    estimate: Array
    root: Array


class Adversary(Environment[World]):
    """Offers the two arms that past choices and rewards are most misleading about.

    The weights and the arms' fixed `features` are uniform on the unit sphere, and rewards have
    Gaussian noise of sd `noise`. The adversary fits ridge regression to all that the policy has
    played. Of the pairs that this fit puts in the wrong order, it offers the one with the largest
    true gap, or a random pair if there is none. It never sees the policy's next draw.

    Parameters
    ----------
    num_arms
        The number of arms in the pool from which each pair is taken, from 2 to 1,000.
    dim
        The number of features, up to 4,096.
    noise
        The standard deviation of a reward.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Adversary(num_arms=20, dim=5).noise
    0.5
    """

    num_arms: int = integer_field("num_arms", 10, low=2, high=1000)
    dim: int = integer_field("dim", 10, high=4096)
    noise: float = number_field("noise", 0.5)

    def init(self, key: Key) -> World:
        """Draw the weights and the pool."""
        drawn = unit(random.normal(key, (self.num_arms + 1, self.dim)))
        return World(
            weights=drawn[0],
            features=drawn[1:],
            estimate=jnp.zeros(self.dim),
            root=jnp.eye(self.dim),
        )

    def offer(self, world: World, step: Array, key: Key) -> tuple[World, Offer]:
        """Offer a pair, in the order of their numbers so that position tells nothing."""
        true = world.features @ world.weights
        believed = world.features @ world.estimate
        # How much better arm i truly is than arm j, where the fit does not believe so.
        harm = jnp.where(believed[:, None] <= believed, true[:, None] - true, 0.0).clip(0)
        pair = fair_top(key, harm.ravel(), ~jnp.eye(self.num_arms, dtype=bool).ravel())
        arms = jnp.concatenate(jnp.divmod(pair, self.num_arms))
        arms = jnp.stack([arms.min(), arms.max()])
        return world, Candidates(arms, features=world.features[arms])

    def value(self, world: World, rows: Rows) -> Array:
        """Return each row's predictor."""
        return (jnp.asarray(rows.features) * world.weights).sum(-1)

    def reward(self, world: World, rows: Rows, key: Key) -> Array:
        """Add noise to each row's value."""
        return self.value(world, rows) + self.noise * random.normal(key, rows.arm.shape)

    def respond(self, world: World, offer: Offer, choice: Choice, key: Key) -> tuple[World, Batch]:
        """Pay the reward, and learn from it as a ridge regression would."""
        _, batch = super().respond(world, offer, choice, key)
        estimate = world.estimate
        root = world.root
        for x, y in zip(jnp.asarray(batch.rows.features), jnp.asarray(batch.reward), strict=True):
            estimate, root, _ = absorb_row(estimate, root, x, y)
        return world._replace(estimate=estimate, root=root), batch
