"""A model's inputs, and the rows that a policy learns from."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from jax import Array

from ppl_bandits.types import Columns, Numbers


class Rows(NamedTuple):
    """A model's inputs. One row is one arm on one occasion.

    Attributes
    ----------
    arm
        The number of each row's arm, as integers `[rows]`.
    context
        What is known of each row's occasion: an array `[rows, ...]`, a dict of them, or None.
    features
        What is known of each row's arm, in the same form.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> rows = pb.extend.Rows(np.array([0, 2]), context={"age": np.array([31.0, 58.0])})
    >>> rows.arm
    array([0, 2])
    """

    arm: Numbers
    context: Columns | None = None
    features: Columns | None = None


class Batch(NamedTuple):
    """Rows with their rewards and weights.

    Attributes
    ----------
    rows
        The model's inputs.
    reward
        An array `[rows, ...]`, or a dict of them.
    weight
        How many times each row counts, as `[rows]`. It is the user's own weight, times what
        forgetting has left of it. A weight of 0 marks padding, which always holds a copy of a valid
        row.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> rows = pb.extend.Rows(np.array([0, 2]))
    >>> pb.extend.Batch(rows, reward=np.array([1.0, 0.0]), weight=np.ones(2)).reward
    array([1., 0.])
    """

    rows: Rows
    reward: Columns
    weight: Numbers


LevelCounts = tuple[tuple[Hashable, int], ...]
"""Each unordered text column of the rows, with the number of its levels."""

Score = Callable[[Rows], Array]
"""Gives a number `[rows]` to any rows with the round's context, all under one posterior draw."""
