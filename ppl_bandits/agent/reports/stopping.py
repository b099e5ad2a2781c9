"""Tells whether an agent's experiment is settled."""

import numpy as np

from ppl_bandits.agent.reports.comparing import Judge
from ppl_bandits.agent.reports.summary import standings
from ppl_bandits.agent.reports.values import check_single_arms
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.sequential import beats
from ppl_bandits.evidence.unanswered import outlooks
from ppl_bandits.policies.stopping import StoppingRule


def is_settled(store: DecisionStore, doubts: Doubts, request: Request, rule: StoppingRule) -> bool:
    """Tell whether the arm of least expected loss meets a rule."""
    request.snapshot.bound.learner("A stopping rule")
    check_single_arms(request, "A stopping rule")
    judge = Judge(store, doubts, request)
    if rule.error is not None:
        judge.note_doubts()
    if not judge.counts.any():
        return False
    level = None
    if rule.error is not None:
        # An arm that was removed for doing badly was among those that might have been named.
        arms = len(judge.slots) + request.snapshot.setup.arms.active.count(False)
        level = float(rule.error) / arms
        if not _may_be_proved(judge, level):
            return False
    chance, loss = standings(judge.ranked_values)
    leader = int(loss.argmin())
    if not (judge.counts[leader] and rule.allows(loss, chance)[leader]):
        return False
    return level is None or _is_proved(judge, leader, level)


def _may_be_proved(judge: Judge, level: float) -> bool:
    """Tell whether the most played arm beats all or is beaten, which takes few posterior draws."""
    if judge.sums is None:
        return False
    outcomes = judge.outcomes
    most = int(np.where(outcomes.excluded, -1, judge.counts).argmax())
    own = judge.sums.pairs.side(judge.slots[most], judge.slots)
    rival = judge.sums.pairs.side(judge.slots, judge.slots[most])
    behind = beats(own, rival, outcomes.of(most), outcomes, level) | outcomes.excluded
    behind[most] = True
    return bool(behind.all() or beats(rival, own, outcomes, outcomes.of(most), level).any())


def _is_proved(judge: Judge, leader: int, level: float) -> bool:
    """Tell whether the leader beats each other arm, like for like, at this level."""
    sums = judge.sums
    assert sums is not None
    slots = judge.slots
    outcomes = judge.outcomes
    by_model = np.full(len(slots), np.inf)
    if sums.sample is not None or not (outcomes.exact | outcomes.excluded).all():
        lifts = judge.lifts(leader)
        with np.errstate(invalid="ignore", divide="ignore"):
            by_model = np.nan_to_num(-lifts.mean(0) / lifts.std(0))
    settled = (slots == slots[leader]) | outcomes.excluded
    slopes = outcomes.line[leader, 1:]
    for pairs in outlooks(sums.pairs, sums, judge.unanswered, slots[[leader]], slopes):
        own = pairs.side(slots[leader], slots)
        rival = pairs.side(slots, slots[leader])
        if not (settled | beats(own, rival, outcomes.of(leader), outcomes, level, by_model)).all():
            return False
    return True
