"""The plots of a live agent."""

import math
from typing import TYPE_CHECKING, Any

from ppl_bandits.agent.agent import Agent
from ppl_bandits.plots.canvas import (
    AS_TYPED,
    MAX_ARMS,
    arm_intervals,
    check_type,
    legend,
    panels,
    style,
)
from ppl_bandits.system.lazy import pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 10
_ENOUGH_DECISIONS = 200  # for each arm in a period, on average
_FEWEST_PERIODS = 14
_FEWEST_REWARDS = 30


def arms(agent: Agent, **inputs: Any) -> "Figure":
    """Plot each arm's value with its 95% interval, and its chance of being the best.

    Parameters
    ----------
    agent
        An agent whose policy has a model. At most its 25 arms of least expected loss are shown.
    **inputs
        As for `Agent.summary`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
    >>> figure = pb.plots.arms(agent)
    """
    check_type(agent, Agent, "pb.Agent")
    table = agent.summary(**inputs).dropna().nsmallest(MAX_ARMS, "expected_loss")
    if table.empty:
        raise ValueError("The plot needs a policy with a model, such as pb.Thompson(model).")
    figure, values, chances = arm_intervals(
        table, middle="mean", low="low", high="high", chance="prob_best"
    )
    values.set_xlabel("Value, with 95% interval")
    chances.set_xlabel("Chance of being the best")
    return figure


def history(agent: Agent) -> "Figure":
    """Plot each arm's share of the decisions over time, and its mean reward.

    Rewards that rise and fall together show a season, which the totals of the arms hide.

    Parameters
    ----------
    agent
        An agent that has decided or learnt. At most its 10 most played arms are shown, and of
        several rewards the first three. Periods with few decisions are joined.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
    >>> agent.learn(["red", "green"] * 2, [3, 5, 6, 9], trials=100, time=[1, 1, 2, 2])
    >>> figure = pb.plots.history(agent)
    """
    check_type(agent, Agent, "pb.Agent")
    table = agent.history().reset_index().dropna(subset="period")
    if table.empty:
        raise ValueError("The agent has no history yet. Choose or learn first.")
    rewards = list(table.columns[4:7])
    starts = pd.Index(table["period"].unique())
    enough = _ENOUGH_DECISIONS * min(table["arm"].nunique(), _MOST_LINES)
    wanted = max(table["decisions"].sum() // enough, _FEWEST_PERIODS)
    joined = math.ceil(len(starts) / wanted)
    table["period"] = starts[starts.get_indexer(table["period"]) // joined * joined]

    def by_arm(column: pd.Series) -> pd.DataFrame:
        return (
            column.groupby([table["period"], table["arm"]], sort=False).sum().unstack(fill_value=0)
        )

    decisions = by_arm(table["decisions"])
    shown = decisions.columns[decisions.columns.isin(decisions.sum().nlargest(_MOST_LINES).index)]
    figure, (split, *others) = panels(1 + len(rewards), columns=1, height=2.2)
    figure.set_figwidth(8)
    lines = {}
    for number, arm in enumerate(shown):
        (lines[arm],) = split.plot(
            decisions[arm] / decisions.sum(axis=1), marker=".", **style(number)
        )
    split.set(ylabel="Share of decisions", ylim=(-0.02, 1.02))
    split.tick_params(labelbottom=False)
    for ax, name in zip(others, rewards, strict=True):
        counts = by_arm(table["decisions"] * table[name].notna())
        means = by_arm(table["decisions"] * table[name]) / counts
        # The mean of a few rewards would set the scale for all.
        means = means.where(counts >= min(_FEWEST_REWARDS, counts.to_numpy().max() / 2))
        for number, arm in enumerate(shown):
            ax.plot(means[arm], marker=".", **style(number))
        ax.sharex(split)
        ax.set_ylabel(name.replace("mean_", "Mean ", 1), **AS_TYPED)
    if isinstance(starts, pd.DatetimeIndex):
        others[-1].tick_params("x", labelrotation=30)
    others[-1].set_xlabel("Start of the period")
    legend(figure, lines, loc="outside right upper")
    return figure
