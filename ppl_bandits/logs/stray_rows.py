"""Refuses rows that people add to a table and that are no decisions: totals, units and headers."""

import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ppl_bandits.inputs.names import Places, loose
from ppl_bandits.logs import cells
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, Floats, Name

_TOTAL = re.compile(
    r"(grand |sub-?|overall )?(totals?|sum)|totale|totaal|gesamt|summe|summ?a|итого|合[計计]|总计"
)
_MAY_SUM_UP = re.compile(rf"^$|\b({_TOTAL.pattern}|all|overall|combined|average|avg|mean)\b")
"""Names that a real arm may have too, so that the numbers must decide."""
_NEAR_THE_EDGE = 3  # rows
_FEWEST_SUMMED = 4  # among fewer numbers, one may be the sum of the others by chance


def check_all_are_decisions(
    table: pd.DataFrame,
    arm: Hashable,
    amounts: Sequence[Hashable],
    mark: str,
    declared: Sequence[Name] | None,
) -> None:
    """Raise about a row that describes the others.

    `amounts` are the columns that must hold numbers. A `declared` arm is taken at its word.
    """
    for place, kind in _strays(table, arm, amounts, mark, declared):
        shown = table[[arm, *amounts]].iloc[place : place + 1].to_numpy(object)[0].tolist()
        raise ValueError(
            f"The table's row {table.index[place]} holds {shown}, which looks like a row of {kind} "
            "and not a decision. Delete it, or if it is one, list all the arms in arms=[...]."
        )


def may_be_taken_for_stray(arms: Sequence[Name]) -> bool:
    """Tell whether the name of one of these arms casts doubt on its rows."""
    return any(_MAY_SUM_UP.search(_word(name)) for name in arms)


def _strays(
    table: pd.DataFrame,
    arm: Hashable,
    amounts: Sequence[Hashable],
    mark: str,
    declared: Sequence[Name] | None,
) -> Iterator[tuple[int, str]]:
    """Yield the place of each such row, and what it holds."""
    codes, names = cells.distinct(table[arm])
    words = list(map(_word, names))
    present = set(words)
    undeclared = np.less(Places.of(declared or ()).find_written(names), 0)
    # Most real arms are played more than once.
    suspect = undeclared & ((np.bincount(codes) == 1) | np.equal(words, ""))
    doubtful = [
        code
        for code, word in enumerate(words)
        if undeclared[code] and (_MAY_SUM_UP.search(word) or loose(word) == loose(arm))
    ]
    places = range(len(table))
    near = {*places[:_NEAR_THE_EDGE], *places[-_NEAR_THE_EDGE:]}
    edges = sorted(place for place in near if suspect[codes[place]])
    numbers: list[Floats] = []
    if edges or codes[0] in doubtful or codes[-1] in doubtful:  # reading them takes time
        numbers = [cells.numbers_or_nan(table[name], mark) for name in amounts]
    for code in doubtful:
        own = codes == code
        place = int(own.argmax())
        first, _, last = words[code].rpartition(" ")
        subtotal = last == "total" and first in present  # as a spreadsheet labels them
        if suspect[code] and (subtotal or _TOTAL.fullmatch(words[code])):
            yield place, "totals"
        if any(_sum_up(own, x) or _sum_up(own[::-1], x[::-1]) for x in numbers):
            yield place, "totals"
        if all(loose(table[name].iloc[place]) == loose(name) for name in (arm, *amounts)):
            yield place, "column names"  # as where files were joined
    for place in edges:
        word = words[codes[place]]
        labels = [table.index[place], *(() if word else table.iloc[place])]
        if any(_TOTAL.fullmatch(_word(label)) for label in labels):
            yield place, "totals"
        if place == 0 and _holds_units(table.drop(columns=[arm]), numbers):
            yield place, "units"
        filled = sum(bool(_word(cell)) for cell in table.iloc[place])
        if filled == 0 or (filled == 1 and table.shape[1] > 2 and place == places[-1]):
            yield place, "notes"
        unnamed = codes[place] in doubtful
        if unnamed or len(table) >= 2 * len(names):
            for values in numbers:
                yield from _summaries(values, place, or_mean=unnamed)


def _word(cell: object) -> str:
    text = "" if pd.isna(cell) is True else unicodedata.normalize("NFKC", str(cell))
    return text.casefold().strip(" :.*()[]")


def _sum_up(own: Booleans, values: Floats) -> bool:
    """Tell whether each of some rows holds the sum of the rows since the last of them."""
    if not own[-1]:
        return False
    ends = np.flatnonzero(own)
    starts = np.append(0, ends[:-1] + 1)
    if (ends - starts).min() < 2:
        return False
    others = np.where(own, 0, values)
    # Clicks of 0, 1 and 1 add up by chance, but a true total exceeds its parts.
    exceeds = np.abs(values[ends]) > np.maximum.reduceat(np.abs(others), starts)
    sums = np.add.reduceat(others, starts)
    return bool(exceeds.any() and np.allclose(values[ends], sums, rtol=1e-6, atol=0))


def _holds_units(table: pd.DataFrame, numbers: list[Floats]) -> bool:
    """Tell whether the first row has text and no number, above a row of numbers."""
    if len(table) < 2 or not any(map(_word, table.iloc[0])):
        return False
    return all(np.isnan(values[0]) and not np.isnan(values[1]) for values in numbers)


def _summaries(values: Floats, place: int, *, or_mean: bool) -> Iterator[tuple[int, str]]:
    """Yield the row if its number is the sum of all the others, or their mean."""
    others = np.delete(values, place)
    if np.count_nonzero(others) < _FEWEST_SUMMED or not values[place] or values[place] in others:
        return
    if np.isclose(values[place], others.sum(), rtol=1e-6, atol=0):
        yield place, "totals"
    if or_mean and np.isclose(values[place], others.mean(), rtol=0.01):
        yield place, "averages"
