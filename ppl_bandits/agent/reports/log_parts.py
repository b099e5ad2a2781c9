"""Keeps what a log needs of each page of decisions. None of that depends on a snapshot."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.reports.pools import Offer, Pools, sizes_and_slots
from ppl_bandits.agent.state.sticky_ids import as_given
from ppl_bandits.agent.store import pages
from ppl_bandits.agent.store.pages import Counted, Page
from ppl_bandits.evidence.plays import ENTRY, MOST_LISTED
from ppl_bandits.logs.log import Offers
from ppl_bandits.types import Booleans, Floats, HostArray, Integers

_ROUNDING = 1e-4  # of a sum of chances in single precision


class Part(NamedTuple):
    """Some rows of a log. Arrays start `[rows]`."""

    counted: Counted
    id: HostArray
    size: Integers
    held_out: Booleans
    pool: Integers
    chances: HostArray | None
    """That of each candidate, if every row's tally lists them all."""


class Reading:
    """What has been read of a store's decisions."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.pools = Pools()
        self.waiting = 0
        """The rows of open decisions."""
        self.has_empty = False
        """Whether a solver ever chose no arm."""
        self.sizes_were_drawn = False
        """Whether some draw behind a propensity left its position empty, as a solver's may."""

    def read(self, page: Page) -> None:
        """Take one more page."""
        size = np.array(page["size"])
        self.waiting += int(size[~np.array(page["closed"], bool)].sum())
        if not size.all():  # as `Record.is_empty` tells
            self.has_empty |= bool(np.array(page["step"])[size == 0].any())
        for run in pages.alike(page, only_closed=True):
            counted = Counted.of(run)
            if len(counted.owner):
                self.parts.append(self._part(run, counted))

    def _part(self, page: Page, counted: Counted) -> Part:
        owner = counted.owner
        size = np.array(page["size"], np.int64)[owner]
        offers, offer = _distinct_offers(page)
        offer = offer[owner]
        chances = None
        if not np.isnan(counted.propensity).any():  # or else no tally is of any use
            tallies = _Tallies.of(page["tally"], counted, size)
            self.sizes_were_drawn = self.sizes_were_drawn or tallies.leave_a_gap()
            chances = _chances(tallies, offers, offer, counted)
        return Part(
            counted=counted,
            id=np.fromiter(map(as_given, page["id"]), object, len(page["id"]))[owner],
            size=size,
            held_out=np.array(page["held_out"], bool)[owner],
            pool=self.pools.numbers(offers, counted.kinds)[offer],
            chances=chances,
        )


def _distinct_offers(page: Page) -> tuple[list[Offer], Integers]:
    """Return the different offers, and each decision's place among them."""
    arms = page["offered_arms"]
    features = page["offered_features"]
    if arms.count(arms[0]) == features.count(features[0]) == len(arms):  # the usual case
        return [(arms[0], features[0])], np.zeros(len(arms), np.int64)
    places: dict[Offer, int] = {}
    each = zip(arms, features, strict=True)
    place = [places.setdefault(offer, len(places)) for offer in each]
    return list(places), np.array(place)


class _Tallies(NamedTuple):
    """The entries of the tallies of some rows, end to end."""

    sizes: Integers
    row: Integers
    arm: Integers
    chance: Floats

    @classmethod
    def of(cls, tallies: Sequence[bytes], counted: Counted, size: Integers) -> "_Tallies":
        """Cut each decision's tally into those of its `size` positions."""
        entries = np.frombuffer(b"".join(tallies), ENTRY)
        lengths = np.fromiter(map(len, tallies), np.int64, len(tallies)) // ENTRY.itemsize
        sizes = lengths[counted.owner] // size
        row = np.arange(len(sizes)).repeat(sizes)
        if len(row) < len(entries):  # some positions were not seen
            starts = (lengths.cumsum() - lengths)[counted.owner] + sizes * counted.position
            entries = entries[np.arange(len(row)) + (starts - sizes.cumsum() + sizes)[row]]
        return cls(sizes, row, entries["arm"].astype(np.int64), entries["chance"].astype(float))

    def leave_a_gap(self) -> bool:
        """Tell whether a position stayed empty in some of the draws that they count."""
        tallied = self.sizes > 0
        total = np.bincount(self.row, self.chance, len(self.sizes))[tallied]
        # A tally has every arm's chance, or else a 1 for each of a few draws that filled the place.
        listed = total <= 1 + _ROUNDING
        filled = np.where(listed, total, total / self.sizes[tallied])
        return bool((filled < 1 - _ROUNDING).any())

    def by_candidate(self, offered: Offers) -> Floats:
        """Return the sum `[rows, candidates]` of the entries of each candidate."""
        shape = len(self.sizes), offered.arm.shape[1]
        is_full = offered.eligible.all() and (self.sizes == shape[1]).all()
        if is_full and (self.arm.reshape(shape) == offered.arm[offered.pool]).all():
            return self.chance.reshape(shape)  # the usual case, which needs no search
        place = dataclasses.replace(offered, pool=offered.pool[self.row]).places(self.arm)
        found = (place >= 0) & (self.chance > 0)
        cell = self.row * shape[1] + place
        sums = np.bincount(cell[found], self.chance[found], math.prod(shape))
        return np.asarray(sums, float).reshape(shape)


def _chances(
    tallies: _Tallies, offers: list[Offer], offer: Integers, counted: Counted
) -> HostArray | None:
    """Return the chance of each candidate of each row, if every row's tally lists them all."""
    sizes, slots = sizes_and_slots(offers)
    starts = sizes.cumsum() - sizes
    used, pool = np.unique(offer, return_inverse=True)  # a decision may have no row that counts
    if sizes[used].max() > MOST_LISTED or not tallies.sizes.all():
        return None
    offered = Offers.of_runs(pool, starts[used], sizes[used], slots)
    table = tallies.by_candidate(offered)
    played = offered.places(counted.words[:, 0].view(np.int64))
    own = table[np.arange(len(table)), played]
    if not np.allclose(own, counted.propensity, rtol=1e-5, atol=0):
        return None  # as where a tally is a few decisions
    single = table.astype(np.float32)  # which tallies have, and which halves most of a part
    return single if (single == table).all() else table
