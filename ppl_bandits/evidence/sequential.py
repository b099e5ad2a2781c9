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
_WIDTHS = np.array([3.0, 25.0, 130.0, 1500.0, 3e4])
_SHARES = np.array([0.05, 0.1, 0.7, 0.1, 0.05])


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
    # The observed variance alone is the right one where the arms share only their mean.
    variance = xp.maximum(observed, (observed + 2 * expected) / 3)
    return Lead(divided(excess, xp.sqrt(variance)), information)


def beats(
    own: Either,
    rival: Either,
    of_own: Outcome,
    of_rival: Outcome,
    level: Either,
    by_model: Either = np.inf,
) -> Either:
    """Tell whether an arm is proved better than its rivals, with the arguments of `lead_of`.

    `by_model` is its lead in posterior standard deviations, which has to pass too where the rewards
    alone cannot settle it.
    """
    xp = moments.namespace(own)
    lead = lead_of(own, rival, of_own, of_rival)
    exact = of_own.exact & of_rival.exact
    by_rewards = lead.passes(level)
    if xp is not np or not exact.all():
        # Where the value is no line of the rewards, these can only show that the arms differ.
        parts = of_own.line.shape[-1] - 1
        differ = False
        for part in range(parts):
            first = of_own.of_part(part)
            second = of_rival.of_part(part)
            for apart in (lead_of(own, rival, first, second), lead_of(rival, own, second, first)):
                differ |= apart.passes(level / (2 * parts))
        by_rewards = xp.where(exact, by_rewards, differ)
    return by_rewards & Lead(xp.asarray(by_model), lead.information).passes(level)
