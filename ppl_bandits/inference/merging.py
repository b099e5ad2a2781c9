"""Keeps a history short, by adding the weight of a new row to an equal one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import max_over_runs, take
from ppl_bandits.rounds import Batch

MERGED_ROWS = 4096
"""A row is merged with an equal one among the first so many that differ."""
_FEW = 128  # different rows, up to which small chunks are the quicker
_SAMPLED = 1024


def no_hashes() -> Array:
    """Return the hashes of an empty history."""
    return jnp.zeros(MERGED_ROWS, jnp.uint64)


def is_repetitive(batch: Batch) -> bool:
    """Tell from a sample whether many rows, in NumPy, merge into few. Only speed hangs on it."""
    count = len(batch.weight)
    if count < 2 * _FEW:
        return False
    sample = take(batch[:2], slice(None, None, -(-count // _SAMPLED)))
    arrays = [np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(sample)]
    return len({b"".join(x.tobytes() for x in row) for row in zip(*arrays, strict=True)}) <= _FEW


def merged(
    history: History, hashes: Array, batch: Batch, fade: Array | None
) -> tuple[History, Array]:
    """Fade the old rows, and add each new one to an equal row or at the end."""
    hashes, used, position = _places(hashes, history.used, batch)
    return history.placed(batch, fade, position, used), hashes


def hashed(rows: object) -> Array:
    """Return 64 bits for each row, which are never 0, and equal only for equal rows."""

    def bits(x: Array) -> Array:
        wide = jnp.asarray(x, float if jnp.issubdtype(x.dtype, jnp.floating) else int)
        return jax.lax.bitcast_convert_type(wide, jnp.uint64).reshape(len(x), -1)

    columns = jnp.hstack([bits(x) for x in jax.tree.leaves(rows)])
    salts = random.bits_at(random.key_from_seed(0), jnp.arange(columns.shape[1]))
    return random.scramble(columns ^ salts).sum(-1) | np.uint64(1)


def _places(hashes: Array, used: Array, batch: Batch) -> tuple[Array, Array, Array]:
    """Give each real row the place of an equal one, or the next free one."""
    new = hashed(batch[:2])
    real = jnp.asarray(batch.weight) > 0

    def place(row: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        hashes, used, position = carry
        own = jnp.where(hashes == new[row], jnp.arange(MERGED_ROWS), used).min()
        free = real[row] & (own == used)
        hashes = hashes.at[jnp.where(free, used, MERGED_ROWS)].set(new[row], mode="drop")
        return hashes, used + free, position.at[row].set(own)

    start = hashes, used, jnp.zeros(len(new), int)
    if len(new) == 1:
        return place(0, start)
    end = max_over_runs(jnp.where(real, jnp.arange(len(new)) + 1, 0))
    found: tuple[Array, Array, Array] = jax.lax.fori_loop(0, end, place, start)
    return found
