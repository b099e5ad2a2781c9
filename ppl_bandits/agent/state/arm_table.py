"""An agent's arms: their names, their slots and their fixed features."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.inputs.arrays import joined_rows
from ppl_bandits.inputs.columns import (
    conform,
    encode,
    one_row,
    read_arms,
    split_names,
)
from ppl_bandits.inputs.containers import Table
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.inputs.names import Places, as_index, check_writable, plain_name
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, Columns, Integers, Name


class CandidateBatch(NamedTuple):
    """Padded candidates `[requests, candidates, ...]`; one first row may serve all requests."""

    arm: Integers
    eligible: Booleans
    features: Columns | None


@dataclasses.dataclass(frozen=True)
class ArmTable:
    """Arms by slot. A slot is never reused, so a late reward never reaches a stranger."""

    names: list[Name]
    active: list[bool]
    features: Columns | None
    capacity: int = 0
    """If not 0, the model has places for so many arms, and requests are padded to few lengths."""

    @property
    def places(self) -> int:
        """The `num_arms` of the model."""
        return self.capacity or len(self.names)

    @classmethod
    def of(cls, arms: object, categories: Categories) -> "ArmTable":
        """Read a list of names, or a table of features indexed by name."""
        names, features = read_arms(arms, categories)
        check_writable(names)
        return cls(names, [True] * len(names), features)

    @functools.cached_property
    def has_gaps(self) -> bool:
        """Whether a number is missing among the features."""
        return any(np.isnan(x).any() for x in jax.tree.leaves(self.features))

    @functools.cached_property
    def slot_of(self) -> Places:
        """The slot of each active arm."""
        return Places((name, slot) for slot, name in enumerate(self.names) if self.active[slot])

    @functools.cached_property
    def latest_slot_of(self) -> Places:
        """The last slot of each name that there has been."""
        return Places.of(self.names)

    @functools.cached_property
    def first_slots(self) -> Integers:
        """For each slot, the first with its name, since an arm that was removed may return."""
        first = {name: slot for slot, name in reversed(list(enumerate(self.names)))}
        return np.array([first[name] for name in self.names])

    def slots(self, names: Iterable[object], *, retired: bool = False) -> Integers:
        """Look names up among the active arms, or among all that there have been."""
        known = self.latest_slot_of if retired else self.slot_of
        slots = known.find(names)
        if -1 in slots:
            name = list(names)[slots.index(-1)]
            fault = "was removed" if self.has_any([name]) else "is unknown"
            raise ValueError(f"The arm {name!r} {fault}. The arms are {list(known)[:20]}.")
        return np.array(slots, np.int64)

    def has_any(self, labels: Iterable[object]) -> bool:
        """Tell whether any of the labels is, or was, the name of an arm."""
        return max(self.latest_slot_of.find(labels), default=-1) >= 0

    def added(self, name: object, features: object, categories: Categories) -> "ArmTable":
        """Return the table with one more slot."""
        name = plain_name(name, "An arm's name")
        check_writable([name])
        if self.slot_of.find([name]) != [-1]:
            raise ValueError(f"The arm {name!r} already exists. Choose another name.")
        (earlier,) = self.latest_slot_of.find([name])
        row = one_row("features", features, self.features)
        row = split_names(row)[1] if isinstance(row, Table) else row
        new = conform("features", encode("features", row, categories), self.features)
        joined = jax.tree.map(lambda *x: joined_rows("features", x), self.features, new)
        names = [*self.names, name if earlier < 0 else self.names[earlier]]
        return ArmTable(names, [*self.active, True], joined, self.capacity)

    def removed(self, name: object) -> "ArmTable":
        """Return the table with one slot retired."""
        (gone,) = self.slots([name])
        if len(self.slot_of) == 1:
            raise ValueError(f"{name!r} is the last arm. Add its successor first.")
        return dataclasses.replace(
            self, active=[a and s != int(gone) for s, a in enumerate(self.active)]
        )

    @functools.cached_property
    def everything(self) -> CandidateBatch:
        """The candidates of a request that names no arms and no features."""
        count = len(self.slot_of)
        rounded = min(padded_size(count, least=16, growth=2), self.capacity)
        return self.padded([self.slots(self.slot_of)], rounded or count)

    @functools.cached_property
    def by_slot(self) -> pd.Index:
        """The names, to look many up at once."""
        return as_index(self.names)

    def padded(self, pools: list[Integers], width: int) -> CandidateBatch:
        """Lay out each request's slots, filled up with ineligible copies of its first."""
        sizes = np.array([len(pool) for pool in pools])
        real = np.arange(width) < sizes[:, None]
        arm = np.concatenate(pools)[(sizes.cumsum() - sizes)[:, None] + np.arange(width) * real]
        return CandidateBatch(arm, real, take(self.features, arm))

    @functools.cached_property
    def active_names(self) -> pd.Index:
        """The same for the arms that can be chosen."""
        return self.by_slot.take(self.everything.arm[self.everything.eligible])
