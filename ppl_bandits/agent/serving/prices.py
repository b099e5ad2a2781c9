"""Reads an experiment's books, and gives a snapshot the price that keeps its budget."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.compiled import pricing
from ppl_bandits.agent.state.compiled.form import COUNTERS, Inputs
from ppl_bandits.agent.state.compiled.pricing import Standing, Surveyed
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.policies.budgets.pacing import Demand
from ppl_bandits.types import Floats

_FEW = 16
_MANY = 256  # requests in a survey, which is compiled for 1, few or many
_DRAWS_FOR_ONE = 32
_DRAWS_FOR_EACH = 8
_NO_DEMAND = np.asarray(Demand.empty().packed())


class Balance(NamedTuple):
    """The books, as far as they hold for a snapshot."""

    period: int
    opening: float
    overspent: float
    demand: Floats = _NO_DEMAND
    out_of_reach: bool = False

    @classmethod
    def of(cls, store: DecisionStore, snapshot: Snapshot) -> "Balance":
        """Read what all the workers have spent, and what the latest of them has surveyed."""
        settled = snapshot.settled
        surprises = settled.carried + settled.surprises
        books = store.books()
        survey = books.survey
        # What was saved under a generous limit must not be spent under a strict one.
        if survey is None or survey.limit != limit_of(snapshot):
            return cls(books.period + 1, opening=surprises, overspent=0.0)
        balance = cls(books.period, survey.opening, books.overspent + surprises - survey.opening)
        if survey.since != settled.since:  # another model has other prices
            return balance
        if survey.out_of_reach and survey.arms != arms_of(snapshot):  # a new arm may be the remedy
            return balance
        return balance._replace(demand=survey.demand, out_of_reach=survey.out_of_reach)

    @property
    def exceeded(self) -> bool:
        """Whether the limit has been passed, and no choice of arms would keep it."""
        return self.out_of_reach and self.overspent > 0


def limit_of(snapshot: Snapshot) -> float:
    """Return the limit of a snapshot that has a budget."""
    assert snapshot.bound.budget is not None
    return float(snapshot.bound.budget.limit)


def arms_of(snapshot: Snapshot) -> int:
    """Return a number that rises whenever an arm is added or removed."""
    arms = snapshot.setup.arms
    return 2 * len(arms.names) - len(arms.slot_of)


class Quote(NamedTuple):
    """A snapshot that decides at some price, and the demand behind that."""

    snapshot: Snapshot
    demand: Floats
    out_of_reach: bool


def quote(
    store: DecisionStore,
    request: Request,
    pick: int,
    demand: Floats,
    standing: Standing,
    surveyed: int,
    snapshot: Snapshot,
) -> Quote:
    """Price some requests, by a survey of about so many of them."""
    count = 1 if surveyed == 1 else _FEW if surveyed <= _FEW else _MANY
    sizes = Surveyed(count, pick, _DRAWS_FOR_ONE if count == 1 else _DRAWS_FOR_EACH)
    if count > 1:
        request = request.taken(np.arange(count) * request.size // count)
    made = store.counters.decisions + int(standing.done)
    words = request.words(COUNTERS.pack(store.settings.seed, made, snapshot.updates))
    holdout = request.reserved(store.settings)
    inputs = Inputs.of(request.on_device, holdout, demand, np.array(standing, float))
    serving = snapshot.serving
    found = snapshot.bound.run(pricing.price, serving.leaves, words, inputs, fixed=(sizes,))
    price, demand, out_of_reach = map(np.asarray, found)
    # The price is the last array of a learner's state.
    priced = serving._replace(leaves=[*serving.leaves[:-1], price])
    return Quote(priced, demand, bool(out_of_reach))


def as_next(store: DecisionStore, request: Request, pick: int) -> Snapshot:
    """Return a request's snapshot at the price that one such decision would get now."""
    snapshot = request.snapshot
    balance = Balance.of(store, snapshot)
    settled = snapshot.settled
    spread_over = settled.repaid_by - store.counters.decisions
    standing = Standing(
        balance.overspent, spread_over, settled.mean_square, done=0, spent=0, coming=1, left=1
    )
    return quote(store, request, pick, balance.demand, standing, _MANY, snapshot).snapshot
