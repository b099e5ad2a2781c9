"""Visitors are browsers or buyers, which nobody sees. Find the page that makes the most buyers.

Each row has its own class, written as in any NumPyro mixture. The library sums it out.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running

PAGES = ["grid", "list", "story"]
SHARES, ITEMS = np.array([0.15, 0.35, 0.2]), np.array([0.5, 4.0])


def baskets(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Draw the items in a basket at the rate of the visitor's class."""
    browsing = numpyro.sample("browsing", dist.LogNormal(-1.0, 0.5))
    extra = numpyro.sample("extra", dist.LogNormal(1.0, 0.5))
    with numpyro.plate("arm", num_arms):
        share = numpyro.sample("share", dist.Beta(2.0, 4.0))
    with numpyro.plate("rows", len(arm)):
        buyer = numpyro.sample("buyer", dist.Bernoulli(share[arm]))
        numpyro.sample("reward", dist.Poisson(browsing + buyer * extra), obs=reward)


def main(arguments: list[str] | None = None) -> pb.Agent:
    """Serve visitors, and plot what is known of each page's share of buyers."""
    options, rng = running.parser(__doc__).parse_args(arguments), np.random.default_rng(0)
    print(pb.explain(baskets, num_arms=len(PAGES)))
    agent = pb.Agent(pb.Thompson(baskets), PAGES, seed=0, propensities=False)
    for _ in range(600 if options.quick else 3000):
        decision = agent.choose()
        buyer = rng.binomial(1, SHARES[PAGES.index(decision.arm)])
        agent.observe(decision.id, rng.poisson(ITEMS[buyer]))
    print(agent.summary().round(3).to_string())

    figure, axes = plt.subplots(layout="constrained")
    for page, draws, share in zip(PAGES, agent.posterior.sample()["share"].T, SHARES, strict=True):
        axes.hist(draws, np.linspace(0, 0.5, 51), density=True, alpha=0.6, label=page)
        axes.axvline(share, color="black", linestyle=":")
    axes.set(xlabel="share of buyers (dotted: the truth)", ylabel="posterior density")
    axes.legend()
    running.save(figure, options, "latent_classes")
    return agent


if __name__ == "__main__":
    main()
