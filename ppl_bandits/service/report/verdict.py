"""Decides what the report may claim."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from ppl_bandits.service.report.findings import Findings

# Some arm is always ahead by luck, so a leader must be likelier than not to be the best, and this
# many times as likely as any other.
_LEAD = 3


class Verdict(NamedTuple):
    """A `kind` for which the template has a sentence, and the arm that the sentence names."""

    kind: str
    arm: Hashable = None


def verdict_of(found: Findings) -> Verdict:
    """Return the strongest claim that the findings allow."""
    if found.unhealthy:
        return Verdict("unhealthy")
    if not found.decisions:
        return Verdict("empty")
    if len(found.arms) == 1:
        return Verdict("alone", found.arms[0])
    if not found.has_model:
        return Verdict("no_model")
    if not found.summary:
        return Verdict("no_figures")
    if not found.total("count"):
        return Verdict("waiting")
    if found.whole_slates:
        return Verdict("slates")
    best, *others = ranked(found)
    if found.settled:
        return Verdict("winner", best)
    chance = found.summary[best]["prob_best"]
    rival = max(found.summary[arm]["prob_best"] for arm in others)
    # Without rewards of its own, or a rival with some, an arm is ahead only by the prior.
    tried = 0 < found.summary[best]["count"] < found.total("count")
    if tried and chance > 0.5 and chance >= _LEAD * rival:
        return Verdict("leader", best)
    return Verdict("untried" if found.has_untried else "open")


def ranked(found: Findings) -> list[Hashable]:
    """Return the summary's arms from the least expected loss up, or else by their decisions."""

    def place(arm: Hashable) -> tuple[float, float]:
        row = found.summary[arm]
        loss = row["expected_loss"]
        return math.inf if math.isnan(loss) else loss, -row["count"]

    return sorted(found.summary, key=place)
