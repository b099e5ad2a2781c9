"""How often `check()` finds each kind of misfit, and how often it accuses a right model.

Each data set has 600 rows and three arms. Each live run has 1,500 rounds of Thompson sampling.
"""

import argparse
import collections
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import expit

import ppl_bandits as pb
from ppl_bandits.agent.learning import publishing
from ppl_bandits.offline import replay as replaying
from ppl_bandits.simulation import checkpoints, misfit, sweep

ROWS, ROUNDS = 600, 1500
MEANS, RATES, CLICKS = np.array([0.0, 0.3, 0.6]), np.array([2.0, 3.0, 4.0]), np.array([1, 0.8, 0.6])


def unknown_noise(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm a mean, with one noise level to learn."""
    variance = numpyro.sample("variance", dist.InverseGamma(2.0, 2.0))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(0.0, 5 * jnp.sqrt(variance)))
    numpyro.sample("reward", dist.Normal(mean[arm], jnp.sqrt(variance)), obs=reward)


def one_rate(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """One click rate for all arms."""
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
    numpyro.sample("reward", dist.Bernoulli(rate * jnp.ones(len(arm))), obs=reward)


def hurdle(arm: Array, num_arms: int, reward: Any = None) -> None:
    """Model the chance of a sale, and a log-normal amount if there is one."""
    with numpyro.plate("arm", num_arms):
        chance = numpyro.sample("chance", dist.Beta(1.0, 1.0))
        basket = numpyro.sample("basket", dist.Normal(0.0, 3.0))
    bought = numpyro.sample("bought", dist.Bernoulli(chance[arm]), obs=reward["bought"])
    numpyro.sample("spend", dist.LogNormal(basket[arm], 0.5).mask(bought > 0), obs=reward["spend"])
    numpyro.deterministic("value", chance[arm] * jnp.exp(basket[arm] + 0.125))


def sales(rng: Any, arm: Any, x: Any, t: Any) -> dict[str, Any]:
    """Draw the rewards of `hurdle`."""
    bought = rng.random(len(arm)) < 0.4 * CLICKS[arm]
    return {"bought": 1 * bought, "spend": np.where(bought, rng.lognormal(MEANS[arm], 0.5), 1.0)}


def coins(rng: Any, chance: Any) -> Any:
    """Flip a coin for each chance."""
    return rng.binomial(1, chance)


m = pb.models
LINE = functools.partial(m.linear_per_arm, intercept=True)
ODDS = functools.partial(m.logistic_per_arm, intercept=True)
Case = tuple[Callable[..., None], Callable[..., Any], str]
"""A model; its rewards by arm, context and share of the time gone; words of the right problem."""
CASES: dict[str, Case] = {
    "right: Bernoulli": (m.bernoulli, lambda r, a, x, t: coins(r, 0.1 * CLICKS[a]), ""),
    "right: rare clicks": (m.bernoulli, lambda r, a, x, t: coins(r, 0.01 * CLICKS[a]), ""),
    "right: Poisson": (m.poisson, lambda r, a, x, t: r.poisson(RATES[a]), ""),
    "right: Normal": (m.gaussian, lambda r, a, x, t: r.normal(MEANS[a]), ""),
    "right: unknown noise": (unknown_noise, lambda r, a, x, t: r.normal(MEANS[a], 2), ""),
    "right: linear": (LINE, lambda r, a, x, t: r.normal(MEANS[a] * x), ""),
    "right: equal arms": (m.bernoulli, lambda r, a, x, t: coins(r, 0.1 + 0 * a), ""),
    "right: equal lines": (LINE, lambda r, a, x, t: r.normal(0 * a), ""),
    "right: logistic": (ODDS, lambda r, a, x, t: coins(r, expit(MEANS[a] * x - 1)), ""),
    "right: hurdle": (hurdle, sales, ""),
    "noise 1.3 for 1": (m.gaussian, lambda r, a, x, t: r.normal(MEANS[a], 1.3), "too small"),
    "noise 0.75 for 1": (m.gaussian, lambda r, a, x, t: r.normal(MEANS[a], 0.75), "too large"),
    "counts of twice the variance": (
        m.poisson,
        lambda r, a, x, t: r.negative_binomial(RATES[a], 0.5),
        "overdispersed",
    ),
    "15% extra zeros": (
        m.poisson,
        lambda r, a, x, t: r.poisson(RATES[a]) * (r.random(len(a)) > 0.15),
        "many zeros",
    ),
    "Student t, 3 df": (
        unknown_noise,
        lambda r, a, x, t: MEANS[a] + r.standard_t(3, len(a)),
        "heavier tails",
    ),
    "log-normal, sd 0.5": (unknown_noise, lambda r, a, x, t: r.lognormal(MEANS[a], 0.5), "skewed"),
    "one arm 0.45 for 0.2": (
        one_rate,
        lambda r, a, x, t: coins(r, np.where(a == 2, 0.45, 0.2)),
        "on the arm",
    ),
    "a step of 1.5 sd in the top sixth": (
        LINE,
        lambda r, a, x, t: r.normal(MEANS[a] * x + 1.5 * (x > 0.967)),
        "on the context",
    ),
    "a square term of 0.4": (LINE, lambda r, a, x, t: r.normal(0.4 * x**2), "on the context"),
    "clicks fall from 0.3 to 0.1": (
        m.bernoulli,
        lambda r, a, x, t: coins(r, CLICKS[a] * np.where(t < 0.5, 0.3, 0.1)),
        "drift",
    ),
    "a steady drift of 1 sd": (m.gaussian, lambda r, a, x, t: r.normal(MEANS[a] + t), "drift"),
} | {
    f"clicks triple from {rate}": (
        m.bernoulli,
        lambda r, a, x, t, rate=rate: coins(r, rate * CLICKS[a] * np.where(t < 0.5, 1, 3)),
        "drift",
    )
    for rate in (0.2, 0.1, 0.05, 0.02)
}


def fitted(case: Case, seed: int) -> list[pb.ModelCheck]:
    """Check one fit."""
    (model, world, _), rng = case, np.random.default_rng(seed)
    arm, x = rng.integers(3, size=ROWS), rng.normal(size=ROWS)
    inputs = {"context": x[:, None]} if model in (LINE, ODDS) else {}
    reward = world(rng, arm, x, np.arange(ROWS) / ROWS)
    data = {"arm": arm, "reward": reward, "num_arms": 3} | inputs
    return [pb.fit(model, seed=seed, progress=False, **data).check()]


def served(case: Case, seed: int, rounds: int, batch: int) -> list[pb.ModelCheck]:
    """Check one agent after every tenth of its run if its model is right, and else at the end."""
    (model, world, wrong), rng, reports = case, np.random.default_rng(seed), []
    agent = pb.Agent(pb.Thompson(model), [0, 1, 2], seed, propensities=False, keep_log=False)
    for first in range(0, rounds, batch):
        x, t = rng.normal(size=batch), (first + np.arange(batch)) / rounds
        context = x[:, None] if model in (LINE, ODDS) else None
        if batch > 1:
            made = agent.choose_many(context, count=batch)
            agent.observe_many(made["id"], world(rng, made["arm"].to_numpy(int), x, t))
        else:
            decision = agent.choose(None if context is None else x)
            reward = world(rng, np.array([decision.arm]), x, t)
            agent.observe(decision.id, jax.tree.map(lambda own: own[0], reward))
        if (first + batch) % (rounds if wrong else rounds // 10) < batch:
            reports.append(agent.check())
    return reports


def correlated(key: Array) -> Array:
    """Offer 8 arms with 4 correlated features."""
    shared, own = jax.random.split(key)
    return jax.random.normal(shared, (8, 1)) + 0.3 * jax.random.normal(own, (8, 4))


def costs() -> None:
    """Print the processor time that the automatic checks take, and that of the work around them."""
    spent: collections.Counter[str] = collections.Counter()

    def timed(owner: Any, name: str, kind: str) -> None:
        original = getattr(owner, name)

        def wrapper(*arguments: Any) -> Any:
            began = time.process_time()
            found = original(*arguments)
            spent[kind] += time.process_time() - began
            return found

        setattr(owner, name, wrapper)

    for owner, name in (checkpoints, "spot_check"), (replaying, "spot_check"):
        timed(owner, name, "spot")
    for owner, name in (sweep, "plan_spots"), (replaying, "plan_spots"):
        timed(owner, name, "spot")
    for name in ("note", "problems"):
        timed(misfit.LastRewards, name, "model")
    timed(publishing, "watched", "model")

    rng, env = np.random.default_rng(0), pb.envs.FromModel(m.logistic, 8, features=correlated)
    table = {"arm": rng.integers(3, size=10_000), "x": rng.normal(size=10_000)}
    table["reward"] = coins(rng, expit(MEANS[table["arm"]] * table["x"]))
    log = pb.read_log(pd.DataFrame(table), propensity=1 / 3, context=["x"])
    simulate = functools.partial(pb.simulate, workers=1, progress=False)
    laplace, exact = pb.Thompson(m.logistic, pb.Laplace()), pb.Thompson(m.bernoulli)

    def serve() -> None:
        agent = pb.Agent(exact, range(10), seed=0, propensities=False)
        for clicked in (rng.random(10_000) < 0.3).tolist():
            agent.observe(agent.choose().id, clicked)

    works: dict[str, Callable[[], Any]] = {
        "Laplace, 20 runs of 1,000": lambda: simulate(env, laplace, 1000, 20, 5),
        "Laplace, 2 runs of 1,000": lambda: simulate(env, laplace, 1000, 2, 5),
        "Laplace, replay of 10,000": lambda: pb.replay(pb.Thompson(ODDS, pb.Laplace()), log, 10),
        "exact, 100 runs of 10,000": lambda: simulate(pb.envs.Bernoulli([0.5, 0.4, 0.3]), exact),
        "exact, 10,000 live rounds": serve,
    }
    print(f"{'seconds':34}   rest   spot  model")
    for name, work in works.items():
        for call in ("first", "again"):
            spent.clear()
            began = time.process_time()
            work()
            parts = time.process_time() - began - sum(spent.values()), spent["spot"], spent["model"]
            print(f"{name:28}{call:6}" + "".join(f"{x:7.2f}" for x in parts), flush=True)


def main() -> None:
    """Print the share of runs that were flagged, that got the right advice, and that warned."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--live", action="store_true", help="check agents in place of fits")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--batch", type=int, default=1, help="live rounds between updates")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the cases' names")
    parser.add_argument("--costs", action="store_true", help="time the checks instead")
    options = parser.parse_args()
    if options.costs:
        costs()
        return
    live = functools.partial(served, rounds=options.rounds, batch=options.batch)
    run = live if options.live else fitted
    print(f"{'case':36} flagged   named  warned seconds")
    for name, case in CASES.items():
        if not any(word in name for word in options.only):
            continue
        outcomes, began = [], time.process_time()
        for seed in range(options.runs):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                problems = " ".join(p for report in run(case, seed) for p in report.problems)
            warned = any(issubclass(w.category, pb.ModelWarning) for w in caught)
            outcomes.append((bool(problems), bool(case[2]) and case[2] in problems, warned))
        shares = "".join(f"{share:8.1%}" for share in np.mean(outcomes, 0))
        print(f"{name:36}{shares}{time.process_time() - began:8.0f}", flush=True)


if __name__ == "__main__":
    main()
