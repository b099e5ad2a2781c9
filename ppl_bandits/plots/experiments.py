"""Plots of lifts, live or from a log, of what budgets earn, and of a replay's progress."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits.agent.agent import Agent
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.offline.replay import Replay
from ppl_bandits.plots.canvas import (
    AS_TYPED,
    MAX_ARMS,
    arm_intervals,
    banded_line,
    canvas,
    check_type,
    legend,
    panels,
    style,
)
from ppl_bandits.system.lazy import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEWEST_EVENTS = 20


def lift(agent: Agent, baseline: NameLike, **inputs: Any) -> "Figure":
    """Plot each arm's lift over a baseline with its 95% interval, and its chance of beating it.

    Parameters
    ----------
    agent
        An agent whose policy has a model. At most its 25 arms of the highest lift are shown.
    baseline, **inputs
        As for `Agent.summary`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ["control", "new"])
    >>> figure = pb.plots.lift(agent, "control")
    """
    check_type(agent, Agent, "pb.Agent")
    if baseline is None:
        raise ValueError("baseline must name the arm to compare the others with.")
    table = agent.summary(baseline=baseline, **inputs)
    table = table[table.index != baseline].nlargest(MAX_ARMS, "lift")
    figure, lifts, chances = arm_intervals(
        table, middle="lift", low="lift_low", high="lift_high", chance="prob_beats", mark_zero=True
    )
    lifts.set_xlabel(f"Lift in {inputs.get('metric') or 'value'}, with 95% interval", **AS_TYPED)
    lifts.locator_params("x", nbins=5)
    chances.set_xlabel("Chance that the lift is above 0")
    figure.suptitle(f"Compared with {baseline}", **AS_TYPED)
    return figure


def policies(table: pd.DataFrame) -> "Figure":
    """Plot each target's estimated value, and its lift over any baseline, with 95% intervals.

    An estimate that has no interval is a hollow dot.

    Parameters
    ----------
    table
        The result of `compare_policies`.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> rows = pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0, 1, 1] * 100})
    >>> log = pb.read_log(rows, propensity=0.5)
    >>> figure = pb.plots.policies(pb.compare_policies({"new": "a", "old": "b"}, log, "old"))
    """
    check_type(table, pd.DataFrame, "pb.compare_policies")
    if table.index.names != ["target", "estimator"] or "lift" not in table:
        raise ValueError("Pass the result of pb.compare_policies, with its index and its columns.")
    targets = table.index.unique("target")
    estimators = table.index.unique("estimator")
    figure, axes = panels(2, height=1 + 0.16 * len(table) + 0.15 * len(targets))
    columns = (("value", "low", "high"), ("lift", "lift_low", "lift_high"))
    marks: dict[str, Any] = {}
    for ax, (middle, low, high) in zip(axes, columns, strict=True):
        for number, estimator in enumerate(estimators):
            own = table.xs(estimator, level="estimator")
            color = style(number)["color"]
            shift = 0.7 * (number - (len(estimators) - 1) / 2) / len(estimators)
            places = -targets.get_indexer(own.index) - shift
            ax.hlines(places, own[low], own[high], color=color)
            dot = {"color": color, "markersize": 4}
            # A full dot with no line would look like a certain value.
            bare = own[low].isna().to_numpy()
            (full,) = ax.plot(own[middle][~bare], places[~bare], "o", **dot)
            (hollow,) = ax.plot(own[middle][bare], places[bare], "o", fillstyle="none", **dot)
            marks.setdefault(estimator, hollow if bare.all() else full)
        ax.set(ylim=(0.5 - len(targets), 0.5), yticks=[])
        ax.locator_params("x", nbins=5)
    axes[0].set_yticks(-np.arange(len(targets)), list(map(str, targets)), **AS_TYPED)
    note = "\n(a hollow dot has none)" if table[["low", "lift_low"]].isna().any(axis=None) else ""
    axes[0].set_xlabel(f"Mean reward, with 95% interval{note}")
    axes[1].axvline(0, color="0.6", linewidth=0.8)
    axes[1].set_xlabel("Lift over the baseline, paired")
    legend(figure, marks, loc="outside lower center", ncols=len(marks))
    return figure


def gain(table: pd.DataFrame, *, ax: "Axes | None" = None) -> "Figure":
    """Plot how much more each budget would have earned than the cheapest arms, with 95% intervals.

    An estimate that has no interval is a hollow dot.

    Parameters
    ----------
    table
        The result of `gain_curve`.
    ax
        Axes to draw on; by default new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro, numpyro.distributions as dist, ppl_bandits as pb
    >>> def model(arm, reward=None):
    ...     rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    ...     numpyro.deterministic("cost", jnp.array([0.0, 1.0])[arm])
    ...     numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
    >>> agent = pb.Agent(pb.Budgeted(model, per_decision=0.2), ["nothing", "gift"])
    >>> rows = {"arm": ["nothing", "gift"] * 200, "reward": [1, 1, 0, 1] * 100}
    >>> figure = pb.plots.gain(pb.gain_curve(agent, pb.read_log(rows, propensity=0.5)))
    """
    check_type(table, pd.DataFrame, "pb.gain_curve")
    if table.index.name != "budget" or not {"lift", "lift_low", "lift_high"} <= set(table):
        raise ValueError("Pass the result of pb.gain_curve, with its index and its columns.")
    figure, ax = canvas(ax)
    table = table.sort_index()
    look = style(0)
    ax.axhline(0, color="0.6", linewidth=0.8)
    banded_line(ax, table.index, table["lift"], table["lift_low"], table["lift_high"], **look)
    bare = table["lift_low"].isna()
    for own, fill in ((table[~bare], "full"), (table[bare], "none")):
        ax.plot(own.index, own["lift"], "o", color=look["color"], fillstyle=fill, markersize=4)
    note = " (a hollow dot has none)" if bare.any() else ""
    ax.set_xlabel("Budget for each decision")
    ax.set_ylabel(f"Gain over the cheapest arms,\nwith 95% interval{note}")
    return figure


def learning_curve(replay: Replay, *, ax: "Axes | None" = None) -> "Figure":
    """Plot each policy's mean reward so far against the events that it has matched.

    Parameters
    ----------
    replay
        The result of `pb.replay`.
    ax
        Axes to draw on; by default new ones.

    Returns
    -------
    Figure
        The matplotlib figure that holds the plot.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> log = pb.read_log(pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0] * 200}))
    >>> figure = pb.plots.learning_curve(pb.replay(pb.UCB(), log))
    """
    check_type(replay, Replay, "pb.replay")
    figure, ax = canvas(ax)
    lines = {}
    for number, name in enumerate(replay.curve.index.unique("policy")):
        own = replay.curve.loc[name]
        own = own[own["events"] >= min(_FEWEST_EVENTS, own["events"].max())]
        lines[name] = banded_line(
            ax, own["events"], own["reward"], own["low"], own["high"], **style(number)
        )
    random = ax.axhline(replay._random_reward, color="0.4", linestyle="--", linewidth=1)
    ax.set(xlabel="Matched events", ylabel="Mean reward so far, with 95% interval")
    ax.margins(x=0)
    legend(ax, {"a random arm": random} | lines)
    return figure
