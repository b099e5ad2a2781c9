"""Finds the different pools of candidates among all that a log's decisions were offered."""

import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD, Layout, Words, as_words
from ppl_bandits.agent.store.pages import give_way
from ppl_bandits.logs.log import Offers
from ppl_bandits.system import trees
from ppl_bandits.types import Columns, Integers

Offer = tuple[bytes, bytes]
"""The two fields of `Offered`."""


class _Found(NamedTuple):
    """Some pools, end to end."""

    sizes: Integers
    slots: Integers
    features: Words
    kinds: str


def sizes_and_slots(offers: Sequence[Offer]) -> tuple[Integers, Integers]:
    """Return how many arms each offer has, and all those arms."""
    sizes = np.array([len(arms) for arms, _ in offers]) // WORD
    return sizes, as_words(*[arms for arms, _ in offers]).view(np.int64)


class Pools:
    """Numbers pools as they come."""

    def __init__(self) -> None:
        self._numbers = collections.defaultdict[int, dict[bytes, int]](dict)
        """By a hash's first byte, and then by the hash. Each decision may have its own features,
        and one dict of them all would hold other threads up whenever it grew."""
        self._count = 0
        self._found: list[_Found] = []

    def numbers(self, offers: Sequence[Offer], kinds: str) -> Integers:
        """Return the number of each of some offers, which all differ."""
        numbers = []
        new = []
        for offer in offers:
            key = hashlib.sha256(b"".join([*offer, kinds.encode()])).digest()
            number = self._numbers[key[0]].setdefault(key, self._count)
            if number == self._count:
                self._count += 1
                new.append(offer)
            numbers.append(number)
        if new:
            features = as_words(*[features for _, features in new])
            self._found.append(_Found(*sizes_and_slots(new), features, kinds))
        return np.array(numbers)

    def offers(
        self, number: Integers, layout: Layout, fixed: Columns | None, code: Integers
    ) -> Offers:
        """Return what was on offer to rows with these numbers, with arms by their `code`.

        The arms may have `fixed` features. The pools come in the order of their first rows. No more
        can be numbered after this.
        """
        while self._numbers:
            self._numbers.popitem()
            give_way()
        used, first = np.unique(number, return_index=True)
        used = used[first.argsort()]
        pool = np.zeros(self._count, np.int64)
        pool[used] = np.arange(len(used))
        sizes = np.concatenate([found.sizes for found in self._found])
        slots = np.concatenate([found.slots for found in self._found])
        features = None
        if fixed is not None:
            features = trees.take(fixed, slots)
        elif layout.features.width:
            each = [_features(found, layout) for found in self._found]
            features = trees.mapped(lambda *parts: np.concatenate(parts), *each)
        starts = sizes.cumsum() - sizes
        return Offers.of_runs(pool[number], starts[used], sizes[used], code[slots], features)


def _features(found: _Found, layout: Layout) -> Columns:
    words = found.features.reshape(-1, layout.features.width)
    features: Columns = layout.features.unpack(words, found.kinds[-len(layout.features.kinds) :])
    return features
