"""Plots of a comparison of posteriors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ppl_bandits.comparison.distance import Summary, relative_root
from ppl_bandits.comparison.report import REFERENCE, Comparison
from ppl_bandits.health.fitted import constrained
from ppl_bandits.modeling.model import element_names
from ppl_bandits.plots.canvas import AS_TYPED, canvas, check_type, legend, panels, style
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import HostArray

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 9
_MAX_ARMS = 20
_GREY = "0.75"


def _summaries(report: Comparison) -> tuple[Summary, dict[str, Summary]]:
    check_type(report, Comparison, "pb.compare_posteriors")
    methods = dict(report._summaries)
    return methods.pop(REFERENCE), methods


def _density(draws: HostArray) -> tuple[list[HostArray], HostArray]:
    """Smooth a histogram of draws `[count, axes]`; return its grid and density."""
    from scipy.ndimage import gaussian_filter

    low, high = np.quantile(draws, [0.002, 0.998], axis=0)
    margin = np.maximum((high - low) / 8, 1e-9 * (1 + np.abs(low)))
    if draws.shape[1] == 1 and draws.min() < draws.max():  # a marginal may end at a bound
        low = np.maximum(low, draws.min() + margin)
        high = np.minimum(high, draws.max() - margin)
    span = np.column_stack([low - margin, high + margin]).tolist()
    density, edges = np.histogramdd(draws, bins=80, range=span, density=True)
    return [(e[1:] + e[:-1]) / 2 for e in edges], gaussian_filter(density, 1 + draws.shape[1])


def _overlay(ax: "Axes", truth: HostArray, methods: dict[str, HostArray]) -> "dict[str, Artist]":
    (grid,), density = _density(truth[:, None])
    handles: dict[str, Artist] = {REFERENCE: ax.fill_between(grid, density, color=_GREY)}
    for number, (name, draws) in enumerate(methods.items()):
        (grid,), density = _density(draws[:, None])
        (handles[name],) = ax.plot(grid, density, **style(number))
    ax.set(yticks=[], ylim=(0, None))
    return handles


@in_float64
def marginals(report: Comparison, latents: Sequence[str] | None = None) -> "Figure":
    """Overlay the methods' marginal densities on the reference's.

    Parameters
    ----------
    report
        The result of `pb.compare_posteriors`.
    latents
        The names of sites or elements, such as `"weights"` or `"weights[2]"`. Of those, or by
        default of all, the nine that differ most from the reference are shown.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> data = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
    >>> methods = {"laplace": pb.Laplace()}
    >>> report = pb.compare_posteriors(pb.models.gaussian, methods, **data)
    >>> figure = pb.plots.marginals(report)
    """
    _summaries(report)
    model = report._model
    draws = {}
    for name, summary in report._summaries.items():
        sites = constrained(model, summary.params, summary.z)
        draws[name] = np.hstack([np.reshape(sites[n], (len(summary.z), -1)) for n in model.shapes])
    names = element_names(model.shapes)
    truth = draws.pop(REFERENCE)
    asked = {latents} if isinstance(latents, str) else set(latents or model.shapes)
    if unknown := asked - {*names, *model.shapes}:
        raise ValueError(f"There is no latent {min(unknown)!r}. They are {list(model.shapes)}.")
    sites_of = [name for name, shape in model.shapes.items() for _ in np.ndindex(shape)]
    wanted = [i for i, pair in enumerate(zip(names, sites_of, strict=True)) if asked & set(pair)]
    ends = np.quantile(truth, [0.1, 0.9], axis=0)
    gaps = [np.abs(np.quantile(x, [0.1, 0.9], axis=0) - ends).max(0) for x in draws.values()]
    gap = np.max(gaps, axis=0) / np.maximum(ends[1] - ends[0], 1e-300)
    worst_first = sorted(wanted, key=lambda i: -gap[i])
    shown = sorted(worst_first[:_MAX_PANELS])
    figure, axes = panels(len(shown), height=2.2)
    for ax, i in zip(axes, shown, strict=True):
        handles = _overlay(ax, truth[:, i], {name: x[:, i] for name, x in draws.items()})
        ax.set_title(names[i], **AS_TYPED)
    legend(figure, handles, loc="outside lower center", ncols=min(len(handles), 5))
    return figure


def contours(report: Comparison) -> "Figure":
    """Plot each method against the reference, in the plane where it is most wrong.

    The axes are the directions in which the method is narrowest and widest, in reference
    standard deviations. The contours hold 50% and 90% of the mass.

    Parameters
    ----------
    report
        The result of `pb.compare_posteriors`, for a model with two or more latents.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> data = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
    >>> methods = {"laplace": pb.Laplace()}
    >>> report = pb.compare_posteriors(pb.models.gaussian, methods, **data)
    >>> figure = pb.plots.contours(report)
    """
    truth, methods = _summaries(report)
    if len(truth.mean) < 2:
        raise ValueError("Contours need two or more latents. Use pb.plots.marginals.")
    figure, axes = panels(len(methods), height=3.2)
    for number, (ax, (name, summary)) in enumerate(zip(axes, methods.items(), strict=True)):
        directions, ratios, _ = np.linalg.svd(relative_root(summary, truth))
        plane = np.linalg.solve(truth.root.T, directions[:, [-1, 0]])
        for drawn in (truth, summary):
            grid, density = _density((drawn.z - truth.mean) @ plane)
            ordered = np.sort(density, axis=None)
            outside = ordered.sum() * np.array([0.1, 0.5])  # the mass beyond each contour
            levels = ordered[np.searchsorted(ordered.cumsum(), outside)]
            if drawn is truth:
                ax.contourf(*grid, density.T, [*levels, np.inf], colors=["0.88", _GREY])
            else:
                ax.contour(*grid, density.T, np.unique(levels), colors=style(number)["color"])
        ax.set(
            xlabel=f"Narrowest: sd ratio {ratios[-1]:.2f}",
            ylabel=f"Widest: sd ratio {ratios[0]:.2f}",
        )
        ax.set_aspect("equal", adjustable="datalim")
        ax.set_title(str(name), **AS_TYPED)
    figure.suptitle("50% and 90% of the mass; the reference is grey", fontsize="medium")
    return figure


def choices(report: Comparison, *, ax: "Axes | None" = None) -> "Figure":
    """Plot each arm's chance of being chosen, averaged over contexts.

    Parameters
    ----------
    report
        The result of `pb.compare_posteriors`. At most its 20 likeliest arms are shown.
    ax
        Axes to draw on. By default the plot makes new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> data = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
    >>> methods = {"laplace": pb.Laplace()}
    >>> report = pb.compare_posteriors(pb.models.gaussian, methods, **data)
    >>> figure = pb.plots.choices(report)
    """
    truth, methods = _summaries(report)
    if truth.choices is None:
        raise ValueError(
            "No arms were offered. Pass num_arms= or candidates= to compare_posteriors."
        )
    figure, ax = canvas(ax)
    everything = {REFERENCE: truth, **methods}
    chances = np.array([np.mean(np.asarray(s.choices), axis=0) for s in everything.values()])
    arms = np.sort(np.argsort(-chances.max(0))[:_MAX_ARMS])
    width = 0.8 / len(chances)
    bars = {}
    for number, name in enumerate(everything):
        colour = style(number - 1)["color"] if number else _GREY
        places = np.arange(len(arms)) - 0.4 + width * (number + 0.5)
        bars[name] = ax.bar(places, chances[number, arms], width, color=colour)
    ax.set_xticks(range(len(arms)), map(str, arms))
    ax.set(xlabel="Arm", ylabel="Chance of being chosen")
    legend(ax, bars)
    return figure
