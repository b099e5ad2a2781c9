"""Matches the rows of pandas objects by their labels, which are never ignored.

pandas gives any evenly spaced whole numbers a `RangeIndex`, so the type of an index says nothing.
Only the labels 0, 1, 2, ... in that order can be mere positions. Beside the same numbers in another
order, pairing by label and by position are both plausible and disagree, so that is refused.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_bandits.inputs.containers import Table, unwrapped
from ppl_bandits.inputs.names import Places
from ppl_bandits.system.lazy import pd

_Labelled = pd.Series | pd.DataFrame

BY_POSITION = "To pair them by position, pass .to_numpy(), or a table's .to_dict('list')."


def are_positions(labels: pd.Index) -> bool:
    """Tell whether labels are 0, 1, 2, ... in that order."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def are_row_numbers(labels: pd.Index) -> bool:
    """Tell whether labels are like those that a default index leaves after a filter or a sort."""
    return labels.name is None and labels.dtype.kind in "iu"


def is_default(labels: pd.Index | None) -> bool:
    """Tell whether an index is the one that pandas makes up. One with a name was meant."""
    return labels is not None and labels.name is None and are_positions(labels)


def _either_way(default: str, other: str) -> ValueError:
    return ValueError(
        f"{default} has the default index 0, 1, 2, ..., and {other} has those numbers in another "
        f"order, so they could be paired by position or by label. {BY_POSITION} To pair them by "
        f"label, put both in one order, or name the index of {default} with .rename_axis('key')."
    )


def follows(name: str, labels: pd.Index, keys: Sequence[Hashable], what: str) -> bool:
    """Tell whether `labels` are only the positions of an entry for each of `keys`."""
    if len(labels) != len(keys) or not is_default(labels):
        return False
    if keys != list(labels) and set(keys) == set(labels):
        raise _either_way(name, f"the list of {what.removeprefix('the ')}")
    return True


def check_unlabelled(name: str, data: object) -> None:
    """Raise if `data` has labels, which would be ignored since it is read by position."""
    data = unwrapped(name, data)
    labelled = isinstance(data, Table)
    if isinstance(data, pd.Series | pd.DataFrame):
        labelled = any(list(axis) != list(range(len(axis))) for axis in data.axes)
    if labelled:
        raise ValueError(
            f"{name} is read by position, so its labels would be ignored. Put it in the order of "
            "the arms or features, and pass its .to_numpy()."
        )


def _parts(name: str, data: object) -> Iterator[tuple[str, object]]:
    if isinstance(data, Mapping):
        yield from ((f"{name}[{key!r}]", part) for key, part in data.items())
    elif data is not None:
        yield name, data


def _each_part(function: Callable[[Any], _Labelled], data: object) -> Any:
    """Apply `function` to a pandas object, or to those among the columns of a dict."""
    if isinstance(data, dict):
        return type(data)({key: _each_part(function, part) for key, part in data.items()})
    return function(data) if isinstance(data, pd.Series | pd.DataFrame) else data


def labels_of(data: object) -> pd.Index | None:
    """Return the row labels of an input that is `aligned`, if it has any."""
    for _, part in _parts("", data):
        if isinstance(part, pd.Series | pd.DataFrame):
            return part.index
    return None


def reordering(labels: pd.Index, wanted: pd.Index) -> NDArray[np.intp] | None:
    """Return the positions that put `labels` in the order `wanted`, if they are the same ones."""
    if labels.equals(wanted):
        return np.arange(len(labels))
    if len(labels) != len(wanted) or not (labels.is_unique and wanted.is_unique):
        return None
    order = labels.get_indexer(wanted)
    return order if (order >= 0).all() else None


def matching(name: str, labels: pd.Index, other: str, wanted: pd.Index) -> NDArray[np.intp] | None:
    """Return the positions that put the rows of `name` in the order of `other`'s, if they move."""
    if labels.equals(wanted):
        return None
    if len(labels) != len(wanted):
        raise unequal_lengths({other: len(wanted), name: len(labels)})
    order = reordering(labels, wanted)
    fresh = is_default(labels) or is_default(wanted)
    if order is not None and fresh:
        if is_default(labels):
            raise _either_way(name, other)
        raise _either_way(other, name)
    if order is None and not (fresh and are_row_numbers(labels) and are_row_numbers(wanted)):
        raise ValueError(
            f"The rows of {other} and {name} have different labels, {_some(wanted)} and "
            f"{_some(labels)}, or repeated ones in another order. Give them the same index. "
            f"{BY_POSITION}"
        )
    return order


