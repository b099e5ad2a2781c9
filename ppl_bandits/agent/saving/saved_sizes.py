"""Unpacks a file's arrays only if its own decisions, rows, arms and policy account for their size.

The limits are several times what an agent needs, since they must never refuse a real one.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent.saving import members, saved_keys
from ppl_bandits.agent.saving.archive import Saved, require
from ppl_bandits.agent.saving.members import Stored
from ppl_bandits.agent.state.packed_rows import WORD
from ppl_bandits.policies.base import Task
from ppl_bandits.tracing.footprint import bytes_of
from ppl_bandits.types import HostArray

_STATES = ("state", "provisional")
_HOLDERS = {Stored, dict, list}
_FEW = 4096  # rows, places or levels that need no justification
_GROWTH = 16  # the most places for each one in use, since buffers grow fourfold
_USUAL_RATIO = 16  # of arrays that do not compress unusually well
_WRITTEN_RATIO = 256  # more than `archive.write` reaches on zeros
_OWN_WORDS = 32  # of a row beside its inputs and reward: its step, time, weight and so on
_LOGGED = slice(7, 9)  # the times and the logging, among the parts of past rows
_FEW_SIDES = 2**15
_SIDES_FOR_AN_ARM = 16
_SUMS_OF_A_SIDE = 6  # each of which has a term for every two parts of a reward


def unpacked(saved: Saved, file_size: int) -> Saved:
    """Return what `archive.read` gave with its arrays read, but for those of `state_in`."""
    rest, states = _without_states(saved)
    _check_lists(saved, file_size)
    _check_places(saved)
    of_pruned: Saved = {}
    if saved.get("pruned"):
        rest["pruned"], of_pruned = _without_states(saved["pruned"])
        _check_places(saved["pruned"] | {"levels": saved["levels"]})
    needed = _cost(rest)
    allowed = members.UNQUESTIONED + _USUAL_RATIO * file_size
    if needed > allowed:
        allowed += _accounted_for(saved, file_size) * (2 if of_pruned else 1)
    require(
        needed <= allowed, f"its arrays unpack to {needed:,} bytes, far more than its rows need"
    )
    content: Saved = _read(rest)
    for own, unread in ((content, states), (content.get("pruned"), of_pruned)):
        for state in filter(None, unread.values()):
            _check_histories(state, content)
        if own and unread:
            own["policy"] |= unread
    return content


def _without_states(saved: Saved) -> tuple[Saved, Saved]:
    """Return a saved snapshot without the arrays of its policy's state, and then those."""
    policy = saved["policy"]
    states = {key: policy[key] for key in _STATES if key in policy} if policy else {}
    return saved | {"policy": policy and policy | dict.fromkeys(states)}, states


def state_in(
    state: Mapping[str, HostArray | Stored], wanted: Mapping[str, jax.ShapeDtypeStruct], task: Task
) -> dict[str, HostArray]:
    """Read a state, unless it is much larger than the one that is `wanted` for a task."""
    needed = _cost(state)
    # An older format may hold other summaries, or in their place every row.
    own = sum(x.size for x in wanted.values()) * WORD + task.capacity * bytes_of(task.examples)
    if needed > members.UNQUESTIONED + 4 * own:
        raise ValueError(
            f"The agent was saved with a different policy, or its file is damaged: its state takes "
            f"{needed:,} bytes, far more than this policy's. Load it with the method and options "
            "that it had, or load an earlier copy."
        )
    return {name: x.read() if isinstance(x, Stored) else x for name, x in state.items()}


def _arrays(part: object) -> list[Stored]:
    if isinstance(part, Stored):
        return [part]
    if isinstance(part, dict):
        part = list(part.values())
    if not isinstance(part, list):
        return []
    return [array for x in part if type(x) in _HOLDERS for array in _arrays(x)]


def _cost(part: object) -> int:
    return sum(array.cost for array in _arrays(part))


def _read(part: Any) -> Any:
    if isinstance(part, Stored):
        return part.read()
    if isinstance(part, dict):
        return {key: _read(x) for key, x in part.items()}
    if isinstance(part, list) and not _HOLDERS.isdisjoint(map(type, part)):
        return [_read(x) for x in part]
    return part


def _records(saved: Saved) -> Saved:
    """Return the decisions, of which format 1 lists each row."""
    records: Saved = saved["ledger"] if saved["version"] < 2 else saved["decisions"]
    return records


def _past(saved: Saved) -> list[list[Any]]:
    """Return what `past_data_out` made of each call of `learn` whose rows were kept."""
    return [data for stage in saved.get("past", ()) for *_, data in stage if data]


def _past_rows(saved: Saved) -> int:
    return sum(len(row_numbers) for _, _, _, row_numbers, *_ in _past(saved))


