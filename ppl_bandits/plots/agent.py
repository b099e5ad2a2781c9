"""The plot of a live agent."""

from typing import TYPE_CHECKING, Any

from ppl_bandits.agent.agent import Agent
from ppl_bandits.plots.canvas import MAX_ARMS, arm_intervals, check_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
