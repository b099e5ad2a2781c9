"""Reads a column's cells as the names of arms or levels, and names the first that is bad."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np

from ppl_bandits.inputs.levels import (
    Level,
    Levels,
    as_level,
    check_count,
    is_missing,
    sorted_levels,
)
from ppl_bandits.inputs.names import Places, folded, normal_form, plain_name
from ppl_bandits.inputs.times import is_date
from ppl_bandits.logs.cells import as_number, distinct, refuse, tidy
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import HostArray, Name

_WITH_UNIT = re.compile(
    r"[-+]?(([$€£¥]|usd|eur|gbp) ?[\d.,]+|[\d.,]+( ?[$€£¥]| [^\d ]+| ?[ckm][gms]))"
)
_NO_VALUE = re.compile(r"nan|null|#(n/a|.*[!?])")
_AROUND_A_NAME = " '\"`\u2018\u2019\u201c\u201d"
_AFTER_A_NAME = ".,;:\u3002\u3001"
_UNSEEN = "Cc", "Cf"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Cyrillic and Greek letters that look like Latin ones, as typed on the wrong keyboard layout.
_AS_LATIN = str.maketrans(
    "\u0430\u0432\u0435\u043a\u043c\u043d\u043e\u0440\u0441\u0442\u0443\u0445\u0456\u03bf",
    "abekmhopctyxio",
)
_GAP = r"[\s_\u2010-\u2015-]+"
# 1-1 is not 11, and A- is not A.
_BETWEEN_WORDS = re.compile(rf"(?<=[^\W\d]){_GAP}(?=\w)|(?<=\w){_GAP}(?=[^\W\d])")


def skeleton(name: object) -> str:
    """Return what two spellings of one name share, as "Control." and "control" do.

    It drops the letters' case and width, the script of those that look Latin, what cannot be seen,
    quotes, a last full stop, and the gaps between words.
    """
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    if not (text.isascii() and text.isprintable()):
        text = _COLOUR.sub("", text).translate(_AS_LATIN)
        text = "".join(x for x in text if x.isspace() or unicodedata.category(x) not in _UNSEEN)
    bare = text.lstrip(_AROUND_A_NAME).rstrip(_AROUND_A_NAME + _AFTER_A_NAME)
    return _BETWEEN_WORDS.sub("", bare) or text


def check_can_be_levels(column: pd.Series) -> None:
    """Refuse amounts such as $9.99 or 5 kg, and times, which would each become a level."""
    codes, cells = distinct(column)
    first = cells[:1000]
    marks_by_fault: dict[str, Iterable[object]] = {
        "a number with a unit. Remove the units": [_WITH_UNIT.fullmatch(tidy(x)) for x in first],
        "a time. Pass it as time=, derive a number from it such as the hour": map(is_date, first),
    }
    for fault, marks in marks_by_fault.items():
        found = [code for code, mark in enumerate(marks) if mark]
        if len(found) > len(first) / 2:
            refuse(
                column,
                codes == found[0],
                f"it looks like {fault}, or list the levels in "
                f"categories={{{column.name!r}: [...]}}.",
            )


def names(cells: Sequence[object], decimal: str | None) -> list[Name]:
    """Return cells as names, with text trimmed.

    In a file of text, which has a `decimal` mark, they are numbers if all plainly are.
    """
    trimmed: Sequence[object] = [normal_form(x.strip()) if isinstance(x, str) else x for x in cells]
    plain = re.compile(rf"(0|-?[1-9]\d{{0,300}}|-0(?!$))(\{decimal or '.'}\d+)?")
    if decimal and all(isinstance(cell, str) and plain.fullmatch(cell) for cell in trimmed):
        read = [as_number(cell, decimal) for cell in trimmed]
        fractions = {t: x for t, x in zip(trimmed, read, strict=True) if isinstance(x, float)}
        # Versions such as 1.1 and 1.10 are different names.
        if len(set(fractions.values())) == len(fractions):
            trimmed = read
    return [
        int(x) if isinstance(x, float) and x.is_integer() else plain_name(x, "A label")
        for x in trimmed
    ]


def labels(
    column: pd.Series,
    decimal: str | None,
    levels: Sequence[Name] | None,
    option: str = "",
    *,
    closed: bool = True,
) -> tuple[HostArray, list[Name]]:
    """Return each row's code and its label. Declared `levels` match in any letter case.

    `option` is how a user declares them, if not by `categories`. Unless they are `closed`, any
    other label is taken as it is.
    """
    option = option or f"categories={{{column.name!r}: [...]}}"
    codes, cells = distinct(column)
    declared = Places.of(levels or ())
    exact = declared.find(cells)
    blank = np.array([pd.isna(cell) or not str(cell).strip() for cell in cells], bool)
    blank &= np.less(exact, 0)  # a blank level may have been declared
    if blank.any():
        refuse(column, blank[codes], "it must not be empty. Fill it in or drop the row.")
    found = names(cells, decimal)
    spelling: dict[str, Name] = {folded(level): level for level in levels or ()}
    first_met: dict[str, int] = {}
    for code, (label, place) in enumerate(zip(found, declared.find(found), strict=True)):
        plain = folded(label)
        # The cell as it stands comes first, and then the name that was read from it.
        level = exact[code] if exact[code] >= 0 else place
        if levels is not None and level >= 0:
            found[code] = levels[level]
            continue
        if levels is None and _NO_VALUE.fullmatch(plain):
            fault = "it looks like a missing value. Fill it in, or list the true names"
        elif levels is None:
            other = first_met.setdefault(skeleton(label), code)
            if found[other] != label:
                _refuse_rarer(column, codes, other, code, option)
            continue
        elif not closed and isinstance(spelling.get(plain, ""), str):  # only 7 answers to "7"
            continue
        elif plain not in spelling:
            fault = f"it is not among the declared names {list(levels[:20])}. Correct it, or add it"
        else:
            found[code] = spelling[plain]
            continue
        refuse(column, codes == code, f"{fault} in {option}.")
    return codes, found


def open_codes(
    column: pd.Series, decimal: str | None, known: Levels | None
) -> tuple[HostArray, Levels]:
    """Return each row's code in an open column, and its levels, of which empty cells are one.

    The spelling of the levels is checked unless the column was declared open, with any `known`.
    """
    rows, cells = distinct(column)
    filled = ~np.array(list(map(is_missing, cells)), bool)[rows]
    declared = None if known is None else [level for level in known if level is not None]
    codes, found = labels(column[filled], decimal, declared, closed=False)
    met: list[Level] = [as_level(f"Column {column.name!r}", label) for label in found]
    levels = Levels(known or (), open=True)
    levels.admit(sorted_levels({*met} if filled.all() else {*met, None}))
    check_count(f"Column {column.name!r}", len(levels))
    coded = np.full(len(column), levels.codes.get(None, 0))
    coded[filled] = np.array([levels.codes[level] for level in met], int)[codes]
    return coded, levels


def _refuse_rarer(column: pd.Series, codes: HostArray, one: int, two: int, option: str) -> NoReturn:
    usual, slip = sorted([codes == one, codes == two], key=lambda rows: -rows.sum())
    other = str(column.iloc[usual.argmax()])
    fault = f"it differs from {other!r} only in spelling. Correct it, or list both"
    refuse(column, slip, f"{fault} in {option}.")


def survive_as_text(arms: Sequence[Name]) -> bool:
    """Tell whether `labels` reads any selection of these names back from a file as they are."""
    texts = set(map(skeleton, arms))
    return (
        len({isinstance(name, str) for name in arms}) == 1
        and len(texts) == len(arms)
        and not any(not text or _NO_VALUE.fullmatch(text) for text in map(folded, arms))
        and all(names([str(name)], ".") == [name] for name in arms)
    )
