"""Refuses rows that people add to a table and that are no decisions: totals, units and headers."""

import re
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ppl_bandits.inputs.names import Places, loose
from ppl_bandits.logs import cells
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Name

_TOTAL = re.compile(r"(grand |sub-?|overall )?(totals?|sum)|totale|totaal|gesamt|summe|suma|合計")
_AVERAGE = re.compile(r"average|avg|mean|all|overall")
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
        shown = table[[arm, *amounts]].iloc[place].tolist()
        raise ValueError(
            f"The table's row {table.index[place]} holds {shown}, which looks like a row of {kind} "
            "and not a decision. Delete it, or if it is one, list all the arms in arms=[...]."
        )


def may_be_taken_for_stray(arms: Sequence[Name]) -> bool:
    """Tell whether a row of one of these arms could be refused for its name alone."""
    return any(_TOTAL.fullmatch(word) or word.endswith(" total") for word in map(_word, arms))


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
    for code, word in enumerate(words):
        first, _, last = word.rpartition(" ")
        subtotal = last == "total" and first in present  # as a spreadsheet labels them
        if suspect[code] and (subtotal or _TOTAL.fullmatch(word)):
            yield int(np.argmax(codes == code)), "totals"
        if undeclared[code] and loose(word) == loose(arm):  # as where files were joined
            place = int(np.argmax(codes == code))
            if all(loose(table[name].iloc[place]) == loose(name) for name in amounts):
                yield place, "column names"
    places = range(len(table))
    for place in sorted({*places[:_NEAR_THE_EDGE], *places[-_NEAR_THE_EDGE:]}):
        if not suspect[codes[place]]:
            continue
        word = words[codes[place]]
        labels = [table.index[place], *(() if word else table.iloc[place])]
        if any(_TOTAL.fullmatch(_word(label)) for label in labels):
            yield place, "totals"
        if place == 0 and _holds_units(table[list(amounts)], mark):
            yield place, "units"
        unnamed = not word or bool(_AVERAGE.fullmatch(word))
        if unnamed or len(table) >= 2 * len(names):
            for name in amounts:
                yield from _summaries(table[name], mark, place, or_mean=unnamed)


def _word(cell: object) -> str:
    return "" if pd.isna(cell) is True else str(cell).casefold().strip(" :.*()[]")


def _holds_units(amounts: pd.DataFrame, mark: str) -> bool:
    """Tell whether the first row has text and no number, above a row of numbers."""
    numeric = amounts.iloc[:2].map(lambda cell: cells.is_number(cell, mark)).to_numpy()
    has_text = any(map(_word, amounts.iloc[0]))
    return bool(len(numeric) > 1 and has_text and not numeric[0].any() and numeric[1].all())


def _summaries(
    column: pd.Series, mark: str, place: int, *, or_mean: bool
) -> Iterator[tuple[int, str]]:
    """Yield the row if its number is the sum of all the others, or their mean."""
    values = cells.numbers_or_nan(column, mark)
    others = np.delete(values, place)
    if np.count_nonzero(others) < _FEWEST_SUMMED or not values[place]:
        return
    if np.isclose(values[place], others.sum(), rtol=1e-6, atol=0):
        yield place, "totals"
    if or_mean and values[place] not in others and np.isclose(values[place], others.mean(), 0.01):
        yield place, "averages"
