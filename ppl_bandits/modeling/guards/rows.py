"""Tells, under a trace, which rows a model can take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Known
from ppl_bandits.tracing.primitives.indices import indexes_rightly
from ppl_bandits.types import Columns


def lossless(model: Model, reward: Columns) -> dict[str, Array]:
    """Tell which rows fit a reward that the model takes as a flag or an index, by message."""
    found = {}
    paths = jax.tree.leaves_with_path(model.inputs.reward)
    for (path, variable), given in zip(paths, jax.tree.leaves(reward), strict=True):
        kind = model.graph.dtypes[variable]
        if kind not in (given.dtype, np.float64):
            use = "a flag, so it must be 0 or 1" if kind.kind == "b" else "a whole number"
            message = f"The model uses reward{jax.tree_util.keystr(path)} as {use}. Correct it."
            found[message] = (given.astype(kind) == given).reshape(len(given), -1).all(-1)
    return found


def supported(model: Model, rows: Rows, reward: Columns) -> dict[str, Array]:
    """Tell, for each observed site, which rows' rewards lie in its support."""
    checks = {name: model.outputs.sites[name].supported for name in model.observed}
    fixed = {name: v for name, v in checks.items() if not model.labels[v].sites}
    found: dict[str, Array] = jax.vmap(functools.partial(model.on_row, fixed, {}))(rows, reward)
    return found


def scaled_positively(model: Model, rows: Rows, reward: Columns) -> Array:
    """Tell which rows give every known scale a positive value; a shortcut would square it.

    A constant times a power of a Gamma or InverseGamma latent has a known sign too.
    """
    sites = [model.outputs.sites[name] for name in model.observed]
    scales = [
        (site.params["scale"], site.weight)
        for site in sites
        if "scale" in site.params and (site.weight is None or not model.labels[site.weight].sites)
    ]
    ones = {
        name: jnp.ones(shape)
        for name, shape in model.shapes.items()
        if model.forms[name].facts.noise_power
    }
    known = [
        (variable, weight)
        for variable, weight in scales
        if not (label := model.labels[variable]).sites
        or (label.power is not None and label.sites <= ones.keys())
    ]

    def check(row: Rows, reward: Columns) -> Array:
        good = []
        for scale, weight in model.on_row(known, model.given(ones), row, reward):
            masked = weight is not None and weight == 0
            good.append(((scale > 0) | masked).all())
        return jnp.array(good).all()

    return jax.vmap(check)(rows, reward)


def in_bounds(
    model: Model, rows: Rows, reward: Columns | None = None, *, drawn: bool = False
) -> Array:
    """Tell which rows index every array within its bounds; JAX would clamp in silence.

    A negative number in `context` or `features` is out of bounds unless the model masks out
    what it looks up. Without a reward, this checks the indices used for scoring, and those
    of the observed sites if they are to be `drawn`.
    """
    graph = model.graph
    wanted = [model.outputs.value] if reward is None else []
    if drawn or reward is not None:
        wanted += [site.log_prob for site in model.outputs.sites.values()]
    inputs = model.inputs.row
    signed = inputs.context, inputs.features

    def check(row: Rows, reward: Columns | None) -> Array:
        given = [v for v, x in zip(inputs, row, strict=True) if x is not None]
        if reward is not None:
            given.append(model.inputs.reward)
        known = model.on_row({v: v for v in jax.tree.leaves(given)}, {}, row, reward)
        good = indexes_rightly(graph, wanted, known, signed=signed)
        for ends in _ends_of_discrete(model):
            good &= indexes_rightly(graph, wanted, known | ends, even_if_masked=False)
        return good

    return jax.vmap(check)(model.taken(rows), reward)


def _ends_of_discrete(model: Model) -> list[Known]:
    """Return the discrete latents at their lowest values and at their highest, where finite."""
    found = []
    for end in range(2):
        ends = {name: x[end] for name, x in model.discrete.items() if np.isfinite(x[end])}
        if ends:
            filled = {name: jnp.full(model.shapes[name], float(x)) for name, x in ends.items()}
            found.append(model.given(filled))
    return found
