"""The one rule by which rows are padded, so that similar amounts of data share compiled code."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds.rows import Batch, arms_of


def padded_size(count: int, *, least: int = 64, growth: Literal["half", 2, 4] = "half") -> int:
    """Round a count up to one of few sizes.

    Each size costs a compilation, and each row of padding costs time in every call. The sizes are
    the powers of 4 or of 2, or with "half" also those halfway between powers of 2.
    """
    exponent = max(count - 1, 0).bit_length()
    if growth == 4:
        exponent += exponent % 2
    power = 1 << exponent
    if growth != "half":
        return max(least, power)
    step = max(least, power // 4)
    return max(-(-count // step), 1) * step


def padded(batch: Batch, size: int | None = None) -> Batch:
    """Lengthen a batch with copies of its first row, under weight 0.

    Zeros would not do, since they give NaN gradients through a logarithm or a division.
    """
    count = len(batch.weight)
    index = np.arange(padded_size(count) if size is None else size)
    result = take(batch, np.where(index < count, index, 0))
    return result._replace(weight=np.where(index < count, result.weight, 0.0))


def example_of(batch: Batch) -> Batch:
    """Return a batch's first row as padding."""
    return take(batch, slice(1))._replace(weight=np.zeros(1))


def blank(example: Batch, shape: tuple[int, ...]) -> Batch:
    """Return a buffer of padding, whose arrays start with `shape`."""
    rows: Batch = jax.tree.map(lambda x: jnp.broadcast_to(x[0], shape + x.shape[1:]), example)
    return rows._replace(weight=jnp.zeros(shape))


def without_arms(batch: Batch, arms: Array) -> Batch:
    """Turn the rows of the arms marked `[num_arms]` into padding."""
    return batch._replace(weight=jnp.where(arms[arms_of(batch.rows)].any(-1), 0.0, batch.weight))
