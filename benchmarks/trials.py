"""The work of each row of the speed table, for ppl_bandits and for its peers."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np
import timing
import user_models
from numpyro.infer import MCMC, NUTS
from players import ARMS, DIM, Player
from scipy.special import expit
from timing import RATES, Trial

import ppl_bandits as pb

ENVS = {
    "bernoulli": pb.envs.Bernoulli(RATES),
    "linear": pb.envs.LinearGaussian(ARMS, DIM, 1.0, shared=False),
    "logistic": pb.envs.Logistic(ARMS, DIM, shared=False),
}


def simulated(env: pb.Environment, policy: pb.Policy, horizon: int, runs: int = 100) -> Trial:
    """Time a decision of a whole `simulate` call. Any doubt about a posterior warns."""

    def trial(seed: int) -> tuple[float, Any]:
        began = time.perf_counter()
        result = pb.simulate(env, policy, horizon, runs, seed=seed, progress=False)
        return (time.perf_counter() - began) / (horizon * runs), result.regret.values[0, :, -1]

    return trial


def live(make: Callable[[str, int], Player], model: str, steps: int) -> Trial:
    """Time a choice with its reward, for a new agent."""
    return lambda seed: timing.serve(make(model, seed), *timing.world(model, steps, seed))


def batched(make: Callable[[str, int], Player]) -> Trial:
    """Time a call for 1,000 contexts, after 500 rounds of learning."""

    def trial(seed: int) -> tuple[float, Any]:
        player, (x, values, rewards) = make("linear", seed), timing.world("linear", 1500, seed)
        timing.serve(player, x[:500], values[:500], rewards[:500])
        began = time.perf_counter()
        calls = [player.choose_many(x[500:]) for _ in range(100)]
        seconds = (time.perf_counter() - began) / len(calls)
        return seconds, [np.mean([timing.regret(values[500:], arms) for arms in calls])]

    return trial


@numba.njit
def _plain_loop(rates: np.ndarray, horizon: int, runs: int, rng: np.random.Generator) -> np.ndarray:
    regrets = np.zeros(runs)
    for run in range(runs):
        wins, losses = np.ones(len(rates)), np.ones(len(rates))
        for _ in range(horizon):
            arm, best = 0, -1.0
            for k in range(len(rates)):
                draw = rng.beta(wins[k], losses[k])
                if draw > best:
                    arm, best = k, draw
            won = rng.random() < rates[arm]
            wins[arm] += won
            losses[arm] += 1 - won
            regrets[run] += rates[0] - rates[arm]
    return regrets


def numba_loop(seed: int) -> tuple[float, Any]:
    """Time a decision of a hand-written Bernoulli loop on one thread."""
    began = time.perf_counter()
    regrets = _plain_loop(np.array(RATES), 10_000, 100, np.random.default_rng(seed))
    return (time.perf_counter() - began) / 10**6, regrets


def numpyro_round(seed: int) -> tuple[float, Any]:
    """Time `MCMC.run` on a history of a new length near 500, with our own amount of warm-up."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500 + seed, 10)) / 10**0.5
    y, began = rng.integers(2, size=len(x)), time.perf_counter()
    _MCMC.run(jax.random.key(seed), x, y)
    jax.block_until_ready(_MCMC.get_samples())
    return time.perf_counter() - began, []


_SETTINGS = {"num_warmup": 150, "num_samples": 4, "progress_bar": False}
_MCMC = MCMC(NUTS(user_models.shared_logistic), **_SETTINGS)


@jax.jit
def _padded_draw(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    sampler = MCMC(NUTS(user_models.shared_logistic), **_SETTINGS)
    sampler.run(key, x, y)
    return sampler.get_samples()["w"][-1]


def numpyro_padded(seed: int) -> tuple[float, Any]:
    """Time a round of a whole run of `MCMC.run`, which rows of zeros spare from recompiling."""
    rng, steps = np.random.default_rng(seed), 1000
    weights, offers = (
        v / np.linalg.norm(v, axis=-1, keepdims=True)
        for v in (rng.normal(size=10), rng.normal(size=(steps, ARMS, 10)))
    )
    x, y, arms, began = np.zeros((steps, 10)), np.zeros(steps), [], time.perf_counter()
    for step, key in enumerate(jax.random.split(jax.random.key(seed), steps)):
        drawn = np.asarray(_padded_draw(key, x, y))
        arms.append((offers[step] @ drawn).argmax())
        x[step] = offers[step, arms[-1]]
        y[step] = rng.random() < expit(x[step] @ weights)
    return (time.perf_counter() - began) / steps, [timing.regret(expit(offers @ weights), arms)]
