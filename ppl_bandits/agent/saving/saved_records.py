"""Decisions and past rows, as the plain values and arrays that are saved."""

import itertools
from typing import Any

import numpy as np

from ppl_bandits.agent.saving import saved_keys
from ppl_bandits.agent.saving.archive import (
    Saved,
    as_pairs,
    as_table,
    ragged_in,
    ragged_out,
    require,
)
from ppl_bandits.agent.saving.saved_evidence import tallies_in, tallies_out
from ppl_bandits.agent.state.experiment import Contents
from ppl_bandits.agent.state.packed_rows import as_words
from ppl_bandits.agent.state.records import Logging, Offered, PastRows, Record, rows_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Name

_OF_FORMAT_2 = 8  # the parts of past rows that it has


def past_data_out(past: PastRows) -> list[object] | None:
    """Return the arms, contexts, features, row numbers, rewards, weights, trials and times.

    What is known of their logging follows, and then any positions.
    """
    if past.data is None:
        return None
    rows, occasions = past.data
    logging = dict(zip(saved_keys.LOGGING, past.logging, strict=True))
    parts = rows.arm, rows.context, rows.features, *occasions, past.time
    return [*map(as_pairs, parts), logging, rows.position]


def past_in(id: Name | None, digest: str, step: int, saved: list[Any] | None) -> PastRows:
    """Return past rows, given what `past_data_out` made of them."""
    if saved is None:
        return PastRows(id, digest, step, None)
    arm, context, features, *occasions, time = map(as_table, saved[:_OF_FORMAT_2])
    logging = Logging(time)
    for known in saved[_OF_FORMAT_2 : _OF_FORMAT_2 + 1]:
        logging = Logging._make(known[key] for key in saved_keys.LOGGING)
    data = Rows(arm, context, features, *saved[_OF_FORMAT_2 + 1 :]), Occasions(*occasions)
    return PastRows(id, digest, step, data, time, logging)


def contents_out(contents: Contents) -> dict[str, object]:
    """Return all of a store but its snapshot, with an array for each field of a decision."""
    records = contents.decisions()
    offers = {
        offer: n for n, offer in enumerate(dict.fromkeys(r.offered for r in records if r.offered))
    }
    kinds = list(dict.fromkeys(record.kinds for record in records))
    decisions = {
        "stages": [len(contents.forgotten), len(contents.learnt), len(contents.unlearnt)],
        "ids": [record.id for record in records],
        "step": np.array([record.step for record in records], int),
        "time": np.array([record.time for record in records], float),
        "size": np.array([record.size for record in records], int),
        "rows": ragged_out([record.rows for record in records]),
        "kinds": kinds,
        "kind": np.array([kinds.index(record.kinds) for record in records], int),
        "offer": np.array([offers[r.offered] if r.offered else -1 for r in records], int),
        "offered_arms": ragged_out([offer.arms for offer in offers]),
        "offered_features": ragged_out([offer.features for offer in offers]),
        "tally": tallies_out([record.tally for record in records]),
        "held_out": np.array([record.held_out for record in records], bool),
        "charged": ragged_out([record.charged or b"" for record in records]),
        "events": [(place, r.events) for place, r in enumerate(records) if r.events],
        "retracted": np.array([record.retracted for record in records], bool),
        "closed": np.array([record.closed for record in records], bool),
        "reward": ragged_out([record.reward or b"" for record in records]),
        "late": np.array([record.late for record in records], bool),
    }
    past = [
        [[rows.id, rows.digest, rows.step, past_data_out(rows)] for rows in stage]
        for stage in (contents.learnt_past, contents.unlearnt_past)
    ]
    return {"decisions": decisions, "past": past}


def contents_in(saved: Saved) -> Contents:
    """Undo `contents_out`."""
    own = saved["decisions"]
    require(len(own["ids"]) == sum(own["stages"]), "its decisions and their ids differ in number")
    offers = [
        *map(Offered, ragged_in(own["offered_arms"]), ragged_in(own["offered_features"])),
        None,
    ]
    tallies = [b""] * len(own["ids"])
    held_out = [False] * len(own["ids"])
    if "tally" in own:
        tallies = tallies_in(own["tally"], len(saved["arms"]["names"]))
        held_out = own["held_out"].tolist()
    charged = ragged_in(own["charged"]) if "charged" in own else [b""] * len(own["ids"])
    events = dict(own.get("events", ()))
    retracted = own["retracted"].tolist() if "retracted" in own else [False] * len(own["ids"])
    columns = (
        [plain_name(id, "An id") for id in own["ids"]],
        own["step"].tolist(),
        [time if time == time else None for time in own["time"].tolist()],
        own["size"].tolist(),
        ragged_in(own["rows"]),
        [own["kinds"][kind] for kind in own["kind"].tolist()],
        [offers[offer] for offer in own["offer"].tolist()],
        tallies,
        held_out,
        [costs or None for costs in charged],
        [events.get(place, "") for place in range(len(own["ids"]))],
        retracted,
        own["closed"].tolist(),
        [reward or None for reward in ragged_in(own["reward"])],
        own["late"].tolist(),
    )
    records = map(Record._make, zip(*columns, strict=True))
    forgotten, learnt, unlearnt = (list(itertools.islice(records, n)) for n in own["stages"])
    learnt_past, unlearnt_past = ([past_in(*rows) for rows in stage] for stage in saved["past"])
    return Contents(forgotten, learnt, unlearnt, learnt_past, unlearnt_past)


def check_contents(contents: Contents, snapshot: Snapshot, decisions: int) -> None:
    """Raise unless saved decisions are ones that the agent could have made."""
    known = [*contents.learnt, *contents.unlearnt]
    require(len({record.id for record in known}) == len(known), "an id is listed twice")
    records = [record for record in contents.decisions() if record.rows]
    require(
        all(record.step <= decisions for record in records), "it has more decisions than it counts"
    )
    if records:
        layout = snapshot.bound.layout
        slots = layout.words(rows_of(records, layout))[:, 0]
        require(len(slots) == sum(record.size for record in records), "a decision lacks a row")
        offered = as_words(*{record.offered.arms for record in records if record.offered})
        count = len(snapshot.setup.arms.names)
        require((slots < count).all() and (offered < count).all(), "an arm is unknown")
