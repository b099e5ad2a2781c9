"""The plot of a check of the model."""

from typing import TYPE_CHECKING

import numpy as np

from ppl_bandits.checking import positions
from ppl_bandits.checking.evidence import ARM_FOR_ARM
from ppl_bandits.checking.report import ModelCheck
from ppl_bandits.checking.scores import COUNT, LEVEL, OBSERVED, PREDICTED, SCATTER
from ppl_bandits.checking.tallies import RANKS
from ppl_bandits.plots.canvas import AS_TYPED, check_type, legend, panels
from ppl_bandits.types import HostArray

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_SITES = 4
_MAX_ARMS = 12


def predictive(report: ModelCheck) -> "Figure":
    """Plot rewards against what the model predicts, in a row for each checked site.

    The panels show their distribution, their ranks among replicates, and their mean by arm, by the
    worst input, by position and over time. The outer bars hold all that lies beyond them. A U in
    the ranks means too little noise, a hump too much, and a slope a bias or a skew.

    Parameters
    ----------
    report
        The result of `posterior.check()` or `agent.check()`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> reward = [0, 0, 9, 0, 7, 0] * 20
    >>> posterior = pb.fit(pb.models.poisson, arm=[0] * 120, reward=reward, num_arms=1)
    >>> figure = pb.plots.predictive(posterior.check())
    """
    check_type(report, ModelCheck, "posterior.check() or agent.check()")
    if not report._findings:
        raise ValueError(f"There is nothing to plot. {report!r}")
    monitor = report._monitor
    worst = report.table.groupby("site", sort=False)["p_value"].min().nsmallest(_MAX_SITES)
    sites = [site for site in report._findings if site in worst.index]
    kinds = [
        check
        for check in ("level by arm", "level by input", "level by position", "level over time")
        if any(check in report._findings[site] for site in sites)
    ]
    width = 2 + len(kinds)
    figure, axes = panels(width * len(sites), width)
    for number, site in enumerate(sites):
        tally = monitor.tallies[site]
        first, second, *others = axes[number * width : (number + 1) * width]
        handles = _distribution(first, tally.recent)
        first.set_xlabel(site, **AS_TYPED)
        handles["99% range if the model is right"] = _ranks(second, tally.ranks)
        for ax, check in zip(others, kinds, strict=True):
            if check not in report._findings[site]:
                ax.set_axis_off()
            elif check == "level by arm":
                _means_by_arm(ax, report, site, check)
            elif check == "level by position":
                _means_by_position(ax, report, site, check)
            else:
                _means_by_range(ax, report, site, check)
    legend(figure, handles, loc="outside upper center", ncols=3)
    return figure


def _means_by_arm(ax: "Axes", report: ModelCheck, site: str, check: str) -> None:
    """Draw the most played arms, and the one that the model misses most."""
    cells = report._monitor.tallies[site].by_arm[:, LEVEL]
    most_played = np.argsort(-cells[:, COUNT])[: _MAX_ARMS - 1]
    used = np.union1d(most_played, report._findings[site][check].arm)
    used = used[cells[used, COUNT] > 0]
    _means(ax, np.arange(len(used)), cells[used], joined=False)
    members = map(report._names.member, used.tolist())
    _label_places(ax, [f"{name}" if at is None else f"{name} at {at}" for name, at in members])
    ax.set_xlabel("Arm" if report._names.slate_size is None else "Slates with arm", **AS_TYPED)


def _means_by_position(ax: "Axes", report: ModelCheck, site: str, check: str) -> None:
    """Draw the positions, or the two sides that differ if they do so arm for arm."""
    finding = report._findings[site][check]
    grid = report._monitor.tallies[site].by_position[:, :, LEVEL]
    stands_out = finding.log_p < np.log(0.03)  # as it has wherever this check fails
    if stands_out and finding.arm == ARM_FOR_ARM:
        _means(ax, np.arange(2), np.stack([finding.sums, finding.rest]), joined=False)
        _label_places(ax, [positions.described(finding.first, finding.last), "elsewhere"])
        ax.set_xlabel("Position, arm for arm", **AS_TYPED)
        ax.margins(x=0.5)
        return
    title = "Position"
    cells = grid.sum(1)
    if stands_out and finding.arm >= 0:
        title += f", arm {report._names.arm(finding.arm)}"
        cells = grid[:, finding.arm]
    used = np.flatnonzero(cells[:, COUNT])
    _means(ax, np.arange(len(used)), cells[used], joined=True)
    _label_places(ax, [positions.described(x, x).partition(" ")[2] for x in used.tolist()])
    ax.set_xlabel(title, **AS_TYPED)


