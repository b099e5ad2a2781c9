"""Checks that a log is random enough to replay, and evens it out where it is not uniform."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np
from scipy.special import chdtrc, perm

from ppl_bandits.logs.log import Log
from ppl_bandits.types import Floats, Integers

_PARTS = 4
_COLUMNS = 24
_VALUES = 32
_SAMPLED = 2**15  # rows
_FALSE_ALARM = 1e-6
_FEWEST_EXPECTED = 0.5  # of each slate, for the chi-square distribution to hold


def choices_of(log: Log) -> Floats:
    """Return how many different things each row could have held: arms, or whole slates."""
    slate = log._batch.rows.slate
    sizes = log._offers.sizes
    return np.asarray(sizes if slate is None else perm(sizes, slate.shape[1]), float)


def check_uniform_slates(log: Log, order: Integers, whole: Log) -> None:
    """Raise unless every slate was as likely. `whole` has a row for each slate of the `log`."""
    propensity = log._propensity
    even = propensity is None or np.allclose(propensity * log._offers.sizes, 1, rtol=0.02)
    if not (even and _looks_uniform(log, order) and _are_slates_even(whole)):
        raise ValueError(
            "The log has one reward for each whole slate, so a replay must match whole slates, but "
            "they were not drawn uniformly. The propensities of single positions cannot correct "
            "that. Log with floor=1, or compare slates by pb.fit(model, log=log)."
        )


def _are_slates_even(log: Log) -> bool:
    """Test the counts of whole slates, since a rotation of a few is even in every position."""
    pool = log._offers.pool
    choices = choices_of(log)
    expected = np.bincount(pool)[pool] / choices
    enough = expected >= _FEWEST_EXPECTED
    if not enough.any():
        return True
    slates = np.column_stack([pool, np.asarray(log._batch.rows.slate)])[enough]
    _, first, counts = np.unique(slates, axis=0, return_index=True, return_counts=True)
    statistic = (counts**2 / expected[enough][first]).sum() - len(slates)
    freedom = (choices[enough][np.unique(slates[:, 0], return_index=True)[1]] - 1).sum()
    return bool(chdtrc(freedom, max(statistic, 0)) > _FALSE_ALARM)


def keep_chances(log: Log, order: Integers) -> Floats:
    """Return the chance of keeping each row such that every eligible arm is equally likely.

    Raises `ValueError` if the log is not uniform, when played in this `order`, and its propensities
    cannot correct that.
    """
    uniform = 1 / choices_of(log)
    if (uniform == 1).all():
        raise ValueError(
            "Every row of the log had a single candidate, as a point chosen from a convex set has, "
            "so no other choice can be replayed. Replay needs random choices among several arms."
        )
    chance = uniform if log._propensity is None else log._propensity
    if log._batch.rows.slate is not None:  # which `check_uniform_slates` has passed
        return np.asarray(chance.min() / chance)
    if np.allclose(chance, uniform, rtol=0.02, atol=0):
        if not _looks_uniform(log, order):
            raise ValueError(
                "The log is not uniformly randomised: some arms were played far more often than "
                "others, overall, for a time, or in some contexts or positions. Pass read_log the "
                "true propensity= column, or eligible= if arms came and went."
            )
    else:
        ratio = uniform / chance  # its mean is 1 if every eligible arm could be played
        if 1 - ratio.mean() > max(0.05, 5 * ratio.std() / np.sqrt(len(log))):
            raise ValueError(
                "The log is not uniformly randomised, and its propensities show that some eligible "
                "arms had next to no chance, which rejection cannot correct. Log with a floor "
                "above 0, or pass eligible= if arms came and went."
            )
    return np.asarray(chance.min() / chance)


def _looks_uniform(log: Log, order: Integers) -> bool:
    """Test the arms' counts, overall and in parts, against an even split of each pool."""
    offers = log._offers
    arm = log._batch.rows.arm
    count = len(log.arms)
    share = offers.eligible / offers.eligible.sum(-1, keepdims=True)

    def p_value(part: slice | Integers) -> float:
        uses = np.bincount(offers.pool[part])
        used = np.flatnonzero(uses)
        shares = uses[used, None] * share[used]
        expected = np.bincount(offers.arm[used].ravel(), shares.ravel(), count)
        enough = expected >= 5
        gaps = (np.bincount(arm[part], minlength=count) - expected)[enough]
        return (
            float(chdtrc(enough.sum(), (gaps**2 / expected[enough]).sum())) if enough.any() else 1.0
        )

    parts: list[slice | Integers] = [slice(None), *np.array_split(order, _PARTS)]
    return min(map(p_value, itertools.chain(parts, _by_context(log)))) > _FALSE_ALARM


def _by_context(log: Log) -> Iterator[Integers]:
    """Yield the rows of each range of each context column, and of the positions.

    Few values each get their own.
    """
    rows = np.arange(len(log))
    if len(rows) > _SAMPLED:
        rows = np.random.default_rng(0).choice(len(log), _SAMPLED, replace=False)
    arrays = map(np.asarray, jax.tree.leaves((log._position, log._batch.rows.context)))
    columns = (column for x in arrays for column in x.reshape(len(log), -1).T)
    for column in itertools.islice(columns, _COLUMNS):
        values, place = np.unique(column[rows], return_inverse=True)
        if len(values) > _VALUES:
            place = place * _PARTS // len(values)
        yield from (rows[place == number] for number in range(place.max() + 1))
