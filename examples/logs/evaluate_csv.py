"""Judge a new policy from a CSV of past decisions, before it serves anyone.

python -m examples.logs.evaluate_csv            # on a synthetic export, which it writes first
python -m examples.logs.evaluate_csv log.csv --arm item_id --reward click --propensity score
"""

import pathlib

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

import ppl_bandits as pb
from examples import running

RATES = pd.DataFrame(
    {"desktop": [0.12, 0.06, 0.04], "mobile": [0.03, 0.05, 0.11]}, ["guide", "offer", "video"]
)


def write_export(path: pathlib.Path, rows: int) -> None:
    """Write a log as a European spreadsheet would, from a policy that favours one banner."""
    rng, chances = np.random.default_rng(0), np.array([0.5, 0.3, 0.2])
    banner, device = rng.choice(3, rows, p=chances), rng.integers(2, size=rows)
    table = {
        "Banner": RATES.index[banner],
        "Device": RATES.columns[device],
        "Clicked": rng.random(rows) < RATES.to_numpy()[banner, device],
        "Probability": chances[banner],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "Banner test\n\n" + pd.DataFrame(table).to_csv(sep=";", decimal=",", index=False)
    )


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Train an agent on the first half of the log, and evaluate it on the second."""
    parser = running.parser(__doc__)
    parser.add_argument("csv", nargs="?", type=pathlib.Path)
    parser.add_argument("--arm", default="banner")
    parser.add_argument("--reward", default="clicked", help="a column of 0 and 1")
    parser.add_argument("--propensity", default="probability")
    parser.add_argument("--segment", help="a text column whose values each get their own rates")
    parser.add_argument("--position", help="a column with each row's position in its slate")
    options = parser.parse_args(arguments)
    if options.csv is None:
        options.csv, options.segment = options.output / "banners.csv", "device"
        write_export(options.csv, 8000 if options.quick else 40_000)
    try:
        log = pb.read_log(
            options.csv,
            options.arm,
            options.reward,
            options.propensity,
            options.segment,
            position=options.position,
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    table = log.to_frame()
    table["segment"] = pd.Categorical(
        table[options.segment].astype(str) if options.segment else ["all"] * len(log)
    )
    segments = len(table["segment"].cat.categories)

    def clicks(
        arm: Array, context: dict[str, Array], num_arms: int, reward: Array | None = None
    ) -> None:
        with numpyro.plate("arm", num_arms), numpyro.plate("segment", segments):
            rate = numpyro.sample("rate", dist.Beta(1, 10))
        numpyro.sample("reward", dist.Bernoulli(rate[context["segment"], arm]), obs=reward)

    past, recent = table.iloc[: len(log) // 2], table.iloc[len(log) // 2 :]
    agent = pb.Agent(pb.Thompson(clicks), log.arms, seed=0)
    agent.learn(past["arm"], past["reward"], past[["segment"]])
    held_out = pb.read_log(
        recent,
        propensity="propensity",
        context="segment",
        categories={"arm": log.arms},
        position=options.position and "position",
    )
    targets = {"trained agent": agent} | {f"always {arm}": arm for arm in log.arms[:3]}
    comparison = pb.compare_policies(targets, held_out, f"always {log.arms[0]}", clicks)
    running.save(pb.plots.policies(comparison), options, "evaluate_csv")
    estimates = comparison.loc["trained agent"]
    print(
        f"{log}\nThe logging policy earned {recent['reward'].mean():.4f}. The trained agent would "
        "earn:"
    )
    print(estimates.round(4))
    print(
        "\nLearning from scratch:",
        pb.replay({"Thompson": pb.Thompson(clicks), "UCB": pb.UCB()}, held_out, runs=4),
    )
    return estimates


if __name__ == "__main__":
    main()
