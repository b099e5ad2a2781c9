"""Notices that only conversions are reported. That takes no model, and no JAX."""

import collections
from collections.abc import Callable

from ppl_bandits.agent.state.packed_rows import as_numbers
from ppl_bandits.agent.state.records import UNSEEN, Record

FEWEST_ANSWERS = 20
_LATEST_ANSWERS = 200
_ALIKE = 0.9
SENTENCE = (
    "Most decisions have had no reward, and nearly all the rewards that came are alike. If only "
    "conversions are reported, every rate is learnt far too high. Observe the zeros too, or set "
    "window= so that a decision without a reward counts as 0."
)


def are_all_that_come(
    latest: Callable[[int], list[Record]], *, window: float | None, pending: int, on_time: int
) -> bool | None:
    """Tell whether the `latest` rewards skip most decisions, and nearly all have one value.

    None means that too few are there to tell.
    """
    if window is not None or pending <= on_time:
        return False
    answered = [record for record in latest(_LATEST_ANSWERS) if record.reward]
    if len(answered) < FEWEST_ANSWERS:
        return None
    steps = [record.step for record in answered]
    if max(steps) - min(steps) < 2 * len(answered):
        return False
    values = collections.Counter(
        (part, value)
        for record in answered
        for part, value in enumerate(as_numbers(record.reward or b""))
        if value not in (0, UNSEEN)
    )
    return max(values.values(), default=0) >= _ALIKE * len(answered)
