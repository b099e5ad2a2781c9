"""A bounded sample of rows with their inputs, on which a contextual model can be asked later.

It is a priority sample (Duffield, Lund and Thorup, 2007), which favours the rows that weigh most in
comparisons: those of rare arms, those on which another arm had a good chance, and for an agent that
forgets, the recent ones.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.plays import Chances, Plays, distinct_tallies
from ppl_bandits.types import Floats, HostArray

_MOST_ROWS = 4096
_FEWEST_ROWS = 256
_MOST_NUMBERS = 2**16
_CERTAIN = 0.05  # the size of a row on which no other arm had a chance
_FAINTEST = 1e-60  # of a row's weight, so that its square and its chance stay numbers


class Sample(NamedTuple):
    """Resolved rows, and the arrays of their contexts and features."""

    plays: Plays
    inputs: list[HostArray]
    size: Floats
    lot: Floats
    threshold: float
    """A row is kept if its uniform lot is below this times its size."""

    @property
    def chance(self) -> Floats:
        """Each row's chance of having been kept."""
        return np.minimum(self.threshold * self.size, 1)

    @property
    def chance_of_others(self) -> Floats:
        """The chance that each row had of playing another arm."""
        return _chance_of_others(self.plays)

    def faded(self, kept: float) -> "Sample":
        """Let every row keep this share of its weight, and the chance that it had."""
        weight = np.maximum(kept * self.plays.weight, _FAINTEST)
        return self._replace(
            plays=self.plays._replace(weight=weight),
            size=np.maximum(kept * self.size, _FAINTEST**2),
            threshold=self.threshold / max(kept, _FAINTEST),
        )

    def taken(self, index: HostArray) -> "Sample":
        """Return some of the rows."""
        inputs = [x[index] for x in self.inputs]
        return Sample(
            self.plays.taken(index), inputs, self.size[index], self.lot[index], self.threshold
        )


def sampled(
    old: Sample | None, plays: Plays, inputs: list[HostArray], counts: Floats, seed: int
) -> Sample:
    """Offer more resolved rows to a sample. `counts` are each arm's occasions so far."""
    plays = plays._replace(weight=np.maximum(plays.weight, _FAINTEST))
    size = plays.weight * (_CERTAIN + _chance_of_others(plays)) / np.sqrt(counts[plays.arm])
    lot = np.random.default_rng(seed).random(len(size))
    threshold = np.inf
    if old is not None:
        new = np.flatnonzero(lot < old.threshold * size)
        if not len(new):
            return old
        plays = Plays.joined([old.plays, plays.taken(new)])
        inputs = [np.concatenate([x, y[new]]) for x, y in zip(old.inputs, inputs, strict=True)]
        size = np.concatenate([old.size, size[new]])
        lot = np.concatenate([old.lot, lot[new]])
        threshold = old.threshold
    width = sum(x[0].size for x in inputs)
    most = int(np.clip(_MOST_NUMBERS // max(width, 1), _FEWEST_ROWS, _MOST_ROWS))
    if len(size) > most:
        threshold = float(np.partition(lot / size, most)[most])
    return Sample(plays, inputs, size, lot, threshold).taken(np.flatnonzero(lot / size < threshold))


def _chance_of_others(plays: Plays) -> Floats:
    tallies, tally = distinct_tallies(plays.tally)
    chances = Chances.of(tallies)
    own = chances.chance[chances.place(tally, plays.arm)]
    return np.asarray(1 - own / np.bincount(chances.tally, chances.chance)[tally])
