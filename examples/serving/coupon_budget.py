"""Coupons that are paid only on a sale, within a budget of 0.40 for each visitor.

Regulars buy anyway, so the budget belongs with new and lapsed visitors.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

import ppl_bandits as pb
from examples import running

COUPONS = np.array([0, 2, 5])
VISITORS = ["new", "regular", "lapsed"]
RATES = np.array([[0.10, 0.30, 0.34], [0.50, 0.52, 0.54], [0.05, 0.09, 0.30]])
LIMIT = 0.4


def shop(arm: Array, context: dict[str, Array], reward: Array | None = None) -> None:
    """Each kind of visitor has a chance of a sale under each coupon."""
    rate = numpyro.sample("rate", dist.Beta(1, 3).expand([3, 3]))[context["visitor"], arm]
    numpyro.deterministic("cost", jnp.asarray(COUPONS)[arm] * rate)
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


def main(arguments: list[str] | None = None) -> tuple[float, pd.DataFrame]:
    """Serve visitors in batches, and ask the log what other budgets would have earned."""
    options = running.parser(__doc__).parse_args(arguments)
    policy = pb.Budgeted(shop, per_decision=LIMIT, floor=0.2)  # a floor lets the log judge others
    agent = pb.Agent(policy, COUPONS.tolist(), seed=0, categories={"visitor": VISITORS})
    rng = np.random.default_rng(0)
    paid: list[float] = []
    for _ in range(100 if options.quick else 400):
        kind = rng.integers(3, size=48)
        made = agent.choose_many({"visitor": np.array(VISITORS)[kind]})
        coupon = made["arm"].to_numpy(int)
        sale = rng.random(len(kind)) < RATES[kind, COUPONS.searchsorted(coupon)]
        agent.observe_many(made["id"], sale)
        paid.extend(coupon * sale)
    print(agent.probabilities(pd.DataFrame({"visitor": VISITORS}, VISITORS)).round(2))
    curve = pb.gain_curve(agent, agent.log(), budgets=np.linspace(0, 1.6, 17))
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    left.plot(pd.Series(paid).expanding(100).mean())
    left.set(xlabel="Visitors", ylabel="Mean paid so far", ylim=(0, 2 * LIMIT))
    left.axhline(LIMIT, color="0.4", linestyle="--", linewidth=1)
    right.axvline(LIMIT, color="0.4", linestyle="--", linewidth=1)
    pb.plots.gain(curve, ax=right)
    running.save(figure, options, "coupon_budget")
    return float(np.mean(paid)), curve


if __name__ == "__main__":
    main()
