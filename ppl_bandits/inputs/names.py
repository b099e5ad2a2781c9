"""The names of arms, levels, columns and decisions, and how they are looked up."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from ppl_bandits.inputs.containers import MAX_LISTED, listed
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Name

_T = TypeVar("_T")
_NOT_TEXT = re.compile("[\0\r\x1f\ud800-\udfff]")


def check_num_arms(num_arms: object) -> int:
    """Return `num_arms` as an int, or raise unless it is within the limit."""
    return check_integer("num_arms", num_arms, 1, MAX_LISTED)


def normal_form(name: _T) -> _T | str:
    """Return text in Unicode's composed form, in which equal letters compare equal."""
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def plain_name(name: object, what: str) -> Name:
    """Return a name as a plain string or number, which any file format can hold."""
    if isinstance(name, np.generic) and name.dtype.kind not in "mM":
        name = name.item()
    if not isinstance(name, str | int | float) or name != name:
        raise ValueError(f"{what} must be a string or a number, but got {name!r}.")
    return name


def plain_names(names: object, what: str) -> list[Name]:
    """Return a list of distinct plain names."""
    plain = [plain_name(name, f"Each of {what}") for name in listed(what, names)]
    check_distinct(plain, what)
    return plain


def check_distinct(names: Iterable[Hashable], what: str) -> None:
    """Raise if a name is listed twice, in any Unicode normal form."""
    seen = set()
    for name in map(normal_form, names):
        if name in seen:
            raise ValueError(f"{what} must be distinct, but '{name}' is listed twice.")
        seen.add(name)


def check_writable(names: Iterable[object]) -> None:
    """Raise for an arm's name that a CSV file cannot hold."""
    for name in names:
        if isinstance(name, str) and _NOT_TEXT.search(name):
            raise ValueError(
                f"The arm's name {name!r} holds a character that a log file cannot. Remove it."
            )


def folded(name: object) -> str:
    """Return a name as text without its letter case."""
    return str(normal_form(name)).casefold()


def loose(name: object) -> str:
    """Return a column's name without its letter case, spaces, underscores and dashes."""
    return re.sub(r"[\s_-]+", "", normal_form(str(name))).casefold()


def check_columns(name: str, columns: Iterable[object]) -> None:
    """Raise for columns that have no order, which JAX needs."""
    kinds = {isinstance(column, str): column for column in columns}
    if len(kinds) > 1:
        raise ValueError(
            f"{name} has columns named by text and by numbers, such as {kinds[True]!r} and "
            f"{kinds[False]!r}. Name them all by text, for example with .rename(columns=str)."
        )


def sorted_names(names: Iterable[Name]) -> list[Name]:
    """Sort names, with any numbers before any text."""
    return sorted(names, key=lambda name: (isinstance(name, str), name))


def as_index(names: Sequence[Hashable], name: str | None = None) -> pd.Index:
    """Return names as an index. pandas would round a long whole number beside a fraction."""
    kind: type[object] | None = object if len(set(map(type, names))) > 1 else None
    index: pd.Index = pd.Index(names, dtype=kind, name=name)
    return index


class Places(dict[object, int]):
    """The place of each name. Text is found in any Unicode normal form."""

    @classmethod
    def of(cls, names: Iterable[object]) -> "Places":
        """Give names their positions; a repeated one keeps its last."""
        return cls((name, place) for place, name in enumerate(names))

    @functools.cached_property
    def _composed(self) -> dict[str, int]:
        return {normal_form(name): at for name, at in self.items() if isinstance(name, str)}

    def __missing__(self, name: object) -> int:
        if isinstance(name, str) and normal_form(name) in self._composed:
            return self._composed[normal_form(name)]
        raise KeyError(name)

    def find(self, names: Iterable[object]) -> list[int]:
        """Return each name's place, or -1."""
        names = list(names)
        try:
            return list(map(self.__getitem__, names))
        except (KeyError, TypeError):
            return list(map(self._place, names))

    def _place(self, name: object) -> int:
        try:
            return self[name]
        except (KeyError, TypeError):
            return -1

    def find_written(self, names: Sequence[Hashable]) -> list[int]:
        """Do as `find` for distinct names, where a file may have turned "1" into 1 or 1 into "1".

        Such a match is made only where it is the single one possible.
        """
        places = self.find(names)
        if -1 not in places:
            return places
        taken = set(places)
        # Text is paired only with a number, so each key also says which its place holds.
        free: dict[tuple[bool, Name], list[int]] = {}
        lost: dict[tuple[bool, Name], list[int]] = {}
        for name, place in self.items():
            if place not in taken:
                free.setdefault((isinstance(name, str), as_written(name)), []).append(place)
        for number, name in enumerate(names):
            if places[number] < 0:
                lost.setdefault((not isinstance(name, str), as_written(name)), []).append(number)
        for key, numbers in lost.items():
            if len(numbers) == len(free.get(key, ())) == 1:
                places[numbers[0]] = free[key][0]
        return places


def as_written(name: object) -> Name:
    """Return what is left of a name in a file that keeps no types: a number, or trimmed text."""
    text = normal_form(str(name)).strip()
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if (number := kind(text)) == number:
                return number
    return text
