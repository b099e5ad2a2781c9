"""Moves an agent's clock, and closes the decisions whose windows have ended."""

from ppl_bandits.agent.state.clock import STRAY, Moment
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.store.base import DecisionStore


def pass_time(store: DecisionStore, doubts: Doubts, when: Moment, confirmed: bool = False) -> bool:
    """Move the clock to a caller's time. Tell whether that may have left something to learn."""
    settings = store.settings
    old = store.clock
    clock = store.clock = old.at(when.time, when.dated, None if confirmed else settings.span)
    ended = 0
    if settings.window and clock.now is not None:
        ended = store.close_ended(clock.now)
    if clock.leap is not None and clock.now == old.now:
        doubts.noticed.append(STRAY)
    return bool(ended or settings.delay or settings.half_life)
