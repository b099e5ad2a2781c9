"""Rows as the evidence takes them, each with the chances that the arms had.

A *tally* lists arms with their chances, as entries of `ENTRY`. It may also be a few decisions that
were made alike, with the chance 1 each, as long as the row's own is one of them. A row without a
tally gets the shares of the arms in its period.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_bandits.types import Booleans, Floats, HostArray, Integers

ENTRY = np.dtype([("arm", "<i4"), ("chance", "<f4")])
MOST_LISTED = 64
"""The most candidates whose chances a decision keeps."""
SHARED = -1
"""The group of the rows whose periods may go on in a later call."""
_SHORTEST_PERIOD = 64  # occasions, for rows that each have a time of their own
_FOR_EACH_ARM = 8

Tallies = NDArray[np.object_]


class Plays(NamedTuple):
    """Rows that were played. Every array starts `[rows]`."""

    arm: Integers
    weight: Floats
    """How many occasions the row stands for."""
    reward: Floats
    """`[rows, parts]`: their mean."""
    spread: Floats
    hidden: Floats
    """As for `moments.terms_of`."""
    step: Floats
    time: Floats
    """How many decisions had been made, and the caller's time or NaN."""
    in_slate: Booleans
    tally: Tallies
    """Bytes, which may be empty."""
    group: Integers
    moment: Floats
    """Rows without a tally share a period only within a group, and if their moments are near."""
    inverse: Floats
    """One over the propensity, in any unit. Once resolved, it averages 1 for an arm in a period."""

    @classmethod
    def joined(cls, parts: Sequence["Plays"]) -> "Plays":
        """Put rows end to end."""
        return (
            parts[0]
            if len(parts) == 1
            else cls._make(map(np.concatenate, zip(*parts, strict=True)))
        )

    def taken(self, index: HostArray | slice) -> "Plays":
        """Return some of the rows."""
        return Plays._make(x[index] for x in self)

    def resolved(self) -> "Plays":
        """Give each row without a tally the shares of its period."""
        tallied = self.tally.astype(bool)
        if tallied.all():
            return self
        lacking = np.flatnonzero(~tallied) if tallied.any() else slice(None)
        own = self.taken(lacking)
        period = _periods(own)
        pairs, cell = distinct_pairs(period, own.arm)
        occasions = np.bincount(cell, own.weight)
        shares = occasions / np.bincount(pairs[0], occasions)[pairs[0]]
        of_periods = as_tallies(pairs[1], shares, np.bincount(pairs[0]))
        tally = self.tally.copy()
        tally[lacking] = of_periods[period]
        inverse = self.inverse.copy()
        inverse[lacking] *= (occasions / np.bincount(cell, own.weight * own.inverse))[cell]
        return self._replace(tally=tally, inverse=inverse)


def as_objects(items: Sequence[bytes]) -> Tallies:
    """Return bytes as an array that keeps their trailing zeros."""
    return np.fromiter(items, object, len(items))


def as_tallies(arm: HostArray, chance: HostArray, sizes: Integers) -> Tallies:
    """Cut entries into tallies of these sizes."""
    entries = np.empty(arm.size, ENTRY)
    entries["arm"] = arm.ravel()
    entries["chance"] = chance.ravel()
    whole = entries.tobytes()
    ends = (ENTRY.itemsize * sizes.cumsum()).tolist()
    return as_objects([whole[start:stop] for start, stop in itertools.pairwise([0, *ends])])


def distinct_tallies(tallies: Tallies) -> tuple[list[bytes], Integers]:
    """Return the different tallies, and each row's place among them."""
    each = tallies.tolist()
    places = dict(zip(dict.fromkeys(each), itertools.count()))
    if len(places) == 1:
        return list(places), np.zeros(len(each), np.int64)
    return list(places), np.fromiter(map(places.__getitem__, each), np.int64, len(each))


def distinct_pairs(first: Integers, second: Integers) -> tuple[tuple[Integers, Integers], Integers]:
    """Return the different pairs of small numbers in order, and each row's place among them."""
    stride = second.max(initial=0) + 1
    codes = first * stride + second
    if codes.max(initial=0) > 8 * len(codes):
        found, place = np.unique(codes, return_inverse=True)
    else:  # counting is far quicker than sorting
        present = np.bincount(codes) > 0
        found = np.flatnonzero(present)
        place = (present.cumsum() - 1)[codes]
    return np.divmod(found, stride), place


def _periods(plays: Plays) -> Integers:
    """Return each row's period, counted from 0.

    A moment at which several arms were played is a period. Other moments join their neighbours
    until there are enough occasions to compare, unless one has as many by itself.
    """
    ranks = [np.unique(x).searchsorted(x) for x in (plays.group, plays.moment)]
    (group, _), moment = distinct_pairs(*ranks)
    (of_cell, _), _ = distinct_pairs(moment, plays.arm)
    occasions = np.bincount(moment, plays.weight)
    length = max(_SHORTEST_PERIOD, _FOR_EACH_ARM * int(np.count_nonzero(np.bincount(plays.arm))))
    alone = (np.bincount(of_cell) > 1) | (occasions >= length)
    before = np.cumsum(occasions * ~alone) - occasions * ~alone
    before -= before[np.searchsorted(group, group)]
    run = np.where(alone, np.arange(len(alone)), len(alone) + before // length).astype(np.int64)
    return distinct_pairs(group, run)[1][moment]


class Chances(NamedTuple):
    """The arms that have a chance in some tallies, in order."""

    tally: Integers
    arm: Integers
    chance: Floats

    @classmethod
    def of(cls, tallies: Sequence[bytes]) -> "Chances":
        """Read tallies, and add up the entries of an arm that one lists several times."""
        entries = np.frombuffer(b"".join(tallies), ENTRY)
        sizes = np.fromiter(map(len, tallies), np.int64, len(tallies)) // ENTRY.itemsize
        possible = entries["chance"] > 0
        tally = np.arange(len(tallies)).repeat(sizes)[possible]
        (tally, arm), place = distinct_pairs(tally, entries["arm"][possible].astype(np.int64))
        return cls(tally, arm, np.bincount(place, entries["chance"][possible]).astype(float))

    def place(self, tally: Integers, arm: Integers) -> Integers:
        """Find arms that are known to be in these tallies."""
        return np.searchsorted(self.tally << 32 | self.arm, tally << 32 | arm)


class Rivalries(NamedTuple):
    """For some cells, which each played one arm under one tally, the other arms in that tally."""

    cell: Integers
    rival: Integers
    own_chance: Floats
    rival_chance: Floats

    @classmethod
    def of(
        cls, tallies: list[bytes], tally: Integers, arm: Integers, anchors: Integers
    ) -> "Rivalries":
        """List the rivalries in which one of the arms is among the `anchors`."""
        listed = Chances.of(tallies)
        own = listed.place(tally, arm)

        # With the anchors first in each tally, any cell's rivals are a run from its start.
        is_anchor = np.isin(listed.arm, anchors)
        order = np.lexsort((~is_anchor, listed.tally))
        of_all = np.bincount(listed.tally, minlength=len(tallies))
        of_anchors = np.bincount(listed.tally[is_anchor], minlength=len(tallies))
        counts = np.where(is_anchor[own], of_all[tally], of_anchors[tally])
        cell = np.arange(len(arm)).repeat(counts)
        start = (of_all.cumsum() - of_all)[tally] - (counts.cumsum() - counts)
        entry = order[start[cell] + np.arange(len(cell))]
        other = entry != own[cell]
        cell = cell[other]
        entry = entry[other]
        return cls(cell, listed.arm[entry], listed.chance[own[cell]], listed.chance[entry])