def _means_by_range(ax: "Axes", report: ModelCheck, site: str, check: str) -> None:
    """Draw the ranges of the worst input, or of time, for one arm if it stands out."""
    monitor = report._monitor
    tally = monitor.tallies[site]
    finding = report._findings[site][check]
    by_input = check == "level by input"
    grid = tally.by_column[finding.column] if by_input else tally.by_time
    title = monitor.columns[finding.column][0] if by_input else "Occasion"
    if finding.arm >= 0 and finding.log_p < np.log(0.01):
        cells = grid[:, finding.arm, LEVEL]
        title += f", arm {report._names.arm(finding.arm)}"
    else:
        cells = grid[:, :, LEVEL].sum(1)
    used = np.flatnonzero(cells[:, COUNT])
    if by_input:
        _means(ax, np.arange(len(used)), cells[used], joined=True)
        ranges = [report._names.range(monitor, finding.column, b, b) for b in used.tolist()]
        _label_places(ax, [text.split(" and ")[-1] for text in ranges])
    else:
        _means(ax, (used + 0.5) * monitor.period, cells[used], joined=True)
    ax.set_xlabel(title, **AS_TYPED)


def _label_places(ax: "Axes", labels: list[str]) -> None:
    options = dict(AS_TYPED)
    if sum(map(len, labels)) > 28:
        options.update(rotation=35, ha="right")
    ax.set_xticks(np.arange(len(labels)), [label[:20] for label in labels], **options)


def _distribution(ax: "Axes", recent: HostArray) -> "dict[str, Artist]":
    values = recent[:, :2]
    weight = recent[:, 2] / recent[:, 2].sum()
    low, high = np.quantile(values, [0.002, 0.995], method="nearest")
    edges = np.linspace(low, high if high > low else low + 1, 31)
    if low < 0 < high:  # with an edge at 0, amounts that are all positive never look negative
        width = (high - low) / 30
        edges = width * np.arange(np.floor(low / width), np.floor(high / width) + 2)
    if not (values % 1).any() and high - low <= 60:
        edges = np.arange(low - 0.5, high + 1)
        ax.locator_params("x", integer=True)
    seen, drawn = (np.histogram(x.clip(low, high), edges, weights=weight)[0] for x in values.T)
    ax.set_ylabel("Share of recent rewards")
    return {
        "observed": ax.stairs(seen, edges, fill=True, color="C0", alpha=0.6),
        "predicted": ax.stairs(drawn, edges, color="C1", linewidth=1.8),
    }


def _ranks(ax: "Axes", ranks: HostArray) -> "Artist":
    from scipy.stats import binom

    count = max(round(ranks.sum()), 1)
    low, high = binom.interval(0.99, count, 1 / RANKS)
    band = ax.axhspan(float(low) / count, float(high) / count, color="0.85")
    ax.stairs(ranks / ranks.sum(), np.linspace(0, 1, RANKS + 1), baseline=None, linewidth=1.8)
    ax.set(xlabel="Rank among replicates", ylabel="Share", xlim=(0, 1), ylim=(0, None))
    return band


def _means(ax: "Axes", places: HostArray, cells: HostArray, joined: bool) -> None:
    seen = cells[:, OBSERVED] / cells[:, COUNT]
    expected = cells[:, PREDICTED] / cells[:, COUNT]
    half = 2.58 * np.sqrt(cells[:, SCATTER]) / cells[:, COUNT]
    if joined:
        ax.fill_between(places, expected - half, expected + half, color="0.85")
    else:
        ax.vlines(places, expected - half, expected + half, color="0.85", linewidth=18)
    ax.plot(places, expected, "-" if joined else "_", color="C1", markersize=18, markeredgewidth=2)
    ax.plot(places, seen, "o", color="C0")
    ax.set_ylabel("Mean reward")
    ax.margins(x=0.1)
