"""Click rates that drift for a year, in which each banner has its season.

The model knows nothing of seasons: its log odds follow a random walk, at a pace that it learns. It
is played beside one that takes the rates to be fixed, and which the library warns about.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

import ppl_bandits as pb
from examples import running

BANNERS = 4
DAYS = 365
VISITORS = 300


def drifting(
    arm: Array, context: dict[str, Array], num_arms: int, reward: Array | None = None
) -> None:
    """Each banner starts somewhere, and then takes a step a day, of a size that is unknown."""
    step = numpyro.sample("step", dist.HalfNormal(0.1))
    with numpyro.plate("arm", num_arms):
        start = numpyro.sample("start", dist.Normal(-2.0, 1.0))
        walk = numpyro.sample("walk", dist.GaussianRandomWalk(step, DAYS))
    log_odds = start[arm] + walk[arm, context["day"]]
    numpyro.sample("reward", dist.Bernoulli(logits=log_odds), obs=reward)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    """Split each day's visitors, learn their clicks at night, and return the clicks lost."""
    options = running.parser(__doc__).parse_args(arguments)
    days = 60 if options.quick else DAYS
    rng = np.random.default_rng(0)
    season = np.arange(days)[:, None] / DAYS - np.arange(BANNERS) / BANNERS
    rates = expit(-2 + 0.5 * np.cos(2 * np.pi * season))
    print(pb.explain(drifting, num_arms=BANNERS, context={"day": 0}))
    models = {"drifting": drifting, "fixed": pb.models.bernoulli}
    agents = {name: pb.Agent(pb.Thompson(x), range(BANNERS), seed=0) for name, x in models.items()}
    lost = {name: np.zeros(days) for name in agents}
    for day, rate in enumerate(rates):
        for name, agent in agents.items():
            dated = name == "drifting"
            split = agent.probabilities({"day": day} if dated else None).to_numpy()
            views = rng.multinomial(VISITORS, split)
            context = {"day": [day] * BANNERS} if dated else None
            agent.learn(range(BANNERS), rng.binomial(views, rate), context, trials=views)
            lost[name][day] = views @ (rate.max() - rate)

    draws = agents["drifting"].posterior.sample(1000, seed=0)
    print(f"\nThe daily step is {draws['step'].mean():.3f} ± {draws['step'].std():.3f}.")
    totals = {name: float(each.sum()) for name, each in lost.items()}
    print("Clicks lost:", ", ".join(f"{name} {total:,.0f}" for name, total in totals.items()))
    drawn = expit(draws["start"][..., None] + draws["walk"][..., :days])
    low, high = np.quantile(drawn, [0.05, 0.95], axis=0)
    figure, (above, below) = plt.subplots(2, sharex=True, figsize=(7, 6), layout="constrained")
    for banner in range(BANNERS):
        above.plot(rates[:, banner], color=f"C{banner}", linewidth=1)
        above.fill_between(range(days), low[banner], high[banner], color=f"C{banner}", alpha=0.2)
    above.set(ylabel="click rate", title="True rates, and 90% intervals at the end of the year")
    for (name, each), style in zip(lost.items(), ["-", "--"], strict=True):
        below.plot(each.cumsum(), style, color="black", label=f"a model of {name} rates")
    below.set(xlabel="day", ylabel="clicks lost to the best banner")
    below.legend()
    running.save(figure, options, "drifting_rates")
    return totals


if __name__ == "__main__":
    main()
