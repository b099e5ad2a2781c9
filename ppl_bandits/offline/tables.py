"""Reads a user's targets and predictions: by arm, by position and arm, or by row and arm."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.columns import as_columns
from ppl_bandits.inputs.containers import Table, unwrapped
from ppl_bandits.inputs.labels import BY_POSITION, aligned, are_positions, labels_of
from ppl_bandits.inputs.names import Places, check_distinct, loose
from ppl_bandits.logs.log import Log, row_order
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import HostArray


class _ByArm(NamedTuple):
    """Numbers `[1, positions or rows, arms]`, in the order of a log's arms."""

    table: HostArray
    by_position: bool = False

    def by_candidate(self, log: Log) -> HostArray:
        """Return them as `[rows or 1, candidates]`, with 0 for those that are not eligible."""
        offers = log._offers
        table = self.table[log._position] if self.by_position else self.table
        pool = offers.pool if len(offers.arm) > 1 else slice(None)
        return np.asarray(np.take_along_axis(table, offers.arm[pool], -1) * offers.eligible[pool])


def given_rewards(predictions: Any, log: Log) -> HostArray:
    """Return each candidate's expected reward."""
    return _by_arm("predictions", predictions, log, np.nan).by_candidate(log)


def given_chances(target: Any, log: Log) -> HostArray:
    """Return each candidate's chance, under a target of names or of probabilities."""
    if isinstance(target, str | numbers.Number | np.generic):
        if (place := Places.of(log.arms).find_written([target])[0]) < 0:
            raise ValueError(f"The log has no arm {target!r}. Its arms are {log.arms[:20]}.")
        target = np.arange(len(log.arms)) == place
    elif (names := _names_in(unwrapped("target", target), log)) is not None:
        target = pd.get_dummies(names, dtype=float)
    read = _by_arm("target", target, log, 0.0)
    table = read.table
    if (bad := (table < 0).any(-1) | (np.abs(table.sum(-1) - 1) > 1e-4)).any():
        raise ValueError(
            "target must be probabilities that add up to 1, but "
            f"{'position' if read.by_position else 'row'} {bad.argmax()} adds up to "
            f"{table[bad.argmax()].sum():g} or has a negative entry."
        )
    chances = read.by_candidate(log)
    total = chances.sum(-1, keepdims=True)
    for_any_offer = len(table) == 1 or read.by_position
    if (bad := total[:, 0] <= (0 if for_any_offer else 1 - 2e-4)).any():
        raise ValueError(
            f"In row {bad.argmax()}, target plays arms that were not eligible. Give them "
            "probability 0."
        )
    return np.asarray(chances / total)


def _lengths(log: Log) -> range:
    """Return how many entries a table by position may have."""
    if log._position is None or log._slates is None:
        return range(0)
    return range(log._position.max() + 1, log._slates.size.max() + 1)


def _are_arms(labels: Any, log: Log) -> bool:
    return min(Places.of(log.arms).find_written(list(labels)), default=-1) >= 0


def _names_in(target: Any, log: Log) -> "pd.Series[Any] | None":
    """Return a target that names an arm for each row or for each position, if it does."""
    if isinstance(target, Mapping) and len(target) in _lengths(log):
        return pd.Series(target) if all(isinstance(x, str) for x in target.values()) else None
    if not isinstance(target, list | tuple | np.ndarray | pd.Series):
        return None
    kind = pd.api.types.infer_dtype(target, skipna=False)
    if kind in ("string", "categorical"):
        return pd.Series(target)
    if kind != "integer" or len(target) not in _lengths(log) or np.ndim(target) != 1:
        return None
    if len(set(target)) < len(target) or not _are_arms(target, log):
        return None
    if len(target) == len(log.arms) and sorted(target) == [0, 1]:
        raise ValueError(
            f"target {list(target)} could be a slate, or the chances of the two arms. Pass a "
            "slate as pd.get_dummies(slate), and chances as fractions, such as [0.0, 1.0]."
        )
    return pd.Series(target)


