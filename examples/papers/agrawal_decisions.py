"""Other decisions and rewards: a point of a convex set, K of N arms, any reward in [0, 1]."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples.papers import duels
from examples.papers.duels import Duel

COINS = pb.Thompson(pb.models.bernoulli)


def convex(points: pb.extend.ConvexSet) -> Duel:
    """Play any point of a set in five dimensions."""
    env = pb.envs.LinearGaussian(dim=5, noise=0.5, shared=True, features=points)
    model = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)
    return Duel(env, {"Thompson": pb.Thompson(model), "greedy": pb.Greedy(model)}, 2000)


def budget() -> Duel:
    """Split a budget among five channels, none of which may get over 40%."""
    a, b = np.vstack([-np.eye(5), np.eye(5)]), [0] * 5 + [0.4] * 5
    return convex(pb.sets.Polytope(a, b, np.ones((1, 5)), [1]))


def k_of_n(worth: pb.sets.Coverage | None) -> Duel:
    """Show 3 of 12 items, and see a click or none for each."""
    env = pb.envs.Slates(pb.envs.FromModel(pb.models.bernoulli, 12), 3, worth)
    return Duel(env, {"Thompson": COINS, "greedy": pb.Greedy(COINS.model), "UCB": pb.UCB()}, 4000)


def shares(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Pay the share of a video that was watched."""
    with numpyro.plate("arm", num_arms):
        mean = jnp.asarray(numpyro.sample("mean", dist.Beta(4, 4)))
    numpyro.sample("reward", dist.BetaProportion(mean[arm], 10), obs=reward)


def fractions() -> Duel:
    """Learn fractional rewards with a Beta posterior, by a coin flip for each."""
    trial = pb.Thompson(pb.models.bernoulli, bernoulli_trial=True)
    return Duel(pb.envs.FromModel(shares, 10), {"Thompson": trial, "UCB": pb.UCB()}, 4000)


SETTINGS = {
    "ellipsoid": lambda: convex(pb.sets.Ellipsoid(np.zeros(5), 0.5 + 0.5 * np.eye(5))),
    "box": lambda: convex(pb.sets.Box(np.zeros(5), np.ones(5))),
    "polytope": budget,
    "top-3": lambda: k_of_n(None),
    "coverage": lambda: k_of_n(pb.sets.Coverage(np.eye(4).repeat(3, axis=0))),
    "bernoulli-trial": fractions,
}


def main(arguments: list[str] | None = None) -> dict[str, pb.Result]:
    """Print and plot each setting's regret."""
    return duels.play("agrawal_decisions", __doc__, SETTINGS, arguments)


if __name__ == "__main__":
    main()
