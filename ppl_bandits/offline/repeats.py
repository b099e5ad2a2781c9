"""Tells whether two sets of rows have some in common, and do not just look alike.

Rows have no identity, and separate experiments may well share their arms and contexts. So each test
asks whether the *rewards* agree more closely than those of separate rows could.
"""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, gammaln

from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, HostArray, Integers

Hashes = NDArray[np.uint64]

_FALSE_ALARM = 1e-6
_FALSE_ALARM_IF_EQUAL = 1e-2  # for sets that also have the same uneven count of each kind of row
_PATTERNED = 0.2  # the share of its surprise, at most, that is left in a table written by rule
_FEWEST_SIGNS = 14  # so many coincidences all come about less than once in 10,000
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Sample(NamedTuple):
    """Rows, in the order in which they came. Every array is `[rows]`."""

    arm: Integers
    kind: Hashes
    """The same for rows with the same arm and context."""
    reward: Floats
    trials: Floats

    def told_apart_by(self, detail: HostArray) -> "Sample":
        """Return the rows with finer kinds."""
        return self._replace(kind=_joined(self.kind, hashed(detail)))


def hashed(*columns: object) -> Hashes:
    """Hash each row of some arrays, in the single precision that survives a file."""
    leaves = [np.asarray(x).reshape(len(x), -1) for x in jax.tree.leaves(columns)]
    with np.errstate(over="ignore"):
        numbers = np.hstack([x.astype(np.float32) + np.float32(0) for x in leaves])  # no -0.0
    factors = _mixed(np.arange(1, numbers.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mixed(np.einsum("rc,c->r", numbers.view(np.uint32), factors))


def is_part_of(learnt: Sample, logged: Sample, own: Floats, other: Floats) -> bool:
    """Tell from the propensities of each whether all the logged rows are among those learnt."""
    held = _tokens(learnt.told_apart_by(own))
    wanted = _tokens(logged.told_apart_by(other))
    if np.array_equal(held[: len(wanted)], wanted):
        return True
    codes, distinct = pd.factorize(np.concatenate([held, wanted]))
    spare = np.bincount(codes, np.repeat([1, -1], [len(held), len(wanted)]), len(distinct))
    if spare.min() < 0:
        return False
    # A long log may hold every step of a tally. Then it is no sign that another's are among them.
    steps = np.unique(2 * learnt.arm + own)
    gaps = np.diff(steps)
    isolated = steps[:-1][gaps > 1.5 * gaps.min(initial=1)]
    return bool(
        np.isin(isolated.round(7), (2 * logged.arm + other).round(7)).sum() >= _FEWEST_SIGNS
    )


def have_rows_in_common(
    learnt: Sample, logged: Sample, details: list[tuple[Floats, Floats]]
) -> bool:
    """Run every test. `details` holds more columns that both have, which a file may have lost."""
    versions = [(learnt, logged)]
    for own, other in details:
        versions.append((learnt.told_apart_by(own), logged.told_apart_by(other)))
    if _same_rare_rewards(learnt, logged) or any(_same_rare_kinds(*pair) for pair in versions):
        return True
    surprise, plain_surprise = _surprise(logged)
    if surprise.sum() <= _PATTERNED * plain_surprise.sum():
        return False
    if _same_run(learnt, logged, surprise):
        return True
    level = _FALSE_ALARM_IF_EQUAL if _is_reordered(learnt, logged) else _FALSE_ALARM
    return any(_chance_of_closeness(*pair) < level for pair in versions)


def _mixed(words: Hashes) -> Hashes:
    return np.asarray(pd.util.hash_array(words))


def _joined(first: Hashes, second: Hashes) -> Hashes:
    return _mixed(first * _ODD + second)


def _tokens(sample: Sample) -> Hashes:
    return _joined(sample.kind, hashed(sample.reward))


def _counts(values: Hashes) -> Integers:
    """Return how often each row's value occurs."""
    codes = pd.factorize(values)[0]
    return np.asarray(np.bincount(codes)[codes])


def _twins(learnt: Hashes, logged: Hashes) -> tuple[Integers, Integers]:
    """Return the rows of values that each side has once, if there are too many such for chance.

    Of separate rows from one source, two equal ones are no likelier than any two to be on
    different sides.
    """
    both = np.concatenate([learnt, logged])
    twice = np.flatnonzero(_counts(both) == 2)
    first, second = twice[np.argsort(both[twice], kind="stable")].reshape(-1, 2).T
    split = (first < len(learnt)) & (second >= len(learnt))
    chance = 2 * len(learnt) * len(logged) / (len(both) * (len(both) - 1))
    if bdtrc(split.sum() - 1, len(split), chance) > _FALSE_ALARM:
        split[:] = False
    return first[split], second[split] - len(learnt)


def _same_rare_rewards(learnt: Sample, logged: Sample) -> bool:
    """Look for amounts that both sides have, and that hardly recur within either."""
    own, other = _twins(hashed(learnt.reward), hashed(logged.reward))
    return bool(len(own) and np.mean(learnt.arm[own] == logged.arm[other]) > 0.9)


def _same_rare_kinds(learnt: Sample, logged: Sample) -> bool:
    """Look for contexts that each side has once, and that nearly always have the same reward."""
    own, other = _twins(learnt.kind, logged.kind)
    if not len(own):
        return False
    rewards = hashed(logged.reward[other])
    disagreements = (hashed(learnt.reward[own]) != rewards).sum()
    if_shuffled = (1 - _counts(rewards) / len(rewards)).sum()
    return bool(if_shuffled >= _FEWEST_SIGNS and disagreements <= 0.05 * if_shuffled)


def _surprise(sample: Sample) -> tuple[Floats, Floats]:
    """Return -log of each reward's chance: by the best of some predictors, and by none."""
    reward = hashed(sample.reward)
    arm = hashed(sample.arm)
    plain = _counts(reward) / len(reward)
    best = plain
    for given in (arm, sample.kind, _history(reward, 4), _history(_joined(arm, reward), 32)):
        others = _counts(_joined(given, reward)) - 1
        best = np.maximum(best, (others + plain) / _counts(given))
    return -np.log(best), -np.log(plain)


def _history(values: Hashes, length: int) -> Hashes:
    """Hash the values before each row. `length` is a power of 2."""
    history = np.roll(values, 1)
    for power in range(length.bit_length() - 1):
        history = _joined(history, np.roll(history, 2**power))
    return history


def _same_run(learnt: Sample, logged: Sample, surprise: Floats) -> bool:
    """Look for a run of the same arms and rewards, too surprising to turn up anywhere by chance."""
    own = hashed(learnt.arm, learnt.reward)
    other = hashed(logged.arm, logged.reward)
    if np.array_equal(own, other) and surprise.sum() > -np.log(_FALSE_ALARM):
        return True
    needed = np.log(len(own) * len(other) / _FALSE_ALARM)
    so_far = np.concatenate([[0], surprise.cumsum()])
    length = 1
    while length < min(len(own), len(other)):
        own = _joined(own[:-length], own[length:])
        other = _joined(other[:-length], other[length:])
        length *= 2
        if length < 8:  # a few equal amounts may be a coincidence of rounding
            continue
        shared = pd.Index(other).isin(own)
        if not shared.any():
            return False
        if (so_far[length:] - so_far[:-length])[shared].max() > needed:
            return True
    return False


def _is_reordered(learnt: Sample, logged: Sample) -> bool:
    """Tell whether the rows are the same in another order, in counts that no design fixed."""
    if len(learnt.arm) != len(logged.arm) or np.array_equal(learnt.arm, logged.arm):
        return False
    uneven = np.ptp(_counts(hashed(logged.arm))) > 1
    return bool(uneven) and np.array_equal(np.sort(_tokens(learnt)), np.sort(_tokens(logged)))


def _chance_of_closeness(learnt: Sample, logged: Sample) -> float:
    """Bound the chance that separate rows have such equal shares of high rewards, kind by kind.

    For separate rows, one side's count of them is hypergeometric. The bound is Chernoff's, for the
    sum of the counts' squared z-scores.
    """
    reward = np.concatenate([learnt.reward, logged.reward])
    trials = np.concatenate([learnt.trials, logged.trials])
    high = (reward > logged.reward.mean()) * (trials == 1) * 1.0
    counted = trials == 1
    if np.isin(logged.reward, (0, 1)).all():  # so a total counts the high rewards
        high = reward
        counted = (reward % 1 == 0) & (reward >= 0) & (reward <= trials)
    kind = pd.factorize(np.concatenate([learnt.kind, logged.kind]))[0]
    in_log = np.arange(len(kind)) >= len(learnt.kind)
    sums = np.array([np.bincount(kind, x * counted) for x in (trials, in_log, high, high * in_log)])
    rows, drawn, highs, seen = sums
    varies = (drawn > 0) & (drawn < rows) & (highs > 0) & (highs < rows)
    if not varies.any():
        return 1.0
    rows, drawn, highs, seen = sums[:, varies]
    mean = drawn * highs / rows
    variance = mean * (1 - highs / rows) * (rows - drawn) / (rows - 1)
    statistic = ((seen - mean) ** 2 / variance).sum()

    least = np.maximum(drawn + highs - rows, 0)
    sizes = (np.minimum(drawn, highs) - least + 1).astype(np.int64)
    starts = sizes.cumsum() - sizes
    owner = np.arange(len(sizes)).repeat(sizes)
    count = least[owner] + np.arange(len(owner)) - starts[owner]
    log_chance = _log_choose(highs[owner], count) - _log_choose(rows, drawn)[owner]
    log_chance += _log_choose((rows - highs)[owner], drawn[owner] - count)
    square = (count - mean[owner]) ** 2 / variance[owner]
    bounds = [
        tilt * statistic + np.logaddexp.reduceat(log_chance - tilt * square, starts).sum()
        for tilt in np.geomspace(0.03, 3e4, 13)
    ]
    return float(np.exp(min(0, *bounds)))


def _log_choose(total: Floats, taken: Floats) -> Floats:
    return np.asarray(gammaln(total + 1) - gammaln(taken + 1) - gammaln(total - taken + 1))
