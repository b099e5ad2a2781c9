"""The public entry point for reading a log."""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.logs import cells
from ppl_bandits.logs.inputs import Categories, check_categories, plain_names
from ppl_bandits.logs.log import Log, Offers, sorted_names, unit_rows
from ppl_bandits.logs.tables import read_columns
from ppl_bandits.numerics.arguments import check_choice
from ppl_bandits.numerics.batching import take


def read_log(
    path_or_frame: Any,
    arm: str = "arm",
    reward: str = "reward",
    propensity: str | None = None,
    context: Sequence[str] | None = None,
    *,
    time: str | None = None,
    eligible: str | None = None,
    features: Sequence[str] | pd.DataFrame | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8-sig",
) -> Log:
    """Read logged decisions, one a row. A bad or ambiguous cell is an error that names it.

    Parameters
    ----------
    path_or_frame
        A DataFrame, or the path of a CSV file (compressed or not) or a Parquet file.
    arm, reward, propensity, time
        Column names, which match whatever their case, spaces and underscores. `propensity` is
        the probability with which the logged arm was chosen.
    context
        Columns that reach a model as a dict. Text arrives as codes: see `Log.categories`.
    eligible
        A column that lists each row's eligible arms, as lists or as text such as "a|b|c". By
        default every arm in the log was eligible throughout.
    features
        A DataFrame indexed by arm, or columns that describe the logged arm. Other policies can
        be scored on such columns only if each arm's values never change.
    categories
        The levels of text columns, the arm's included. By default they are the sorted values.
    decimal, dayfirst
        "." or ",", and the order of day and month, for a file that does not show them.
    encoding
        The text encoding of a CSV file.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> table = pd.DataFrame({"Item ID": ["b", "a"], "click": ["true", "false"]})
    >>> pb.read_log(table, arm="item_id", reward="click").arms
    ['a', 'b']
    """
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("dayfirst", dayfirst, (None, False, True))
    levels, by_arm = check_categories(categories), isinstance(features, pd.DataFrame)
    contexts, described = (
        _listed(context, "context"),
        [] if by_arm else _listed(features, "features"),
    )
    single = [name for name in (arm, reward, propensity, time, eligible) if name is not None]
    table, separator = read_columns(
        path_or_frame, list(dict.fromkeys(single + contexts + described)), encoding
    )
    if table.empty:
        raise ValueError("The table has a header but no rows.")
    numeric = [
        n for n in (propensity, reward, *contexts, *described) if n is not None and n not in levels
    ]
    mark = decimal or cells.decimal_mark((table[name] for name in numeric), separator)

    codes, played = cells.labels(table[arm], mark, levels.get(arm))
    if (
        arm not in levels
        and str(played[codes[-1]]).casefold() == "total"
        and (codes == codes[-1]).sum() == 1
    ):
        cells.refuse(table[arm], codes == codes[-1], "it looks like a row of totals. Delete it.")
    pool, pools = (
        (np.zeros(len(table), int), [])
        if eligible is None
        else _pools(table[eligible], played, mark)
    )
    arms = sorted_names(
        {*played, *levels.pop(arm, ()), *(name for names in pools for name in names)}
    )
    number = {name: place for place, name in enumerate(arms)}
    chosen = np.array([number[name] for name in played])[codes]
    offers = Offers.of(pool, [[number[name] for name in names] for names in pools or [arms]])
    if not (allowed := offers.places(chosen) >= 0).all():
        cells.refuse(table[arm], ~allowed, f"that arm is not listed in the row's {eligible!r}.")

    own = _inputs(table[described], mark, levels)
    fixed = _fixed_features(own, chosen, len(arms))
    if isinstance(features, pd.DataFrame):
        if absent := [name for name in arms if name not in features.index]:
            raise ValueError(f"features has no row for the arm {absent[0]!r}. Index it by arm.")
        fixed = _inputs(
            features.loc[plain_names(features.index, "the index of features")].loc[arms],
            mark,
            levels,
        )
        own = fixed and {name: x[chosen] for name, x in fixed.items()}  # in the user's order
    rows = unit_rows(
        chosen, _inputs(table[contexts], mark, levels), own, cells.numbers(table[reward], mark)
    )
    chances = None if propensity is None else cells.numbers(table[propensity], mark)
    if chances is not None and (bad := (chances <= 0) | (chances > 1)).any():
        cells.refuse(table[propensity], bad, "a propensity must be above 0 and at most 1.")
    clock, dated = (None, False) if time is None else cells.times(table[time], mark, dayfirst)
    return Log(arms, levels, rows, offers.with_features(fixed), chances, clock, dated)


def _listed(columns: Any, what: str) -> list[Any]:
    return (
        [columns]
        if isinstance(columns, str)
        else plain_names(() if columns is None else columns, what)
    )


def _inputs(table: pd.DataFrame, mark: str, levels: Categories) -> dict[Any, Any] | None:
    """Read columns as numbers or codes, and add the levels that were not declared."""
    arrays: dict[Any, Any] = {}
    for key, column in table.items():
        name: Any = key
        if name not in levels and cells.is_numeric(column):
            values = cells.numbers(column, mark)
            # Whole numbers become integers, so that a model can index by them.
            whole = (values % 1 == 0).all() and np.abs(values).max() < 2**53
            arrays[name] = values.astype(np.int64) if whole else values
            continue
        if name not in levels and isinstance(column.dtype, pd.CategoricalDtype):
            levels[name] = plain_names(column.dtype.categories, f"the levels of {name!r}")
        if name not in levels:
            cells.check_no_units(column)
        codes, found = cells.labels(column, mark, levels.get(name))
        order = {
            level: code
            for code, level in enumerate(levels.setdefault(name, sorted_names({*found})))
        }
        arrays[name] = np.array([order[label] for label in found])[codes]
    return arrays or None


def _fixed_features(own: dict[Any, Any] | None, chosen: NDArray[Any], num_arms: int) -> Any:
    """Return each arm's features, if every arm was played and always with the same ones."""
    played, first = np.unique(chosen, return_index=True)
    if own is None or len(played) < num_arms:
        return None
    return take(own, first) if all((x[first][chosen] == x).all() for x in own.values()) else None


def _pools(column: pd.Series, played: list[Any], mark: str) -> tuple[NDArray[Any], list[list[Any]]]:
    """Return each row's pool, and the distinct pools as lists of names."""
    hashable = column.map(lambda c: tuple(c) if isinstance(c, list | set | np.ndarray) else c)
    pool, distinct = pd.factorize(hashable, use_na_sentinel=False)
    spelling = {str(name).casefold(): name for name in played}
    known, pools, textual = set(played), [], all(isinstance(name, str) for name in played)
    for code, cell in enumerate(distinct):
        parts = [] if pd.isna(cell) is True else _parts(cell, spelling)
        if not parts:
            cells.refuse(column, pool == code, "it must list at least one eligible arm.")
        found = (
            name if name in known else spelling.get(str(name).casefold(), name)
            for name in (parts if textual else cells.names(parts, mark))
        )
        pools.append(sorted_names(set(found)))
    return pool, pools


def _parts(cell: Any, spelling: dict[str, Any]) -> list[Any]:
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, tuple) else [cell]
    text = cell.strip()
    if text.casefold() in spelling:
        return [text]
    if text.startswith(("[", "(", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            if "," in text:
                return list(ast.literal_eval(text))
        text = text[1:-1]
    separator = next((re.escape(s) for s in "|;," if s in text), r"\s+(?=(?:[^']*'[^']*')*[^']*$)")
    return [part.strip().strip("'\"") for part in re.split(separator, text) if part.strip()]
