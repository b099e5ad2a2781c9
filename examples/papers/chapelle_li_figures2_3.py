"""Chapelle and Li's Figures 2 and 3: optimistic sampling, and a reshaped posterior.

The paper divides a Beta's parameters by alpha, which is `scale` squared.
"""

import matplotlib.pyplot as plt
import pandas as pd

import ppl_bandits as pb
from examples import running


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Play 10 arms with a gap of 0.02, and print the distribution of final regret."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--horizon", type=int, default=10**6)
    options = parser.parse_args(arguments)
    model = pb.models.bernoulli
    policies = {f"alpha {a}": pb.Thompson(model, scale=a**0.5) for a in (1, 2, 0.5, 0.25)}
    policies["optimistic"] = pb.Thompson(model, optimistic=True)
    horizon, runs = (10**4, 20) if options.quick else (options.horizon, options.runs)
    result = pb.simulate(pb.envs.Bernoulli([0.5] + [0.48] * 9), policies, horizon, runs, 100)
    table = result.summary()[
        ["mean", "low", "high", "median", "q95", "difference_low", "difference_high"]
    ]
    table["above_3000"] = (result.regret.isel(step=-1) > 3000).sum("run").to_series()
    print(table.round().to_string())
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.2), layout="constrained")
    pb.plots.regret(result, log_x=True, ax=left)
    pb.plots.final_regret(result, ax=right)
    left.set_xlim(100, horizon)
    right.set_xscale("log")
    running.save(figure, options, "chapelle_li_figures2_3")
    return table


if __name__ == "__main__":
    main()
