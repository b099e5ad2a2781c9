"""A live checkout experiment: revenue arrives late or never, and the service restarts nightly."""

import heapq

import numpy as np
import pandas as pd
from scipy.special import expit

import ppl_bandits as pb
from examples import running
from examples.models.hurdle_revenue import TRUTH, revenue

CHECKOUTS = ["classic", "one page", "wallet first", "upsell"]
POLICY = pb.Thompson(revenue, floor=0.05)


def main(arguments: list[str] | None = None) -> pb.Agent:
    """Serve visitors hour by hour until the stopping rule is met."""
    options = running.parser(__doc__).parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    path, rng = options.output / "checkout.agent", np.random.default_rng(0)
    # A visitor who has not paid within six hours counts as revenue 0.
    pb.Agent(POLICY, CHECKOUTS, seed=0, window="6h", default_reward=0, refit_every=50).save(path)
    payments: list[
        tuple[pd.Timestamp, int, float]
    ] = []  # the shop's side, which the agent never sees

    for day in pd.date_range("2025-03-03", periods=2 if options.quick else 14):
        agent = pb.Agent.load(path, POLICY)
        for now in pd.date_range(day, periods=24, freq="h"):
            while payments and payments[0][0] <= now:
                paid_at, visit, amount = heapq.heappop(payments)
                agent.observe(visit, amount, time=paid_at)
            for visit, shown, _ in agent.choose_many(count=10, time=now).itertuples(index=False):
                arm = CHECKOUTS.index(shown)
                if rng.random() < expit(TRUTH["buy_logit"][arm]):
                    amount = rng.lognormal(TRUTH["log_basket"][arm], TRUTH["spread"])
                    heapq.heappush(
                        payments, (now + pd.Timedelta(hours=rng.exponential(1)), visit, amount)
                    )
        agent.save(path)
        print(f"\n{day:%A %d %B}", agent.summary().round(2).to_string(), sep="\n")
        if agent.should_stop(expected_loss=0.02):
            print(
                f"\nKeep {agent.summary()['expected_loss'].idxmin()!r}: at most 0.02 a visitor is "
                "at stake."
            )
            break

    running.save(pb.plots.arms(agent), options, "checkout")
    return agent


if __name__ == "__main__":
    main()
