"""Places the marks of the charts over time.

Every place is a percentage of the plot, so the page can stretch a chart to any width while its
text keeps its size.
"""

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from ppl_bandits.service.report.findings import Findings
from ppl_bandits.service.report.periods import periods_of
from ppl_bandits.service.report.units import Unit
from ppl_bandits.service.report.verdict import ranked

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_GREY = "#c5cad1"


class Point(NamedTuple):
    """A place, from the top left."""

    x: float
    y: float


class Tick(NamedTuple):
    """A label at a place on an axis."""

    place: float
    label: str


class Block(NamedTuple):
    """One arm's share of one period."""

    x: float
    y: float
    width: float
    height: float
    color: str


class Line(NamedTuple):
    """One arm's mean rewards. No segment crosses a period that lacks one."""

    color: str
    points: list[Point]
    segments: list[tuple[Point, Point]]


class RewardChart(NamedTuple):
    """The chart of one reward."""

    name: str
    unit: Unit
    ticks: list[Tick]
    lines: list[Line]


class Charts(NamedTuple):
    """The split and the rewards, which share their colours and their periods."""

    colors: dict[Hashable, str]
    others: int
    """How many arms have no colour of their own."""
    other_color: str
    blocks: list[Block]
    rewards: list[RewardChart]
    more_rewards: int
    ticks: list[Tick]
    caption: str
    undated: float
    """The decisions that are left out for want of a time."""


def charts_of(found: Findings, named: Hashable) -> Charts | None:
    """Return the charts of the baseline, any arm that the verdict names, and the most played."""
    periods = periods_of(found.history) if found.decisions else None
    if periods is None:
        return None
    totals = periods.decisions.sum().to_dict()
    # Of arms that were played equally often, the better come first.
    wanted = [arm for arm in dict.fromkeys([*ranked(found), *totals]) if arm in totals]
    wanted.sort(key=lambda arm: (arm not in (named, found.baseline), -totals[arm]))
    colors = dict(zip(wanted, _COLORS, strict=False))
    count = len(periods.labels)
    rewards = [_reward_chart(name, means, colors) for name, means in periods.rewards.items()]
    # Three labels are as many as a phone has room for.
    labelled = sorted({0, (count - 1) // 2, count - 1} if count > 4 else {0, count - 1})
    return Charts(
        colors=colors,
        others=len(totals) - len(colors),
        other_color=_GREY,
        blocks=_blocks(periods.decisions, colors),
        rewards=[chart for chart in rewards if chart is not None],
        more_rewards=periods.more_rewards,
        ticks=[Tick(_centre(period, count), periods.labels[period]) for period in labelled],
        caption=periods.caption,
        undated=round(found.decisions - sum(totals.values())),
    )


def _centre(period: int, count: int) -> float:
    return 100 * (period + 0.5) / count


def _blocks(decisions: pd.DataFrame, colors: dict[Hashable, str]) -> list[Block]:
    """Stack each period's shares from the bottom, with the arms that have no colour on top."""
    count = len(decisions)
    width = min(88 / count, 30)
    blocks = []
    for period, row in enumerate(decisions.to_dict("records")):
        total = sum(row.values())
        parts = {color: row.pop(arm) for arm, color in colors.items()}
        parts[_GREY] = sum(row.values())
        left = _centre(period, count) - width / 2
        top = 100.0
        for color, part in parts.items():
            height = 100 * part / total
            top -= height
            if height:
                blocks.append(Block(x=left, y=top, width=width, height=height, color=color))
    return blocks


def _reward_chart(
    name: str, means: pd.DataFrame, colors: dict[Hashable, str]
) -> RewardChart | None:
    columns = means.to_dict("list")
    shown = np.array([columns[arm] for arm in colors], float)
    known = shown[~np.isnan(shown)]
    if not known.size:
        return None
    # An axis that left out 0 would make noise look like a trend.
    least = min(known.min(), 0)
    most = max(known.max(), 0)
    if least == most:
        most = 1
    levels = list(MaxNLocator(nbins=4, steps=[1, 2, 5, 10]).tick_values(least, most))
    # A step has one digit, where a margin gets two.
    unit = Unit.of(values=known, margins=[10.1 * (levels[1] - levels[0])])

    def height_of(value: float) -> float:
        return float(100 * (levels[-1] - value) / (levels[-1] - levels[0]))

    lines = []
    for color, own in zip(colors.values(), shown, strict=True):
        points = [Point(_centre(period, len(own)), height_of(x)) for period, x in enumerate(own)]
        segments = [(a, b) for a, b in itertools.pairwise(points) if not math.isnan(a.y + b.y)]
        lines.append(Line(color, [point for point in points if not math.isnan(point.y)], segments))
    ticks = [Tick(height_of(level), unit.text(level)) for level in levels]
    return RewardChart(name, unit, ticks, lines)
