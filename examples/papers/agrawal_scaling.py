"""How regret on the unit ball grows with the horizon T and the dimension d."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from scipy.stats import bootstrap

import ppl_bandits as pb
from examples import running

MODEL = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)


def fit_exponent(ax: Axes, regret: xr.DataArray, along: str, bound: float) -> dict[str, float]:
    """Plot regret on log axes beside the bound's slope; return its own slope over the points."""
    x, runs = regret[along].values, regret.transpose("run", along).values

    def slope(chosen: np.ndarray) -> float:
        return np.polyfit(np.log(x), np.log(runs[chosen].mean(0)), 1)[0]

    every = np.arange(len(runs))
    fitted, (low, high) = slope(every), bootstrap([every], slope, rng=0).confidence_interval
    error = 1.96 * runs.std(0, ddof=1) / len(runs) ** 0.5
    ax.errorbar(x, runs.mean(0), error, marker="o", label=f"Thompson: exponent {fitted:.2f}")
    line = runs.mean(0)[0] * (x / x[0]) ** bound
    ax.plot(x, line, "k--", label=f"d √T, matched at the first point: {bound:g}")
    ax.set(xscale="log", yscale="log", ylabel="Regret")
    ax.legend(frameon=False)
    return {"exponent": fitted, "low": low, "high": high, "bound": bound}


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print and plot the fitted exponents."""
    options = running.parser(__doc__).parse_args(arguments)
    horizon, dims = (10_000, [4, 8]) if options.quick else (100_000, [4, 8, 16, 32])
    regrets = []
    for dim in dims:
        env = pb.envs.LinearGaussian(dim=dim, noise=0.5, shared=True, features=pb.sets.Ball(dim))
        regrets.append(pb.simulate(env, pb.Thompson(MODEL), horizon, 40).regret[0])
    regret = xr.concat(regrets, pd.Index(dims, name="d"))
    steps = [horizon // part for part in (100, 50, 20, 10, 5, 2, 1)]
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    table = pd.DataFrame(
        {
            "T": fit_exponent(left, regret.sel(d=8, step=steps), "step", 0.5),
            "d": fit_exponent(right, regret.sel(step=horizon), "d", 1),
        }
    ).T
    left.set(xlabel="T, at d = 8")
    right.set(xlabel=f"d, at T = {horizon:,}")
    right.set_xticks(dims, map(str, dims))
    right.set_xticks([], minor=True)
    print(table.round(3).to_string())
    running.save(figure, options, "agrawal_scaling")
    return table


if __name__ == "__main__":
    main()
