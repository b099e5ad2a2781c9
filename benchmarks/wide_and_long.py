"""The cost of regressions with many levels, many rows or many features.

Each function returns its figures. Times are processor seconds, over all threads. Name functions
to run only those.
"""

import functools
import multiprocessing
import pathlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.special import expit

import ppl_bandits as pb

ARMS = 3


def seconds_of(work: Callable[[], object]) -> float:
    """Return the processor time that a call takes."""
    began = time.process_time()
    work()
    return time.process_time() - began


def peak_gigabytes() -> float:
    """Return this process's peak memory. That of `getrusage` may be its parent's."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**20


def rare_levels(shared: bool = False, propensities: bool = True) -> dict[str, float]:
    """Time `choose_many` under a logistic model with 80 one-hot levels, after 4,000 rows."""
    rng = np.random.default_rng(0)
    columns = 8
    levels = 10
    requests = 500
    chances = 0.5 ** np.arange(levels)  # so that the last level of a column has about four rows

    def one_hot(*shape: int) -> np.ndarray:
        codes = rng.choice(levels, (*shape, columns), p=chances / chances.sum())
        return np.eye(levels)[codes].reshape(*shape, columns * levels)

    arm = rng.integers(ARMS, size=4000)
    x = one_hot(4000)
    weights = rng.normal(size=(1 if shared else ARMS, columns * levels))
    reward = rng.random(4000) < expit((x * weights[arm % len(weights)]).sum(-1) - 2)
    name = "features" if shared else "context"
    asked = {name: one_hot(requests, ARMS) if shared else one_hot(requests)}
    logistic = pb.models.logistic if shared else pb.models.logistic_per_arm
    model = functools.partial(logistic, prior_sd=2.0)

    def per_row(method: pb.Inference) -> float:
        agent = pb.Agent(pb.Thompson(model, method), range(ARMS), 0, propensities)
        agent.learn(arm, reward.astype(int), **{name: x})
        choose = functools.partial(agent.choose_many, **asked)
        choose()
        return min(seconds_of(choose) for _ in range(3)) / requests

    auto = per_row(pb.Auto())
    plain = per_row(pb.Laplace())
    return {"ms a row": 1e3 * auto, "Laplace(), ms a row": 1e3 * plain, "ratio": auto / plain}


def hurdle_model(
    arm: Any, context: Any, num_arms: int, reward: Any = None, *, learnt_noise: bool
) -> None:
    """Model a sale by a logistic regression, and its amount by a log-normal one."""
    prior = dist.Normal(0.0, 1.0).expand((context.shape[1],)).to_event(1)
    with numpyro.plate("arm", num_arms):
        of_sale = numpyro.sample("of_sale", prior)
        of_amount = numpyro.sample("of_amount", prior)
    noise = numpyro.sample("noise", dist.HalfNormal(1.0)) if learnt_noise else 0.7
    sale = dist.Bernoulli(logits=(of_sale[arm] * context).sum(-1))
    centre = (of_amount[arm] * context).sum(-1)
    numpyro.deterministic("value", sale.probs * jnp.exp(centre + noise**2 / 2))
    bought = numpyro.sample("bought", sale, obs=reward["bought"])
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("spend", dist.LogNormal(centre, noise), obs=reward["spend"])


def _mailing(rows: int, sale_log_odds: float) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return the arms, contexts and rewards of a randomised mailing."""
    rng = np.random.default_rng(0)
    arm = rng.integers(ARMS, size=rows)
    flags = rng.random((rows, 7)) < 0.4
    context = np.column_stack([np.ones(rows), rng.normal(size=(rows, 2)), flags])
    of_sale, of_amount = 0.2 * rng.normal(size=(2, ARMS, context.shape[1]))
    bought = rng.random(rows) < expit(sale_log_odds + (of_sale[arm] * context).sum(-1))
    amount = rng.lognormal(3 + (of_amount[arm] * context).sum(-1), 0.7)
    return arm, context, {"bought": bought.astype(int), "spend": bought * amount}


def _hurdle(task: str, learnt_noise: bool, rows: int, sale_log_odds: float) -> tuple[float, float]:
    model = functools.partial(hurdle_model, learnt_noise=learnt_noise)
    arm, context, reward = _mailing(rows, sale_log_odds)
    if task == "learn":
        agent = pb.Agent(pb.Thompson(model), range(ARMS))
        seconds = seconds_of(lambda: agent.learn(arm, reward, context))
    else:
        names = [f"x{column}" for column in range(context.shape[1])]
        table = pd.DataFrame(context, columns=names).assign(arm=arm, **reward)
        log = pb.read_log(table, reward=list(reward), context=names, propensity=1 / ARMS)

        def of_table(arm: Any, context: Any, num_arms: int, reward: Any = None) -> None:
            model(arm, jnp.column_stack([context[name] for name in names]), num_arms, reward)

        seconds = seconds_of(lambda: pb.evaluate(0, log, of_table, progress=False))
    return seconds, peak_gigabytes()


def hurdle(
    learnt_noise: bool = True, rows: int = 64_000, sale_log_odds: float = -4.5
) -> dict[str, float]:
    """Time `learn` and `evaluate` of a hurdle regression, each in a new process.

    Compiling counts, unless an earlier call has left the code in the cache.
    """
    figures = {}
    for task in ("learn", "evaluate"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(_hurdle, task, learnt_noise, rows, sale_log_odds)
            figures[f"{task}, s"], figures[f"{task}, GB"] = found.result()
    return figures


def many_features(
    logistic: bool = False, shared: bool = False, horizon: int = 1000, runs: int = 8
) -> dict[str, float]:
    """Time a simulation of ten arms with 20 features and with 200, compiling aside."""
    world = pb.envs.Logistic if logistic else pb.envs.LinearGaussian
    models = {
        (False, False): pb.models.linear_per_arm,
        (False, True): pb.models.linear,
        (True, False): pb.models.logistic_per_arm,
        (True, True): pb.models.logistic,
    }
    policy = pb.Thompson(models[logistic, shared])

    def per_decision(features: int) -> float:
        env = world(10, features, shared=shared)
        simulate = functools.partial(pb.simulate, env, policy, horizon, runs, progress=False)
        simulate()
        return seconds_of(simulate) / (horizon * runs)

    few = per_decision(20)
    many = per_decision(200)
    return {"20, µs a decision": 1e6 * few, "200, µs a decision": 1e6 * many, "ratio": many / few}


CASES: dict[Callable[..., dict[str, float]], list[dict[str, Any]]] = {
    rare_levels: [{"shared": False}, {"shared": True}],
    hurdle: [{"learnt_noise": False}, {"learnt_noise": True}],
    many_features: [{"logistic": x, "shared": y} for x in (False, True) for y in (False, True)],
}

if __name__ == "__main__":
    for case, forms in CASES.items():
        for form in forms if case.__name__ in sys.argv[1:] or not sys.argv[1:] else []:
            figures = "; ".join(f"{name}: {x:.3g}" for name, x in case(**form).items())
            print(case.__name__, form, figures, flush=True)
