"""Finds which latents belong to single arms."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import touched_by_rows
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.proofs.taint import keeps_arms_apart
from ppl_bandits.modeling.reading.program import pack, unpack
from ppl_bandits.tracing.primitives.queries import lookup_nodes
from ppl_bandits.types import Integers


def has_own_latents(model: Model) -> bool:
    """Tell whether any latent is in a plate named "arm", or proved to be one arm's."""
    plated = any(model.forms[name].arm_axis for name in model.shapes)
    return plated or structure(model).blocks.count > 1


def has_unclaimed_latents(model: Model) -> bool:
    """Tell whether `arm` indexes latents that look like the arms' own, but are not known to be."""
    if structure(model).blocks.count > 1:
        return False
    graph = model.graph
    arm = model.inputs.row.arm, model.inputs.row.slate
    for node in lookup_nodes(graph, touched_by_rows(model)):
        sites = model.labels[node.inputs[0]].sites
        if (
            graph.depends(node.inputs[1:], arm)
            and any(model.num_arms in model.shapes[name] for name in sites)
            and not any(model.forms[name].arm_axis for name in sites)
        ):
            return True
    return False


def owned_by(model: Model, arms: Array, shapes: dict[str, tuple[int, ...]]) -> Array:
    """Mark the elements, packed by `shapes`, that belong to the arms marked `[num_arms]`."""
    blocks = structure(model).blocks
    if blocks.count > 1:
        marks = blocks.join(jnp.broadcast_to(arms[:, None], (blocks.count, blocks.size)))
        return pack(unpack(marks, blocks.shapes), shapes)
    return in_plate_of(model, arms, shapes)


def in_plate_of(model: Model, arms: Array, shapes: dict[str, tuple[int, ...]]) -> Array:
    """Do the work of `owned_by`, going by the plate named "arm" alone."""
    parts = {}
    for name, shape in shapes.items():
        axis = model.forms[name].arm_axis
        if axis is None:
            parts[name] = jnp.array(False)
        else:
            place = axis + len(model.shapes[name])
            own = arms.at[np.arange(shape[place])].get(mode="fill", fill_value=False)
            parts[name] = own.reshape(-1, *(1,) * (len(shape) - place - 1))
    return pack(parts, shapes)


def arm_latents(model: Model) -> set[str]:
    """Return the latents that are in the plate "arm", or that rows are proved to read by arm."""
    plated = {name for name in model.shapes if model.forms[name].arm_axis}
    read = set().union(*map(model.reads, model.observed))
    return plated.union(own_axes(model, sorted(read - plated)))


def owners_along(shape: tuple[int, ...], axis: int) -> Integers:
    """Return, for each element of an array, its place along the axis of arms."""
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)


def own_axes(model: Model, latents: Collection[str]) -> dict[str, int]:
    """Return the axis of arms of those `latents` of which no arm reads another's share.

    That covers the rows, and the priors of those same latents where they are Gaussian.
    """
    count = model.num_arms or 1
    sites = model.outputs.sites
    rows = [sites[name].log_prob for name in model.observed]
    if count == 1:
        return {}
    choices = {}
    for name in latents:
        shape = model.shapes[name]
        form = model.forms[name]
        axes = [a for a in range(len(shape) - form.event_dim) if shape[a] == count]
        if form.arm_axis and form.arm_axis + len(shape) in axes:
            choices[name] = [form.arm_axis + len(shape)]
        elif axes:
            choices[name] = axes

    def apart(axes: dict[str, int]) -> bool:
        owners = {name: owners_along(model.shapes[name], axis) for name, axis in axes.items()}
        priors = {sites[n].residual: x for n, x in owners.items() if sites[n].residual is not None}
        return keeps_arms_apart(model, owners, priors, rows)

    # One proof usually settles them all. Failing that, they join one at a time.
    likely = {name: axes[0] for name, axes in choices.items()}
    if not likely or apart(likely):
        return likely
    found: dict[str, int] = {}
    for name, axes in choices.items():
        for axis in axes:
            if apart(found | {name: axis}):
                found[name] = axis
                break
    return found
