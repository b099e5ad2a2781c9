"""Reads the contexts, features and eligible arms that a caller gives."""

from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.agent.learning.outgrowing import each_as_the_first, fitted_to
from ppl_bandits.agent.serving.candidates import (
    for_whole_slates,
    held_out,
    logged_offers,
    pools_of,
    read_candidates,
)
from ppl_bandits.agent.serving.plain_context import packed_context
from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled.choosing import ActionSpace
from ppl_bandits.agent.state.compiled.form import Inputs
from ppl_bandits.agent.state.compiled.holdout import Holdout
from ppl_bandits.agent.state.growing import with_columns, with_slates_of
from ppl_bandits.agent.state.packed_rows import WORD, Words, as_words, split_rows
from ppl_bandits.agent.state.program import UsualOffer
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.columns import as_columns, count_rows, encode, has_many_rows, one_row
from ppl_bandits.inputs.containers import NameLike, Table, is_list_like, listed, unwrapped
from ppl_bandits.inputs.labels import aligned, labels_of
from ppl_bandits.inputs.levels import Additions
from ppl_bandits.inputs.names import plain_names
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.slates import Worth, trace_worth
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.system.lazy import pd
from ppl_bandits.tracing.devices import placed
from ppl_bandits.types import Booleans, Integers

_NO_INPUTS = Rows(np.zeros(1, int))
_NAMES = frozenset({str, int})
_LONGEST_KEPT = 128  # arms in a list of eligible ones
_MOST_KEPT = 256  # such lists


class Request(NamedTuple):
    """Checked inputs for `size` decisions, as words. One first row may serve them all."""

    published: Snapshot
    snapshot: Snapshot
    """The same, unless these inputs are the first, or need more places or wider types."""
    candidates: CandidateBatch
    context: Words | None
    size: int
    usual: UsualOffer | None = None
    """What is kept of these candidates, if they are all the arms or a plain list of some."""
    levels: Additions | None = None
    """Any new levels, which only a decision adds."""
    leader: int | None = None
    """The slot of an arm that comes first in every slate, while the experiment is paused."""

    @classmethod
    def of(
        cls,
        published: Snapshot,
        snapshot: Snapshot,
        rows: Rows,
        eligible: Booleans,
        size: int,
        levels: Additions | None = None,
    ) -> "Request":
        """Pack inputs that `snapshot` has been fitted to."""
        layout = snapshot.bound.layout
        features = layout.features.pack(rows.features, lead=2)
        candidates = CandidateBatch(np.asarray(rows.arm), eligible, features)
        context = layout.context.pack(rows.context)
        return cls(published, snapshot, candidates, context, size, None, levels)

    @property
    def on_device(self) -> CandidateBatch:
        """The candidates, as they cross into compiled code most cheaply."""
        return self.usual.on_device if self.usual else self.candidates

    def reserved(self, settings: Settings) -> Holdout:
        """Return the arms for which a share of these decisions is reserved."""
        if self.leader is not None:
            return np.array([self.leader]), np.ones(1)
        return held_out(self.snapshot.setup.arms, settings)

    def taken(self, index: Integers) -> "Request":
        """Return some of the requests."""
        candidates, context = jax.tree.map(
            lambda x: x if len(x) == 1 else x[index], (self.candidates, self.context)
        )
        return self._replace(candidates=candidates, context=context, size=len(index))

    def padded(self, least: int = 16) -> "Request":
        """Round the number of requests up, so that few sizes compile."""
        size = 1 if self.size == 1 else padded_size(self.size, least=least)
        return self if size == self.size else self.taken(np.minimum(np.arange(size), self.size - 1))

    def words(self, counters: bytes) -> Words:
        """Return the counters, followed by the contexts."""
        return as_words(counters, b"" if self.context is None else self.context.tobytes())

    def kinds(self) -> Integers:
        """Give equal requests the same number, counting up in the order of their first coming."""
        arrays = jax.tree.leaves((self.candidates, self.context))
        own = [x.reshape(len(x), -1).astype(np.uint64) for x in arrays if len(x) > 1]
        keys = split_rows(np.hstack(own)) if own else [b""] * self.size
        kinds: dict[bytes, int] = {}
        return np.array([kinds.setdefault(key, len(kinds)) for key in keys])

    def unique(self) -> tuple["Request", Integers, Integers]:
        """Return the different requests, each one's place among them, and how often each came."""
        kind = self.kinds()
        _, first, counts = np.unique(kind, return_index=True, return_counts=True)
        return self.taken(first), kind, counts