def _with_arms_across(given: Any, log: Log, fill: float) -> Any:
    """Turn any labelled table of positions and arms so that it has a column for each arm."""
    lengths = _lengths(log)
    if not lengths:
        return given
    if isinstance(given, pd.Series) and given.index.nlevels == 2 and given.index.is_unique:
        given = given.unstack().fillna(fill)
    elif isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values()):
        given = pd.DataFrame(given).fillna(fill)
    if not isinstance(given, pd.DataFrame) or given.shape[1] not in lengths:
        return given
    if len(given) == len(log) or not _are_arms(given.index, log):
        return given
    named = loose(given.columns.name) == "position" or loose(given.index.name) == "arm"
    only_way = len(given) not in lengths or not _are_arms(given.columns, log)
    return given.T if named or only_way else given


def _by_arm(name: str, given: Any, log: Log, fill: float) -> _ByArm:
    """Match by name where there are names. An arm that a table lacks gets `fill`, if that is 0."""
    given = _with_arms_across(as_columns(name, given), log, fill)
    given = aligned(**{name: given})[name]
    names = None
    if isinstance(given, Mapping):
        names = list(given)
        given = given if any(map(np.iterable, given.values())) else list(given.values())
    elif isinstance(given, pd.Series | pd.DataFrame):
        labels = given.axes[-1]
        # The labels 0, 1, 2, ... are positions only if none of them could be meant as an arm.
        meant = max(Places.of(log.arms).find_written(list(labels)), default=-1) >= 0
        names = list(labels) if meant or not are_positions(labels) else None
    table = as_array(name, Table(given) if isinstance(given, dict) else given).astype(float)
    lengths = _lengths(log)
    by_position = table.ndim == 2 and len(table) in lengths and len(table) != len(log)
    if table.ndim == 2 and (rows := labels_of(given)) is not None:
        if by_position:
            table = table[_position_order(name, rows)]
        elif len(table) == len(log):
            table = table[row_order(name, rows, log)]
    if names is not None:
        table = _in_order_of_arms(name, table, names, log, fill)
    count = len(log.arms)
    if table.ndim == 3 and table.shape[1] == count and table.shape[2] in (lengths or [1]):
        if len(table) == len(log):
            return _ByArm(table[np.arange(len(log)), :, log._position if lengths else 0])
        if len(table) == 1:
            return _ByArm(table[0].T, by_position=bool(lengths))
    if table.shape in ((count,), (len(log), count)) or (by_position and table.shape[1] == count):
        return _ByArm(np.atleast_2d(table), by_position)
    more = ""
    if lengths:
        size = lengths[-1]
        more = f", or by position ({size}, {count}) or ({len(log)}, {count}, {size})"
    elif log._unread_position is not None:
        more = f", unless read_log is given position={log._unread_position!r}"
    raise ValueError(
        f"{name} must have shape ({count},) or ({len(log)}, {count}){more}, in the order of "
        f"log.arms, but has {table.shape}."
    )


def _position_order(name: str, labels: pd.Index) -> HostArray:
    """Return the order of labels that count the positions from 0 or from 1."""
    written = pd.to_numeric(pd.Series(list(labels)), errors="coerce").to_numpy(float)
    order = np.argsort(written)
    if written.min() not in (0, 1) or (np.diff(written[order]) != 1).any():
        raise ValueError(
            f"{name} has a row for each position, so its labels must count them from 0 or from 1, "
            f"but they are {list(labels)[:20]}. {BY_POSITION}"
        )
    return order


def _in_order_of_arms(
    name: str, table: HostArray, names: list[Any], log: Log, fill: float
) -> HostArray:
    check_distinct(names, f"The arms of {name}")
    places = np.array(Places.of(names).find_written(log.arms))
    stray = np.setdiff1d(np.flatnonzero(np.atleast_2d(table).any(0)), places)
    if fill == 0 and stray.size:
        fault = f"plays {names[stray[0]]!r}, which the log lacks"
    elif fill != 0 and places.min() < 0:
        fault = f"lacks the arm {log.arms[places.argmin()]!r}"
    else:
        fault = ""
    if fault or not names:
        raise ValueError(
            f"{name} {fault or 'is empty'}. The log's arms are {log.arms[:20]}. {BY_POSITION}"
        )
    return np.where(places < 0, fill, table[..., places])
