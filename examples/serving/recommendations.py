"""Recommends films to viewers, while both keep arriving. The ratings are generated.

A factorisation learns each viewer's taste from what similar viewers liked. It is compared with an
agent that learns only which films are liked on average.
"""

import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_bandits as pb
from examples import running

RANK = 3
NOISE = 0.5
PAST_RATINGS = 800
VISITS = 240  # in a day
VIEWERS = 40, 100
FILMS = 30, 60
"""How many there are on the first day, and on the last."""


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Serve both agents the same visits, and return each day's mean rating."""
    options = running.parser(__doc__).parse_args(arguments)
    days = 8 if options.quick else 30
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(VIEWERS[1], RANK))
    traits = rng.normal(scale=0.35, size=(FILMS[1], RANK))
    ratings = 3 + rng.normal(scale=0.3, size=FILMS[1]) + tastes @ traits.T
    titles = [f"film {number}" for number in range(FILMS[1])]

    # Nobody lists the viewers. Their names are text, so each new one starts from the population.
    policies = {
        "factorised": pb.Thompson(functools.partial(pb.models.factorised, rank=RANK)),
        "same for all": pb.Thompson(pb.models.gaussian),
    }
    agents = {name: pb.Agent(x, titles[: FILMS[0]], seed=0) for name, x in policies.items()}
    raters = rng.integers(VIEWERS[0], size=PAST_RATINGS)
    rated = rng.integers(FILMS[0], size=PAST_RATINGS)
    past = [titles[film] for film in rated], rng.normal(ratings[raters, rated], NOISE)
    agents["factorised"].learn(*past, context={"user": [f"viewer {x}" for x in raters]})
    agents["same for all"].learn(*past)

    shown = []
    for day, share in enumerate(np.linspace(0, 1, days), 1):
        viewers, films = (round(first + share * (last - first)) for first, last in (VIEWERS, FILMS))
        visitors = rng.integers(viewers, size=VISITS)
        shown.append({"day": day, "best possible": ratings[visitors, :films].max(1).mean()})
        for name, agent in agents.items():
            for title in titles[len(agent.arms) : films]:
                agent.add_arm(title)
            earned = []
            for viewer in visitors:
                context = {"user": f"viewer {viewer}"} if name == "factorised" else None
                decision = agent.choose(context)
                earned.append(ratings[viewer, titles.index(str(decision.arm))])
                agent.observe(decision.id, rng.normal(earned[-1], NOISE))
            shown[-1][name] = np.mean(earned)
    table = pd.DataFrame(shown).set_index("day")
    print(table.iloc[[0, days // 2, -1]].round(2))
    print("Healthy:", agents["factorised"].health.ok)

    figure, axes = plt.subplots(layout="constrained")
    table.plot(ax=axes, ylabel="mean rating of the films that were recommended")
    running.save(figure, options, "recommendations")
    return table


if __name__ == "__main__":
    main()