def aligned(**given: object) -> dict[str, Any]:
    """Unwrap inputs that describe the same rows, and order them as the first with labels."""
    given = {name: unwrapped(name, data) for name, data in given.items()}
    parts = dict(part for name, data in given.items() for part in _parts(name, data))
    labels = {n: x.index for n, x in parts.items() if isinstance(x, pd.Series | pd.DataFrame)}
    if len(labels) < 2:
        return given
    first = min(labels, key=lambda name: is_default(labels[name]))
    wanted = labels[first]
    moved = [n for n, own in labels.items() if matching(n, own, first, wanted) is not None]
    if not moved:
        return given
    for name, part in parts.items():
        by_position = is_default(labels[name]) if name in labels else np.iterable(part)
        if by_position:
            raise ValueError(
                f"The rows of {first} and {moved[0]} are labelled in different orders, and {name} "
                "has no labels to tell which it follows. Put them in one order."
            )
    return {
        name: _each_part(lambda x: x.iloc[reordering(x.index, wanted)], data)
        for name, data in given.items()
    }


def unequal_lengths(lengths: dict[str, int]) -> ValueError:
    """Return the error for inputs that do not describe the same number of rows."""
    counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
    return ValueError(f"Every input needs the same length, one entry a row, but {counts}.")


def could_be(labels: pd.Index, names: Sequence[Hashable]) -> bool:
    """Tell whether labels are of a kind to be such names: any text, or numbers among numbers."""
    if any(isinstance(label, str) for label in labels):
        return True
    numeric = any(isinstance(label, int | float | np.number) for label in labels)
    return numeric and not all(isinstance(name, str) for name in names)


def in_order_of(
    name: str, data: object, keys: Sequence[Hashable], what: str, fix: str = BY_POSITION
) -> Any:
    """Return the rows of labelled `data` in the order of `keys`, which are `what`."""
    labels = labels_of(data)
    assert labels is not None
    if list(labels) == keys or follows(name, labels, keys, what):
        return data
    order = Places.of(labels).find(keys)
    if set(order) != set(range(len(labels))):
        raise ValueError(
            f"{name} is labelled {_some(labels)}, but {what} are {_some(keys)}. Label it by "
            f"exactly those. {fix}"
        )
    return _each_part(lambda part: part.iloc[order], data)


def check_not_by_arm(arm: Any, others: Mapping[str, object]) -> None:
    """Raise for an input that is indexed by arm, beside arms that it is paired with by position."""
    rows = labels_of(arm)
    for name, data in others.items():
        labels = labels_of(data)
        if labels is None or (rows is not None and rows.equals(labels)):
            continue
        if are_positions(labels) or not labels.is_unique:
            continue
        names = list(arm)
        own = set(labels)
        textual = all(isinstance(label, str) for label in own)
        # Numbers may be mere row numbers, so they must be exactly the arms.
        by_arm = own >= set(names) if textual else own == set(names)
        if by_arm and list(labels) != names:
            raise ValueError(
                f"{name} is labelled by arm, in another order than arm lists them. Pass "
                f"{name}.loc[arm]. {BY_POSITION}"
            )


def in_numbered_order(name: str, data: object) -> Any:
    """Order an input with a row for each numbered arm by its labels, if they are those numbers."""

    def ordered(part: _Labelled) -> _Labelled:
        order = reordering(part.index, pd.RangeIndex(len(part)))
        return part if order is None else part.iloc[order]

    return _each_part(ordered, aligned(**{name: data})[name])


def _some(names: pd.Index | Sequence[Hashable]) -> str:
    shown = [repr(x.item() if isinstance(x, np.generic) else x) for x in names[:5]]
    if len(names) > 5:
        shown.append("...")
    return f"[{', '.join(shown)}]"
