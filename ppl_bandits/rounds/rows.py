"""A model's inputs, and the rows that a policy learns from."""

from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import numpy as np

from ppl_bandits.types import Array, Columns, Numbers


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
    position
        Where each row's arm is shown in its slate, as integers `[rows]` from 0. None means 0.
    slate
        Where a row is a whole slate, its arms `[rows, size]`. The features are then
        `[rows, size, ...]`, and `arm` is the first member.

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
    position: Numbers | None = None
    slate: Numbers | None = None


def positions_of(rows: Rows) -> Numbers:
    """Return the position of each row, which is 0 unless it was given."""
    return np.zeros(np.shape(rows.arm), np.int64) if rows.position is None else rows.position


def only(rows: Rows, names: Collection[str]) -> Rows:
    """Return the rows with their arms, and just these of their other inputs."""
    return Rows(
        arm=rows.arm,
        context=rows.context if "context" in names else None,
        features=rows.features if "features" in names else None,
        position=positions_of(rows) if "position" in names else None,
        slate=rows.slate if "slate" in names else None,
    )


def names_of(rows: Rows) -> list[str]:
    """Return the inputs that the rows have."""
    return [name for name, x in rows._asdict().items() if x is not None]


def arms_of(rows: Rows) -> Numbers:
    """Return all the arms that each row plays, as `[rows, size]`."""
    return rows.arm[..., None] if rows.slate is None else rows.slate


def beside_the_arm(rows: Rows) -> Rows:
    """Return all of the rows' inputs but `arm`."""
    return rows._replace(arm=None)  # type: ignore[arg-type]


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
