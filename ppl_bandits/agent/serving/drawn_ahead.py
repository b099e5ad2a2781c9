"""The draws behind a propensity, which are made ahead so that many decisions share their cost.

A *run* of decisions shares a table with a row for each arm and a column for each draw. A decision
tallies as many columns as it was asked to, and plays one of them at random. A spare column then
takes the place of that one. So no draw decides twice, what has been played says nothing of the
columns that are left, and the tally is the very probability that was used.

Every number is fixed by the seed, the run, and the parameters of its arm. The table is only a
cache: a copy of the agent that starts without it makes the same decisions.
"""

import functools
import hashlib
import math
import struct
from typing import Any

import numpy as np
from numpy.random import Generator

from ppl_bandits.agent.state.compiled.form import Leaves
from ppl_bandits.agent.state.host.arms import IndependentArms
from ppl_bandits.agent.state.host.rates import Rates
from ppl_bandits.types import Booleans, Floats, Integers

RUN = 64
"""The decisions that share a table. Their propensities share most of their Monte Carlo error."""
SCORES, LOTS, _TIES, _PICKS, _NOISE, *_TERMS = range(7)
"""The streams of random numbers."""

_KEY = struct.Struct("4Qd")


class Streams:
    """One generator that jumps to the place that a key names, since a new one takes far longer."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._bits = np.random.SFC64(0)
        self._state: Any = self._bits.state
        self._generator = Generator(self._bits)

    def at(self, stream: int, number: int, arm: int = 0, parameter: float = 0.0) -> Generator:
        """Return the generator at this place. It serves until the next call."""
        key = _KEY.pack(self._seed, stream, number, arm, parameter)
        self._state["state"]["state"] = np.frombuffer(hashlib.blake2s(key).digest(), np.uint64)
        self._bits.state = self._state
        return self._generator


def winners(scores: Floats, streams: Streams, made: int) -> Booleans:
    """Flag the best score in each column. Ties are broken at random, anew for each decision."""
    won: Booleans = scores == np.maximum.reduce(scores)
    if np.count_nonzero(won) > won.shape[1]:
        tickets = np.where(won, streams.at(_TIES, made).random(won.shape), -1.0)
        won = np.arange(len(won))[:, None] == tickets.argmax(0)
    return won


class Table:
    """The draws of one run."""

    def __init__(self, arms: IndependentArms, streams: Streams, draws: int, run: int) -> None:
        self.arms = arms
        self.run = run
        self._streams = streams
        self._shape = arms.places, draws + RUN
        self._scores = np.empty(self._shape)
        self._terms: dict[tuple[int, int], tuple[float, Floats]] = {}
        self._drawn_for: list[tuple[float, float] | None] = [None] * arms.places
        if draws:  # without them, each turn simply plays its spare column
            self._played = _columns_played(streams.at(_PICKS, run), draws)
            self._tallied = np.packbits(_columns_tallied(self._played, draws), 1)

    @functools.cached_property
    def noise(self) -> Floats:
        """Standard normals. They serve any Gaussian posterior, so they are never drawn again."""
        return self._streams.at(_NOISE, self.run).standard_normal(self._shape)

    def of_rates(self, rates: Rates, leaves: Leaves, arms: Integers | None) -> Floats | None:
        """Return the scores of some arms, or of all, unless a parameter is not finite."""
        drawn_for = self._drawn_for
        wanted = range(len(drawn_for)) if arms is None else arms.tolist()
        for arm, first, second in zip(wanted, *rates.parameters(leaves, arms), strict=True):
            if (first, second) != drawn_for[arm]:
                if not math.isfinite(first + second):
                    return None
                drawn_for[arm] = None  # in case the call is interrupted
                above = self._term(rates, arm, 0, first)
                below = self._term(rates, arm, 1, second)
                np.subtract(above, below, out=self._scores[arm])
                drawn_for[arm] = first, second
        return self._scores if arms is None else self._scores[arms]

    def _term(self, rates: Rates, arm: int, which: int, parameter: float) -> Floats:
        """Return one term of an arm's scores. A reward often leaves the other as it was."""
        known = self._terms.get((arm, which))
        if known is None or known[0] != parameter:
            # With the old stream, a column could get the random bits of one that has been played.
            rng = self._streams.at(_TERMS[which], self.run, arm, parameter)
            known = parameter, rates.term(which, rng, parameter, self._shape[1])
            self._terms[arm, which] = known
        return known[1]

    def decided(self, scores: Floats, made: int) -> tuple[int, list[int]]:
        """Return the row that wins the column of the next decision, and how many each row wins."""
        turn = made % RUN
        won = winners(scores, self._streams, made)
        # Counting bits is several times quicker than adding up flags.
        wins = np.add.reduce(np.bitwise_count(np.packbits(won, 1) & self._tallied[turn]), 1, int)
        return int(won[:, self._played[turn]].argmax()), wins.tolist()


def _columns_played(rng: Generator, draws: int) -> list[int]:
    """Return the column that each turn plays. The spare ones come after the first `draws`."""
    replaced: dict[int, int] = {}
    played = []
    for turn, place in enumerate(rng.integers(draws, size=RUN).tolist()):
        played.append(replaced.get(place, place))
        replaced[place] = draws + turn
    return played


def _columns_tallied(played: list[int], draws: int) -> Booleans:
    """Flag for each turn the columns that have joined, and that no earlier turn has played."""
    is_later = np.tri(RUN, k=-1, dtype=bool)
    tallied = np.ones((RUN, draws + RUN), bool)
    tallied[:, draws:] = is_later
    tallied[:, played] &= ~is_later
    return tallied
