"""One agent's life under each method, for the tests of saving and their fixtures.

`python tests/support/story.py FOLDER` writes a saved agent for each method, and a database.
"""

import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.autoguide import AutoNormal

import ppl_bandits as pb


def spend(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(2)).to_event(1))
    numpyro.sample("reward", dist.Normal(w[arm, context["device"]] * context["size"]), obs=reward)


def clicks(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms), numpyro.plate("device", 2):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate[context["device"], arm]), obs=reward)


POLICIES = {
    "counts": pb.Thompson(clicks),
    "regression": pb.Thompson(spend, discount=0.99),
    "laplace": pb.Thompson(spend, pb.Laplace()),
    "online": pb.Thompson(spend, pb.Laplace(online=True)),
    "sparse": pb.Thompson(spend, pb.Laplace("diagonal", online=True)),
    "svi": pb.Thompson(spend, pb.SVI()),
    "autoguide": pb.Thompson(spend, pb.SVI(AutoNormal)),
    "nuts": pb.Thompson(spend, pb.NUTS()),
    "smc": pb.Thompson(spend, pb.SMC()),
    "ucb": pb.UCB(),
}


def noisy_spend(arm, context, num_arms, reward=None):
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(2)).to_event(1))
    mean = w[arm, context["device"]] * context["size"]
    numpyro.sample("reward", dist.Normal(mean, noise), obs=reward)


def odds(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(2)).to_event(1))
    logits = w[arm, context["device"]] * context["size"]
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def desk_clicks(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]).mask(context["device"] == 1), obs=reward)


# In format 1, Auto gave these plain NUTS or Laplace. It has a plan for each now.
PLANNED = {
    "collapsed": pb.Thompson(noisy_spend),
    "lazy-laplace": pb.Thompson(odds, discount=0.99),
    "masked": pb.Thompson(desk_clicks),
}


def born(policy, **options):
    options |= {"categories": {"device": ["phone", "desk"]}, "window": 3, "refit_every": 2}
    return pb.Agent(
        (POLICIES | PLANNED)[policy], ["red", 7, "blue"], seed=5, propensities=50, **options
    )


def play(agent, steps):
    """Choose at each step, and reward most decisions two steps later."""
    made = []
    for step in steps:
        rng = np.random.default_rng(step)
        context = {"device": ["phone", "desk"][step % 2], "size": rng.uniform(1, 2)}
        made.append(list(agent.choose(context, id=f"visit {step}", time=step)))
        if step > 1 and step % 5:
            agent.observe(f"visit {step - 2}", int(rng.random() < 0.6))
    return made


ON_TEXT = pb.Thompson(pb.models.linear_per_arm)
LEVELS = {"city": ["Lima", "Oslo", "Pune"], "size": ["s", "m", "l"]}


def taught_on_text():
    """Return an agent that has met an unordered text column and an ordered one."""
    agent, rng = pb.Agent(ON_TEXT, ["a", "b"], propensities=50), np.random.default_rng(0)
    context = {
        name: pd.Categorical(rng.choice(levels, 30), levels, ordered=name == "size")
        for name, levels in LEVELS.items()
    }
    agent.observe_many(agent.choose_many(context)["id"], rng.normal(size=30))
    return agent


def waits(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        chance = numpyro.sample("chance", dist.Beta(2, 2))
    numpyro.sample("reward", dist.Geometric(chance[arm]), obs=reward)


def pooled_waits(arm, num_arms, reward=None):
    ease = numpyro.sample("ease", dist.LogNormal(1, 0.3))
    with numpyro.plate("arm", num_arms):
        chance = numpyro.sample("chance", dist.Beta(2 + ease, 2))
    numpyro.sample("reward", dist.Geometric(chance[arm]), obs=reward)


def own_waits(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        patience = numpyro.sample("patience", dist.LogNormal(0, 1))
    with numpyro.plate("rows", len(arm)):
        chance = numpyro.sample("chance", dist.Beta(3.0, patience[arm]))
        numpyro.sample("reward", dist.Geometric(chance), obs=reward)


# Format 2 was written without the pair Beta-Geometric, so these had other plans.
UNPAIRED = {model.__name__: pb.Thompson(model) for model in (waits, pooled_waits, own_waits)}
WAITS = {"arm": ["a"] * 20 + ["b"] * 20, "reward": [0, 1] * 10 + [2, 6] * 10}


def taught_waits(name):
    agent = pb.Agent(UNPAIRED[name], ["a", "b"], propensities=False)
    agent.learn(**WAITS)
    return agent


def write_database(path):
    with born("counts", store=path, name="story") as agent:
        agent.learn(["red"], [3], {"device": ["desk"], "size": [1.0]}, trials=10, id="past")
        play(agent, range(50))


if __name__ == "__main__":
    write_database(pathlib.Path(sys.argv[1]) / "schema.db")
    taught_on_text().save(pathlib.Path(sys.argv[1]) / "text.agent")
    for name in UNPAIRED:
        taught_waits(name).save(pathlib.Path(sys.argv[1]) / f"{name}.agent")
    for name in POLICIES | PLANNED:
        agent = born(name)
        play(agent, range(50))
        agent.save(pathlib.Path(sys.argv[1]) / f"{name}.agent")
