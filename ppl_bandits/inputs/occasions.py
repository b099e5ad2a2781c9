"""Reads `weight` and `trials`, which say how many occasions each row stands for."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.inputs.arrays import as_array, as_floats
from ppl_bandits.inputs.columns import count_rows
from ppl_bandits.system import trees
from ppl_bandits.types import Columns, Floats, HostArray, Integers

COUNTING = ("weight", "trials")
MAX_REPEATED = 2**20
"""The most rows that are made by repeating weighted ones."""


class Occasions(NamedTuple):
    """What a user said of some rows. Every array starts `[rows]`."""

    row: Integers
    """Each row's number in the user's data."""
    reward: Columns
    """With `trials`, the totals, as floats."""
    weight: Floats
    trials: Floats | None

    @property
    def counts(self) -> Floats:
        """How many occasions each row stands for."""
        return self.weight if self.trials is None else self.weight * self.trials

    @property
    def mean_reward(self) -> Columns:
        """The reward for each occasion, on average."""
        if (trials := self.trials) is None:
            return self.reward
        mean: Columns = trees.mapped(lambda total: (total.T / trials).T, self.reward)
        return mean

    def counted(self) -> "Occasions":
        """Leave out the rows that stand for no occasion."""
        return self if self.counts.all() else trees.take(self, self.counts > 0)

    def of_trials(self, place: int) -> str:
        """Return the words that follow the reward of a row in a message."""
        return "" if self.trials is None else f" (the total of {self.trials[place]:,.0f} trials)"


def read_occasions(weight: object, trials: object, reward: Columns, **inputs: object) -> Occasions:
    """Check `aligned` weights and trials, each a number or a column, against encoded rows."""
    given = {"weight": weight, "trials": trials}
    arrays = {name: _numbers(name, x) for name, x in given.items() if x is not None}
    columns = {name: x for name, x in arrays.items() if x.ndim}
    encoded = dict(sorted({"reward": reward, **inputs}.items()))
    count = count_rows(**encoded, **columns)
    weight = np.full(count, arrays.get("weight", 1.0))
    if trials is not None:
        trials = np.full(count, arrays["trials"])
        reward = trees.mapped(lambda total: _totals(total, trials), reward)
    occasions = Occasions(row=np.arange(count), reward=reward, weight=weight, trials=trials)
    with np.errstate(over="ignore"):
        if np.isinf(occasions.counts.sum()):
            raise ValueError("The weights add up to more than a float can hold. Scale them down.")
    return occasions


def _numbers(name: str, given: object) -> Floats:
    column = np.iterable(given) and not isinstance(given, str)
    array = as_floats(name, as_array(name, given if column else [given]))
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be one number, or one for each row, but has shape {array.shape}. Pass "
            "a single column."
        )
    bad = array < 0
    if name == "trials":
        bad |= array % 1 != 0
        rule = "a whole number that is not negative"
        fix = "Correct it, or pass a fraction as weight="
    else:
        rule = "0 or more"
        fix = "Use 0 to leave a row out"
    if bad.any():
        where = f"row {bad.argmax()} holds" if column else "is"
        raise ValueError(f"{name} must be {rule}, but {where} {array[bad.argmax()]}. {fix}.")
    return array if column else array.reshape(())


def _totals(reward: HostArray, trials: HostArray) -> Floats:
    nonzero = reward.any(axis=tuple(range(1, reward.ndim)))
    bad = (trials == 0) & nonzero
    if bad.any():
        row = bad.argmax()
        raise ValueError(
            f"The reward {reward[row].tolist()} in row {row} is the total of 0 trials, so it must "
            "be 0. Correct the reward or the trials."
        )
    return as_floats("reward", reward)


def repetitions(counts: HostArray, reason: str) -> Integers:
    """Return the index that repeats each row as often as it counts; `reason` says what for."""
    if (bad := counts % 1 != 0).any():
        raise ValueError(
            f"{reason}, so a row cannot count {counts[bad.argmax()]:g} times. Pass whole numbers "
            "as weight."
        )
    if counts.sum() > max(MAX_REPEATED, len(counts)):
        raise ValueError(
            f"{reason}, and {counts.sum():,.0f} of them are past the limit of {MAX_REPEATED:,} for "
            "one call. Pass fewer."
        )
    return np.arange(len(counts)).repeat(counts.astype(np.int64))


def tallied(tally: HostArray, places: HostArray, counts: HostArray) -> HostArray:
    """Return a tally with more counts. It stays in integers for as long as they can hold it."""
    whole = not (counts % 1).any() and float(tally.max()) + counts.sum() < 2.0**62
    result = tally.astype(tally.dtype if whole else float)
    np.add.at(result, places, counts.astype(result.dtype))
    return result
