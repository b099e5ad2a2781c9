"""Finds the decisions that ids already have, and tells which of them can be given again."""

from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.types import Name


def earlier(store: DecisionStore, ids: list[Name], pick: int | None) -> dict[Name, Record]:
    """Return the decisions that some of the ids have, or raise unless the agent is sticky."""
    found = {id: x for id, x in zip(ids, store.find_taken(ids), strict=True) if x}
    if not store.settings.sticky and (found or len(set(ids)) < len(ids)):
        seen: set[Name] = set()
        for id in ids:
            if id in seen or id in found:
                raise ValueError(
                    f"The id {id!r} has been used before. Give each decision its own, or "
                    "create the agent with sticky=True to get the earlier decision again."
                )
            seen.add(id)
    for id, record in found.items():
        if not (pick in (None, record.size) and (record.rows or record.is_empty)):
            raise ValueError(
                f"The id {id!r} has a decision of {record.size} arm(s), which cannot be given "
                f"again as one of {pick or 'any size'}. Use another id."
            )
    return found


def outdated(request: Request, ids: list[Name], found: dict[Name, Record]) -> dict[Name, Record]:
    """Return the earlier decisions that were retracted, or whose arm is no longer on offer."""
    arms, eligible, _ = request.candidates
    if len(arms) > 1 and len(set(ids)) < len(ids):
        _check_repeats_agree(request, ids)
    if not found:
        return {}
    active = request.snapshot.setup.arms.active
    stale = {}
    for place, id in enumerate(ids):
        if (record := found.get(id)) is None:
            continue
        if request.usual and not request.usual.pool:  # all the arms, which may be thousands
            offered = all(active[slot] for slot in record.slots())
        else:
            own = place % len(arms)
            offered = set(record.slots()) <= set(arms[own][eligible[own]].tolist())
        if offered and request.leader is not None:
            own = place % len(arms)
            must_lead = request.leader in arms[own][eligible[own]]
            offered = not must_lead or record.slots()[0] == request.leader
        if record.retracted or not offered:
            stale[id] = record
    return stale


def _check_repeats_agree(request: Request, ids: list[Name]) -> None:
    arms, eligible, _ = request.candidates
    offers: dict[Name, set[int]] = {}
    for id, slots, real in zip(ids, arms, eligible, strict=True):
        offer = set(slots[real].tolist())
        if offers.setdefault(id, offer) != offer:
            raise ValueError(
                f"The id {id!r} is listed twice with different eligible arms, so one decision "
                "cannot serve both. Make those requests in separate calls."
            )