def _check_lists(saved: Saved, file_size: int) -> None:
    """Limit what becomes an object apiece, and so takes far more memory than its bytes."""
    records = _records(saved)
    decisions = len(records["ids"])
    counts = {
        "decisions": decisions,
        "arms": len(saved["arms"]["names"]),
        "past rows": _past_rows(saved),
    }
    if saved["version"] < 2:
        counts["offers"] = _cost(records["offer_sizes"]) // WORD
    else:
        _, _, weights, *_ = saved["progress"]["recent"]
        counts["recent rows"] = len(weights) // (2 * WORD)  # in hexadecimal
        _check_columns(records, decisions)
    for what, count in counts.items():
        # Each has a step, a name or a number of its own, which no packing brings under a byte.
        require(count <= _FEW + file_size, f"it lists more {what} than so small a file can hold")


def _check_columns(records: Saved, decisions: int) -> None:
    """Limit each field of the decisions to a number for each, but for the words of a ragged one."""
    for name, field in records.items():
        arrays = _arrays(field | {"words": None} if isinstance(field, dict) else field)
        longest = max((x.cost // WORD for x in arrays), default=0)
        require(longest <= max(decisions, 1), f"it has more of {name!r} than decisions")


def _check_places(saved: Saved) -> None:
    """Limit the numbers by which a model is sized when the policy is prepared."""
    arms = len(saved["arms"]["names"])
    places = saved["arms"].get("capacity", 0)
    require(places <= _FEW + _GROWTH * arms, f"it has {places:,} places for {arms:,} arms")
    size = saved.get("slate_size") or 0
    require(size <= _FEW + arms, f"it has slates of {size:,} from {arms:,} arms")
    levels = {column: len(own) for column, own in saved.get("levels", ())}
    for column, places in saved.get("capacities", ()):
        count = levels.get(column, 0)
        fault = f"it has {places:,} places for {count:,} levels of {column!r}"
        require(places <= _FEW + _GROWTH * count, fault)


def _accounted_for(saved: Saved, file_size: int) -> int:
    """Return the most bytes that an agent with such counts could have beside its state."""
    arms = len(saved["arms"]["names"])
    example = saved["policy"]["example"] if saved["policy"] else [None]
    width = _OWN_WORDS + _cost(example) // WORD
    parts = _cost(example[-1]) // WORD
    played, offers = _played(saved)
    rows = played + _past_rows(saved)
    sides = min(arms**2, _FEW_SIDES + _SIDES_FOR_AN_ARM * arms)
    words = 2 * (_FEW + rows + arms) * width  # a row may also wait to be scored or summed
    words += 2 * rows * arms  # their tallies
    words += offers * arms * width
    words += sides * _SUMS_OF_A_SIDE * (parts + 2) ** 2
    words += _words_of_features(saved, arms) + _words_of_prior(saved)
    # Times and propensities are kept for all the user's rows, even those with nothing to learn.
    of_all_rows = _cost([data[_LOGGED] for data in _past(saved)])
    return WORD * words + min(of_all_rows, _WRITTEN_RATIO * file_size)


def _words_of_features(saved: Saved, arms: int) -> int:
    """Return the words of the arms' features, if there is no example yet to give their width."""
    features = [] if saved["policy"] else _arrays(saved["arms"]["features"])
    return sum(x.cost // WORD for x in features if x.shape[:1] == (arms,))


def _played(saved: Saved) -> tuple[int, int]:
    """Return how many arms the listed decisions played, and how many different offers they had."""
    records = _records(saved)
    count = len(records["ids"])
    if saved["version"] < 2:
        return count, min(len(records["offer_sizes"]), count)
    played = records["size"].read().clip(1, len(saved["arms"]["names"])).sum()
    return int(played), len(records["offered_arms"]["sizes"])


def _words_of_prior(saved: Saved) -> int:
    """Return the words of a learnt prior with a full covariance."""
    groups = saved["prior"][0] if saved.get("prior") else []
    latents = sum(math.prod(shape) for sites, *_ in groups for _, shape, *_ in sites)
    return min(latents * (latents + _OWN_WORDS), _cost(saved.get("prior")) // WORD)


def _check_histories(state: Mapping[str, Stored], content: Saved) -> None:
    """Limit the places for rows, which the policy takes from the file."""
    for name, weight in state.items():
        if not name.endswith(saved_keys.HISTORY_WEIGHT):
            continue
        history = name.removesuffix("chunks.weight")
        chunks = [x for key, x in state.items() if key.startswith(f"{history}chunks.")]
        if _cost(chunks) <= members.UNQUESTIONED:
            continue
        used = state[f"{history}used"]
        require(used.cost == WORD, "the length of its history is no number")
        rows = int(used.read()) + _rows_learnt(content)
        fault = f"its history has {weight.size:,} places for about {rows:,.0f} rows"
        require(weight.size <= _FEW + _GROWTH * rows, fault)


def _rows_learnt(content: Saved) -> float:
    """Return the most rows that can have come. Places are made before equal ones are merged."""
    totals = content["arms"] if content["version"] < 2 else content["totals"]
    scored = (totals.get("check") or {}).get("arrived", 0)  # which a small weight does not lessen
    open_rows = content["counters"]["decisions"] * (content.get("slate_size") or 1)
    return float(np.sum(totals["counts"]) + scored + open_rows + _past_rows(content))
