"""Draws values and rewards for new rows from a posterior."""

from collections.abc import Mapping
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.derived.forwards import ForwardInputs, Forwards, Params, forward_graph
from ppl_bandits.modeling.derived.generation import drawn_rewards
from ppl_bandits.modeling.guards.batches import OUT_OF_RANGE
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.padding import padded
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Columns, HostArray, Key

MAX_PREDICTED = 2**28


class Predictive(Forwards):
    """Draws each observed site for one row, apart from those that need a reward to be drawn."""

    sites: tuple[tuple[str, int], ...] = eqx.field(static=True)

    @classmethod
    def _traced(cls, model: Model) -> Self:
        caller, row, _ = as_read(model)

        def draw(
            latents: Latents, params: Params, row: Rows, reward: Columns, key: Key
        ) -> Mapping[str, Array]:
            return drawn_rewards(model, caller, latents, row, key, reward, params)

        with caller.reporting(row, None):
            graph = forward_graph(model, draw)
        reward = ForwardInputs(*graph.inputs).reward
        sites = tuple((n, v) for n, v in graph.outputs.items() if not graph.depends(v, reward))
        return cls(model, graph, graph.arrays, sites)

    def __call__(self, latents: Latents, row: Rows, key: Key) -> dict[str, Array]:
        """Draw for a row with no leading axis, at the parameters that the model is `at`."""
        return {n: x[0] for n, x in self.run(dict(self.sites), latents, row, None, key).items()}


def predicted(
    model: Model, params: Array | None, latents: Latents, rows: Rows, key: Key
) -> dict[str, HostArray]:
    """Return the value and each observed site `[draws, rows, ...]`, for stacked latents."""
    count = len(next(iter(latents.values())))
    length = len(rows.arm)
    if count * length > MAX_PREDICTED:
        raise ValueError(
            f"{count:,} draws for {length:,} rows are past the limit of {MAX_PREDICTED:,} numbers. "
            "Take fewer draws, or predict the rows in parts."
        )
    rows = padded(Batch(rows, {}, np.ones(length))).rows
    if not (inside := np.asarray(_in_bounds(model, rows))).all():
        raise ValueError(f"An index in row {inside.argmin()} {OUT_OF_RANGE}")
    found = jax.device_get(drawn_for_rows(Predictive.of(model), params, latents, rows, key))
    # Under obs_mask, NumPyro adds this to the name that the model gave.
    masked = {
        n for n in found if n.removesuffix("observed") + "unobserved" in model.unknowns.per_row
    }
    return {
        name.removesuffix("_observed") if name in masked else name: np.array(x[:, :length])
        for name, x in found.items()
    }


@compiled
def _in_bounds(model: Model, rows: Rows) -> Array:
    return in_bounds(model, rows, drawn=True)


@compiled
def drawn_for_rows(
    predictive: Predictive, params: Array | None, latents: Latents, rows: Rows, key: Key
) -> dict[str, Array]:
    """Draw each site, and the value, for every pair of a draw and a row."""
    model = predictive.model
    count = len(next(iter(latents.values())))

    def one(draw: tuple[Latents, Key]) -> dict[str, Array]:
        keys = random.key_array(draw[1], len(rows.arm))
        sites = jax.vmap(predictive, (None, 0, 0))(draw[0], rows, keys)
        return sites | ({} if model.unscorable else {"value": model.value(draw[0], rows)})

    size = 16 * sum(jnp.size(x) for x in jax.tree.leaves(rows))
    with model.at(params):
        return in_batches(one, (latents, random.key_array(key, count)), size)
