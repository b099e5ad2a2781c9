"""Why Thompson sampling does not beat greedy play when clicks are rare.

The worlds are those of `chapelle_li_advertising.py`. The policies are written again in NumPy, so
a result that both scripts show does not come from the library's inference or policies. Each
setting then changes one thing: the posterior, the traffic or the length of the run.
"""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import linalg
from scipy.special import expit

import ppl_bandits as pb
from examples import running
from examples.papers.chapelle_li_advertising import PER_HOUR, WEIGHTS, WORLDS

DRAWS = 200
"""An hour's impressions share this many posterior draws, which is faster than one draw each."""
NODES, MASSES = np.polynomial.hermite_e.hermegauss(5)
SCALES = {"greedy": 0.0, "Thompson 1": 1.0, "Thompson 0.5": 0.5}


class Setting(NamedTuple):
    """A world, its traffic, and whether the posterior keeps its correlations."""

    world: str = "click-poor"
    per_hour: int = PER_HOUR
    hours: int = 96
    full_covariance: bool = False


SETTINGS = {
    "click-poor": Setting(),
    "full-covariance": Setting(full_covariance=True),
    "tenfold-traffic": Setting(per_hour=10 * PER_HOUR),
    "twelve-days": Setting(hours=288),
    "click-rich": Setting("click-rich"),
    "click-rich-ten-hours": Setting("click-rich", hours=10),
}


def play(
    env: pb.envs.Advertising, setting: Setting, scale: float, seed: int
) -> NDArray[np.float64]:
    """Return each hour's lost and best possible clicks, `[2, hours]`. A scale of 0 is greedy."""
    with jax.enable_x64(True):
        rates, eligible, _ = jax.device_get(env.init(jax.random.key(seed)))
    used, columns = np.unique(env.features[eligible], return_inverse=True)
    x = np.eye(len(used))[columns.reshape(eligible.sum(), -1)].sum(1)
    rng, contexts, hourly = np.random.default_rng(seed), len(rates), []
    best = np.where(eligible, rates, 0).max(1)
    mean, precision = np.zeros(len(used)), 25 * np.eye(len(used))
    for _ in range(setting.hours):
        if setting.full_covariance:
            spread = linalg.solve_triangular(linalg.cholesky(precision), x.T, trans="T").T
        else:
            spread = x / np.sqrt(precision.diagonal())
        logits = env.base_logit + x @ mean
        scores = np.full((DRAWS if scale else 1, *rates.shape), -np.inf)
        if scale:
            scores[:, eligible] = logits + scale * rng.normal(size=(DRAWS, len(used))) @ spread.T
        else:
            sd = np.linalg.norm(spread, axis=1)
            scores[:, eligible] = MASSES @ expit(logits + NODES[:, None] * sd)
        winners = scores == scores.max(-1, keepdims=True)
        shares = (winners / winners.sum(-1, keepdims=True)).mean(0)
        views = rng.multinomial(setting.per_hour, shares[eligible] / contexts)
        possible = views @ best[eligible.nonzero()[0]]
        hourly.append((possible - views @ rates[eligible], possible))
        rows, count = x[views > 0], views[views > 0]
        clicks, w = rng.binomial(count, rates[eligible][views > 0]), mean.copy()
        for _ in range(50):  # Newton's method, for the mode in Algorithm 3
            p = expit(env.base_logit + rows @ w)
            curvature = precision + (rows.T * (count * p * (1 - p))) @ rows
            gradient = precision @ (w - mean) + rows.T @ (count * p - clicks)
            step = linalg.cho_solve(linalg.cho_factor(curvature), gradient)
            w -= step / max(1, np.abs(rows @ step).max())
            if np.abs(step).max() < 0.01:
                break
        mean = w
        precision = curvature if setting.full_covariance else np.diag(curvature.diagonal())
    return np.transpose(hourly)


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print each policy's CTR regret, and its paired difference from greedy play's."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    options = parser.parse_args(arguments)
    seeds, tables = range(2 if options.quick else options.runs), {}
    for name in options.only:
        setting = SETTINGS[name]._replace(hours=4) if options.quick else SETTINGS[name]
        env = pb.envs.Advertising(base_logit=WORLDS[setting.world], num_weights=WEIGHTS)
        played = xr.DataArray(
            [[play(env, setting, scale, seed) for seed in seeds] for scale in SCALES.values()],
            {"policy": list(SCALES)},
            ("policy", "run", "kind", "hour"),
        )
        columns = {}
        for label, hours in {"whole run": slice(None), "last day": slice(-24, None)}.items():
            total = played.isel(hour=hours).sum("hour")
            columns[label] = lost = 100 * total.isel(kind=0) / total.isel(kind=1)
            columns[f"{label}, minus greedy"] = lost - lost.sel(policy="greedy")
        tables[name] = running.intervals(columns)
        print(f"{name}: CTR regret, %", tables[name].round(1).to_string(), sep="\n", flush=True)
    return pd.concat(tables)


if __name__ == "__main__":
    main()
