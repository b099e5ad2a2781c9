"""A shop with coupons, its models, and the best that a budget allows there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import linprog

import ppl_bandits as pb

COUPON = np.array([0.0, 1.0, 2.0, 4.0])
ARMS = list(range(len(COUPON)))
RATES = np.array([0.2, 0.45, 0.55, 0.6])
BY_SEGMENT = np.array([[0.2, 0.6, 0.65, 0.7], [0.5, 0.5, 0.52, 0.54], [0.15, 0.2, 0.6, 0.65]])


def gift(arm, num_arms, reward=None, costs=COUPON):
    """The cost is known."""
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))[arm]
    numpyro.deterministic("cost", costs[arm])
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


def coupon(arm, num_arms, reward=None):
    """The cost is paid only on a sale."""
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))[arm]
    numpyro.deterministic("cost", COUPON[arm] * rate)
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


def segments(arm, context, reward=None, on_a_sale=False):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand(BY_SEGMENT.shape))[context, arm]
    numpyro.deterministic("cost", COUPON[arm] * (rate if on_a_sale else 1))
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


def emails(arm, num_arms, reward=None):
    click, leave = (numpyro.sample(x, dist.Beta(1, 1).expand([num_arms]))[arm] for x in "ab")
    numpyro.deterministic("value", click)
    numpyro.deterministic("cost", leave)
    numpyro.sample("click", dist.Bernoulli(click), obs=reward["click"])
    numpyro.sample("leave", dist.Bernoulli(leave), obs=reward["leave"])


def best_value(value, cost, limit, eligible=True):
    """Solve the linear programme for equally likely occasions `[occasions, arms]`."""
    value, cost, eligible = np.broadcast_arrays(*np.atleast_2d(value, cost, eligible))
    count, arms = value.shape
    solved = linprog(
        -value.ravel() / count,
        A_ub=[cost.ravel() / count],
        b_ub=[limit],
        A_eq=np.kron(np.eye(count), np.ones(arms)),
        b_eq=np.ones(count),
        bounds=[(0, float(allowed)) for allowed in eligible.ravel()],
    )
    assert solved.success
    return -solved.fun


class Played(NamedTuple):
    segment: np.ndarray
    arm: np.ndarray
    sale: np.ndarray
    propensity: np.ndarray


def play(agent, rates, count, batch=1, *, seed=0, lag=0, answered=1.0):
    """Serve visitors, and report a share of their rewards so many batches later."""
    rng = np.random.default_rng(seed)
    table = np.atleast_2d(rates)
    waiting = []
    parts = []
    for _ in range(count // batch):
        segment = rng.integers(len(table), size=batch)
        context = segment if len(table) > 1 else None
        if batch == 1:
            one = agent.choose(None if context is None else int(context[0]))
            ids, arm, propensity = (np.array([x]) for x in (one.id, one.arm, one.propensity))
        else:
            made = agent.choose_many(context, count=batch if context is None else None)
            ids, arm, propensity = (made[name].to_numpy() for name in ("id", "arm", "propensity"))
        arm = arm.astype(int)
        sale = (rng.random(batch) < table[segment, arm]) * 1
        parts.append(Played(segment, arm, sale, propensity))
        told = rng.random(batch) < answered
        waiting.append((ids[told], sale[told]))
        if len(waiting) > lag and len((due := waiting.pop(0))[0]):
            agent.observe_many(*due)
    return Played(*map(np.concatenate, zip(*parts, strict=True)))


def taught(policy, rates=RATES, trials=10**7, **options):
    """Return an agent that all but knows the rates."""
    agent = pb.Agent(policy, ARMS[: len(rates)], **options)
    agent.learn(agent.arms, np.round(np.asarray(rates) * trials), trials=trials)
    return agent


class Shop(pb.Environment):
    """Its value is any table, so a simulation's `reward` can add up costs as well as sales."""

    rates: np.ndarray
    counted: np.ndarray
    num_arms: int = len(COUPON)

    def offer(self, world, step, key):
        segment = jax.random.randint(key, (), 0, len(self.rates))
        return world, pb.extend.Candidates(jnp.arange(self.num_arms), segment)

    def value(self, world, rows):
        return self.counted[rows.context, rows.arm]

    def reward(self, world, rows, key):
        return jax.random.bernoulli(key, self.rates[rows.context, rows.arm])