def read_request(
    store: DecisionStore,
    context: object,
    features: object,
    eligible: object,
    *,
    many: bool = False,
    count: int | None = None,
    alone: bool = False,
    pick: int | None = None,
) -> Request:
    """Check the inputs of one request, or of `many`, of which each may be asked about `alone`.

    `pick` is how many arms a decision is to play, where that is known.
    """
    published = snapshot = store.snapshot
    arms = snapshot.setup.arms
    program = snapshot.program
    if pick is not None:
        snapshot = with_slates_of(snapshot, pick)
    is_single = program is not None and features is None and not many
    if is_single and (request := _like_an_earlier_one(store, snapshot, context, eligible)):
        return request

    known = program.example.rows if program else _NO_INPUTS
    plain = features is None and eligible is None
    categories = store.vocabulary.draft(snapshot)
    if context is not None:
        if not many:
            context = one_row("context", context, known.context)
        context = encode("context", context, categories)
    candidates = read_candidates(arms, eligible, features, categories, many=many)
    if snapshot.setup.slate_size:
        candidates = for_whole_slates(candidates, snapshot.setup.slate_size)
        plain = candidates is arms.everything
    size = _count_requests(candidates, context, features, count) if many else 1
    if program is None:
        snapshot = with_columns(
            snapshot, context=context, features=as_columns("features", features)
        )
    rows = Rows(candidates.arm, context, candidates.features)
    if alone:
        rows = each_as_the_first(rows, categories)
    snapshot, rows = fitted_to(store, snapshot, rows, categories, lead=2)
    levels = categories.additions() if categories.new else None
    if not plain:
        request = Request.of(published, snapshot, rows, candidates.eligible, size, levels)
        if features is None and not many and (names := _plain_list(eligible)):
            return _with_offer_kept(request, names, store.settings)
        return request
    usual = _all_arms(snapshot, store.settings)
    words = snapshot.bound.layout.context.pack(rows.context)
    return Request(published, snapshot, usual.candidates, words, size, usual, levels)


