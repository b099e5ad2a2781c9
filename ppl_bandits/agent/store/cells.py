"""Turns records into the rows of a database, and back."""

import functools
import hashlib
import json
import zlib

import numpy as np

from ppl_bandits.agent.saving import archive, saved_records
from ppl_bandits.agent.state.experiment import Books, LatestSurvey
from ppl_bandits.agent.state.records import Offered, PastRows, Record
from ppl_bandits.agent.store.database import Row
from ppl_bandits.inputs.containers import NameLike

_LONGEST_KEY = 200  # an index cannot hold text of any length


def key_of(id: NameLike) -> str:
    """Return text that is equal for two ids just when they are, as 1 and 1.0 are."""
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


def of_record(record: Record, window: float | None) -> dict[str, object]:
    """Return the cells of a decision."""
    cells = record._asdict()
    offered = cells.pop("offered")
    return cells | {
        "id": json.dumps(record.id),
        "key": key_of(record.id),
        "deadline": None if window is None or record.time is None else record.time + window,
        "slots": json.dumps(record.counted_slots()),
        "offered_arms": offered and _compressed(offered.arms),
        "offered_features": offered and offered.features,
    }


def to_record(row: Row) -> Record:
    """Undo `of_record`. A row without the cells of an offer gives a record without one."""
    offered = None
    if gaps := getattr(row, "offered_arms", None):
        offered = Offered(_expanded(bytes(gaps)), bytes(row.offered_features))
    return Record(
        id=json.loads(row.id),
        step=row.step,
        time=row.time,
        size=row.size,
        rows=bytes(row.rows),
        kinds=row.kinds,
        offered=offered,
        tally=bytes(row.tally or b""),
        held_out=bool(row.held_out),
        charged=None if row.charged is None else bytes(row.charged),
        closed=row.closed,
        reward=None if row.reward is None else bytes(row.reward),
        late=row.late,
    )


def of_books(books: Books) -> dict[str, object]:
    """Return what a shard of the counters takes of an entry in the books."""
    survey = books.survey and zlib.compress(books.survey.packed().tobytes(), 1)
    return {"own_period": books.period, "more_overspent": books.overspent, "own_survey": survey}


def to_books(row: Row) -> Books:
    """Return the books of one shard."""
    survey = row.survey and LatestSurvey.unpacked(np.frombuffer(zlib.decompress(row.survey)))
    return Books(row.period, row.overspent, survey)


def of_past(past: PastRows) -> dict[str, object]:
    """Return the cells of past rows."""
    return {
        "key": None if past.id is None else key_of(past.id),
        "id": json.dumps(past.id),
        "digest": past.digest,
        "step": past.step,
        "data": past.data and archive.dumps(saved_records.past_data_out(past)),
    }


def to_past(row: Row) -> PastRows:
    """Undo `of_past`."""
    data = row.data and archive.loads(bytes(row.data))
    past = saved_records.past_in(json.loads(row.id), row.digest, row.step, data)
    return past._replace(number=row.number)
