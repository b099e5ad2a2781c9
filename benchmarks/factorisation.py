"""Fits and serves a rank-5 factorisation of generated ratings, beside a plain NumPy Gibbs sampler.

python benchmarks/factorisation.py [--users 943] [--items 1682] [--ratings 100000]
"""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ppl_bandits as pb

RANK = 5
NOISE = 0.85
SWEEPS = 150
"""Those of the NumPy sampler, of which a third are left out."""

Numbers = NDArray[Any]


class Ratings(NamedTuple):
    """Who rated what, and how."""

    user: Numbers
    item: Numbers
    rating: Numbers


class World(NamedTuple):
    """Users and items, each with a bias before its factors. A few account for most ratings."""

    users: Numbers
    items: Numbers
    activity: Numbers
    popularity: Numbers

    @classmethod
    def drawn(cls, users: int = 943, items: int = 1682, seed: int = 0) -> "World":
        """Return a world whose ratings have about the spread and the skew of film ratings."""
        rng = np.random.default_rng(seed)
        spreads = np.array([0.4] + [0.45] * RANK)
        activity = rng.lognormal(0, 0.9, users)
        popularity = rng.lognormal(0, 1.3, items)
        return cls(
            users=spreads * rng.normal(size=(users, RANK + 1)),
            items=spreads * rng.normal(size=(items, RANK + 1)),
            activity=activity / activity.sum(),
            popularity=popularity / popularity.sum(),
        )

    def value(self, user: Any, item: Any) -> Numbers:
        """Return the expected ratings."""
        return 3.5 + _predicted(self.users[user], self.items[item])

    def ratings(self, count: int, seed: int) -> Ratings:
        """Return ratings of pairs that are picked by activity and popularity."""
        rng = np.random.default_rng([seed, 1])
        user = rng.choice(len(self.users), count, p=self.activity)
        item = rng.choice(len(self.items), count, p=self.popularity)
        return Ratings(user, item, rng.normal(self.value(user, item), NOISE))

    @property
    def categories(self) -> dict[str, range]:
        """The levels of the users."""
        return {"user": range(len(self.users))}


def _predicted(users: Numbers, items: Numbers) -> Numbers:
    product = (users[..., 1:] * items[..., 1:]).sum(-1)
    return np.asarray(users[..., 0] + items[..., 0] + product)


class Fit(NamedTuple):
    """The seconds that a fit took, and its root mean square error on held-out ratings."""

    seconds: float
    error: float
    healthy: bool = True


def _error(predicted: Numbers, held_out: Ratings) -> float:
    return float(np.sqrt(np.mean((predicted - held_out.rating) ** 2)))


def numpy_gibbs(world: World, seen: Ratings, held_out: Ratings, sweeps: int = SWEEPS) -> Fit:
    """Alternate between users and items in one chain, with Gamma priors on the precisions."""
    began = time.perf_counter()
    rng = np.random.default_rng(0)
    indices = seen.user, seen.item
    sides = [0.1 * rng.normal(size=x.shape) for x in (world.users, world.items)]
    priors = np.ones((2, RANK + 1))
    mean = seen.rating.mean()
    precision = 1.0
    total = np.zeros(len(held_out.rating))
    for sweep in range(sweeps):
        for own, other in ((0, 1), (1, 0)):
            count = len(sides[own])
            x = sides[other].T[:, indices[other]]
            target = seen.rating - mean - x[0]
            x[0] = 1.0
            gram = np.empty((count, RANK + 1, RANK + 1))
            for i, j in zip(*np.triu_indices(RANK + 1), strict=True):
                gram[:, i, j] = gram[:, j, i] = np.bincount(indices[own], x[i] * x[j], count)
            pull = np.column_stack([np.bincount(indices[own], row * target, count) for row in x])
            lower = np.linalg.cholesky(precision * gram + np.diag(priors[own]))
            white = np.linalg.solve(lower, precision * pull[..., None])
            white += rng.normal(size=white.shape)
            sides[own] = np.linalg.solve(lower.transpose(0, 2, 1), white)[..., 0]
            priors[own] = rng.gamma(1 + count / 2, 1 / (1 + (sides[own] ** 2).sum(0) / 2))
        left = seen.rating - _predicted(sides[0][seen.user], sides[1][seen.item])
        mean = rng.normal(left.mean(), (precision * len(left)) ** -0.5)
        precision = rng.gamma(1 + len(left) / 2, 1 / (1 + ((left - mean) ** 2).sum() / 2))
        if sweep >= sweeps // 3:
            total += mean + _predicted(sides[0][held_out.user], sides[1][held_out.item])
    return Fit(time.perf_counter() - began, _error(total / (sweeps - sweeps // 3), held_out))


def our_fit(world: World, seen: Ratings, held_out: Ratings) -> Fit:
    """Time `fit` with its checks. The first call in a process also compiles."""
    began = time.perf_counter()
    posterior = pb.fit(
        pb.models.factorised,
        arm=seen.item,
        context={"user": seen.user},
        reward=seen.rating,
        num_arms=len(world.items),
        categories=world.categories,
        progress=False,
    )
    seconds = time.perf_counter() - began
    found = posterior.predict(200, seed=0, arm=held_out.item, context={"user": held_out.user})
    return Fit(seconds, _error(found["value"].mean(0), held_out), posterior.health.ok)


def live_round(world: World, seen: Ratings, rounds: int = 4000, **options: Any) -> float:
    """Return the mean seconds to choose among all items and observe, refits included."""
    policy = pb.Thompson(pb.models.factorised)
    agent = pb.Agent(
        policy, range(len(world.items)), categories=world.categories, seed=0, **options
    )
    agent.learn(seen.item, seen.rating, context={"user": seen.user})
    rng = np.random.default_rng(2)

    def serve(count: int) -> float:
        users = rng.choice(len(world.users), count, p=world.activity).tolist()
        began = time.perf_counter()
        for user in users:
            decision = agent.choose({"user": user})
            agent.observe(decision.id, rng.normal(world.value(user, decision.arm), NOISE))
        return (time.perf_counter() - began) / count

    serve(600)  # which compiles the round, and the check of the model
    return serve(rounds)


def main() -> None:
    """Print the times and the errors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=943)
    parser.add_argument("--items", type=int, default=1682)
    parser.add_argument("--ratings", type=int, default=100_000)
    options = parser.parse_args()
    world = World.drawn(options.users, options.items)
    seen = world.ratings(options.ratings, seed=0)
    held_out = world.ratings(20_000, seed=1)
    print("NumPy Gibbs:", numpy_gibbs(world, seen, held_out))
    print("fit, compiling included:", our_fit(world, seen, held_out))
    print("fit:", our_fit(world, seen, held_out))
    for propensities in (False, True):
        seconds = live_round(world, seen, propensities=propensities)
        print(f"A live round with {propensities=}: {1000 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
