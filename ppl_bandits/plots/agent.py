"""The plot of a live agent."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits.agent.agent import Agent
from ppl_bandits.plots.canvas import AS_TYPED, check_type, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ARMS = 25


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
    table = agent.summary(**inputs).dropna().nsmallest(_MAX_ARMS, "expected_loss")
    if table.empty:
        raise ValueError("The plot needs a policy with a model, such as pb.Thompson(model).")
    figure, (values, chances) = panels(2, height=1 + 0.28 * len(table))
    places = -np.arange(len(table))
    values.hlines(places, table["low"], table["high"])
    values.plot(table["mean"], places, "o")
    values.set_yticks(
        places, [f"{arm} (n = {n:,})" for arm, n in table["count"].items()], **AS_TYPED
    )
    values.set_xlabel("Value, with 95% interval")
    chances.barh(places, table["prob_best"], 0.6)
    chances.set(xlabel="Chance of being the best", xlim=(0, 1), yticks=[])
    for ax in (values, chances):
        ax.set_ylim(0.4 - len(table), 0.6)
    return figure
