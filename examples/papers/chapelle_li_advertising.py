"""Chapelle and Li's Table 2 and Figure 4: display advertising, in two synthetic worlds.

Online diagonal Laplace on a hashed logistic model is the paper's Algorithm 3.
"""

import functools
from collections.abc import Callable

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

import ppl_bandits as pb
from examples import running

WEIGHTS, PER_HOUR = 2**14, 3000
WORLDS = {
    "click-rich": -2.5,
    "click-poor": -4.8,
}  # base log odds; the second has a tenth of the clicks
FIGURE_4 = ("Thompson 0.5", "LinUCB 2", "greedy")
ALGORITHM_3 = pb.Laplace(covariance="diagonal", online=True)


def clicks(features: Array, reward: Array | None = None, *, base: float) -> None:
    """Sparse logistic regression, with a prior precision of 25."""
    w = numpyro.sample("w", dist.Normal(0.0, 0.2).expand([WEIGHTS]))
    numpyro.sample("reward", dist.Bernoulli(logits=base + w[features].sum(-1)), obs=reward)


def contenders(model: Callable[..., None]) -> dict[str, pb.Policy]:
    """Return the 11 columns of Table 2."""
    policies: dict[str, pb.Policy] = {}
    policies |= {f"Thompson {a}": pb.Thompson(model, ALGORITHM_3, scale=a) for a in (0.25, 0.5, 1)}
    policies |= {f"LinUCB {a}": pb.LinUCB(model, a, ALGORITHM_3) for a in (0.5, 1, 2)}
    policies |= {
        f"ε-greedy {e}": pb.EpsilonGreedy(model, e, ALGORITHM_3) for e in (0.005, 0.01, 0.02)
    }
    return policies | {"greedy": pb.Greedy(model, ALGORITHM_3), "random": pb.Uniform()}


def coverage(env: pb.envs.Advertising, policy: pb.Policy, hours: int, seed: int) -> list[float]:
    """Serve one world live; return how often 95% intervals held shown and eligible ads' rates."""
    with jax.enable_x64(True):
        rates, eligible, _ = jax.device_get(env.init(jax.random.key(seed)))
    agent = pb.Agent(policy, range(env.num_arms), seed, propensities=False, keep_log=False)
    rng, shown_hits, eligible_hits = np.random.default_rng(seed), [], []
    for _ in range(hours):
        kind = rng.integers(len(rates), size=PER_HOUR)
        made = []
        for context in range(len(rates)):
            ads = np.flatnonzero(eligible[context])
            table = np.broadcast_to(
                env.features[context, ads], ((kind == context).sum(), len(ads), 9)
            )
            made.append(agent.choose_many(features=table, eligible=ads).assign(context=context))
        ids, ads, contexts = pd.concat(made)[["id", "arm", "context"]].to_numpy().T
        mean, sd = (moment["w"][env.features] for moment in agent.posterior.moments())
        error = np.log(rates / (1 - rates)) - env.base_logit - mean.sum(-1)
        inside = np.abs(error) < 1.96 * np.linalg.norm(sd, axis=-1)
        shown_hits.append(inside[contexts, ads].mean())
        eligible_hits.append(inside[eligible].mean())
        agent.observe_many(ids, rng.random(PER_HOUR) < rates[contexts, ads])
    return [np.mean(shown_hits), np.mean(eligible_hits)]


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print the share of possible clicks that each policy loses, and plot it by the hour."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--figure-only", action="store_true", help="play only Figure 4's policies")
    options = parser.parse_args(arguments)
    hours, runs = (10, 2) if options.quick else (96, options.runs)
    figure, axes = plt.subplots(1, 2, figsize=(12, 4.2), layout="constrained")
    lost = {}
    for ax, (name, base) in zip(
        axes, list(WORLDS.items())[: 1 if options.quick else 2], strict=False
    ):
        env = pb.envs.Advertising(base_logit=base, num_weights=WEIGHTS)
        policies = contenders(functools.partial(clicks, base=base))
        if options.quick:
            policies = {label: policies[label] for label in ("Thompson 0.5", "random")}
        elif options.figure_only:
            policies = {label: policies[label] for label in FIGURE_4}
        result = pb.simulate(env, policies, hours * PER_HOUR, runs, update_every=PER_HOUR)
        ends = PER_HOUR * np.arange(1, hours + 1)
        regret, best = result.regret.sel(step=ends), (result.regret + result.reward).sel(step=ends)
        lost[name] = 100 * regret.isel(step=-1) / best.isel(step=-1)
        for label in [label for label in FIGURE_4 if label in policies]:
            hourly = [np.diff(x.sel(policy=label), prepend=0).sum(0) for x in (regret, best)]
            ax.plot(ends / PER_HOUR, 100 * hourly[0] / hourly[1], label=label)
        ax.set(title=name, xlabel="Hour", ylabel="CTR regret in that hour, %", ylim=(0, None))
        ax.legend(frameon=False)
        if name == "click-rich" and not options.figure_only:
            plain = pb.Thompson(functools.partial(clicks, base=base), ALGORITHM_3)
            held = pd.DataFrame(
                [coverage(env, plain, hours, seed) for seed in range(1 if options.quick else 5)],
                columns=["shown", "eligible"],
            )
            print("Coverage of 95% intervals:", held.agg(["mean", "sem"]).round(3), sep="\n")
    table = running.intervals(lost)
    print("CTR regret, %:", table.round(2).to_string(), sep="\n")
    running.save(figure, options, "chapelle_li_advertising")
    return table


if __name__ == "__main__":
    main()
