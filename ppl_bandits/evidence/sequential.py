"""The test that one arm beats another, which may be tried as often as one likes.

Take the decisions that played a or b. Let Z be 1 for a, and e = p_a / (p_a + p_b). While the arms
are equal, S = Σ (Z - e)(Y - m) is a martingale, whatever the base rate does. With V no less than a
third of its observed variance plus two thirds of its expected one, exp(λS - λ²V / 2) is then a
supermartingale, whatever the rewards' tails (Delyon, 2009). We average it over a half-normal λ
(Howard et al., 2021). By Ville's inequality, that ever passes 1/x with a chance of at most x.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.moments import EXPECTED, OBSERVED, WEIGHTED, Either, divided
from ppl_bandits.evidence.outcomes import Outcome

# The prior on λ is a mixture, so that the test suits large effects and small ones. A width w is
# keenest at an information of about 8 w, which is 32 w decisions at an even split.
_WIDTHS = np.array([2.0, 20.0, 200.0, 2e3, 5e4])
_SHARES = np.array([0.1, 0.2, 0.45, 0.15, 0.1])


class Lead(NamedTuple):
    """How far one arm is ahead of others, in standard errors, and on how much information."""

    z: Either
    information: Either
    """Σ e (1 - e), which is a quarter of the decisions at an even split."""

    def passes(self, level: Either) -> Either:
        """Tell whether the lead is one that equal arms ever reach with a chance of `level`."""
        xp = moments.namespace(self.information)
        learnt = self.information[..., None] / (self.information[..., None] + _WIDTHS)
        half_square = xp.minimum(self.z, 1e3)[..., None] ** 2 * learnt / 2
        # This is at most the one-sided mixture, as 2 Φ(x) is at least 2 - exp(-x² / 2).
        growth = 2 * xp.exp(xp.minimum(half_square, 500)) - 1
        evidence = (_SHARES * xp.sqrt(1 - learnt) * growth).sum(-1)
        return (self.z > 0) & (evidence * level >= 1)


def lead_of(own: Either, rival: Either, of_own: Outcome, of_rival: Outcome) -> Lead:
    """Return an arm's lead, given both sides of its pairs, and what the rewards are worth."""
    xp = moments.namespace(own)
    sides = (own, of_own), (rival, of_rival)
    weights = [side[..., WEIGHTED, 0] for side, _ in sides]
    means = [moments.mean(side[..., WEIGHTED, :], outcome.line) for side, outcome in sides]
    information = divided(2 * weights[0] * weights[1], weights[0] + weights[1])

    # Any m will do. This one is near the arm that is played more, and so nearly fixed beforehand.
    centre = divided(
        sum(moments.total(side[..., EXPECTED, :], outcome.line) for side, outcome in sides),
        sum(side[..., EXPECTED, 0] for side, _ in sides),
    )
    observed, expected = (
        sum(moments.squares(side[..., kind, :], x.line, centre, x.hidden) for side, x in sides)
        for kind in (OBSERVED, EXPECTED)
    )
    martingale = weights[0] * (means[0] - centre) - weights[1] * (means[1] - centre)
    # Chance in the split moves the martingale too, which is no sign that the arm is ahead.
    excess = xp.minimum(martingale, information * (means[0] - means[1]))
    excess -= information * (of_own.rounding + of_rival.rounding)
    return Lead(divided(excess, xp.sqrt(xp.maximum(observed, expected))), information)


def beats(
    own: Either, rival: Either, outcomes: Outcome, leader: Either, level: Either, by_model: Either
) -> Either:
    """Tell for each arm whether the `leader` is proved better, given both sides of their pairs.

    `by_model` is the leader's lead in posterior standard deviations, or infinite where the rewards
    alone can settle it.
    """
    of_leader = outcomes.of(leader)
    lead = lead_of(own, rival, of_leader, outcomes)
    # Where the value is no line of the rewards, these can only show that the arms differ.
    parts = outcomes.line.shape[-1] - 1
    differ = False
    for part in range(parts):
        alone = outcomes.of_part(part)
        for apart in (
            lead_of(own, rival, alone.of(leader), alone),
            lead_of(rival, own, alone, alone.of(leader)),
        ):
            differ |= apart.passes(level / (2 * parts))
    exact = of_leader.exact & outcomes.exact
    by_rewards = moments.namespace(own).where(exact, lead.passes(level), differ)
    return by_rewards & Lead(by_model, lead.information).passes(level)
