"""Two equal banners through a season: the totals show a winner, and the agent is not misled."""

import numpy as np
import pandas as pd

import ppl_bandits as pb
from examples import running

DAYS = pd.date_range("2026-11-02", periods=28)
RATES = np.linspace(0.03, 0.09, len(DAYS))  # of both banners, as the holidays come nearer
VISITORS = 2048


def main(arguments: list[str] | None = None) -> pb.Agent:
    """Add the second banner halfway, and report."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, floor=0.2), ["autumn"], seed=0)
    for number, (day, rate) in enumerate(zip(DAYS, RATES, strict=True)):
        if number == len(DAYS) // 2:
            agent.add_arm("winter")
        shown = agent.choose_many(count=VISITORS, time=day)
        agent.observe_many(shown["id"], rng.random(VISITORS) < rate)
    print(agent.summary(baseline="autumn").round(3).to_string())
    print("Stop:", agent.should_stop())
    running.save(pb.plots.history(agent), options, "season")
    return agent


if __name__ == "__main__":
    main()
