"""Chapelle and Li's Figure 5: news recommendation, replayed on a randomised log.

    python examples/chapelle_li_news.py           # on a synthetic log
    python examples/chapelle_li_news.py log.csv --context age region --eligible pool

Each article has its own logistic weights, learnt by online diagonal Laplace (Algorithm 3).
"""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import running
from jax import Array
from jax import numpy as jnp
from scipy.special import expit, logit

import ppl_bandits as pb

USER_FEATURES, COMPONENTS, POOL = 1200, 20, 20
CONTEXT = [f"pc{number}" for number in range(COMPONENTS)]
ALGORITHM_3 = pb.Laplace(covariance="diagonal", online=True)


def synthetic_log(rows: int, hours: int) -> pd.DataFrame:
    """Show random articles to users with sparse binary features; one article changes each hour."""
    rng = np.random.default_rng(0)
    # Each of 20,000 users has 30 features, drawn from those typical of three interests.
    interests = rng.integers(COMPONENTS, size=(20_000, 3)).repeat(10, axis=1)
    active = interests * (USER_FEATURES // COMPONENTS) + rng.integers(
        USER_FEATURES // COMPONENTS, size=interests.shape
    )
    users = np.zeros((len(active), USER_FEATURES), np.float32)
    np.put_along_axis(users, active, 1, axis=1)
    users -= users.mean(0)
    scores = users @ np.linalg.eigh(users.T @ users)[1][:, -COMPONENTS:]
    scores /= scores.std(0) * COMPONENTS**0.5
    taste = rng.normal(0, 0.5, (hours + POOL, COMPONENTS))
    appeal = rng.normal(-3.2, 0.5, hours + POOL)
    seconds = np.sort(rng.uniform(0, 3600 * hours, rows))
    oldest, x = (seconds // 3600).astype(int), scores[rng.integers(len(scores), size=rows)]
    article = oldest + rng.integers(POOL, size=rows)
    pools = np.array(
        ["|".join(map(str, range(first, first + POOL))) for first in range(hours)], object
    )
    click = rng.random(rows) < expit(appeal[article] + (taste[article] * x).sum(-1))
    return pd.DataFrame(x, columns=CONTEXT).assign(
        arm=article, reward=click, time=seconds, pool=pools[oldest]
    )


def clicks(
    arm: Array,
    context: dict[str, Array],
    num_arms: int,
    reward: Array | None = None,
    *,
    base: float,
    levels: dict[str, int],
    moments: dict[str, tuple[float, float]],
) -> None:
    """Weights for each article on the user's components and a constant, around the site's rate."""
    numbers = [(context[name] - mean) / unit for name, (mean, unit) in moments.items()]
    texts = [jax.nn.one_hot(context[name], count) for name, count in levels.items()]
    x = jnp.column_stack([jnp.ones(len(arm)), *numbers, *texts])
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(x.shape[1]), 0.5).to_event(1))
    numpyro.sample("reward", dist.Bernoulli(logits=base + (w[arm] * x).sum(-1)), obs=reward)


def replayed(log: pb.Log, context: list[str], quick: bool) -> pd.DataFrame:
    """Replay each policy at each delay. Text is one-hot, and numbers are scaled to unit length."""
    frame = log.to_frame()
    if not 0 < (rate := frame["reward"].mean()) < 1:
        raise ValueError("The log needs both clicks and views without one, as 1 and 0.")
    levels = {name: len(found) for name, found in log.categories.items()}
    numbers = frame[[name for name in context if name not in levels]].astype(float)
    units = numbers.std().replace(0, 1) * numbers.shape[1] ** 0.5
    moments = {name: (numbers[name].mean(), units[name]) for name in numbers}
    model = functools.partial(clicks, base=logit(rate), levels=levels, moments=moments)
    policies = {
        "Thompson": pb.Thompson(model, ALGORITHM_3, scale=0.5),
        "optimistic Thompson": pb.Thompson(model, ALGORITHM_3, scale=0.5, optimistic=True),
        "UCB": pb.LinUCB(model, 1.0, ALGORITHM_3),
        "ε-greedy": pb.EpsilonGreedy(model, 0.05, ALGORITHM_3),
        "greedy": pb.Greedy(model, ALGORITHM_3),
    }
    if quick:
        policies = {"Thompson": policies["Thompson"]}
    delays = [10] if quick else [10, 30, 60]
    tables = {d: pb.replay(policies, log, f"{d}min", runs=2).summary() for d in delays}
    return pd.concat(tables, names=["minutes"])


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print and plot each policy's click rate over a random policy's, at three delays."""
    parser = running.parser(__doc__)
    parser.add_argument("log", nargs="?", help="a CSV or Parquet file of uniformly random choices")
    for column in ("arm", "reward", "time"):
        parser.add_argument(f"--{column}", default=column)
    parser.add_argument("--eligible", help="the column that lists each row's pool")
    parser.add_argument("--propensity", help="its column, if the choices were not uniform")
    parser.add_argument("--context", nargs="+", help="the user's columns, numbers or text")
    options = parser.parse_args(arguments)
    if not options.log:
        options.log = synthetic_log(*((40_000, 2) if options.quick else (1_500_000, 24)))
        options.context, options.eligible = CONTEXT, "pool"
    elif not options.context:
        parser.error("Name the columns that describe a user with --context.")
    try:
        columns = options.arm, options.reward, options.propensity, options.context
        log = pb.read_log(options.log, *columns, time=options.time, eligible=options.eligible)
        table = replayed(log, options.context, options.quick)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    delays = table.index.unique("minutes")
    table = table[["relative"]].assign(
        plus_minus=table["relative"] * (table["high"] / table["mean"] - 1)
    )
    print(table.round(2).to_string())
    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for shift, (name, rows) in enumerate(table.groupby("policy", sort=False), -2):
        ax.errorbar(
            np.add(delays, shift / 2), rows["relative"], rows["plus_minus"], marker="o", label=name
        )
    ax.set(
        xlabel="Minutes between updates", ylabel="Click rate over a random policy's", xticks=delays
    )
    ax.legend(frameon=False)
    running.save(figure, options, "chapelle_li_news")
    return table


if __name__ == "__main__":
    main()
