"""Finds which latents belong to single arms."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.bounds import lookup_nodes
from ppl_bandits.modeling.conjugacy import touched_by_rows
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.program import pack, unpack
from ppl_bandits.modeling.structure import structure


def has_own_latents(model: Model) -> bool:
    """Tell whether any latent is in a plate named "arm", or proved to be one arm's."""
    plated = any("arm" in dict(model.forms[name].plates) for name in model.shapes)
    return plated or structure(model).blocks.count > 1


def has_unclaimed_latents(model: Model) -> bool:
    """Tell whether `arm` indexes latents that look like the arms' own, but are not known to be."""
    if structure(model).blocks.count > 1:
        return False
    graph, arm = model.graph, model.inputs.row.arm
    for node in lookup_nodes(graph, touched_by_rows(model)):
        sites = model.labels[node.inputs[0]].sites
        if (
            graph.depends(node.inputs[1:], arm)
            and any(model.num_arms in model.shapes[name] for name in sites)
            and not any("arm" in dict(model.forms[name].plates) for name in sites)
        ):
            return True
    return False


def owned_by(model: Model, arms: Array, shapes: dict[str, tuple[int, ...]]) -> Array:
    """Mark the elements, packed by `shapes`, that belong to the arms marked `[num_arms]`."""
    blocks = structure(model).blocks
    if blocks.count > 1:
        marks = blocks.join(jnp.broadcast_to(arms[:, None], (blocks.count, blocks.size)))
        return pack(unpack(marks, blocks.shapes), shapes)
    parts = {}
    for name, shape in shapes.items():
        axis = dict(model.forms[name].plates).get("arm")
        if axis is None:
            parts[name] = jnp.array(False)
        else:
            place = axis + len(model.shapes[name])
            own = arms.at[np.arange(shape[place])].get(mode="fill", fill_value=False)
            parts[name] = own.reshape(-1, *(1,) * (len(shape) - place - 1))
    return pack(parts, shapes)
