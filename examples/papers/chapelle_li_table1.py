"""Chapelle and Li's Table 1: ten changing items, with feedback in batches."""

import pandas as pd

import ppl_bandits as pb
from examples import running

PAPER = pd.DataFrame(
    {
        "Thompson": [9105, 9199, 9049, 9451, 11_550, 21_594, 59_256],
        "UCB": [24_145, 24_695, 25_662, 28_148, 37_141, 77_687, 226_220],
    },
    index=[1, 3, 10, 32, 100, 316, 1000],
)


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print regret after a million steps at each delay, beside the paper's."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args(arguments)
    policies, rows = {"Thompson": pb.Thompson(pb.models.bernoulli), "UCB": pb.UCB()}, {}
    for delay in [100] if options.quick else PAPER.index:
        runs = 4 if options.quick else options.runs
        result = pb.simulate(pb.envs.ChangingItems(10, 1e-3), policies, 10**6, runs, delay)
        rows[delay] = result.summary()[["mean", "low", "high"]].assign(paper=PAPER.loc[delay])
    table = pd.concat(rows, names=["delay"])
    table["percent_off"] = 100 * (table["mean"] / table["paper"] - 1)
    print(table.round(1).to_string())
    return table


if __name__ == "__main__":
    main()
