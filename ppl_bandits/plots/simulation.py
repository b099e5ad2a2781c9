"""Plots of a simulation's result."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits.plots.canvas import banded_line, canvas, check_type, legend, panels, style
from ppl_bandits.policies.theory import lai_robbins as lower_bound
from ppl_bandits.simulation.result import Result, mean_interval
from ppl_bandits.system.lazy import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def regret(
    result: Result,
    *,
    log_x: bool = False,
    lai_robbins: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Plot each policy's mean cumulative regret, with a 95% interval for that mean.

    Parameters
    ----------
    result
        The result of `pb.simulate`.
    log_x
        Whether the decisions are on a logarithmic axis, where logarithmic regret shows as a
        straight line.
    lai_robbins
        The rates of a Bernoulli bandit. The asymptotic lower bound for them is then drawn too.
    ax
        Axes to draw on. By default the plot makes new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli)}
    >>> result = pb.simulate(env, policies, horizon=500, runs=10)
    >>> figure = pb.plots.regret(result, log_x=True)
    """
    check_type(result, Result, "pb.simulate")
    figure, ax = canvas(ax)
    steps = result.regret["step"].values
    lines = {}
    for number, name in enumerate(result.regret["policy"].values.tolist()):
        mean, low, high = mean_interval(result.regret.values[number])
        lines[name] = banded_line(ax, steps, mean, low, high, label=name, **style(number))
    if lai_robbins is not None:
        (lines["Lai-Robbins bound"],) = ax.plot(steps, lower_bound(lai_robbins, steps), "k--")
    runs = result.regret.sizes["run"]
    ax.set(
        xscale="log" if log_x else "linear",
        xlabel="Decisions",
        ylabel="Cumulative expected regret",
        title=f"Mean of {runs:,} runs, with 95% intervals" if runs > 1 else "A single run",
    )
    ax.margins(x=0)
    ax.set_ylim(bottom=0)
    legend(ax, lines)
    return figure


def final_regret(result: Result, *, ax: "Axes | None" = None) -> "Figure":
    """Plot the share of runs whose final regret reached each level, on a scale that shows tails.

    Parameters
    ----------
    result
        The result of `pb.simulate`.
    ax
        Axes to draw on. By default the plot makes new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli)}
    >>> result = pb.simulate(env, policies, horizon=500, runs=10)
    >>> figure = pb.plots.final_regret(result)
    """
    check_type(result, Result, "pb.simulate")
    figure, ax = canvas(ax)
    lines = {}
    runs = result.regret.sizes["run"]
    for number, name in enumerate(result.regret["policy"].values.tolist()):
        regrets = np.sort(result.regret.values[number, :, -1])
        (lines[name],) = ax.step(regrets, np.arange(runs, 0, -1) / runs, **style(number))
        ax.plot(regrets[-1], 1 / runs, "o", color=style(number)["color"])
    ax.set(yscale="log", xlabel="Final regret", ylabel="Share of runs with at least this regret")
    ax.set_title(f"{runs:,} runs; a dot marks each policy's worst")
    legend(ax, lines)
    return figure


def regret_against_compute(result: Result, *, ax: "Axes | None" = None) -> "Figure":
    """Plot mean final regret, with its 95% interval, against the time that a decision took.

    Parameters
    ----------
    result
        The result of `pb.simulate`.
    ax
        Axes to draw on. By default the plot makes new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli)}
    >>> result = pb.simulate(env, policies, horizon=500, runs=10)
    >>> figure = pb.plots.regret_against_compute(result)
    """
    check_type(result, Result, "pb.simulate")
    figure, ax = canvas(ax)
    decisions = result.regret.sizes["run"] * int(result.regret["step"][-1])
    table = result.summary()
    marks = {}
    for number, (name, row) in enumerate(table.iterrows()):
        marks[str(name)] = ax.errorbar(
            1e6 * row["seconds"] / decisions,
            row["mean"],
            np.nan_to_num(row["high"] - row["mean"]),
            fmt="o",
            capsize=3,
            color=style(number)["color"],
        )
    ax.set(xscale="log", xlabel="Microseconds a decision, without compilation")
    ax.set_ylabel("Mean final regret, with 95% interval")
    ax.set_ylim(bottom=0)
    legend(ax, marks)
    return figure


def fidelity(result: Result) -> "Figure":
    """Plot each policy's distance from the reference posterior against time.

    Lines are medians over runs, and bands span the middle half of them. Dotted lines are the
    noise floors. Checkpoints whose reference was not healthy are left out.

    Parameters
    ----------
    result
        The result of `pb.simulate` with `checkpoints`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli)}
    >>> result = pb.simulate(env, policies, 500, runs=10, checkpoints=[500], checkpoint_runs=1)
    >>> figure = pb.plots.fidelity(result)
    """
    check_type(result, Result, "pb.simulate")
    data = result.fidelity.where(result.fidelity["reference_healthy"])
    policies = result.regret["policy"].values.tolist()
    titles = {
        "mean_error": "Largest error of a mean, in sd",
        "choice_tv": "Total variation of the choice",
        "sd_ratio_min": "Smallest ratio of sd",
        "sd_ratio_max": "Largest ratio of sd",
    }
    figure, axes = panels(len(titles), columns=2)
    lines = {}
    for ax, (measure, title) in zip(axes, titles.items(), strict=True):
        ax.axhline(float("ratio" in measure), color="0.6", linewidth=0.8)
        floor = data.get(f"floor_{measure}")  # older files have none
        for number, name in enumerate(data["policy"].values.tolist()):
            look = style(policies.index(name))
            runs = pd.DataFrame(data[measure].values[number])
            low, median, high = runs.quantile([0.25, 0.5, 0.75]).to_numpy()
            lines[name] = banded_line(ax, data["step"], median, low, high, marker=".", **look)
            if floor is not None:
                noise = pd.DataFrame(floor.values[number]).median()
                ax.plot(data["step"], noise, ":", color=look["color"], linewidth=1)
        ax.set(xscale="log", xlabel="Decisions", title=title)
    if "floor_mean_error" in data:
        lines.setdefault("noise floor", axes[0].plot([], [], ":", color="0.3", linewidth=1)[0])
    legend(figure, lines, loc="outside lower center", ncols=min(len(lines), 5))
    return figure
