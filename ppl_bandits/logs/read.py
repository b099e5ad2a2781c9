"""The public entry point for reading a log."""

import contextlib
import numbers
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl_bandits.inputs.arrays import as_floats
from ppl_bandits.inputs.columns import as_columns, check_declared, is_nominal, split_names
from ppl_bandits.inputs.containers import DataLike, Table, is_list_like, unwrapped, with_levels
from ppl_bandits.inputs.labels import aligned, is_default
from ppl_bandits.inputs.levels import Categories, Levels, check_categories
from ppl_bandits.inputs.names import Places, check_columns, loose, plain_names
from ppl_bandits.inputs.spans import are_spans
from ppl_bandits.logs import cells
from ppl_bandits.logs.arms import read_arms_and_offers
from ppl_bandits.logs.chances import read_chances
from ppl_bandits.logs.levels import check_can_be_levels, labels, open_codes
from ppl_bandits.logs.log import Log, exact_column, unit_rows
from ppl_bandits.logs.notes import NOTES_COLUMN, Notes, read_notes
from ppl_bandits.logs.positions import (
    SLATE_COLUMNS,
    position_column,
    read_positions,
    read_slates,
    shadowed_input,
    unread_position,
)
from ppl_bandits.logs.stray_rows import check_all_are_decisions
from ppl_bandits.logs.tables import read_columns
from ppl_bandits.numerics.batching import take
from ppl_bandits.system.arguments import check_choice, check_number
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, HostArray, Name, Numbers


