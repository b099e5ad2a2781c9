"""An experiment from plan to report: simulate the rule, serve with a holdout, stop, report."""

import numpy as np
import pandas as pd

import ppl_bandits as pb
from examples import running

RATES = {"control": 0.10, "reminder": 0.105, "discount": 0.14}  # the agent never sees these
POLICY, RULE = pb.TopTwo(pb.models.bernoulli, floor=0.03), {"error": 0.05}
VISITORS, DAYS = 1000, 28


def plan(runs: int) -> None:
    """Show how often the rule errs if the arms are equal, and how long it takes if not."""
    for title, rates in (
        ("If all arms are equal", [0.1] * 3),
        ("If one gains 0.03", [0.1, 0.1, 0.13]),
    ):
        env = pb.envs.Bernoulli(rates)
        result = pb.simulate(env, POLICY, DAYS * VISITORS, runs, VISITORS, stop=RULE)
        print(title, result.stopping.round(3).to_string(), sep="\n", end="\n\n")


def serve(rng: np.random.Generator) -> pb.Agent:
    """Serve each day's visitors, and read each night's file of purchases, until the rule is met."""

    def waits(count: int) -> pd.TimedeltaIndex:
        return pd.to_timedelta(rng.uniform(0, 1, count) ** 2 * 7, unit="D")

    agent = pb.Agent(
        POLICY, list(RATES), seed=0, window="7D", delay=waits(2000), holdout={"control": 0.1}
    )
    purchases = []
    for day in pd.date_range("2026-03-02", periods=DAYS):
        night = day + pd.Timedelta("1D")
        shown = agent.choose_many(count=VISITORS, time=day)
        buyers = shown[rng.random(VISITORS) < shown["arm"].map(RATES)]
        purchases.append(buyers.assign(paid_at=day + waits(len(buyers)), bought=1))
        file = pd.concat(purchases, ignore_index=True).query("@day <= paid_at < @night")
        agent.observe_many(file["id"], file["bought"], time=file["paid_at"])
        agent.update(time=night)
        if agent.should_stop(**RULE):
            print(f"The rule is met on {day:%d %B}. {agent.dropped} purchases came too late.")
            break
    return agent


def main(arguments: list[str] | None = None) -> pb.Agent:
    """Plan, serve and report."""
    options = running.parser(__doc__).parse_args(arguments)
    plan(20 if options.quick else 400)
    agent = serve(np.random.default_rng(0))
    print(agent.summary(baseline="control").round(3).to_string())
    running.save(pb.plots.lift(agent, "control"), options, "plan_to_report")
    return agent


if __name__ == "__main__":
    main()
