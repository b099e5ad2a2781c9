"""Turns a budget's books and past rows into the cells of a database, and back."""

import json
import zlib

import numpy as np

from ppl_bandits.agent.saving import archive, saved_records
from ppl_bandits.agent.state.experiment import Books, LatestSurvey
from ppl_bandits.agent.state.records import PastRows
from ppl_bandits.agent.store.database.exchange import Head
from ppl_bandits.agent.store.database.pool import Row
from ppl_bandits.agent.store.sql.cells import key_of


def of_survey(survey: LatestSurvey | None) -> bytes | None:
    """Return the cell of a budget's survey."""
    return survey and zlib.compress(survey.packed().tobytes(), 1)


def to_books(head: Head) -> Books:
    """Return the books that an experiment's row holds."""
    survey = None
    if head.survey is not None:
        survey = LatestSurvey.unpacked(np.frombuffer(zlib.decompress(head.survey)))
    return Books(head.period, float(head.overspent), survey)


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
