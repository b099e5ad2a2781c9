"""The command line and the output that the examples share."""

import argparse
import pathlib

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy.special import stdtrit

import ppl_bandits as pb


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options `--quick` and `--output`."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--quick", action="store_true", help="run a much smaller version")
    made.add_argument("--output", type=pathlib.Path, default="output", help="folder for plots")
    return made


def save(figure: Figure, options: argparse.Namespace, name: str) -> None:
    """Save a figure in the output folder, and say where."""
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / f"{name}.png"
    figure.savefig(path, dpi=110)
    plt.close(figure)
    print(f"Saved {path}")


def last_tenth(result: pb.Result) -> pd.Series:
    """Return each policy's mean regret over the last tenth of the run."""
    regret = result.regret.mean("run")
    horizon = int(regret["step"][-1])
    late = regret.sel(step=horizon) - regret.sel(step=0.9 * horizon, method="nearest")
    return late.to_series()


def report_learning(result: pb.Result) -> None:
    """Print total regret, regret in the last tenth, and health."""
    table = result.summary()[["mean", "low", "high", "unhealthy", "seconds"]]
    print(table.assign(last_tenth=last_tenth(result)).round(3).to_string())


def intervals(columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    """Return each policy's mean over runs of some quantities, with half its 95% interval."""
    table = {}
    for name, values in columns.items():
        by_run = values.to_pandas().T
        table[name, "mean"], table[name, "±"] = (
            by_run.mean(),
            by_run.sem() * stdtrit(len(by_run) - 1, 0.975),
        )
    return pd.DataFrame(table)
