"""Reads which arms a request offers, and the features that it gives them."""

import functools
from collections.abc import Iterable

import jax
import numpy as np

from ppl_bandits.agent.state.arm_table import ArmTable, CandidateBatch
from ppl_bandits.agent.state.compiled.holdout import Holdout
from ppl_bandits.agent.state.packed_rows import split_rows
from ppl_bandits.agent.state.records import Offered
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.fitting.data import is_listed
from ppl_bandits.inputs.columns import as_columns, count_rows, encode, split_names
from ppl_bandits.inputs.containers import Table, is_list_like, unwrapped
from ppl_bandits.inputs.labels import BY_POSITION, aligned, are_positions, follows, labels_of
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.inputs.names import plain_names
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.sets.whole import most_listed
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, HostArray, Integers


def read_candidates(
    arms: ArmTable, eligible: object, features: object, categories: Categories, *, many: bool
) -> CandidateBatch:
    """Lay out the candidates of one request, or of `many`."""
    eligible = None if eligible is None else unwrapped("eligible", eligible)
    candidates = arms.everything if eligible is None else _some(arms, eligible, many)
    if features is None:
        return candidates
    if arms.features is not None:
        raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
    features = as_columns("features", features)
    for_all = not many or isinstance(features, Table | pd.DataFrame)
    if for_all:
        features = aligned(features=features)["features"]
        names, features = _arms_named_by(arms, features, eligible, candidates)
        if names is not None:
            return candidates._replace(
                features=_by_name(arms, names, features, candidates, categories)
            )
    if isinstance(eligible, set | frozenset):
        raise ValueError("features follow the order of eligible, and a set has none. Pass a list.")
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


def check_room(candidates: CandidateBatch, size: int) -> None:
    """Raise unless every request has enough eligible arms for a slate of this size."""
    if size > 1 and size > (eligible := candidates.eligible.sum(-1).min()):
        raise ValueError(f"A slate of {size} needs as many eligible arms, but got {eligible}.")


def for_whole_slates(candidates: CandidateBatch, size: int) -> CandidateBatch:
    """Drop any padding that would have the slates searched where they are few enough to list."""
    check_room(candidates, size)  # before the model is read, which takes longer the larger they are
    width = most_listed(size)
    if candidates.arm.shape[1] <= width or candidates.eligible[:, width:].any():
        return candidates
    return take(candidates, (slice(None), slice(width)))


def _arms_named_by(
    arms: ArmTable, features: object, eligible: object, candidates: CandidateBatch
) -> tuple[object, object]:
    """Return the arm of each row of features, or None if they follow `eligible`; and them."""
    if isinstance(features, Table):
        return split_names(features)
    labels = labels_of(features)
    if labels is None:
        return None, features
    beside = None  # the eligible arms, if they have the same index as the features
    if isinstance(eligible, pd.Series) and eligible.index.equals(labels):
        beside = list(eligible)
    if beside is not None and list(labels) != beside and set(labels) == set(beside):
        raise ValueError(
            "features has the index of eligible, and those labels are the arms in another "
            "order. To match by arm, pass eligible as a list, and name the index of features "
            f"with .rename_axis('arm'). {BY_POSITION}"
        )
    rows = beside is not None or (are_positions(labels) and not arms.has_any(labels))
    if not rows and len(candidates.arm) == 1 and not isinstance(eligible, set | frozenset):
        offered = arms.by_slot.take(candidates.arm[candidates.eligible]).tolist()
        rows = follows("features", labels, offered, "eligible arms")
    return None if rows else labels, features


def _some(arms: ArmTable, eligible: object, many: bool) -> CandidateBatch:
    eligible = sorted(eligible, key=str) if isinstance(eligible, set | frozenset) else eligible
    each: Iterable[object] = [eligible]
    if many and is_listed(eligible) and any(map(is_list_like, eligible)):
        each = eligible
    pools = [_eligible(arms, names) for names in each]
    sizes = np.array([len(pool) for pool in pools])
    if not sizes.all():
        raise ValueError("There is no eligible arm. List at least one, or leave eligible out.")
    # Sizes are rounded up, so that few of them need compiling.
    most = int(sizes.max())
    width = padded_size(most, least=16, growth=2 if most <= 1024 else "half")
    return arms.padded(pools, min(width, arms.everything.arm.shape[1]))


def _eligible(arms: ArmTable, names: object) -> Integers:
    if isinstance(names, np.ndarray) and names.ndim == 1 and names.dtype.kind in "iu":
        slots = _numbered(arms, names)
        if slots is not None:
            return slots
    first = next(iter(names), None) if is_listed(names) else None
    if isinstance(first, bool | np.bool_) and bool not in map(type, arms.names):
        raise ValueError("eligible must list the names of arms, not true or false for each.")
    return arms.slots(plain_names(names, "eligible"))


def _numbered(arms: ArmTable, names: HostArray) -> Integers | None:
    """Look up many numbers at once; None if any is unknown or repeated."""
    places = arms.active_names.get_indexer(pd.Index(names, copy=False))
    ordered = np.sort(places)
    good = (ordered[:1] >= 0).all() and (ordered[1:] != ordered[:-1]).all()
    return np.asarray(arms.everything.arm[0, places]) if good else None


def _by_name(
    arms: ArmTable,
    names: object,
    features: object,
    candidates: CandidateBatch,
    categories: Categories,
) -> Columns | None:
    slots = arms.slots(plain_names(names, "the index of features"), retired=True)
    table: Columns | None = encode("features", features, categories)
    row_of = np.full(len(arms.names), -1)
    row_of[slots] = range(count_rows(arms=slots, features=table))
    if (absent := row_of[candidates.arm] < 0).any():
        name = arms.names[candidates.arm[absent][0]]
        raise ValueError(f"features has no row for the arm {name!r}. Add it, or pass eligible.")
    return take(table, row_of[candidates.arm])


def pools_of(candidates: CandidateBatch) -> list[int]:
    """Return for each request a number that stands for its set of eligible arms."""
    arm, eligible, _ = candidates
    return list(map(hash, split_rows(np.sort(np.where(eligible, arm, -1), -1))))


def held_out(arms: ArmTable, settings: Settings) -> Holdout:
    """Return the arms for which traffic is reserved, with their shares."""
    if settings.holdout is None:
        return None
    names, shares = zip(*settings.holdout, strict=True)
    return np.array(arms.slot_of.find(names)), np.array(shares)


def logged_offers(
    packed: CandidateBatch, arms: ArmTable, settings: Settings
) -> list[Offered | None]:
    """Return for the log what was on offer to each request, or to all."""
    if not settings.keep_log:
        return [None]
    arm, eligible, features = packed
    offers: list[Offered | None] = []
    if features is None or arms.features is not None:  # fixed features are kept with the arms
        offers += [
            _without_features(x[real].tobytes()) for x, real in zip(arm, eligible, strict=True)
        ]
        return offers
    for request in range(max(len(arm), len(features))):
        real = eligible[request % len(arm)]
        slots = arm[request % len(arm)][real]
        offers.append(Offered(slots.tobytes(), features[request % len(features)][real].tobytes()))
    return offers


@functools.lru_cache(maxsize=256)
def _without_features(arms: bytes) -> Offered:
    """Let the decisions that had the same arms on offer share one object."""
    return Offered(arms, b"")
