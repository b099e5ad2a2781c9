"""Joins an agent's history into few enough periods to draw, and names them."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

_MOST_PERIODS = 30
_FEWEST_PERIODS = 8
_ENOUGH_DECISIONS = 300  # in a period, on average
_FEWEST_REWARDS = 30
_MOST_REWARDS = 3


class Periods(NamedTuple):
    """Tables of periods by arms, and the words for the periods."""

    decisions: pd.DataFrame
    rewards: dict[str, pd.DataFrame]
    """The means of each reward, by its name."""
    more_rewards: int
    labels: list[str]
    caption: str


def periods_of(history: pd.DataFrame) -> Periods | None:
    """Return the history by period, without the rows that lack a time where others have one."""
    table = history.reset_index().dropna(subset="period")
    table = table[table["decisions"] > 0]
    if table.empty:
        return None
    starts = pd.Index(table["period"].unique())
    wanted = np.clip(table["decisions"].sum() // _ENOUGH_DECISIONS, _FEWEST_PERIODS, _MOST_PERIODS)
    joined = math.ceil(len(starts) / wanted)
    place = starts.get_indexer(table["period"]) // joined

    def by_arm(column: pd.Series) -> pd.DataFrame:
        return column.groupby([place, table["arm"]], sort=False).sum().unstack(fill_value=0)

    names = [name for name in history.columns if name.startswith("mean_")]
    rewards = {}
    for name in names[:_MOST_REWARDS]:
        counts = by_arm(table["decisions"] * table[name].notna())
        means = by_arm(table["decisions"] * table[name]) / counts
        # The mean of a few rewards would set the scale for all.
        enough = min(_FEWEST_REWARDS, counts.to_numpy().max() / 2)
        rewards[name.removeprefix("mean_")] = means.where((counts >= enough) & np.isfinite(means))
    return Periods(
        decisions=by_arm(table["decisions"]),
        rewards=rewards,
        more_rewards=len(names) - len(rewards),
        labels=_labels(starts[::joined]) if len(starts) > 1 else ["All so far"],
        caption=_caption(table, starts),
    )


def _labels(starts: pd.Index) -> list[str]:
    """Write each start as briefly as tells it from the others."""
    if not isinstance(starts, pd.DatetimeIndex):
        return [f"{start:,.12g}" for start in starts]
    for clock in ("", " %H:%M", " %H:%M:%S"):
        # A year beside the time of day would not fit a phone.
        labels = [f"{start.day} {start:%b{clock or ' %Y'}}" for start in starts]
        if len(set(labels)) == len(labels):
            break
    return labels


def _caption(table: pd.DataFrame, starts: pd.Index) -> str:
    if len(starts) == 1:
        return "There is only one period"
    if isinstance(starts, pd.DatetimeIndex):
        return "Start of each period (UTC)"
    # An agent without times names a period by the number of decisions before it.
    sizes = table.groupby("period")["decisions"].sum()
    if np.allclose(sizes.cumsum() - sizes, starts):
        return "Decisions made before each period"
    return "Start of each period"
