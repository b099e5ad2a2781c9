"""Moves an agent's clock, and closes the decisions whose windows have ended."""

from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.clock import STRAY, Clock, Moment
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.store.base import DecisionStore

_QUICKLY_RELEARNT = 10_000  # decisions


def pass_time(
    updater: Updater,
    doubts: Doubts,
    when: Moment,
    *,
    confirmed: bool = False,
    event: bool = False,
    several: bool = False,
) -> bool:
    """Move the clock to a caller's time. Tell whether that may have left something to learn.

    The time of an `event` may lie in the past, and then does not turn the clock back. One that
    `several` decisions share is not a single stray time.
    """
    store = updater.store
    settings = store.settings
    clock = old = store.clock
    # A reward at the time of a doubtful decision says nothing new.
    if not (event and old.now is not None and (when.time < old.now or when.time == old.leap)):
        clock = old.at(when.time, when.dated, None if confirmed else settings.span)
        if clock.leap is not None and clock.now == old.now:
            doubts.noticed.append(STRAY)
        elif settings.half_life is not None and clock.leap is None and not (confirmed or several):
            clock = _for_fading(store, when, settings.half_life)
        store.move_clock(clock)
    if not event:
        updater.publisher.told_the_present = True
    ended = 0
    if settings.window and clock.now is not None:
        ended = store.close_ended(clock.now)
    return bool(ended or settings.delay or settings.half_life)


def _for_fading(store: DecisionStore, when: Moment, half_life: float) -> Clock:
    """Trust a jump of over a half-life at once if that is cheap to undo, or else the next time."""
    old = store.clock
    faded_to = store.snapshot.time
    if old.now is None and faded_to is not None and faded_to < when.time:  # by past rows
        old = old._replace(now=faded_to)
    wary = old.warily_at(when.time, when.dated, half_life)
    if wary.leap is not None and store.counters.decisions <= _QUICKLY_RELEARNT:
        return Clock(when.time, when.dated) if store.keeps_all() else wary
    return wary
