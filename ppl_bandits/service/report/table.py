"""Lays out each arm's value and lift as the rows of a table."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ppl_bandits.service.report.findings import Findings
from ppl_bandits.service.report.units import Unit, counted, percent
from ppl_bandits.service.report.verdict import ranked

_MOST_ROWS = 12
_MARGIN = 3  # percent of a bar's width, so that its ends are not cut off


class Estimate(NamedTuple):
    """A figure and its 95% interval, as text."""

    middle: str
    low: str
    high: str


class Bar(NamedTuple):
    """A lift's interval, in percent of the plot's width."""

    middle: float
    low: float
    high: float
    side: str
    """"above" or "below" if the whole interval lies on that side of 0, and else "across"."""


class Row(NamedTuple):
    """What is known of one arm."""

    arm: Hashable
    decisions: str
    value: Estimate | None = None
    chance: str = ""
    lift: Estimate | None = None
    bar: Bar | None = None


class Table(NamedTuple):
    """The best arms and the baseline, and then any others."""

    rows: list[Row]
    others: list[Row]
    unit: Unit
    zero: float
    """Where a lift of 0 lies in the bars."""
    has_values: bool
    has_lifts: bool


def table_of(found: Findings) -> Table:
    """Return a row for each arm that can still be chosen."""
    # An arm without rewards has only its prior, which would pass for a result and set the scale.
    valued = {arm: row for arm, row in found.summary.items() if row["count"] and found.has_model}
    compared = {}
    if found.baseline in valued and not found.whole_slates:
        compared = {arm: row for arm, row in valued.items() if arm != found.baseline}
    # A lift is known better than either value where the arms share their uncertainty.
    margins = [(row["high"] - row["low"]) / 2 for row in valued.values()]
    margins += [(row["lift_high"] - row["lift_low"]) / 2 for row in compared.values()]
    unit = Unit.of(values=[row["mean"] for row in valued.values()], margins=margins)

    order = sorted(ranked(found), key=lambda arm: arm not in valued) or found.arms
    first = [arm for place, arm in enumerate(order) if place < _MOST_ROWS or arm == found.baseline]
    ends = [row[end] for row in compared.values() for end in ("lift_low", "lift_high")]
    ends = [0, *filter(math.isfinite, ends)]
    span = min(ends), max(ends)
    played = _decisions_by_arm(found)

    rows = {}
    for arm in order:
        row = Row(arm, counted(played.get(arm, 0)))
        if arm in valued:
            own = valued[arm]
            value = Estimate(*(unit.text(own[column]) for column in ("mean", "low", "high")))
            row = row._replace(value=value, chance=percent(own["prob_best"]))
        if arm in compared:
            row = _with_lift(row, compared[arm], unit, span)
        rows[arm] = row
    shown = [rows.pop(arm) for arm in first]
    return Table(
        rows=shown,
        others=list(rows.values()),
        unit=unit,
        zero=_place(0, span),
        has_values=bool(valued),
        has_lifts=bool(compared),
    )


def _decisions_by_arm(found: Findings) -> dict[Hashable, float]:
    if found.summary:
        return {arm: row["count"] + row["pending"] for arm, row in found.summary.items()}
    return found.history["decisions"].groupby("arm", sort=False).sum().to_dict()


def _with_lift(
    row: Row, own: Mapping[Hashable, float], unit: Unit, span: tuple[float, float]
) -> Row:
    numbers = own["lift"], own["lift_low"], own["lift_high"]
    row = row._replace(lift=Estimate(*(unit.text(x, signed=True) for x in numbers)))
    if not all(map(math.isfinite, numbers)):
        return row
    side = "across"
    if own["lift_low"] > 0:
        side = "above"
    elif own["lift_high"] < 0:
        side = "below"
    middle, low, high = (_place(x, span) for x in numbers)
    return row._replace(bar=Bar(middle, low, high, side))


def _place(lift: float, span: tuple[float, float]) -> float:
    least, most = span
    if least == most:
        return 50
    return round(_MARGIN + (100 - 2 * _MARGIN) * (lift - least) / (most - least), 2)
