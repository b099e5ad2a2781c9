"""Gives a posterior's draws the latents of levels that its fit never saw."""

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.health.fitted import Fitted
from ppl_bandits.health.verdict import warn
from ppl_bandits.inputs.levels import Draft, level_counts
from ppl_bandits.modeling.derived.forwards import ForwardInputs, Params, forward_graph
from ppl_bandits.modeling.derived.placing import Placement, index_of, placement_of
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read, for_inputs, function_of, read_like
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.signature import Message
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import assign
from ppl_bandits.types import Columns, Key

Refit = Callable[[Model, Batch, Key], Fitted]
"""Fits another model to padded rows, by the method that the user asked for."""


class Widened(NamedTuple):
    """A model with places for some new levels, and a posterior to draw its latents from."""

    model: Model
    fitted: Fitted
    extended: Callable[[Latents, Key], Latents]
    """Turns stacked draws of `fitted` into those of `model`."""


def with_unseen(
    fitted: Fitted, model: Model, rows: Rows, categories: Draft, refit: Refit | None
) -> Widened:
    """Make room for the levels of `rows`, which `model` takes but for their codes."""
    counts = dict(model.caller.level_counts)
    short = {c: categories.size(c) for c, n in categories.reach.items() if n > counts.get(c, n)}
    if not short:
        return Widened(model, fitted, lambda latents, key: latents)
    reward = jax.tree.map(np.ones_like, as_read(model)[2])
    example = Batch(take(rows, slice(1)), reward, np.ones(1))

    def read(sizes: dict[Hashable, int]) -> Model:
        levels = level_counts(categories, counts | sizes)
        return read_like(model, function_of(model), example, level_counts=levels)

    # Sizes are rounded up where that is harmless, so that few of them need compiling.
    rounded = {column: padded_size(size, least=16, growth=2) for column, size in short.items()}
    for sizes in (rounded, short):
        with contextlib.suppress(ValueError):
            wide = read(sizes)
            placement = placement_of(model, wide, example)
            params = [list(x.param_shapes.values()) for x in (model, wide)]
            if placement.independent and params[0] == params[1]:
                return Widened(wide, fitted, _extension(wide, placement, fitted.params))
    return _refitted(fitted, read(short), refit, next(iter(short)))


def _extension(
    model: Model, placement: Placement, fitted_params: Array | None
) -> Callable[[Latents, Key], Latents]:
    """Trace the drawing of each new element from its prior, given the latents before it."""
    caller, row, reward = as_read(model)

    def draw(latents: Latents, params: Params, row: Rows, reward: Columns, key: Key) -> Latents:
        def supply(site: Message) -> Array | None:
            name = site["name"]
            if name in placement.latents:
                key_site = random.fold_in(key, list(model.shapes).index(name))
                fresh = site["fn"](rng_key=key_site, sample_shape=site["kwargs"]["sample_shape"])
                return sites.typed(site, jnp.where(jnp.isnan(latents[name]), fresh, latents[name]))
            return sites.supplied(latents, site)

        found = caller(row, reward, supply, key, params)
        return {name: jnp.asarray(found[name]["value"], float) for name in placement.latents}

    with caller.reporting(row, None):
        graph = forward_graph(model, draw)

    def extend(draw: tuple[Latents, Key]) -> Latents:
        latents, key = draw
        gaps = {}
        for name, runs in placement.latents.items():
            old = latents[name]
            index = index_of(runs, old.shape)
            gaps[name] = jnp.full(model.shapes[name], jnp.nan).at[index].set(old)
        with model.at(fitted_params):
            params = model.graph.run(model.inputs.params, {})
        given = ForwardInputs(latents | gaps, params, row, reward, key)
        drawn: Latents = graph.run(graph.outputs, assign(graph.inputs, tuple(given)))
        return latents | drawn

    def extended(latents: Latents, key: Key) -> Latents:
        keys = random.key_array(key, len(next(iter(latents.values()))))
        return once(lambda *draws: in_batches(extend, draws, model.dim), latents, keys)

    return extended


def _refitted(fitted: Fitted, wide: Model, refit: Refit | None, column: Hashable) -> Widened:
    """Fit the rows again, since a new level changes what the old ones mean, or leans on them."""
    if refit is None or fitted.batch is None:
        raise ValueError(
            f"This model ties the levels of {column!r} together, so a new one takes a new fit, "
            "which an agent's posterior cannot make. Ask agent.summary, or use pb.fit on the log."
        )
    batch = jax.device_get(fitted.batch)
    again = refit(for_inputs(wide, batch.rows), batch, fitted.key)
    warn(again.health.found, "In the fit with the new levels: {}", stacklevel=5)
    return Widened(wide, again, lambda latents, key: latents)
