"""The result of the route `summary`."""

import contextlib
from typing import Any

import ppl_bandits as pb
from ppl_bandits.service.arms import arm_named


def overview(agent: "pb.Agent", baseline: str | None) -> dict[str, Any]:
    """Return an experiment's summary, health and whether to stop, over its usual contexts."""
    arm = None if baseline is None else arm_named(baseline, agent.arms)
    context = agent.contexts()
    rows = []
    try:
        rows = agent.summary(context, baseline=arm).reset_index().to_dict("records")
    except ValueError:
        if agent.status.decisions:  # or else the model has yet to meet its inputs
            raise
    should_stop = False
    with contextlib.suppress(ValueError):  # no rule applies without a model, or to whole slates
        should_stop = agent.should_stop(context=context)
    # Reading the health notes it in the status, which adds other workers' and names no store.
    is_healthy = agent.health.ok
    status = agent.status
    is_healthy &= status.ok
    return {
        "summary": rows,
        "health": {"ok": is_healthy, "problems": status.problems},
        "should_stop": should_stop and is_healthy,
        "paused": status.paused,
    }
