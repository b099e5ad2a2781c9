"""Reads from a log's columns which arm each row played, and which were eligible."""

import ast
import contextlib
import json
import re
from collections.abc import Hashable, Sequence

import numpy as np

from ppl_bandits.inputs.names import Places, as_written, folded, plain_name, sorted_names
from ppl_bandits.logs import cells, levels
from ppl_bandits.logs.log import Offers, exact_column
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import HostArray, Integers, Name

_SPACE_OUTSIDE_QUOTES = r"\s+(?=(?:[^']*'[^']*')*[^']*$)"


def read_arms_and_offers(
    table: pd.DataFrame,
    arm: Hashable,
    eligible: Hashable | None,
    declared: list[Name] | None,
    decimal: str | None,
    *,
    in_order: bool,
) -> tuple[list[Name], Integers, Offers]:
    """Return the names, each row's arm among them, and each row's offer.

    The names are those `declared` if they are `in_order`, and else all that are met, sorted.
    `decimal` is the mark of a file of text, and None for a table that keeps its types.
    """
    exact = exact_column(arm) in table
    if exact:
        codes, played = _exact_names(table[arm], table[exact_column(arm)])
    else:
        option = "arms=[...]" if in_order or declared is None else ""
        codes, played = levels.labels(table[arm], decimal, declared, option)
    known = [*played, *(declared or ())]
    pool = np.zeros(len(table), int)
    pools: list[list[Name]] = []
    if eligible is not None:
        pool, pools = _pools(table[eligible], known, decimal or ".", exact)
    if declared is not None and in_order:
        arms = declared
        _check_listed(table[arm], codes, [[name] for name in played], arms)
        if eligible is not None:
            _check_listed(table[eligible], pool, pools, arms)
    else:
        arms = sorted_names({*known, *(name for names in pools for name in names)})
    places = Places.of(arms)
    chosen = np.array(places.find(played))[codes]
    offers = Offers.of(pool, [places.find(names) for names in pools or [arms]])
    allowed = offers.places(chosen) >= 0
    if not allowed.all():
        cells.refuse(table[arm], ~allowed, f"that arm is not listed in the row's {eligible!r}.")
    return arms, chosen, offers


def _check_listed(
    column: pd.Series, codes: HostArray, groups: list[list[Name]], arms: list[Name]
) -> None:
    """Refuse the first cell that names an arm which is not in `arms`."""
    places = Places.of(arms)
    for code, names in enumerate(groups):
        if -1 in (found := places.find(names)):
            fault = f"{names[found.index(-1)]!r} is not among the arms {arms[:20]}"
            cells.refuse(column, codes == code, f"{fault}. Correct it, or add it in arms=[...].")


def _exact_names(shown: pd.Series, exact: pd.Series) -> tuple[HostArray, list[Name]]:
    """Read the names that `Log.to_frame` spells out, and check that they were not edited apart."""
    codes, texts = cells.distinct(exact)
    shown_codes, seen = cells.distinct(shown)
    fault = f"it does not spell the row's {shown.name!r}. Correct it, or drop this column."
    names = []
    for code, text in enumerate(texts):
        try:
            (name,) = json.loads(text)
            names.append(plain_name(name, "An arm's name"))
        except (TypeError, ValueError):
            cells.refuse(exact, codes == code, fault)
    for code, other in np.unique(np.stack([codes, shown_codes], 1), axis=0).tolist():
        name = _blurred(names[code])
        cell = _blurred(seen[other])
        if name != cell and not pd.isna(seen[other]):
            cells.refuse(exact, (codes == code) & (shown_codes == other), fault)
    return codes, names


def _blurred(name: object) -> Name:
    """Return what is sure to be left of a name after any spreadsheet has saved it."""
    return as_written(re.sub(r"\s", "", str(name)).replace(",", ".").casefold())


def _pools(
    column: pd.Series, known: list[Name], mark: str, exact: bool
) -> tuple[HostArray, list[list[Name]]]:
    """Return each row's pool, and the distinct pools as lists of names."""
    hashable = column.map(lambda c: tuple(c) if isinstance(c, list | set | np.ndarray) else c)
    pool, distinct = pd.factorize(hashable, use_na_sentinel=False)
    spelling = {} if exact else {folded(name): name for name in known}
    places = Places.of(known)
    first_met = {levels.skeleton(name): name for name in known}
    met = set(known)
    pools = []
    textual = all(isinstance(name, str) for name in known)
    for code, cell in enumerate(distinct):
        parts = [] if pd.isna(cell) is True else _parts(cell, spelling)
        if not parts:
            cells.refuse(column, pool == code, "it must list at least one eligible arm.")
        if not exact:
            parts = levels.names(parts, None if textual else mark)
            parts = [
                known[place] if place >= 0 else spelling.get(folded(name), name)
                for name, place in zip(parts, places.find(parts), strict=True)
            ]
            for name in (name for name in parts if name not in met):
                other = first_met.setdefault(levels.skeleton(name), name)
                if other != name:
                    fault = f"{name!r} differs from {other!r} only in spelling. Correct it"
                    cells.refuse(column, pool == code, f"{fault}, or list both in arms=[...].")
                met.add(name)
        pools.append(sorted_names({plain_name(name, "An eligible arm") for name in parts}))
    return pool, pools


class _Infinity(ast.NodeTransformer):
    """Python prints an infinite number as a name, which is no literal."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(np.inf) if node.id == "inf" else node


def _parts(cell: object, spelling: dict[str, Name]) -> Sequence[object]:
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, tuple) else [cell]
    text = cell.strip()
    if folded(text) in spelling:
        return [text]
    if text.startswith(("[", "(", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            items = list(ast.literal_eval(_Infinity().visit(ast.parse(text, mode="eval"))))
            if "," in text or repr(items) == text:  # Python would join NumPy's ['a' 'b']
                return items
        text = text[1:-1]
    separator = next((re.escape(mark) for mark in "|;," if mark in text), _SPACE_OUTSIDE_QUOTES)
    return [part.strip().strip("'\"") for part in re.split(separator, text) if part.strip()]
