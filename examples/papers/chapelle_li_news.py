"""Chapelle and Li's Figure 5: news recommendation, replayed on a randomised log.

    python -m examples.papers.chapelle_li_news           # on a synthetic log
    python -m examples.papers.chapelle_li_news log.csv --context age region --eligible pool
    python -m examples.papers.chapelle_li_news --simulate  # in 20 worlds, without click noise

Each article has its own logistic weights, learnt by online diagonal Laplace (Algorithm 3).
"""

import functools
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from jax import Array
from jax import numpy as jnp
from numpy.typing import NDArray
from scipy.special import expit, logit

import ppl_bandits as pb
from examples import running

USER_FEATURES, COMPONENTS, POOL = 1200, 20, 20
HOURS, PER_HOUR = 24, 3120  # about as many views as a replay of the synthetic log matches
CONTEXT = [f"pc{number}" for number in range(COMPONENTS)]
ALGORITHM_3 = pb.Laplace(covariance="diagonal", online=True)


def synthetic_users(rng: np.random.Generator) -> NDArray[Any]:
    """Return the principal components of users with sparse binary features."""
    # Each of 20,000 users has 30 features, drawn from those typical of three interests.
    interests = rng.integers(COMPONENTS, size=(20_000, 3)).repeat(10, axis=1)
    active = interests * (USER_FEATURES // COMPONENTS) + rng.integers(
        USER_FEATURES // COMPONENTS, size=interests.shape
    )
    users = np.zeros((len(active), USER_FEATURES), np.float32)
    np.put_along_axis(users, active, 1, axis=1)
    users -= users.mean(0)
    scores = users @ np.linalg.eigh(users.T @ users)[1][:, -COMPONENTS:]
    return scores / (scores.std(0) * COMPONENTS**0.5)


def synthetic_log(rows: int, hours: int) -> pd.DataFrame:
    """Show random articles to the users; one article changes each hour."""
    rng = np.random.default_rng(0)
    scores = synthetic_users(rng)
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


class Visit(NamedTuple):
    """Every article's appeal and taste weights, and the number of the current view."""

    appeal: Array
    taste: Array
    step: Array


class News(pb.Environment):
    """The synthetic log's world, with new articles in each run. An arm is a place in the pool."""

    users: Any
    num_arms: int = POOL

    def init(self, key: Array) -> Visit:
        """Draw the whole day's articles, so that every delay meets the same ones."""
        weights = 0.5 * jax.random.normal(key, (HOURS + POOL, 1 + COMPONENTS))
        return Visit(weights[:, 0] - 3.2, weights[:, 1:], jnp.zeros((), int))

    def offer(self, world: Visit, step: Array, key: Array) -> tuple[Visit, pb.extend.Candidates]:
        """Draw a user."""
        user = jax.random.choice(key, jnp.asarray(self.users))
        return world._replace(step=step), pb.extend.Candidates(jnp.arange(POOL), {"user": user})

    def renew(self, world: Visit, key: Array) -> tuple[Visit, Array]:
        """Replace the oldest article on the hour."""
        hour, views = jnp.divmod(world.step, PER_HOUR)
        return world, (views == 0) & (jnp.arange(POOL) == (hour - 1) % POOL)

    def value(self, world: Visit, rows: pb.extend.Rows) -> Array:
        """Return the true click rates."""
        oldest = (world.step - 1) // PER_HOUR
        article = oldest + (rows.arm - oldest) % POOL
        liking = (world.taste[article] * rows.context["user"]).sum(-1)
        return jax.nn.sigmoid(world.appeal[article] + liking)

    def reward(self, world: Visit, rows: pb.extend.Rows, key: Array) -> Array:
        """Flip a coin for each row."""
        return jax.random.bernoulli(key, self.value(world, rows)).astype(float)


def clicks(
    arm: Array,
    context: dict[str, Array],
    num_arms: int,
    reward: Array | None = None,
    *,
    base: float,
    levels: dict[str, int],
    moments: dict[str, tuple[float, float]],
    nudge: float = 0.0,
) -> None:
    """Weights for each article on the user's components and a constant, around the site's rate.

    A tiny `nudge` ranks the articles that would tie, so that the same one always wins.
    """
    numbers = [(context[name] - mean) / unit for name, (mean, unit) in moments.items()]
    texts = [jax.nn.one_hot(context[name], count) for name, count in levels.items()]
    x = jnp.column_stack([jnp.ones(len(arm)), *numbers, *texts])
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(x.shape[1]), 0.5).to_event(1))
    logits = base + nudge * arm + (w[arm] * x).sum(-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def simulated(runs: int, quick: bool) -> pd.DataFrame:
    """Return expected click rates over a random policy's at two delays, and the paired loss."""
    model = functools.partial(clicks, base=-3.0, levels={}, moments={"user": (0.0, 1.0)})
    policies = {
        "Thompson": pb.Thompson(model, ALGORITHM_3, scale=0.5),
        "UCB": pb.LinUCB(model, 1.0, ALGORITHM_3),
        "UCB, fixed ties": pb.LinUCB(functools.partial(model, nudge=1e-6), 1.0, ALGORITHM_3),
        "UCB, alpha 2": pb.LinUCB(model, 2.0, ALGORITHM_3),
    }
    worlds = {
        "varied users": synthetic_users(np.random.default_rng(0)),
        "identical users": np.zeros((1, COMPONENTS)),
    }
    horizon, runs = (2 * PER_HOUR, 2) if quick else (HOURS * PER_HOUR, runs)

    def earned(env: News, players: dict[str, pb.Policy], minutes: int) -> xr.DataArray:
        result = pb.simulate(env, players, horizon, runs, PER_HOUR * minutes // 60)
        return result.reward.isel(step=-1)

    tables = {}
    for name, users in worlds.items():
        env = News(users)
        random = earned(env, {"random": pb.Uniform()}, 60).squeeze("policy", drop=True)
        short, long = (earned(env, policies, minutes) / random for minutes in (10, 60))
        versus = long - long.sel(policy="Thompson", drop=True)
        tables[name] = running.intervals(
            {
                "10 min": short,
                "60 min": long,
                "loss": short - long,
                "60 min, minus Thompson": versus,
            }
        )
        policies = {label: policies[label] for label in ("Thompson", "UCB")}
    return pd.concat(tables)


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
    parser.add_argument("--simulate", action="store_true", help="measure the cost of delay")
    parser.add_argument("--runs", type=int, default=20, help="the worlds that --simulate plays")
    options = parser.parse_args(arguments)
    if options.simulate:
        if options.log:
            parser.error("--simulate plays synthetic worlds, so it takes no log.")
        table = simulated(options.runs, options.quick)
        print("Click rate over a random policy's:", table.round(2).to_string(), sep="\n")
        return table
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