def read_log(
    path_or_frame: str | os.PathLike[str] | DataLike,
    arm: str = "arm",
    reward: str | Sequence[str] = "reward",
    propensity: str | float | None = None,
    context: Sequence[str] | None = None,
    *,
    arms: DataLike | None = None,
    time: str | None = None,
    eligible: str | None = None,
    chances: str | None = None,
    trials: str | None = None,
    position: str | None = None,
    first_position: int | None = None,
    slate: str | None = None,
    features: DataLike | Sequence[str] | None = None,
    categories: Mapping[str, Sequence[Name]] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8-sig",
) -> Log:
    """Read logged decisions, one a row. A bad or ambiguous cell is an error that names it.

    Parameters
    ----------
    path_or_frame
        A pandas, Polars or Arrow table, or the path of a CSV (compressed or not) or Parquet file.
    arm, reward, propensity, time
        Column names, which match whatever their case, spaces and underscores. A list of rewards
        reaches a model as a dict. `propensity` is the probability with which the logged arm was
        chosen, and may be one number for all rows.
    context
        Columns that reach a model as a dict. Text arrives as codes: see `Log.categories`. A missing
        number arrives as NaN.
    arms
        All the arms, played or not, in the order in which a model numbers them. By default they
        are those of the log that the table came from, or else the sorted names.
    eligible
        A column that lists each row's eligible arms, as lists or as text such as "a|b|c". By
        default every arm in the log was eligible throughout.
    chances
        A column with the chance of every arm that the row could have played, as a dict or as JSON
        such as `{"a": 0.9, "b": 0.1}`. It tells `evaluate` exactly what the log cannot know.
    trials
        A column of counts, such as views. A row then stands for so many occasions, and its reward
        is their total.
    position
        A column with each row's position in its slate. A table from an agent's `to_frame` needs no
        such option. A column `slate_size` says how many positions each slate had.
    first_position
        0 or 1. By default positions count from 0 if one of them is 0, or if `to_frame` wrote them
        so, and else from 1.
    slate
        A column that is the same in the rows of one slate, such as a request's id. By default
        slates are found from a column `id`, the order of the rows, or their times and contexts.
    features
        A table with a row for each arm, or columns that describe the logged arm. Other policies
        can be scored on such columns only if each arm's values never change.
    categories
        The levels of columns that hold names, or "open" for a column of numbers that are names. By
        default a text column is open, with its sorted values and a level for empty cells. Levels
        for the arm's column add to the arms, which stay sorted.
    decimal, dayfirst
        "." or ",", and the order of day and month, for a file that does not show them.
    encoding
        The text encoding of a CSV file.

    Returns
    -------
    Log
        The decisions, ready for `evaluate`, `compare_policies` and `replay`.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> table = pd.DataFrame({"Item ID": ["b", "a"], "click": ["true", "false"]})
    >>> pb.read_log(table, arm="item_id", reward="click").arms
    ['a', 'b']
    """
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("dayfirst", dayfirst, (None, False, True))
    check_choice("first_position", first_position, (None, 0, 1))
    levels = check_categories(categories)
    if arm in levels and levels[arm].open:  # the arms are those of the table in any case
        del levels[arm]
    if arms is not None and arm in levels:
        raise ValueError(f"arms and categories both list the arms. Leave {arm!r} out of the last.")
    roster = None if arms is None else plain_names(arms, "arms")
    source = as_columns("The table", path_or_frame)
    source = aligned(table=source)["table"]
    features = unwrapped("features", features)
    by_arm = isinstance(features, Table | pd.DataFrame)
    contexts = _listed(context, "context")
    described = _listed(None if by_arm else features, "features")
    several = is_list_like(reward)
    rewards = _listed(reward, "reward") if several else [reward]
    if not rewards:
        raise ValueError("reward must name at least one column.")
    constant = _constant_propensity(propensity, source)
    propensity_column: Any = None if constant else propensity
    _check_are_names(source, chances=chances, trials=trials, position=position, slate=slate)
    amounts = [propensity_column, *rewards, *contexts, *described, trials, position]
    named = dict.fromkeys([arm, *amounts, time, eligible, chances, slate])
    wanted: list[Hashable] = [name for name in named if name is not None]
    frame = pd.DataFrame(source) if isinstance(source, dict) else source
    optional: list[Hashable] = [exact_column(arm), NOTES_COLUMN]
    unnamed = [name for name in SLATE_COLUMNS if loose(name) not in map(loose, wanted)]
    table, separator, header = read_columns(frame, wanted, optional + unnamed, encoding)
    others = table[[name for name in unnamed if name in table]]
    table = table.drop(columns=others.columns)
    if table.empty:
        raise ValueError("The table has a header but no rows.")
    inputs = [*contexts, *(features if by_arm else described)]
    # Levels for a column of the table that is not read do no harm.
    unread = set(map(loose, header)).difference(map(loose, [arm, *inputs]))
    levels = {name: x for name, x in levels.items() if loose(name) not in unread}
    check_declared(levels, table=dict.fromkeys([arm, *inputs]))
    notes = _notes(table, needed=roster is None and arm not in levels)
    places = position_column(position, table, others, notes.slates)
    if places is None and (slate is not None or first_position is not None):
        raise ValueError("slate and first_position need positions. Name their column in position=.")
    written_as = shadowed_input(others, context=contexts, features=described)
    for name, label in written_as.items():
        table[name] = others[label]
    for name in (*contexts, *described):
        if name not in levels and (label := written_as.get(name, str(name))) in notes.levels:
            levels[name] = notes.levels[label]
    if notes.arms and roster is None and arm not in levels:
        roster = notes.arms
    numeric = (table[name] for name in amounts if name is not None and name not in levels)
    mark = decimal or cells.decimal_mark(numeric, separator)
    as_text = mark if separator else None  # only a file of text leaves types to be inferred
    declared = levels.pop(arm, None) if roster is None else list(dict.fromkeys(roster))
    counted = [name for name in (*rewards, propensity_column, trials) if name is not None]
    check_all_are_decisions(table, arm, list(dict.fromkeys(counted)), mark, declared)
    names, chosen, offers = read_arms_and_offers(
        table, arm, eligible, declared, as_text, in_order=roster is not None
    )

    # A table that has typed numbers had a reason to hold others as text.
    typed = any(map(cells.is_typed, (table[name] for name in counted)))
    if by_arm:
        fixed = _inputs(_arms_rows(features, arm, names), mark, None, levels, typed=typed)
        own = None
        if fixed is not None:
            own = {name: x[chosen] for name, x in fixed.items()}  # in the user's order
    else:
        own = _inputs(table[described], mark, as_text, levels, typed=typed)
        fixed = _fixed_features(own, chosen, len(names))
    earned: dict[Hashable, Numbers] = {
        name: _floats(column, mark) for name, column in table[rewards].items()
    }
    occasions = _inputs(table[contexts], mark, as_text, levels, typed=typed)
    rows = unit_rows(chosen, occasions, own, earned if several else earned[reward])
    propensities = None
    if constant:
        propensities = np.full(len(table), constant)
    elif propensity_column is not None:
        propensities = _propensities(table[propensity_column], mark)
    all_chances = None
    if chances is not None:
        all_chances, propensities = read_chances(
            table[chances], names, chosen, offers, propensities
        )
    clock = None
    dated = False
    if time is not None:
        clock, dated = cells.times(table[time], mark, dayfirst)
    positions = None
    slates = None
    if places is not None:
        positions = read_positions(places, mark, first_position, notes.slates)
        slates = read_slates(
            positions,
            None if slate is None else table[slate],
            others,
            notes.slates,
            occasion=jax.tree.leaves((clock, occasions)),
            offered=offers.sizes,
            mark=mark,
        )
    unlabelled = separator or (is_default(table.index) and not isinstance(source, pd.DataFrame))
    return Log(
        arms=names,
        categories=levels,
        _batch=rows,
        _offers=offers.with_features(fixed),
        _propensity=propensities,
        _time=clock,
        _dated=dated,
        _in_spans=time is not None and are_spans(table[time]),
        _labels=None if unlabelled else table.index,
        _trials=None if trials is None else _trials(table[trials], mark, earned),
        _extra={} if slate is None else {"id": table[slate].to_numpy()},
        _position=positions,
        _slates=slates,
        _unread_position=unread_position(header, wanted) if places is None else None,
        _chances=all_chances,
        _unanswered=notes.unanswered,
        _roster=roster,
    )


