"""Plots of a simulation's result."""

from typing import TYPE_CHECKING

from ppl_bandits.plots.canvas import canvas, legend, style
from ppl_bandits.simulation.result import Result, mean_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def regret(result: Result, *, log_x: bool = False, ax: "Axes | None" = None) -> "Figure":
    """Plot each policy's mean cumulative regret, with a 95% interval for that mean.

    With `log_x`, logarithmic regret shows as a straight line.
    """
    _check(result)
    figure, ax = canvas(ax)
    steps, lines = result.regret["step"].values, {}
    for number, name in enumerate(result.regret["policy"].values.tolist()):
        mean, low, high = mean_interval(result.regret.values[number])
        (lines[name],) = ax.plot(steps, mean, label=name, **style(number))
        ax.fill_between(steps, low, high, color=style(number)["color"], alpha=0.2, linewidth=0)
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


def _check(result: object) -> None:
    if not isinstance(result, Result):
        raise ValueError(f"Pass the result of pb.simulate, not a {type(result).__name__}.")
