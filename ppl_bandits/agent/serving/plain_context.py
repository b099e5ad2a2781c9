"""Packs a context that is just like the earlier ones, which needs none of the usual reading.

Anything else gives None, and is then read in full. So nothing is refused or explained here.
"""

import math
import struct
from typing import Any

import numpy as np

from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.vocabulary import Vocabulary
from ppl_bandits.inputs.levels import Levels
from ppl_bandits.types import Numbers

_FLOAT = struct.Struct("d")
_INTEGER = struct.Struct("q")
_FLOATS = frozenset({float, np.float64})
_WHOLE = frozenset({int, bool, np.int64, np.bool_})
_FLAGS = frozenset({bool, np.bool_})
_EXACT = 2**53
_SHORT = 64  # numbers, up to which Python adds them up quicker than NumPy tests them


def packed_context(context: object, snapshot: Snapshot, vocabulary: Vocabulary) -> bytes | None:
    """Return the words of one occasion's context, if it has no new level, type or gap."""
    example = snapshot.bound.example.rows.context
    categories = snapshot.setup.categories
    if example is None:
        return None
    if not isinstance(example, dict):
        return None if "context" in categories else _numbers(context, example)
    if type(context) is not dict or len(context) != len(example):
        return None
    levels = vocabulary.draft(snapshot) if categories else categories
    parts = []
    for column in sorted(example):  # as JAX orders them
        cell = context.get(column) if type(column) is str else None
        if column in levels:
            places = snapshot.setup.capacities.get(column, math.inf)
            words = _code(cell, example[column], levels[column], places)
        else:
            words = _numbers(cell, example[column])
        if words is None:
            return None
        parts.append(words)
    return b"".join(parts)


def _code(cell: object, example: Numbers, levels: Levels, places: float) -> bytes | None:
    if type(cell) not in (str, int) or example.ndim != 1 or example.dtype.kind != "i":
        return None
    code = levels.codes.get(cell)
    return _INTEGER.pack(code) if code is not None and code < places else None


def _numbers(given: object, example: Numbers) -> bytes | None:
    if example.ndim == 1:
        return _number(given, example.dtype.kind)
    if type(given) is list and set(map(type, given)) == {float}:
        given = np.array(given)
    if type(given) is not np.ndarray or given.shape != example.shape[1:]:
        return None
    if given.dtype != example.dtype or given.dtype not in (np.float64, np.int64):
        return None
    if given.ndim == 1 and len(given) <= _SHORT:
        finite = math.isfinite(sum(given.tolist()))
    else:
        finite = bool(np.isfinite(given).all())
    return given.tobytes() if finite else None


def _number(cell: Any, kind: str) -> bytes | None:
    if type(cell) in _FLOATS:
        return _FLOAT.pack(cell) if kind == "f" and math.isfinite(cell) else None
    if type(cell) not in (_FLAGS if kind == "b" else _WHOLE) or not -_EXACT < int(cell) < _EXACT:
        return None
    return _FLOAT.pack(int(cell)) if kind == "f" else _INTEGER.pack(int(cell))
