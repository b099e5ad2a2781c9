"""Chapelle and Li's Figure 1: Thompson sampling against UCB and the lower bound, to 10^7 steps."""

import math

import matplotlib.pyplot as plt
import pandas as pd

import ppl_bandits as pb
from examples import running

POLICIES = {"Thompson": pb.Thompson(pb.models.bernoulli), "UCB": pb.UCB()}
BANDITS = {
    f"K = {arms}, gap {gap}": [0.5] + [0.5 - gap] * (arms - 1)
    for arms in (10, 100)
    for gap in (0.1, 0.02)
} | {"K = 10, rates 0.1 and 0.08": [0.1] + [0.08] * 9}  # far from the uniform prior


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print regret at the last two powers of ten, and its slope over the bound's."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args(arguments)
    horizon, rows = 10**4 if options.quick else 10**7, {}
    figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
    axes[1, 2].remove()
    for ax, (name, rates) in zip(
        axes.flat, list(BANDITS.items())[: 2 if options.quick else None], strict=False
    ):
        result = pb.simulate(pb.envs.Bernoulli(rates), POLICIES, horizon, options.runs, 100)
        pb.plots.regret(result, log_x=True, lai_robbins=rates, ax=ax)
        ax.set(title=name, xlim=(100, horizon))
        earlier, last = (result.regret.sel(step=step) for step in (horizon // 10, horizon))
        slope = (last - earlier) / math.log(10) / pb.lai_robbins(rates, math.e)
        rows[name] = running.intervals(
            {f"at {horizon // 10:,}": earlier, f"at {horizon:,}": last, "slope": slope}
        )
    table = pd.concat(rows)
    print(table.round(2).to_string())
    running.save(figure, options, "chapelle_li_figure1")
    return table


if __name__ == "__main__":
    main()
