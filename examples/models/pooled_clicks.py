"""Many headlines with few views each: pool their click rates, from counts, and then serve them.

The model is not conjugate, since the mean and the spread of the rates are learnt too.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running

HEADLINES = 200


def clicks(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Each headline's rate comes from one Beta, whose mean and tightness are unknown."""
    mean = numpyro.sample("mean", dist.Beta(1, 1))
    tightness = numpyro.sample("tightness", dist.LogNormal(3, 1.5))
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.BetaProportion(mean, tightness))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    """Learn past counts, play on, and return how far raw and pooled rates were from the truth."""
    options, rng = running.parser(__doc__).parse_args(arguments), np.random.default_rng(0)
    print(pb.explain(clicks, num_arms=HEADLINES))
    truth, views = rng.beta(4, 96, HEADLINES), np.geomspace(5, 2000, HEADLINES).astype(int)
    clicked = rng.binomial(views, truth)
    agent = pb.Agent(pb.Thompson(clicks), range(HEADLINES), seed=0, propensities=False)
    agent.learn(range(HEADLINES), clicked, trials=views, id="history")
    rates = {"raw": clicked / views, "pooled": agent.summary()["mean"].to_numpy()}
    errors = {name: float(np.sqrt(np.mean((x - truth) ** 2))) for name, x in rates.items()}
    print("\nError of the rates:", ", ".join(f"{name} {x:.4f}" for name, x in errors.items()))

    rounds, began, played = 200 if options.quick else 5000, time.perf_counter(), []
    for _ in range(rounds):
        decision = agent.choose()
        agent.observe(decision.id, rng.binomial(1, truth[decision.arm]))
        played.append(truth[decision.arm])
    print(
        f"{rounds:,} live rounds took {time.perf_counter() - began:.1f} s, at a click rate of "
        f"{np.mean(played):.3f}. The mean headline has {truth.mean():.3f}."
    )

    figure, axes = plt.subplots(layout="constrained")
    for name, x in rates.items():
        axes.scatter(views, x - truth, s=12, label=name)
    axes.set(xscale="log", xlabel="views", ylabel="estimated minus true click rate")
    axes.legend()
    running.save(figure, options, "pooled_clicks")
    return errors


if __name__ == "__main__":
    main()