def _like_an_earlier_one(
    store: DecisionStore, snapshot: Snapshot, context: object, eligible: object
) -> Request | None:
    """Return a request whose offer has been checked before, and whose context is plain."""
    program = snapshot.bound
    arms = snapshot.setup.arms
    memo = program.memo
    usual = memo.all_arms if eligible is None else memo.some_arms.get(_plain_list(eligible))
    if usual is None or usual.everything is not arms.everything:
        return None
    words = None
    if context is not None or program.example.rows.context is not None:
        # What a model makes of a gap in the arms' features may depend on the context.
        packed = None if arms.has_gaps else packed_context(context, snapshot, store.vocabulary)
        if packed is None:
            return None
        words = np.ndarray((1, len(packed) // WORD), np.uint64, packed)
    return Request(snapshot, snapshot, usual.candidates, words, 1, usual)


def _plain_list(eligible: object) -> tuple[object, ...]:
    """Return a short list of names as a key, and anything else as an empty one."""
    if not (type(eligible) is list or type(eligible) is tuple) or len(eligible) > _LONGEST_KEPT:
        return ()
    return tuple(eligible) if _NAMES.issuperset(map(type, eligible)) else ()


def _with_offer_kept(request: Request, names: tuple[object, ...], settings: Settings) -> Request:
    """Keep the offer of a list of eligible arms, for the next request with the same list."""
    arms = request.snapshot.setup.arms
    candidates = request.candidates
    kept = request.snapshot.bound.memo.some_arms
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    usual = kept[names] = UsualOffer(
        everything=arms.everything,
        pool=pools_of(candidates)[0],
        candidates=candidates,
        on_device=candidates,
        inputs=Inputs.of(candidates, None, held_out(arms, settings)),
        offered=logged_offers(candidates, arms, settings),
    )
    return request._replace(usual=usual)


def _all_arms(snapshot: Snapshot, settings: Settings) -> UsualOffer:
    """Return the offer of all the arms, which is packed again only when they have changed."""
    program = snapshot.bound
    arms = snapshot.setup.arms
    usual = program.memo.all_arms
    if usual is None or usual.everything is not arms.everything:
        features = program.layout.features.pack(arms.everything.features, lead=2)
        candidates = arms.everything._replace(features=features)
        on_device = placed(candidates)
        usual = program.memo.all_arms = UsualOffer(
            everything=arms.everything,
            pool=0,
            candidates=candidates,
            on_device=on_device,
            inputs=Inputs.of(on_device, None, held_out(arms, settings)),
            offered=logged_offers(candidates, arms, settings),
        )
    return usual


def read_point_request(
    store: DecisionStore, points: ConvexSet, context: object, eligible: object
) -> Request:
    """Check a request whose features are to be chosen. The set's center shows their form."""
    policy = store.snapshot.setup.policy
    if isinstance(policy, ModelPolicy) and "features" not in parameters(policy.model):
        raise ValueError(
            "A point reaches a model as its `features`, but this model does not take them. Add "
            "that argument, or use one that has it, such as the Gaussian process "
            "pb.models.hilbert_gp."
        )
    arms = store.snapshot.setup.arms
    count = len(arms.slot_of if eligible is None else plain_names(eligible, "eligible"))
    return read_request(store, context, np.tile(points.center, (count, 1)), eligible)


def read_many(
    store: DecisionStore,
    context: object,
    features: object,
    eligible: object,
    count: int | None = None,
    ids: object = None,
    *,
    alone: bool = False,
    pick: int | None = None,
) -> tuple[Request, list[NameLike] | None, pd.Index | None]:
    """Check the inputs of many requests. Any ids of theirs, and any labels, come after them."""
    given, labels = _aligned(context=context, features=features, eligible=eligible, ids=ids)
    each = None if ids is None else listed("ids", given["ids"], None)
    if count is None and each is not None:
        count = len(each)
    if count is not None:
        count = check_integer("count", count)
    request = read_request(
        store,
        given["context"],
        given["features"],
        given["eligible"],
        many=True,
        count=count,
        alone=alone,
        pick=pick,
    )
    if each is not None and len(each) != request.size:
        raise ValueError(
            f"Give one id for each of the {request.size} requests, but got {len(each)}."
        )
    return request, each, labels


def read_population(
    store: DecisionStore, context: object, features: object, eligible: object, *, alone: bool
) -> tuple[Request, pd.Index | None]:
    """Check the inputs of one occasion or of many. The labels of many come second."""
    program = store.snapshot.program
    known = program.example.rows if program else _NO_INPUTS
    if not (has_many_rows(context, known.context) or has_many_rows(features, known.features, 1)):
        return read_request(store, context, features, eligible), None
    request, _, labels = read_many(store, context, features, eligible, alone=alone)
    return request, pd.RangeIndex(request.size) if labels is None else labels


def _aligned(**inputs: object) -> tuple[dict[str, object], pd.Index | None]:
    """Put in one order those inputs that have an entry a request. Any labels come second."""
    given = {name: unwrapped(name, x) for name, x in inputs.items()}
    each = dict(given)
    if isinstance(given["features"], Table | pd.DataFrame):
        del each["features"]
    if not (np.iterable(given["eligible"]) and any(map(is_list_like, given["eligible"]))):
        del each["eligible"]
    each = aligned(**each)
    labels = (index for index in map(labels_of, each.values()) if index is not None)
    return given | each, next(labels, None)


def _count_requests(
    candidates: CandidateBatch, context: object, features: object, count: int | None
) -> int:
    lengths = {len(x) for x in jax.tree.leaves(candidates) if len(x) != 1}
    lengths |= set() if context is None else {count_rows(context=context)}
    lengths |= set() if count is None else {count}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            "The inputs must cover the same requests, at least one, but have the lengths "
            f"{sorted(lengths)}."
        )
    if not lengths and (features is None or isinstance(features, Table | pd.DataFrame)):
        raise ValueError("Say how many decisions to make, with count=, ids= or a context for each.")
    return max(lengths, default=1)


def read_worth(request: Request, worth: Worth | None, size: int) -> ActionSpace:
    """Trace what a slate of this size is worth, unless that is the sum of its values."""
    if worth is None:
        return None
    snapshot = request.snapshot
    if snapshot.setup.slate_size:
        raise ValueError("The model values whole slates by itself, so leave worth out.")
    return trace_worth(worth, snapshot.bound.example.rows, size, len(snapshot.setup.arms.names))
