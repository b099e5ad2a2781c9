"""A model's inputs, and the rows that a policy learns from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from ppl_bandits.numerics.types import Columns, Numbers


class Rows(NamedTuple):
    """A model's inputs. One row is one arm on one occasion; every array starts `[rows]`."""

    arm: Numbers
    context: Columns | None = None
    features: Columns | None = None


class Batch(NamedTuple):
    """Rows with their rewards and weights `[rows]`.

    A row counts as many times as its weight, which is a user's own, times what forgetting has
    left of it. A weight of 0 marks padding, which always holds a copy of a valid row.
    """

    rows: Rows
    reward: Columns
    weight: Numbers


LevelCounts = tuple[tuple[Any, int], ...]
"""Each unordered text column of the rows, with the number of its levels."""

Score = Callable[[Rows], Array]
"""Gives a number `[rows]` to any rows with the round's context, all under one posterior draw."""
