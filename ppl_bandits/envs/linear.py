"""Worlds whose rewards depend on a linear predictor."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.envs.base import Environment
from ppl_bandits.envs.bernoulli import Clicks
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.labels import in_numbered_order
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Candidates, Offer, Rows
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region, check_set
from ppl_bandits.system.arguments import check_choice, integer_field, number_field
from ppl_bandits.types import Key, Numbers


class World(NamedTuple):
    """The true weights, and the arms' features if they are fixed."""

    weights: Numbers
    features: Numbers | ConvexSet | None


def _optional_array(name: str) -> Any:
    def convert(data: object) -> object:
        if data is None or (name == "features" and isinstance(data, ConvexSet)):
            return data
        return as_array(name, in_numbered_order(name, data)).astype(float)

    return eqx.field(default=None, converter=convert)


def unit(x: Array) -> Array:
    """Scale vectors to length 1."""
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True))


class _Linear(Environment[World]):
    num_arms: int = integer_field("num_arms", 10)
    dim: int = integer_field("dim", 10)
    _: dataclasses.KW_ONLY
    shared: bool = eqx.field(static=True)
    fixed_arms: bool = eqx.field(default=False, static=True)
    correlation: float = number_field("correlation", 0.0, high=1.0)
    weights: Numbers | None = _optional_array("weights")
    features: Numbers | ConvexSet | None = _optional_array("features")

    def __check_init__(self) -> None:
        check_choice("shared", self.shared, (False, True))
        check_choice("fixed_arms", self.fixed_arms, (False, True))
        if not self.shared and (self.fixed_arms or self.features is not None):
            raise ValueError("Arms have features to fix only with shared=True.")
        per_arm = (self.num_arms, self.dim)
        self._check_shape("weights", self.weights, (self.dim,) if self.shared else per_arm)
        if isinstance(self.features, ConvexSet):
            check_set(self.features)
            self._check_shape("features", self.features.center, (self.dim,))
        else:
            self._check_shape("features", self.features, per_arm)

    def _check_shape(self, name: str, given: Numbers | None, shape: tuple[int, ...]) -> None:
        if given is not None and given.shape != shape:
            raise ValueError(
                f"With num_arms={self.num_arms}, dim={self.dim} and shared={self.shared}, "
                f"{name} must have shape {shape}, but has {given.shape}."
            )

    def _inputs(self, key: Key) -> Array:
        """Draw a round's features `[num_arms, dim]`, or its context `[dim]`."""
        key_own, key_common = random.split(key)
        lead = (self.num_arms,) if self.shared else ()
        x = random.normal(key_own, (*lead, self.dim))
        if self.correlation:
            common = random.normal(key_common, (*lead, 1))
            x = (1 - self.correlation) ** 0.5 * x + self.correlation**0.5 * common
        return unit(x) if self.shared else x

    def init(self, key: Key) -> World:
        """Draw the weights, and the arms if they are fixed."""
        key_weights, key_features = random.split(key)
        weights = self.weights
        features = self.features
        if weights is None and self.shared:
            weights = unit(random.normal(key_weights, (self.dim,)))
        elif weights is None:
            weights = random.normal(key_weights, (self.num_arms, self.dim)) / self.dim**0.5
        if features is None and self.fixed_arms:
            features = self._inputs(key_features)
        return World(weights, features)

    def offer(self, world: World, step: Array, key: Key) -> tuple[World, Offer]:
        """Offer every arm, with features or with a context; or a convex set."""
        if isinstance(world.features, ConvexSet):
            return world, Region(world.features)
        inputs = self._inputs(key) if world.features is None else world.features
        arms = jnp.arange(self.num_arms)
        if self.shared:
            return world, Candidates(arms, features=inputs)
        return world, Candidates(arms, context=inputs)

    def value(self, world: World, rows: Rows) -> Array:
        """Return each row's linear predictor."""
        terms: Array
        if self.shared:
            terms = jnp.asarray(rows.features) * world.weights
        else:
            terms = jnp.asarray(rows.context) * world.weights[rows.arm]
        return terms.sum(-1)


class LinearGaussian(_Linear):
    """Rewards are a linear predictor plus Gaussian noise.

    Parameters
    ----------
    num_arms, dim
        The number of arms, and the length of a weight vector.
    noise
        The standard deviation of a reward.
    shared
        Required. If true, one weight vector serves all arms, and the model gets `features`;
        the weights and each round's fresh features are uniform on the unit sphere. If false,
        each arm has weights from N(0, I / dim), and the model gets a `context` from N(0, I).
    fixed_arms
        With `shared`, draw the features once for each run.
    correlation
        The correlation between any two coordinates of a context, or of features before they
        are scaled to unit length.
    weights
        The true weights, `[dim]` or `[num_arms, dim]`, in place of drawn ones.
    features
        With `shared`, the arms' features `[num_arms, dim]`, in place of drawn ones. Or a set
        from `pb.sets`, any point of which can be played, as arm 0.
    bounded
        Make the noise uniform, with the same standard deviation.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.LinearGaussian(num_arms=20, dim=5, shared=True).noise
    0.5
    """

    num_arms: int = integer_field("num_arms", 100)
    noise: float = number_field("noise", 0.5)
    bounded: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        check_choice("bounded", self.bounded, (False, True))

    def reward(self, world: World, rows: Rows, key: Key) -> Array:
        """Add noise to each row's value."""
        shape = rows.arm.shape
        noise: Array
        if self.bounded:
            noise = 12**0.5 * (random.uniform(key, shape) - 0.5)  # with a variance of 1
        else:
            noise = random.normal(key, shape)
        result: Array = self.value(world, rows) + self.noise * noise
        return result


class Logistic(_Linear, Clicks[World]):
    """Rewards are 0 or 1, with a linear predictor as their log odds.

    Parameters
    ----------
    num_arms, dim
        The number of arms, and the length of a weight vector.
    shared
        Required. If true, one weight vector serves all arms, and the model gets `features`; the
        weights and each round's fresh features are uniform on the unit sphere. If false, each arm
        has weights from N(0, I / dim), and the model gets a `context` from N(0, I).
    fixed_arms
        With `shared`, draw the features once for each run.
    correlation
        The correlation between any two coordinates of a context, or of features before they are
        scaled to unit length.
    weights
        The true weights, `[dim]` or `[num_arms, dim]`, in place of drawn ones.
    features
        With `shared`, the arms' features `[num_arms, dim]`, in place of drawn ones. Or a set from
        `pb.sets`, any point of which can be played, as arm 0.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Logistic(num_arms=4, shared=False).dim
    20
    """

    dim: int = integer_field("dim", 20)

    def value(self, world: World, rows: Rows) -> Array:
        """Return each row's chance of success."""
        return jax.nn.sigmoid(super().value(world, rows))
