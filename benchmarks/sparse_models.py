"""Random walks, a large catalogue and open columns, each measured in a process of its own.

Each function returns its figures. A round is `choose` and `observe` with default settings, and its
mean cost includes the refits.
"""

import functools
import time
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit
from wide_and_long import peak_gigabytes

import ppl_bandits as pb

ARMS = 5
STEP = 0.1
ROUNDS = 1000


def drifting(
    arm: Any, context: Any, num_arms: int, reward: Any = None, *, days: int, form: str
) -> None:
    """Let each arm's level follow a random walk, in one of the three forms."""
    step = numpyro.sample("step", dist.HalfNormal(0.3)) if form == "learnt" else STEP
    with numpyro.plate("arm", num_arms):
        if form == "cumsum":
            steps = numpyro.sample("steps", dist.Normal(0, step).expand([days]).to_event())
            walk = numpyro.deterministic("walk", jnp.cumsum(steps, -1))
        else:
            walk = numpyro.sample("walk", dist.GaussianRandomWalk(step, days))
    level = walk[arm, context["day"]]
    observed = dist.Normal(level, 1.0) if form == "learnt" else dist.Bernoulli(logits=level)
    numpyro.sample("reward", observed, obs=reward)


class Drift:
    """A world in which the levels do follow random walks, with ten past rows a day."""

    def __init__(self, form: str, days: int) -> None:
        self.rng = np.random.default_rng(0)
        self.form = form
        self.model = functools.partial(drifting, days=days, form=form)
        self.level = self.rng.normal(0, STEP, (ARMS, days)).cumsum(1)
        arm = self.rng.integers(ARMS, size=10 * days)
        day = np.arange(10 * days) // 10
        self.rows = {"arm": arm, "reward": self.reward(arm, day), "context": {"day": day}}

    def reward(self, arm: Any, day: Any) -> Any:
        """Draw the rewards of some arms on some days."""
        level = self.level[arm, day]
        return (
            self.rng.normal(level) if self.form == "learnt" else self.rng.binomial(1, expit(level))
        )


def _seconds(work: Any) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def walk(form: str = "walk", days: int = 365) -> dict[str, float]:
    """Play an agent that has learnt ten rows for each day."""
    world = Drift(form, days)
    today = {"day": days - 1}
    agent = pb.Agent(pb.Thompson(world.model), range(ARMS), seed=0)

    def one_round() -> None:
        decision = agent.choose(today)
        agent.observe(decision.id, world.reward(decision.arm, days - 1))

    first = _seconds(one_round)
    agent.learn(**world.rows)
    again = _seconds(lambda: agent.learn(**world.rows))
    agent = pb.Agent(pb.Thompson(world.model), range(ARMS), seed=0)
    agent.learn(**world.rows)
    rounds = [_seconds(one_round) for _ in range(ROUNDS)]
    figures = {"first round, s": first, "learn, s": again, "round, ms": 1e3 * np.mean(rounds)}
    return figures | {"GB": peak_gigabytes()}


def against_nuts(form: str = "cumsum", days: int = 365) -> dict[str, float]:
    """Compare each day's level under `Auto` and under plain NUTS."""
    world = Drift(form, days)
    fits = [pb.fit(world.model, x, num_arms=ARMS, **world.rows) for x in (pb.Auto(), pb.NUTS())]
    auto, nuts = (fit.sample(4000, seed=0)["walk"] for fit in fits)
    ratio = auto.std(0) / nuts.std(0)
    return {
        "largest gap in a mean, sd": np.abs((auto.mean(0) - nuts.mean(0)) / nuts.std(0)).max(),
        "least ratio of sd": ratio.min(),
        "greatest": ratio.max(),
        "healthy": fits[0].health.ok,
    }


def catalogue_model(arm: Any, context: Any, num_arms: int, reward: Any = None) -> None:
    """Give each item an effect, beside weights that all of them share."""
    with numpyro.plate("arm", num_arms):
        appeal = numpyro.sample("appeal", dist.Normal())
    weights = numpyro.sample("weights", dist.Normal().expand(context.shape[1:]).to_event())
    numpyro.sample("reward", dist.Normal(appeal[arm] + context @ weights), obs=reward)


def catalogue(arms: int = 1682, shared: int = 38) -> dict[str, float]:
    """Add an arm to an agent that has learnt twenty rows for each."""
    rng = np.random.default_rng(0)
    appeal = rng.normal(size=arms + 1)
    weights = rng.normal(size=shared)
    arm = rng.integers(arms, size=20 * arms)
    context = rng.normal(size=(len(arm), shared))
    reward = rng.normal(appeal[arm] + context @ weights)
    agent = pb.Agent(pb.Thompson(catalogue_model), range(arms), seed=0)

    def one_round() -> None:
        decision = agent.choose(context[0])
        agent.observe(decision.id, rng.normal(appeal[decision.arm] + context[0] @ weights))

    agent.learn(arm, reward, context)
    one_round()
    added = _seconds(lambda: agent.add_arm(arms))
    one_round()
    rounds = [_seconds(one_round) for _ in range(ROUNDS // 10)]
    return {"add_arm, s": added, "round, ms": 1e3 * np.mean(rounds), "GB": peak_gigabytes()}


def open_column(levels: int = 10_000) -> dict[str, float]:
    """Meet new users a thousand at a time, under a ready-made logistic regression."""
    rng = np.random.default_rng(0)
    model = functools.partial(pb.models.logistic_per_arm, intercept=True)
    agent = pb.Agent(pb.Thompson(model), range(2), seed=0)

    def meet_all() -> None:
        for start in range(0, levels, 1000):
            users = [f"user {number}" for number in range(start, start + 1000)]
            agent.learn(rng.integers(2, size=1000), rng.integers(2, size=1000), {"user": users})

    def one_round() -> None:
        agent.observe(agent.choose({"user": f"user {rng.integers(levels)}"}).id, rng.integers(2))

    met = _seconds(meet_all)
    one_round()
    rounds = [_seconds(one_round) for _ in range(ROUNDS)]
    return {"meeting them, s": met, "round, ms": 1e3 * np.mean(rounds), "GB": peak_gigabytes()}
