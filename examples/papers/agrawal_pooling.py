"""Why pooling does not win in the contextual hierarchy of `agrawal_priors.py`.

Thompson sampling is written again in NumPy, with a Laplace posterior, so a result that both
scripts show does not come from the library. The priors range from no pooling to the very
distribution that the arms' weights are drawn from.
"""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import expit

from examples import running

ARMS, DIM, SPREAD, EARLY = 30, 3, 0.3, 1000
PRIORS = ["no pooling", "known spread", "known mean and spread"]


def play(prior: str, scale: float, horizon: int, seed: int) -> NDArray[np.float64]:
    """Return the early regret, the final regret and the five favourite arms' early share, in %."""
    rng, arms, size = np.random.default_rng(seed), np.arange(ARMS), ARMS * DIM
    shared = rng.normal(size=DIM)
    contexts, lots = rng.normal(size=(horizon, DIM)), rng.random(horizon)
    rates = expit(contexts @ rng.normal(shared, SPREAD, (ARMS, DIM)).T)
    centre, of_mean = {
        "no pooling": (np.zeros(size), np.eye(size)),
        "known spread": (np.zeros(size), np.tile(np.eye(DIM), (ARMS, ARMS))),
        "known mean and spread": (np.tile(shared, ARMS), np.zeros((size, size))),
    }[prior]
    prior_precision = np.linalg.inv(of_mean + SPREAD**2 * np.eye(size))
    mode, precision, chosen, done = centre, prior_precision, np.zeros(horizon, int), 0
    squares = contexts[:, :, None] * contexts[:, None]

    def by_arm(terms: NDArray[np.float64]) -> NDArray[np.float64]:
        columns = terms.reshape(done, -1).T
        sums = [np.bincount(chosen[:done], column, ARMS) for column in columns]
        return np.transpose(sums).reshape(ARMS, *terms.shape[1:])

    while done < horizon:
        batch = 50 if done < EARLY else 250
        root = np.linalg.cholesky(np.linalg.inv(precision))
        draws = (mode + scale * rng.normal(size=(batch, size)) @ root.T).reshape(batch, ARMS, DIM)
        now, done = slice(done, done + batch), done + batch
        chosen[now] = np.einsum("tad,td->ta", draws, contexts[now]).argmax(1)
        x, arm = contexts[:done], chosen[:done]
        reward = lots[:done] < rates[np.arange(done), arm]
        for _ in range(20):  # Newton's method, from the last mode
            p = expit((mode.reshape(ARMS, DIM)[arm] * x).sum(1))
            gradient = by_arm((p - reward)[:, None] * x).ravel() + prior_precision @ (mode - centre)
            precision = prior_precision.copy()
            blocks = by_arm((p * (1 - p))[:, None, None] * squares[:done])
            precision.reshape(ARMS, DIM, ARMS, DIM)[arms, :, arms, :] += blocks
            step = np.linalg.solve(precision, gradient)
            mode = mode - step / max(1, np.abs(step).max())
            if np.abs(step).max() < 0.03:
                break
    regret = rates.max(1) - rates[np.arange(horizon), chosen]
    favourites = np.sort(np.bincount(chosen[:EARLY]))[-5:].sum()
    return np.array([regret[:EARLY].sum(), regret.sum(), 100 * favourites / EARLY])


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print each prior's regret and its paired gain over no pooling, at two scales."""
    parser = running.parser(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args(arguments)
    horizon, runs = (EARLY, 2) if options.quick else (10_000, options.runs)
    tables = {}
    for scale in (1, 0.5):
        played = [[play(prior, scale, horizon, seed) for seed in range(runs)] for prior in PRIORS]
        early, final, share = (
            xr.DataArray(values, {"policy": PRIORS}, ("policy", "run"))
            for values in np.moveaxis(played, -1, 0)
        )
        columns = {"top five arms, %": share}
        for steps, regret in ((EARLY, early), (horizon, final)):
            columns[f"regret at {steps:,}"] = regret
            columns[f"gain at {steps:,}"] = -(regret - regret.sel(policy="no pooling", drop=True))
        tables[f"scale {scale}"] = running.intervals(columns)
    table = pd.concat(tables)
    print(table.round(1).to_string())
    return table


if __name__ == "__main__":
    main()
