"""Carries through a table what a log knows and its rows do not show, such as the arms' order.

A model knows arms and levels by their places, so `PRICES[arm]` depends on that order.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.levels import Levels, as_level
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.logs import cells
from ppl_bandits.system.arguments import check_number
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Name

NOTES_COLUMN = "log_as_json"
_DITTO = "same"
_CHARACTERS_A_ROW = 200
_REMEDY = "Give the order with arms= and any categories=, or drop this column."


class SlateNotes(NamedTuple):
    """What a table's cells do not show of its slates. Its positions count from 0."""

    last: int
    """The highest position that was written."""
    size: int = 0
    """That of every slate, if it is known and they have the same."""
    whole: bool = False
    solved: bool = False
    """Both as in `Slates`."""

    @classmethod
    def joined(cls, parts: "Sequence[SlateNotes]") -> "SlateNotes":
        """Return those of logs that were put end to end."""
        sizes = {part.size for part in parts}
        return cls(
            last=max(part.last for part in parts),
            size=sizes.pop() if len(sizes) == 1 else 0,
            whole=any(part.whole for part in parts),
            solved=any(part.solved for part in parts),
        )


class Notes(NamedTuple):
    """What a table's cells do not show by themselves."""

    arms: list[Name]
    """The arm at each number. One that was removed and added again is there twice."""
    levels: dict[str, Levels]
    """By the column's name as text."""
    unanswered: float
    """The share of the decisions that are left out, since they await a reward."""
    slates: SlateNotes | None = None

    def column(self, count: int) -> "pd.Categorical[str]":
        """Return `count` cells. All spell it out, so as to outlive a filter, unless it is long."""
        content: dict[str, object] = {"arms": self.arms}
        if self.levels:
            content["levels"] = self.levels
        if ranked := [name for name, levels in self.levels.items() if levels.ordered]:
            content["ranked"] = ranked
        if opened := [name for name, levels in self.levels.items() if levels.open]:
            content["open"] = opened
        if self.unanswered:
            content["unanswered"] = self.unanswered
        if self.slates is not None:
            said = self.slates._asdict().items()
            content["slates"] = {name: x for name, x in said if x or name == "last"}
        text = json.dumps(content)
        every = -(-len(text) // _CHARACTERS_A_ROW)
        codes = (np.arange(count) % every > 0).astype(int)
        return pd.Categorical.from_codes(codes, pd.Index([text, _DITTO]))

    def extends(self, other: "Notes") -> bool:
        """Tell whether this only adds to `other`, as a later log of the same agent does."""
        return _begins_with(self.arms, other.arms) and all(
            _begins_with(self.levels.get(name, levels), levels)
            for name, levels in other.levels.items()
        )


def _begins_with(names: Sequence[Name], first: Sequence[Name]) -> bool:
    return list(names[: len(first)]) == list(first)


def read_notes(column: pd.Series) -> Notes:
    """Undo `Notes.column`, also for several logs that were put end to end."""
    codes, texts = cells.distinct(column)
    found = {}
    for code, text in enumerate(texts):
        if pd.isna(text) or text in ("", _DITTO):
            continue
        try:
            found[code] = _parsed(text)
        except (AttributeError, KeyError, TypeError, ValueError):
            cells.refuse(column, codes == code, f"it is not as to_frame wrote it. {_REMEDY}")
    if not found:
        fault = "the rows that spelt out the order of the arms are gone"
        cells.refuse(column, codes >= 0, f"{fault}. {_REMEDY}")
    longest = max(found.values(), key=lambda notes: len(notes.arms))
    # An earlier log may spell out levels that a later one shows by itself.
    spelt = [pair for notes in found.values() for pair in notes.levels.items()]
    levels = dict(sorted(spelt, key=lambda pair: len(pair[1])))
    unanswered = max(notes.unanswered for notes in found.values())
    slates = [notes.slates for notes in found.values() if notes.slates is not None]
    whole = Notes(longest.arms, levels, unanswered, SlateNotes.joined(slates) if slates else None)
    for code, notes in found.items():
        if not whole.extends(notes):
            fault = "other rows come from a log with another order of arms or levels"
            cells.refuse(column, codes == code, f"{fault}. {_REMEDY}")
    return whole


def _parsed(text: str) -> Notes:
    content = json.loads(text)
    arms = [plain_name(name, "An arm's name") for name in listed("arms", content["arms"])]
    levels = {}
    for name, own in content.get("levels", {}).items():
        if name in content.get("open", ()):
            levels[name] = Levels(open=True)
            levels[name].admit(as_level(name, level) for level in listed(name, own))
        else:
            levels[name] = Levels.of(name, own)
    for name in content.get("ranked", ()):
        levels[name].ordered = True
    unanswered = check_number("unanswered", content.get("unanswered", 0), 0, 1)
    slates = None
    if "slates" in content:
        said = SlateNotes(**content["slates"])
        slates = SlateNotes(int(said.last), int(said.size), bool(said.whole), bool(said.solved))
    return Notes(arms, levels, unanswered, slates)
