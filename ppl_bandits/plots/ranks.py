"""The plot of a calibration check."""

from typing import TYPE_CHECKING

import numpy as np

from ppl_bandits.comparison.calibration import DRAWS, Calibration
from ppl_bandits.plots.canvas import AS_TYPED, check_type, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS = 10
_MAX_PANELS = 5


def calibration(check: Calibration) -> "Figure":
    """Plot the ranks of the five least uniform quantities, and the coverage of their intervals.

    Grey shows where 99% of exact results fall. A U means a posterior that is too narrow, a hump
    one that is too wide, and a slope one that is biased.

    Parameters
    ----------
    check
        The result of `pb.calibrate`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> check = pb.calibrate(pb.models.gaussian, arm=[0, 0, 1], num_arms=2)
    >>> figure = pb.plots.calibration(check)
    """
    from scipy.stats import binom

    check_type(check, Calibration, "pb.calibrate")
    names = check.table["p_value"].nsmallest(_MAX_PANELS).index
    count = len(check.ranks)
    figure, (*axes, last) = panels(len(names) + 1)
    levels = np.linspace(0, 1, 21)
    low, high = binom.interval(0.99, count, levels)
    last.fill_between(levels, low / count, high / count, color="0.85")
    for number, (ax, name) in enumerate(zip(axes, names, strict=True)):
        place = (check.ranks[name].to_numpy() + 0.5) / (DRAWS + 1)
        ax.axhspan(*binom.interval(0.99, count, 1 / _BINS), color="0.85")
        ax.hist(place, _BINS, range=(0, 1), histtype="step", linewidth=1.8, color=f"C{number}")
        ax.set(xlabel="Rank of the truth", ylabel="Simulations", xlim=(0, 1))
        ax.set_title(name, **AS_TYPED)
        last.plot(levels, (2 * np.abs(place - 0.5)[:, None] < levels).mean(0), color=f"C{number}")
    last.set(xlabel="Level of the central interval", ylabel="Share that held the truth")
    last.set_title("Coverage")
    return figure
