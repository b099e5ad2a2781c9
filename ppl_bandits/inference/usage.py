"""What an inference method may know in advance."""

import equinox as eqx

from ppl_bandits.rounds import Batch

AGENT_DRAWS = 250
"""The fewest draws that an agent plans for, since they also carry propensities and summaries."""


class Plan(eqx.Module):
    """How a posterior will be used, so that a method can size its state.

    Attributes
    ----------
    example
        One valid row, with weight 0.
    capacity
        The most rows that will ever be learnt.
    draws
        How many distinct draws are wanted between two updates.
    sequential
        False for one fit on all the data, true for a stream of updates.
    forgets
        Whether `update` will be given a `fade`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> example = pb.extend.Batch(pb.extend.Rows(np.array([0])), np.zeros(1), np.zeros(1))
    >>> pb.extend.Plan(example, capacity=1000, draws=1, sequential=True).forgets
    False
    """

    example: Batch
    capacity: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    forgets: bool = eqx.field(static=True, default=False)
    _repetitive: bool = eqx.field(static=True, default=False)
    """Whether the rows of a fit are mostly copies of a few."""
