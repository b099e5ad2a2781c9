"""Reads off a model the matrices of a number that is affine in an arm's latents and in a row.

It has to be proved affine in each of them given the other. Then it is `[row, 1] @ M @ [latents, 1]`
for one matrix M an arm, and its values at a few corners give that matrix exactly.
"""

import math
import struct
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.blocks import Blocks
from ppl_bandits.modeling.proofs.inputs import is_affine_in
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import Columns, Floats

LARGEST = 1e50
"""Larger numbers are left to compiled code, which reports an overflow."""

_MOST_NUMBERS = 2**16  # in all the arms' matrices, and in their roots
_STEP = 2**60  # so long that the slope along it keeps its digits beside any offset


class Design(NamedTuple):
    """The matrices `[arms, row + 1, latents + 1]`. A row is its context, and then any reward."""

    matrices: Floats
    shared: Floats | None
    """The matrix that all the arms have, if they have the same."""
    words: struct.Struct

    @classmethod
    def of(
        cls, model: Model, blocks: Blocks, variable: int, layout: Layout, *, with_reward: bool
    ) -> "Design | None":
        """Return the design of a variable that is proved affine in the latents, if it has one."""
        if blocks.count != model.num_arms or model.graph.size(variable) != 1:
            return None
        if (
            blocks.count * (max(layout.context.width, blocks.size) + 1) * blocks.size
            > _MOST_NUMBERS
        ):
            return None
        if not is_affine_in(model, variable, (model.inputs.row.context, model.inputs.reward)):
            return None
        kinds = layout.context.kind_of_words()
        if with_reward:
            kinds = np.append(kinds, layout.reward.kind_of_words())
        steps = np.where(kinds == "b", 1, _STEP)
        whole = np.eye(len(kinds) + 1, len(kinds), dtype=np.int64) * steps
        corners = np.where(kinds == "f", whole.astype(float).view(np.int64), whole).view(np.uint64)
        context = layout.context.unpack(corners)
        reward = layout.reward.unpack(corners[:, layout.context.width :]) if with_reward else None
        playable, at_corners = _evaluated(model, blocks, variable, context, reward)
        matrices = np.array(at_corners)
        if not (playable and np.isfinite(matrices).all()):
            return None
        matrices[:, :-1] = (matrices[:, :-1] - matrices[:, -1:]) / steps[:, None]
        if np.abs(matrices).max() > LARGEST:
            return None
        shared = matrices[0] if (matrices == matrices[0]).all() else None
        return cls(matrices, shared, struct.Struct("".join(np.where(kinds == "f", "d", "q"))))

    def row(self, words: bytes) -> Floats | None:
        """Return a row's numbers followed by 1, or None if one is missing or huge."""
        numbers = self.words.unpack(words)
        return np.array((*numbers, 1.0)) if math.hypot(*numbers) < LARGEST else None


@compiled_quickly
def _evaluated(
    model: Model, blocks: Blocks, variable: int, context: Columns | None, reward: Columns | None
) -> tuple[Array, Array]:
    """Tell whether every arm's indices are in range. Give its slopes and offset at each corner."""
    count = max(map(len, jax.tree.leaves((context, reward))), default=1)
    arm, corner = jnp.divmod(jnp.arange(blocks.count * count), count)
    rows = Rows(arm, take(context, corner))
    rewards = take(reward, corner)

    def of_row(row: Rows, reward: Columns | None) -> Array:
        def number(block: Array) -> Array:
            return jnp.sum(model.on_row(variable, blocks.given(block), row, reward))

        offset, slope = jax.value_and_grad(number)(jnp.zeros(blocks.size))
        return jnp.append(slope, offset)

    found = jax.vmap(of_row)(rows, rewards).reshape(blocks.count, count, -1)
    return in_bounds(model, rows, rewards).all(), found
