"""An agent's arms: their names, their slots and their fixed features."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits.fitting.data import is_listed
from ppl_bandits.inputs.arrays import joined_rows
from ppl_bandits.inputs.columns import (
    Categories,
    as_columns,
    conform,
    count_rows,
    encode,
    one_row,
    read_arms,
    split_names,
)
from ppl_bandits.inputs.containers import Table, is_list_like, unwrapped
from ppl_bandits.inputs.labels import BY_POSITION, aligned, are_positions, follows, labels_of
from ppl_bandits.inputs.names import Places, as_index, check_writable, plain_name, plain_names
from ppl_bandits.numerics.batching import take
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, Columns, HostArray, Integers, Name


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
    def slot_of(self) -> Places:
        """The slot of each active arm."""
        return Places((name, slot) for slot, name in enumerate(self.names) if self.active[slot])

    @functools.cached_property
    def latest_slot_of(self) -> Places:
        """The last slot of each name that there has been."""
        return Places.of(self.names)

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
        rounded = min(max(16, 1 << (count - 1).bit_length()), self.capacity)
        return self._padded([self.slots(self.slot_of)], rounded or count)

    @functools.cached_property
    def by_slot(self) -> pd.Index:
        """The names, to look many up at once."""
        return as_index(self.names)

    def candidates(
        self, eligible: object, features: object, categories: Categories, *, many: bool
    ) -> CandidateBatch:
        """Lay out the candidates of one request, or of `many`."""
        eligible = None if eligible is None else unwrapped("eligible", eligible)
        candidates = self.everything if eligible is None else self._some(eligible, many)
        if features is None:
            return candidates
        if self.features is not None:
            raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
        features = as_columns("features", features)
        for_all = not many or isinstance(features, Table | pd.DataFrame)
        if for_all:
            features = aligned(features=features)["features"]
            names, features = self._arms_named_by(features, eligible, candidates)
            if names is not None:
                return candidates._replace(
                    features=self._by_name(names, features, candidates, categories)
                )
        if isinstance(eligible, set | frozenset):
            raise ValueError(
                "features follow the order of eligible, and a set has none. Pass a list."
            )
        given = encode("features", features, categories)
        given = jax.tree.map(lambda x: x[None], given) if for_all else given
        sizes = set(candidates.eligible.sum(-1).tolist())
        shapes = {x.shape[1:2] for x in jax.tree.leaves(given)}
        if len(sizes) > 1 or shapes != {tuple(sizes)}:
            lead = "[requests, candidates, ...]" if not for_all else "[candidates, ...]"
            raise ValueError(
                f"features must be {lead}, with an entry for each of the {max(sizes)} eligible "
                "arms in their order, or else a DataFrame indexed by arm."
            )
        count_rows(features=given)
        place = np.arange(candidates.arm.shape[1]) * candidates.eligible[0]
        return candidates._replace(features=jax.tree.map(lambda x: x.take(place, 1), given))

    def _arms_named_by(
        self, features: object, eligible: Any, candidates: CandidateBatch
    ) -> tuple[object, object]:
        """Return the arm of each row of features, or None if they follow `eligible`; and them."""
        if isinstance(features, Table):
            return split_names(features)
        labels = labels_of(features)
        if labels is None:
            return None, features
        beside = isinstance(eligible, pd.Series) and eligible.index.equals(labels)
        if beside and list(labels) != list(eligible) and set(labels) == set(eligible):
            raise ValueError(
                "features has the index of eligible, and those labels are the arms in another "
                "order. To match by arm, pass eligible as a list, and name the index of features "
                f"with .rename_axis('arm'). {BY_POSITION}"
            )
        rows = beside or (are_positions(labels) and not self.has_any(labels))
        if not rows and len(candidates.arm) == 1 and not isinstance(eligible, set | frozenset):
            offered = self.by_slot.take(candidates.arm[candidates.eligible]).tolist()
            rows = follows("features", labels, offered, "eligible arms")
        return None if rows else labels, features

    def _some(self, eligible: object, many: bool) -> CandidateBatch:
        eligible = sorted(eligible, key=str) if isinstance(eligible, set | frozenset) else eligible
        each: Iterable[object] = [eligible]
        if many and is_listed(eligible) and any(map(is_list_like, eligible)):
            each = eligible
        pools = [self._eligible(names) for names in each]
        sizes = np.array([len(pool) for pool in pools])
        if not sizes.all():
            raise ValueError("There is no eligible arm. List at least one, or leave eligible out.")
        # Sizes are rounded up, so that few of them need compiling.
        most = int(sizes.max())
        step = max(16, 1 << (most - 1).bit_length()) // (1 if most <= 1024 else 4)
        return self._padded(pools, min(-(-most // step) * step, self.everything.arm.shape[1]))

    def _padded(self, pools: list[Integers], width: int) -> CandidateBatch:
        sizes = np.array([len(pool) for pool in pools])
        real = np.arange(width) < sizes[:, None]
        arm = np.concatenate(pools)[(sizes.cumsum() - sizes)[:, None] + np.arange(width) * real]
        return CandidateBatch(arm, real, take(self.features, arm))

    def _eligible(self, names: object) -> Integers:
        if isinstance(names, np.ndarray) and names.ndim == 1 and names.dtype.kind in "iu":
            slots = self._numbered(names)
            if slots is not None:
                return slots
        first = next(iter(names), None) if is_listed(names) else None
        if isinstance(first, bool | np.bool_) and bool not in map(type, self.names):
            raise ValueError("eligible must list the names of arms, not true or false for each.")
        return self.slots(plain_names(names, "eligible"))

    @functools.cached_property
    def _index(self) -> pd.Index:
        return self.by_slot.take(self.everything.arm[self.everything.eligible])

    def _numbered(self, names: HostArray) -> Integers | None:
        """Look up many numbers at once; None if any is unknown or repeated."""
        places = self._index.get_indexer(pd.Index(names, copy=False))
        ordered = np.sort(places)
        good = (ordered[:1] >= 0).all() and (ordered[1:] != ordered[:-1]).all()
        return np.asarray(self.everything.arm[0, places]) if good else None

    def _by_name(
        self, names: object, features: object, candidates: CandidateBatch, categories: Categories
    ) -> Columns | None:
        slots = self.slots(plain_names(names, "the index of features"), retired=True)
        table: Columns | None = encode("features", features, categories)
        row_of = np.full(len(self.names), -1)
        row_of[slots] = range(count_rows(arms=slots, features=table))
        if (absent := row_of[candidates.arm] < 0).any():
            name = self.names[candidates.arm[absent][0]]
            raise ValueError(f"features has no row for the arm {name!r}. Add it, or pass eligible.")
        return take(table, row_of[candidates.arm])
