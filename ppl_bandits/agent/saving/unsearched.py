"""Brings in a state of format 1 or 2, in which `Auto` looked for no modes."""

from collections.abc import Mapping

import jax
import numpy as np

from ppl_bandits.types import HostArray

_POINTS = "swarm.points"


def with_swarms(
    state: dict[str, HostArray], wanted: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, HostArray]:
    """Add any swarm that is `wanted`. The draws stay as they are until the next update searches."""
    state = dict(state)
    for name in wanted.keys() - state.keys():
        part = name.removesuffix(_POINTS)
        if part == name or not {f"{part}pool", f"{part}schedule.found"} <= state.keys():
            continue
        swarm = {
            key: np.zeros(x.shape) for key, x in wanted.items() if key.startswith(f"{part}swarm.")
        }
        swarm[name] = np.resize(state[f"{part}pool"], wanted[name].shape)
        swarm[f"{part}swarm.patience"] -= 1
        state |= swarm
        state[f"{part}schedule.found"] = np.append(state[f"{part}schedule.found"], False)
        state[f"{part}tuned_at"] = np.array(-np.inf)  # a frame may have replaced its coordinates
    return state
