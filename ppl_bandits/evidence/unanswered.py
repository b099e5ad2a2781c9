"""What the decisions without a reward may yet do to a comparison.

Whether a reward has come may depend on what it is, as when clicks come at once and zeros a day
later. So a comparison has to hold with those decisions left out, with all of them low, and with all
of them high.
"""

import numpy as np

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.evidence.moments import divided
from ppl_bandits.evidence.pairs import Pairs
from ppl_bandits.evidence.plays import Plays
from ppl_bandits.types import Floats, Integers


def central_moments(sums: Sums) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each part's mean from the origin, and its second, third and fourth moments."""
    _, first, second, third, fourth, _ = divided(sums.powers, sums.powers[0])
    return (
        first,
        np.maximum(second - first**2, 0),
        third - 3 * first * second + 2 * first**3,
        fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4,
    )


def _low_and_high(sums: Sums) -> Floats:
    """Return a low and a high value `[2, parts]` of the rewards, from the origin.

    For rewards that are mostly 0, they are 0 and the mean of the rest. For others, they are the
    two values that match three moments.
    """
    mean, variance, third, _ = central_moments(sums)
    middle = divided(third, 2 * variance)
    half = np.sqrt(variance + middle**2)
    zeros = divided(sums.powers[-1], sums.powers[0])
    of_the_rest = divided(sums.origin + mean, 1 - zeros)
    of_sales = np.sort([0 * zeros, of_the_rest], 0) - sums.origin
    return np.asarray(np.where(zeros > 0.5, of_sales, mean + middle + np.stack([-half, half])))


def outlooks(
    pairs: Pairs, sums: Sums, unanswered: Plays | None, arms: Integers, slopes: Floats
) -> list[Pairs]:
    """Return the pairs as they are, and under each outlook for the pairs of these `arms`.

    `slopes` tell which parts of a reward are good.
    """
    if unanswered is None:
        return [pairs]
    blank = unanswered._replace(reward=np.zeros_like(unanswered.reward))
    keys, weights = open_pairs = Pairs.of(blank.resolved(), 0 * slopes, arms)
    # Past 128 arms, a pair that was not kept must not come back on these decisions alone.
    played, rival = open_pairs.arms
    kept = (pairs.side(played, rival) + pairs.side(rival, played))[:, 0, 0] > 0
    kept &= played != rival
    ends = _low_and_high(sums)
    ends = moments.terms_of(np.where(slopes < 0, ends[::-1], ends))
    return [pairs, *(pairs.plus(Pairs(keys[kept], weights[kept, :, :1] * x)) for x in ends)]
