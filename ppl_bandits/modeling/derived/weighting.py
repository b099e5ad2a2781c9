"""Turns a user's rows, with their weights and trials, into a batch of the same likelihood."""

import jax
import numpy as np

from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.modeling.derived.totals import prove_totals
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.types import HostArray


def weighted(model: Model, rows: Rows, occasions: Occasions) -> tuple[Batch, Occasions]:
    """Return the batch for `counted` occasions, and the user's row behind each of its rows.

    Where a total is sufficient, any rewards that add up to it give the same likelihood, up to a
    constant. So a continuous reward becomes its mean, and a discrete one the whole numbers on
    either side of its mean. Those are possible whenever the total is.
    """
    discrete = () if occasions.trials is None else prove_totals(model)
    if occasions.trials is None or occasions.reward is None or not any(discrete):
        return Batch(rows, occasions.mean_reward, occasions.counts), occasions
    leaves, structure = jax.tree.flatten(occasions.reward)
    parts = [x.reshape(len(x), -1) for x, whole in zip(leaves, discrete, strict=True) if whole]
    totals = np.hstack(parts)
    if (bad := np.argwhere(totals % 1 != 0)).size:
        place, column = bad[0]
        raise ValueError(
            f"The reward {totals[place, column]} in row {occasions.row[place]} must be a whole "
            "number, since the model's rewards are. With trials=, pass the total, not the mean."
        )
    source, share, numbers = _spread(totals, occasions.trials)
    behind: Occasions = take(occasions, source)
    columns = iter(np.split(numbers, np.cumsum([x.shape[1] for x in parts]), axis=1))
    rewards = [
        next(columns).reshape(mean.shape) if whole else mean
        for mean, whole in zip(jax.tree.leaves(behind.mean_reward), discrete, strict=True)
    ]
    reward = jax.tree.unflatten(structure, rewards)
    return Batch(take(rows, source), reward, behind.weight * share), behind


def _spread(totals: HostArray, trials: HostArray) -> tuple[HostArray, ...]:
    """Share totals `[rows, numbers]` out evenly; return each run of equal occasions.

    A run has its row, its length and its numbers. The remainders are dealt round the occasions
    one after the other, as cards are, so that a Multinomial's counts keep their sum.
    """
    count = trials[:, None]
    floor, remainder = np.divmod(totals, count)
    first = (remainder.cumsum(1) - remainder) % count
    cuts = np.sort(np.hstack([0 * count, (first + remainder) % count, count]), 1)
    source, run = np.nonzero(lengths := np.diff(cuts, axis=1))
    dealt = (cuts[source, run, None] - first[source]) % count[source] < remainder[source]
    return source, lengths[source, run], floor[source] + dealt
