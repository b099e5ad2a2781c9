"""Reads a great many decisions a page at a time, field by field, and never as records.

Other threads go on meanwhile only if no step keeps the interpreter for long. A million records
would bring on full garbage collections, and take long even to free. A page holds few objects that
the collector follows, and its reader turns it into arrays before the next one comes.
"""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppl_bandits.agent.state.packed_rows import Layout, Words, as_words
from ppl_bandits.agent.state.records import UNSEEN, Offered, Record, filled
from ppl_bandits.system import trees
from ppl_bandits.types import Booleans, Floats, HostArray, Integers

_T = TypeVar("_T")
Page = Mapping[str, Sequence[Any]]
"""For some fields of `Record`, the cells of some decisions.

`offered` comes as `offered_arms` and `offered_features`. A store that does not give the decisions
of one step in their order adds `closed_in` and `number`, by which they are sorted.
"""
Reader = Callable[[Page], None]

SIZE = 1024  # decisions in a page
OF_ROWS = ("step", "time", "size", "rows", "kinds", "closed", "reward", "late")
"""The fields that `Counted` needs."""
OF_LOG = (*OF_ROWS, "id", "tally", "held_out", "offered")
_ORDER = ("number", "closed_in", "step")  # the last counts most


def give_way() -> None:
    """Let other threads run. Unasked, Python would make them wait 5 ms, many times in a call."""
    time.sleep(0)


def read_each(pages: Iterable[Page], reader: Reader) -> None:
    """Show a reader each page."""
    for page in pages:
        reader(page)
        give_way()


def cells_of(rows: Sequence[Sequence[Any]], place: int) -> list[Any]:
    """Return one column. `zip` would make an iterator for each row, and wake the collector."""
    return list(map(operator.itemgetter(place), rows))


def page_of(records: Sequence[Record], fields: Sequence[str]) -> Page:
    """Return some fields of these decisions."""
    page = {name: cells_of(records, Record._fields.index(name)) for name in fields}
    if "offered" in page:
        offers = page.pop("offered")
        page["offered_arms"] = [offered and offered.arms for offered in offers]
        page["offered_features"] = [offered and offered.features for offered in offers]
    return page


def pages_of(records: Sequence[Record], fields: Sequence[str]) -> Iterator[Page]:
    """Do the same for any number of decisions."""
    for start in range(0, len(records), SIZE):
        yield page_of(records[start : start + SIZE], fields)


def records_of(page: Page) -> list[Record]:
    """Undo `page_of`, for a page with all the fields."""
    shared = functools.cache(Offered)
    each = zip(page["offered_arms"], page["offered_features"], strict=True)
    offers = [None if arms is None else shared(arms, features) for arms, features in each]
    columns = [offers if name == "offered" else page[name] for name in Record._fields]
    return list(map(Record._make, zip(*columns, strict=True)))


def alike(page: Page, *, only_closed: bool = False) -> Iterator[Page]:
    """Yield the decisions that have rows, cut into runs whose rows have the same `kinds`."""
    for needed in ("rows", "size", "closed") if only_closed else ("rows", "size"):
        if not all(kept := page[needed]):
            page = {name: list(itertools.compress(cells, kept)) for name, cells in page.items()}
    start = 0
    for _, run in itertools.groupby(page["kinds"]):
        stop = start + len(list(run))
        yield {name: cells[start:stop] for name, cells in page.items()}
        start = stop


class Counted(NamedTuple):
    """The rows that count, of some decisions that are `alike`. Arrays start `[rows]`."""

    kinds: str
    owner: Integers
    """The place of the row's decision in its page."""
    position: Integers
    order: Integers
    """`[rows, keys]`, which end with the step."""
    time: Floats
    closed: Booleans
    words: Words
    reward: Floats
    """NaN where none came in time. If that is so of all, it has only one column."""

    @classmethod
    def of(cls, page: Page) -> "Counted":
        """Read a page."""
        size = np.array(page["size"], np.int64)
        owner = np.arange(len(size)).repeat(size)
        position = np.arange(len(owner)) - (size.cumsum() - size)[owner]
        words = as_words(*page["rows"]).reshape(len(owner), -1)
        reward = _rewards(page, owner)
        if not (seen := reward[:, 0] != UNSEEN).all():
            owner = owner[seen]
            position = position[seen]
            words = words[seen]
            reward = reward[seen]
        return cls(
            kinds=page["kinds"][0],
            owner=owner,
            position=position,
            order=np.array([page[key] for key in _ORDER if key in page], np.int64).T[owner],
            time=np.array(page["time"], float)[owner],
            closed=np.array(page["closed"], bool)[owner],
            words=words,
            reward=reward,
        )

    @property
    def propensity(self) -> Floats:
        """That of each row, or NaN."""
        return self.words[:, 1].view(np.float64)

    def rows(self, layout: Layout) -> Words:
        """Return the words in the types that the agent has now."""
        return layout.words(layout.widened(self.words.tobytes(), self.kinds))

    def rewards(self, layout: Layout, default: bytes) -> Floats:
        """Return the rewards, with any `default` for whatever was not reported in time."""
        reward = np.broadcast_to(self.reward, (len(self.reward), layout.reward.width))
        if not default:
            return reward
        return np.frombuffer(filled(reward.tobytes(), default)).reshape(reward.shape)


def _rewards(page: Page, owner: Integers) -> Floats:
    reported = page["reward"]
    if any(page["late"]):
        reported = [None if late else x for x, late in zip(reported, page["late"], strict=True)]
    came = np.fromiter(map(bool, reported), bool, len(reported))[owner]
    if not came.any():
        return np.full((len(owner), 1), np.nan)
    numbers = np.frombuffer(b"".join(filter(None, reported))).reshape(came.sum(), -1)
    reward = np.full((len(owner), numbers.shape[1]), np.nan)
    reward[came] = numbers
    return reward


def places_by_step(parts: Sequence[Counted]) -> list[Integers]:
    """Return where each part's rows belong, once all are in the order of their decisions."""
    keys = np.concatenate([part.order.T for part in parts], axis=1)
    order = np.lexsort(keys)
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    ends = np.cumsum([len(part.owner) for part in parts])
    return np.split(place, ends[:-1])


def gathered(parts: Iterable[_T], places: Sequence[Integers]) -> _T:
    """Put the rows of trees in their places in one. Each part may be made when it is needed."""
    count = sum(map(len, places))
    columns: list[HostArray] = []
    for part, place in zip(parts, places, strict=True):
        leaves = trees.leaves(part)
        if not columns:
            columns = [np.empty((count, *x.shape[1:]), x.dtype) for x in leaves]
        for column, leaf in zip(columns, leaves, strict=True):
            column[place] = leaf
        give_way()
    return trees.unflattened(part, columns)