def _notes(table: pd.DataFrame, *, needed: bool) -> Notes:
    """Return what `to_frame` noted. A user who lists the arms has settled any doubt about them."""
    if NOTES_COLUMN in table:
        with contextlib.nullcontext() if needed else contextlib.suppress(ValueError):
            return read_notes(table[NOTES_COLUMN])
    return Notes(arms=[], levels={}, unanswered=0.0)


def _check_are_names(source: object, **options: object) -> None:
    columns = source.columns if isinstance(source, pd.DataFrame) else ()
    for option, name in options.items():
        if name is None or isinstance(name, str):
            continue
        if not (isinstance(name, numbers.Integral) and name in columns):
            raise ValueError(
                f"{option} must be the name of a column, but is of type {type(name).__name__}. "
                "Put the values in the table, and pass their column's name."
            )


def _listed(columns: object, what: str) -> list[Name]:
    if isinstance(columns, str):
        return [columns]
    names = plain_names(() if columns is None else columns, what)
    check_columns(what, names)
    return names


def _constant_propensity(propensity: object, source: object) -> float | None:
    """Return the propensity of every row, unless it names a column, as a whole number may."""
    columns = source.columns if isinstance(source, pd.DataFrame) else ()
    named = isinstance(propensity, numbers.Integral) and propensity in columns
    if named or not isinstance(propensity, numbers.Real):
        return None
    return check_number("propensity", propensity, 0, 1, above=True)


def _propensities(column: pd.Series, mark: str) -> Floats:
    chances = _floats(column, mark)
    bad = (chances <= 0) | (chances > 1)
    if bad.any():
        cells.refuse(column, bad, "a propensity must be above 0 and at most 1.")
    return chances


def _trials(column: pd.Series, mark: str, earned: dict[Hashable, Numbers]) -> Floats:
    trials = cells.whole_numbers(column, mark, "a count of trials")
    for name, total in earned.items():
        bad = (trials == 0) & (total != 0)
        if bad.any():
            cells.refuse(column, bad, f"with no trials, {name!r} must be 0. Correct one of them.")
    return trials


def _floats(column: pd.Series, mark: str) -> Floats:
    return as_floats(f"Column {column.name!r}", cells.numbers(column, mark))


def _arms_rows(features: Table | pd.DataFrame, arm: Hashable, arms: list[Name]) -> pd.DataFrame:
    """Return the row of each of `arms`."""
    names, table = split_names(features, arm if arm in features else "arm")
    frame = pd.DataFrame(table)
    check_columns("features", frame)
    names = plain_names(frame.index if names is None else names, "the arms of features")
    places = Places.of(names).find_written(arms)
    if -1 in places:
        raise ValueError(
            f"features has no row for the arm {arms[places.index(-1)]!r}. Index it by arm, or if "
            f"it has no index, give it a column {arm!r}."
        )
    return frame.iloc[places]


def _inputs(
    table: pd.DataFrame, mark: str, as_text: str | None, levels: Categories, *, typed: bool
) -> dict[Hashable, Numbers] | None:
    """Read columns as numbers or codes, and add the levels that were not declared."""
    arrays: dict[Hashable, Numbers] = {}
    for name, given in table.items():
        column = with_levels(given)
        if name not in levels:
            amounts = _amounts(column, mark, from_text=as_text is not None, typed=typed)
            if amounts is not None:
                arrays[name] = amounts
                continue
            if isinstance(column.dtype, pd.CategoricalDtype):
                levels[name] = Levels.of(name, column.dtype)
            else:
                check_can_be_levels(column)
        known = levels.get(name)
        if known is None or known.open:
            arrays[name], levels[name] = open_codes(column, as_text, known)
        else:
            codes, found = labels(column, as_text, known)
            arrays[name] = np.array(known.codes.find(found))[codes]
    return arrays or None


def _amounts(column: pd.Series, mark: str, *, from_text: bool, typed: bool) -> HostArray | None:
    """Return a column's numbers, with NaN for missing ones, or None if it holds names."""
    if is_nominal(column.dtype) or not cells.is_numeric(column):
        return None
    gaps = cells.gaps(column)
    if gaps.all():
        return np.full(len(column), np.nan)
    present = column[~gaps] if gaps.any() else column
    if cells.are_identifiers(present, mark):
        return None
    remedy = (
        "Correct it, or leave the cell empty if the number is missing. If the column holds names, "
        f"list them in categories={{{column.name!r}: [...]}}, or put 'open' in place of the list."
    )
    values = cells.numbers(present, mark, remedy)
    cells.check_are_amounts(present, mark, from_text=from_text)
    if typed:
        cells.check_are_not_digits(present)
    if not gaps.any():
        return values
    amounts = np.full(len(column), np.nan)
    amounts[~gaps] = as_floats(f"Column {column.name!r}", values)
    return amounts


def _fixed_features(
    own: dict[Hashable, Numbers] | None, chosen: HostArray, num_arms: int
) -> dict[Hashable, Numbers] | None:
    """Return each arm's features, if every arm was played and always with the same ones."""
    played, first = np.unique(chosen, return_index=True)
    if own is None or len(played) < num_arms:
        return None
    constant = all(np.array_equal(x[first][chosen], x, equal_nan=True) for x in own.values())
    return take(own, first) if constant else None
