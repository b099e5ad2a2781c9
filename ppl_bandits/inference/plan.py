"""What an inference method may know in advance."""

import equinox as eqx

from ppl_bandits.rounds import Batch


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
    """

    example: Batch
    capacity: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    forgets: bool = eqx.field(static=True, default=False)
