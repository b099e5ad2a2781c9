"""Says which rows of a log were shown together, and works that out where a table does not say."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, HostArray, Integers

SIZE_COLUMN = "slate_size"

_MOST_REPEATS = 0.1  # the share of a key's rows that may repeat a position, as returning ids do
_MOST_RUNS = 1.25  # for each row in the commonest position. Shuffled rows have at least 1.5


class Slates(NamedTuple):
    """What a log with positions knows of its slates."""

    number: Integers
    """Each row's slate `[rows]`, counted from 0 with no gaps."""
    size: Integers
    """How many positions each row's slate had `[rows]`, with any that the log lacks."""
    stated: bool = False
    """Whether the sizes were given, and not taken from the rows."""
    whole: bool = False
    """Whether the rows of a slate are known to repeat its one reward."""
    solved: bool = False
    """Whether a solver chose how many arms to play, along with the arms."""

    def followed(self, position: Integers) -> Booleans:
        """Tell for each row whether the log has the next position of its slate."""
        place = self.number * (position.max() + 2) + position
        return np.isin(place + 1, place)


def slate_numbers(
    position: Integers,
    named: HostArray | None,
    ids: HostArray | None,
    occasion: Sequence[HostArray],
) -> Integers:
    """Return each row's slate, by the first sign that shows it. With none, each row is alone.

    `named` is a column that the user has said to mark slates, and `ids` one that may. `occasion`
    holds the time and the context.
    """
    for column in (named, ids):
        found = None if column is None else _by_key(position, [column])
        if found is not None:
            return found
    counts = np.bincount(position)
    starts = np.append(True, np.diff(position) <= 0)
    if named is not None:
        starts[1:] |= named[1:] != named[:-1]
    if starts.sum() <= _MOST_RUNS * counts.max():
        return np.asarray(starts.cumsum() - 1)
    if named is not None:
        return _codes([named, _turns([named, position])])
    if occasion and (found := _by_key(position, occasion)) is not None:
        return found
    # A table with a column for each position comes out sorted by position when it is melted.
    if (np.diff(position) >= 0).all() and np.ptp(counts[counts > 0]) == 0:
        return _turns([position])
    return np.arange(len(position))


def _by_key(position: Integers, columns: Sequence[HostArray]) -> Integers | None:
    """Return the slates that some columns mark, if rows share values but hardly ever a position."""
    key = _codes(columns)
    turn = _turns([key, position])
    if key.max() + 1 == len(key) or (turn > 0).mean() > _MOST_REPEATS:
        return None
    return _codes([key, turn])


def _codes(columns: Sequence[HostArray]) -> Integers:
    """Give rows the same number if they are equal in every column."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        own, values = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + own)[0]
    return codes


def _turns(columns: Sequence[HostArray]) -> Integers:
    """Return how many earlier rows equal each in every column."""
    codes = _codes(columns)
    return np.asarray(pd.Series(codes).groupby(codes).cumcount())


def sizes_shown(position: Integers, number: Integers, offered: Integers) -> Integers:
    """Return the size of each row's slate: its own rows, unless the log is a sample of rows.

    Then every slate counts as the longest, as far as so many arms were `offered`.
    """
    rows = np.bincount(number)[number]
    if (position < rows).all():
        return np.asarray(rows)
    return np.asarray(np.maximum(np.minimum(position.max() + 1, offered), position + 1))
