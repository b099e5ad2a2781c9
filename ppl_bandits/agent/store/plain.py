"""Writes decisions out as text and JSON, for the view that analysts read without the library."""

import functools
import itertools
import json
import math
import re
import struct
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import as_numbers
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Columns, Name

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # which PostgreSQL cannot hold
_BEFORE_THE_CONTEXT = 2  # words of a row: the arm and the propensity
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class _Column(NamedTuple):
    """Where the numbers of an input or a reward lie in a row."""

    key: Hashable
    start: int
    stop: int
    shape: tuple[int, ...]


def _columns(arrays: Columns | None, name: str, start: int) -> list[_Column]:
    """Lay the arrays out as JAX flattens them, with a table's in the order of their names."""
    named = sorted(arrays.items()) if isinstance(arrays, dict) else [(name, arrays)]
    shapes = {key: x.shape[1:] for key, x in named if x is not None}
    ends = itertools.accumulate(map(math.prod, shapes.values()), initial=start)
    spans = zip(shapes.items(), itertools.pairwise(ends), strict=True)
    return [_Column(key, *span, shape) for (key, shape), span in spans]


def _text(name: object) -> str:
    return _NOT_TEXT.sub("\ufffd", str(name))


def plain_id(id: Name) -> str:
    """Return an id as the view has it."""
    return _text(int(id) if isinstance(id, float) and id.is_integer() else id)


def _level(level: object) -> object:
    return _text(level) if isinstance(level, str) else level


def _number(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _written(number: float | None) -> str:
    """Write a number as JSON. For a row's few, the library's encoder takes five times as long."""
    return repr(number) if number is not None and math.isfinite(number) else "null"


class PlainCells:
    """Describes the decisions of an agent whose rows are like `example`."""

    def __init__(
        self, example: Batch, arms: list[Name], categories: Categories, default_reward: object
    ) -> None:
        """Take the `default_reward` only if there is a window."""
        self._arms = functools.cache(lambda slot: _as_json(str(arms[slot])))
        self._categories = categories
        self._is_table = isinstance(example.rows.context, dict)
        self._context = _columns(example.rows.context, "context", _BEFORE_THE_CONTEXT)
        self._formats: dict[str, struct.Struct] = {}
        # As in the log, the reward is the part of that name. It has to be a single number.
        parts = _columns(example.reward, "reward", 0)
        self._reward_width = parts[-1].stop
        chosen = [x for x in parts if (x.key == "reward" or len(parts) == 1) and not x.shape]
        self._reward_at = chosen[0].start if chosen else None
        if chosen and isinstance(default_reward, Mapping):
            default_reward = default_reward.get(chosen[0].key)
        self._default = None
        if chosen and isinstance(default_reward, int | float):
            self._default = float(default_reward)

    def of(self, record: Record) -> dict[str, str | None]:
        """Return a decision's id, its arms with their propensities, its context and its rewards."""
        plays = []
        context = None
        if record.rows:
            words = self._format(record.kinds)
            for start in range(0, len(record.rows), len(record.rows) // record.size):
                row = words.unpack_from(record.rows, start)
                plays.append(f"[{self._arms(row[0])},{_written(row[1])}]")
            if self._context:
                context = _as_json(self._context_of(row, record.kinds))
        return {
            "plain_id": plain_id(given_id(record)),
            "plain_plays": f"[{','.join(plays)}]",
            "plain_context": context,
            "plain_rewards": self.rewards(record),
        }

    def rewards(self, record: Record) -> str | None:
        """Return the reward that each position counts for, or will if no other comes."""
        if record.reward is None or record.late or self._reward_at is None:
            if self._default is None:
                return None
            reported = [self._default] * record.size
        else:
            reported = as_numbers(record.reward)[self._reward_at :: self._reward_width]
        return f"[{','.join([_written(self._default if math.isnan(x) else x) for x in reported])}]"

    def _format(self, kinds: str) -> struct.Struct:
        if kinds not in self._formats:
            own = zip(self._context, kinds[_BEFORE_THE_CONTEXT:], strict=False)
            codes = [f"{x.stop - x.start}{'d' if kind == 'f' else 'q'}" for x, kind in own]
            self._formats[kinds] = struct.Struct(f"qd{''.join(codes)}")
        return self._formats[kinds]

    def _context_of(self, row: tuple[Any, ...], kinds: str) -> object:
        found = {}
        for column, kind in zip(self._context, kinds[_BEFORE_THE_CONTEXT:], strict=False):
            cells: list[Any] = list(row[column.start : column.stop])
            if kind == "f":
                cells = list(map(_number, cells))
            elif (levels := self._categories.get(column.key)) is not None:
                cells = [_level(levels[code]) for code in cells]
            elif kind == "b":
                cells = list(map(bool, cells))
            if len(column.shape) > 1:
                cells = np.array(cells, object).reshape(column.shape).tolist()
            found[_text(column.key)] = cells if column.shape else cells[0]
        return found if self._is_table else found["context"]
