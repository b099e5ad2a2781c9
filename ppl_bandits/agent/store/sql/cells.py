"""Turns records into the rows of a database, and back."""

import functools
import hashlib
import json
import zlib

import numpy as np

from ppl_bandits.agent.state.packed_rows import ARM_AND_PROPENSITY
from ppl_bandits.agent.state.records import Offered, Record
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.exchange import RECORD, RawRow
from ppl_bandits.agent.store.plain import PlainCells
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.types import Name

RECORD_COLUMNS = tuple(schema.decisions.c[name] for name in RECORD.split(", "))
CLOSED_IN = RECORD.split(", ").index("closed_in")
_LONGEST_KEY = 200  # an index cannot hold text of any length


def key_of(id: NameLike) -> str:
    """Return text that is equal for two ids just when they are, as 1 and 1.0 are."""
    if type(id) is int and abs(id) < 2**63:  # the usual id, for which the rest is slow
        return str(id)
    id = id.item() if isinstance(id, np.generic) else id
    whole = isinstance(id, bool) or (isinstance(id, float) and id.is_integer())
    text = json.dumps(int(id) if whole else id, default=repr)
    return text if len(text) <= _LONGEST_KEY else f"#{hashlib.sha256(text.encode()).hexdigest()}"


@functools.lru_cache(maxsize=256)
def _compressed(arms: bytes) -> bytes:
    """Store the gaps between slots, which are nearly all 1 where many arms are on offer."""
    return zlib.compress(np.diff(np.frombuffer(arms, np.int64), prepend=0).tobytes())


@functools.lru_cache(maxsize=256)
def _expanded(gaps: bytes) -> bytes:
    return np.frombuffer(zlib.decompress(gaps), np.int64).cumsum().tobytes()


def _slots(record: Record) -> str:
    """Return the arms of the rows that count, as JSON."""
    if record.size == 1 and record.rows and record.counted():  # which is much quicker so
        return f"[{ARM_AND_PROPENSITY.unpack_from(record.rows)[0]}]"
    return str(record.counted_slots())


def of_new(record: Record, window: float | None, plain: PlainCells) -> dict[str, object]:
    """Return the cells of a decision that has just been made."""
    offered = record.offered
    return {
        "key": key_of(record.id),
        "id": str(record.id) if type(record.id) is int else json.dumps(record.id),
        "step": record.step,
        "time": record.time,
        "deadline": None if window is None or record.time is None else record.time + window,
        "size": record.size,
        "slots": _slots(record),
        "kinds": record.kinds,
        "rows": record.rows,
        "offered_arms": offered and _compressed(offered.arms),
        "offered_features": offered and offered.features,
        "tally": record.tally,
        "held_out": record.held_out,
        "charged": record.charged,
        **plain.of(record),
    }


def of_outcome(record: Record, plain: PlainCells) -> dict[str, object]:
    """Return the cells that change when a decision is answered or retracted."""
    return {
        "reward": record.reward,
        "late": record.late,
        "events": record.events,
        "slots": _slots(record),
        "plain_rewards": plain.rewards(record),
    }


def of_answer(old: Record, new: Record, plain: PlainCells) -> dict[str, object]:
    """Return those, with the cells by which a decision is known not to have changed meanwhile."""
    return of_outcome(new, plain) | {
        "closed": new.closed,
        "own_key": key_of(old.id),
        "own_step": old.step,
        "rows": old.rows,
        "was_reward": old.reward,
        "was_unanswered": old.reward is None,
        "was_late": old.late,
        "was_closed": old.closed,
        "was_events": old.events,
    }


def of_renaming(record: Record, id: Name) -> dict[str, object]:
    """Return the cells that give a decision another id."""
    old = {"own_key": key_of(record.id), "own_step": record.step}
    return {"key": key_of(id), "id": json.dumps(id), **old}


def to_record(row: RawRow, offered: Offered | None = None) -> Record:
    """Return the decision that has these `RECORD_COLUMNS`."""
    id, step, time, size, rows, kinds, tally, held_out, charged, events, *rest = row
    retracted, closed_in, reward, late = rest
    return Record(
        id=json.loads(id),
        step=step,
        time=None if time is None else float(time),
        size=size,
        rows=rows,
        kinds=kinds,
        offered=offered,
        tally=tally or b"",
        held_out=bool(held_out),
        charged=charged,
        events=events,
        retracted=bool(retracted),
        closed=closed_in is not None,
        reward=reward,
        late=bool(late),
    )


def to_offer(gaps: bytes | None, features: bytes) -> Offered | None:
    """Return what was on offer to a decision, if that was kept."""
    return Offered(_expanded(gaps), features) if gaps else None
