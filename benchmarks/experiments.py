"""Measures what docs/experiments.md says of stopping rules, lifts, late rewards and policies."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import ppl_bandits as pb

MODEL = pb.models.bernoulli
POLICIES = {"Thompson": pb.Thompson(MODEL), "TopTwo": pb.TopTwo(MODEL)}


def stopping() -> None:
    """Try each rule on 1,000 runs."""

    def show(title, rates, policies, stop, horizon=20_000, every=100):
        env = pb.envs.Bernoulli(rates)
        result = pb.simulate(env, policies, horizon, 1000, every, stop=stop, progress=False)
        print(title, result.stopping.round(4).to_string(), sep="\n", flush=True)

    for stop in ({"prob_best": 0.95}, {"error": 0.05}):
        show(f"Daily for two weeks, {stop}", [0.015] * 2, POLICIES, stop, 14_000, 1000)
    for count in (2, 3, 10):
        show(f"{count} equal arms", [0.1] * count, POLICIES, {"error": 0.05})
    show("A winner", [0.1, 0.1, 0.13], POLICIES | {"Uniform": pb.Uniform()}, {"error": 0.05})


def information() -> None:
    """Compare IDS with Thompson on ten arms from a uniform prior."""
    policies = {"Thompson": POLICIES["Thompson"], "IDS": pb.IDS(MODEL)}
    for every in (1, 10):
        result = pb.simulate(
            pb.envs.FromModel(MODEL, 10), policies, 1000, 400, every, progress=False
        )
        print(f"update_every={every}", result, sep="\n", flush=True)


def week(seed: int, rates: np.ndarray, delay: np.ndarray | None) -> tuple[pb.Agent, float, float]:
    """Serve 120 visitors an hour for a week. Conversions take four days on average."""
    rng, arms = np.random.default_rng(seed), range(len(rates))
    agent = pb.Agent(POLICIES["Thompson"], arms, seed, window=168, delay=delay)
    ids, paid, regret = np.zeros(0, int), np.zeros(0), 0.0
    for hour in range(168):
        due = (hour - 1 < paid) & (paid <= hour)
        agent.observe_many(ids[due], np.ones(due.sum()), time=paid[due])
        made = agent.choose_many(count=120, time=hour)
        rate = rates[made["arm"]]
        waits = 168 * rng.beta(2, 1.5, 120)
        converts = rng.random(120) < rate
        ids, paid = np.append(ids, made["id"][converts]), np.append(paid, hour + waits[converts])
        regret += (rates.max() - rate).sum()
    return agent, regret, (paid <= 167).mean()


def delays() -> None:
    """Estimate a rate while every window is open, and play a week with and without `delay`."""
    past = 168 * np.random.default_rng(0).beta(2, 1.5, 5000)
    found = [week(seed, np.array([0.1]), past) for seed in range(10)]
    estimates = [agent.summary()["mean"].item() for agent, *_ in found]
    print(
        f"Share in: {np.mean([x[2] for x in found]):.2f}. Estimates of 0.1:", np.round(estimates, 4)
    )
    for name, delay in (("the window alone", None), ("delay", past)):
        regret = pd.Series(week(seed, np.array([0.08, 0.1, 0.13]), delay)[1] for seed in range(10))
        print(f"Regret with {name}: {regret.mean():.0f} ± {regret.sem():.0f}", flush=True)


def headlines(arm, num_arms, reward=None):
    """Click rates from one Beta population."""
    mean = numpyro.sample("mean", dist.Beta(1, 1))
    strength = numpyro.sample("strength", dist.LogNormal(2, 2))
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(mean * strength, (1 - mean) * strength))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def priors() -> None:
    """Learn a population from 300 old arms, and play new experiments of ten arms from it."""
    rng = np.random.default_rng(0)
    clicks = rng.binomial(2000, rng.beta(4, 76, 300))
    old = pb.fit(headlines, arm=np.arange(300), reward=clicks, trials=2000, num_arms=300)
    env = pb.envs.FromModel(headlines, 10, truth={"mean": 0.05, "strength": 80.0})
    policies = {"flat": MODEL, "hierarchy": headlines, "learnt": old.as_prior()}
    policies = {name: pb.Thompson(model) for name, model in policies.items()}
    print(pb.simulate(env, policies, 2000, 200, 20, progress=False))


def hurdle(arm, context, num_arms, reward=None):
    """Whether a customer buys, and how much if so."""
    x = jnp.column_stack([jnp.ones(len(arm)), *context.values()])
    with numpyro.plate("arm", num_arms):
        buys = numpyro.sample("buys", dist.Normal(0, 3).expand([x.shape[1]]).to_event(1))
        size = numpyro.sample("size", dist.Normal(4, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    chance = jax.nn.sigmoid((buys[arm] * x).sum(-1))
    spend = None if reward is None else jnp.where(reward > 0, reward, 1.0)
    with numpyro.handlers.mask(mask=reward > 0 if reward is not None else True):
        numpyro.sample("spend", dist.LogNormal(size[arm], noise), obs=spend)
    bought = None if reward is None else reward > 0
    numpyro.sample("bought", dist.Bernoulli(logits=(buys[arm] * x).sum(-1)), obs=bought)
    numpyro.deterministic("value", chance * jnp.exp(size[arm] + noise**2 / 2))


def speed() -> None:
    """Time, with compilation, the questions that are asked of a whole table."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(64_000, 8)), columns=list("abcdefgh"))
    arm, bought = rng.integers(3, size=64_000), rng.random(64_000) < 0.02 + 0.01 * (rows.a > 0)
    agent = pb.Agent(pb.Thompson(pb.models.logistic_per_arm), range(3), seed=0)
    agent.learn(arm, bought, rows.assign(one=1.0))
    table = rows.assign(arm=arm, reward=bought * rng.lognormal(4, 1, 64_000))[:32_000]
    log = pb.read_log(table, propensity=1 / 3, context=list(rows))
    calls = {
        "probabilities, 64,000 rows": lambda: agent.probabilities(rows.assign(one=1.0)),
        "summary, 64,000 rows": lambda: agent.summary(rows.assign(one=1.0), baseline=0),
        "doubly robust hurdle, 32,000 rows": lambda: pb.evaluate(1, log, hurdle, progress=False),
    }
    for name, call in calls.items():
        began = time.perf_counter()
        call()
        print(f"{name}: {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stopping, information, delays, priors, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
