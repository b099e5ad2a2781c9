"""Refuses the logs of slates from which a position's own propensity gives a wrong estimate."""

import jax
import numpy as np

from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.logs.slates import Slates
from ppl_bandits.types import Booleans, Integers

_FEWEST_SHARED = 8  # slates with an unusual reward in every row, as separate rewards hardly give
_FALSE_ALARM = 1e-4
_STRONG = 5.0  # an odds ratio. Phones may have shorter slates and more clicks, but not by so much


def first_rows(number: Integers) -> Integers:
    """Return the first row of each slate."""
    return np.unique(number, return_index=True)[1]


def decisions_of(log: Log) -> Integers:
    """Return each row's decision: its slate's, if it has the same context and the same offer."""
    assert log._slates is not None
    number = log._slates.number
    first = first_rows(number)[number]
    alike = np.ones(len(log), bool)
    for x in jax.tree.leaves((log._offers.pool, log._batch.rows.context)):
        both_missing = (x != x) & (x[first] != x[first])
        alike &= ((x == x[first]) | both_missing).reshape(len(log), -1).all(1)
    return np.unique(np.where(alike, first, np.arange(len(log))), return_inverse=True)[1]


def shares_rewards(log: Log) -> bool:
    """Tell whether the rows of each slate repeat its one reward, as said or as seen."""
    slates = log._slates
    if slates is None:
        return False
    if slates.whole:
        return True
    reward = scored_reward(log)
    of_slates = reward[first_rows(slates.number)]
    if (reward != of_slates[slates.number]).any():
        return False
    counts = np.unique(of_slates[np.bincount(slates.number) > 1], return_counts=True)[1]
    return bool(counts.sum() - counts.max(initial=0) >= _FEWEST_SHARED)


def check_weights_hold(log: Log) -> None:
    """Raise unless each row can be weighed by the chance of its own arm in its own position."""
    if log._slates is None or log._position is None:
        return
    if shares_rewards(log):
        raise ValueError(
            "The log has one reward for each whole slate, which depends on all of its arms, so the "
            "propensity of one position cannot weigh it. Compare slates by pb.fit(model, log=log) "
            "with a model that names `slate`, or if they were drawn uniformly, use pb.replay."
        )
    if log._slates.solved and log._propensity is not None:
        raise ValueError(
            "A solver chose the size of the log's slates along with their arms, so which positions "
            "have rows depends on the policy, and the estimates would be biased. Log slates of a "
            "given size, or compare the arms by pb.fit(model, log=log)."
        )
    reward = scored_reward(log)
    if _rewards_end_slates(log._slates, log._position, reward > reward.mean()):
        raise ValueError(
            "Whether the log has a slate's next row depends on the reward above it, as in a "
            "cascade. Other arms would have left other rows unseen, so the estimates would be "
            "biased. Read only the rows of the first position, or compare the arms by "
            "pb.fit(model, log=log). If the slates just differ in size, give the table a column "
            "slate_size."
        )


def _rewards_end_slates(slates: Slates, position: Integers, high: Booleans) -> bool:
    """Run Fisher's exact test in each position, of a high reward against a missing next row."""
    may_go_on = position < (slates.size - 1 if slates.stated else position.max())
    ended = ~slates.followed(position)[may_go_on]
    if not ended.any():
        return False
    from scipy.stats import hypergeom  # which is slow to import

    place = np.unique(position[may_go_on], return_inverse=True)[1]
    high = high[may_go_on]
    rows, highs, ends, both = (np.bincount(place, x) for x in (None, high, ended, high & ended))
    chance = np.minimum(
        hypergeom.cdf(both, rows, highs, ends), hypergeom.sf(both - 1, rows, highs, ends)
    )
    found = 2 * len(rows) * chance < _FALSE_ALARM
    if not slates.stated:
        agreeing = both * (rows - highs - ends + both)
        opposed = (highs - both) * (ends - both)
        found &= np.maximum(agreeing, opposed) > _STRONG * np.minimum(agreeing, opposed)
    return bool(found.any())
