"""Whether refitting lazily costs regret or calibration.

Regret is paired with that of plain NUTS after every reward, in worlds drawn from each model's
prior. Calibration ranks each world's true latents among the draws of a live agent that has played
in it, so that the ranks are taken between refits.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import structured_models as models
import user_models
from numpyro.infer import Predictive
from scipy import stats

import ppl_bandits as pb

ARMS, COLUMNS, DRAWS = 5, 3, 99
MODELS: dict[str, Callable[..., None]] = {
    "pooled rates": models.pooled_rates,
    "unknown noise": models.unknown_noise,
    "hurdle": models.hurdle,
    "pooled slopes": models.pooled_slopes,
    "logistic": user_models.logistic,
    "Student-t": models.robust,
}
CONTEXTUAL = ("pooled slopes", "logistic", "Student-t")


def regret(name: str, runs: int, horizon: int) -> str:
    """Return both regrets and their paired difference, with 95% intervals."""
    model = MODELS[name]
    context = np.random.default_rng(0).normal(size=(1000, COLUMNS)) if name in CONTEXTUAL else None
    policies = {"Auto": pb.Thompson(model), "NUTS": pb.Thompson(model, pb.NUTS())}
    result = pb.simulate(pb.envs.FromModel(model, ARMS, context=context), policies, horizon, runs)
    auto, nuts = result.regret.values[:, :, -1]
    found = {"Auto": auto, "NUTS": nuts, "difference": auto - nuts}
    text = ", ".join(f"{k} {x.mean():.1f} ± {1.96 * stats.sem(x):.1f}" for k, x in found.items())
    return f"{text}\n{result}"


def calibration(name: str, worlds: int, rounds: int) -> str:
    """Return the coverage of 50% and 90% intervals, and a p-value for uniform ranks."""
    model, rng, ranks = MODELS[name], np.random.default_rng(0), []
    # Each round's reward is drawn beforehand for every arm.
    inputs: dict[str, Any] = {"arm": np.tile(np.arange(ARMS), rounds), "num_arms": ARMS}
    contexts = rng.normal(size=(rounds, COLUMNS)) if name in CONTEXTUAL else [None] * rounds
    if name in CONTEXTUAL:
        inputs["context"] = np.repeat(contexts, ARMS, 0)
    drawn = jax.device_get(Predictive(model, num_samples=worlds)(jax.random.key(0), **inputs))
    for world in range(worlds):
        truth = {site: x[world] for site, x in drawn.items()}
        rewards = (
            truth["reward"] if "reward" in truth else {k: truth[k] for k in ("bought", "amount")}
        )
        agent = pb.Agent(pb.Thompson(model), range(ARMS), world, propensities=False)
        for step, context in enumerate(contexts):
            decision = agent.choose(context)
            row = step * ARMS + decision.arm
            agent.observe(decision.id, jax.tree.map(lambda x, row=row: x[row].item(), rewards))
        draws = agent.posterior.sample(DRAWS, world)
        ranks.append(np.concatenate([np.ravel((x < truth[k]).sum(0)) for k, x in draws.items()]))
    shares = (np.array(ranks) + rng.random(np.shape(ranks))) / (DRAWS + 1)
    covered = [(np.abs(shares - 0.5) < level / 2).mean() for level in (0.5, 0.9)]
    least = min(stats.kstest(column, "uniform").pvalue for column in shares.T) * shares.shape[1]
    return f"coverage {covered[0]:.3f} and {covered[1]:.3f}, adjusted p {min(least, 1):.2f}"


def main() -> None:
    """Print a line for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["regret", "calibration"])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    warnings.simplefilter("once", pb.InferenceWarning)
    for name in options.models:
        check = regret if options.check == "regret" else calibration
        print(f"{name}: {check(name, options.runs, options.steps)}", flush=True)


if __name__ == "__main__":
    main()
