"""Makes decisions under a budget, and works out what to enter in the books for them."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.serving.drawing import Drawn, Spent, in_order
from ppl_bandits.agent.serving.prices import Balance, arms_of, limit_of, quote
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.compiled import pricing
from ppl_bandits.agent.state.compiled.form import COUNTERS
from ppl_bandits.agent.state.compiled.pricing import Standing
from ppl_bandits.agent.state.experiment import Books, LatestSurvey
from ppl_bandits.agent.state.packed_rows import WORD, PackedBatch, as_words, split_rows
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.policies.budgets.pacing import LUMP
from ppl_bandits.types import Floats, Integers

_R = TypeVar("_R")
_PARTS = (4096, 256, 16)  # the sizes in which a batch is decided, which are few, as each compiles
_MOST_RIVALS = 64  # workers that are taken to be repaying the same overspending at once


class Spender:
    """Every decision that a process makes under a budget is drawn here."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._store = updater.store
        self._last: int | None = None
        self._gap = 0
        """How many decisions all workers had made by its last call, and since the one before."""

    def draw(
        self, snapshot: Snapshot, request: Request, pick: int, draw: Callable[..., Drawn]
    ) -> Drawn:
        """Have `draw` decide requests. A batch goes in parts, each a fair sample with its price."""
        store = self._store
        budget = snapshot.bound.budget
        assert budget is not None
        made = store.counters.decisions
        count = request.size
        balance = Balance.of(store, snapshot)
        spread_over = max(LUMP * self._turn(made, count), snapshot.settled.repaid_by - made)
        demand = balance.demand
        charged = np.zeros((count, pick))
        parts: list[tuple[Integers, Drawn]] = []
        done = 0
        spent = 0.0
        for places in _parts(count, store.settings.seed, made):
            part = request if count == 1 else request.taken(places)
            standing = Standing(
                overspent=balance.overspent,
                spread_over=spread_over,
                mean_square=snapshot.settled.mean_square,
                done=done,
                spent=spent,
                coming=part.size,
                left=count - done,
            )
            price = functools.partial(quote, store, part, pick, demand, standing, part.size)
            priced, demand, out_of_reach = self._run(price, snapshot, part, pick)
            drawn = draw(priced, pick, None, part, done)
            charge = functools.partial(self._expected_costs, drawn, made + done)
            charged[places] = self._run(charge, priced, part, pick)
            parts.append((places, drawn))
            done += part.size
            spent += charged[places].sum()

        survey = LatestSurvey(
            step=made + count,
            since=snapshot.settled.since,
            arms=arms_of(snapshot),
            out_of_reach=out_of_reach,
            limit=limit_of(snapshot),
            opening=balance.opening,
            demand=demand,
        )
        entry = Books(balance.period, float(spent - count * survey.limit), survey)
        exceeded = out_of_reach and balance.overspent + entry.overspent > 0
        each = None if budget.knows_cost else split_rows(charged)
        return in_order(parts)._replace(spent=Spent(each, entry, exceeded))

    def _run(
        self, call: "functools.partial[_R]", snapshot: Snapshot, part: Request, pick: int
    ) -> _R:
        """Make a compiled call, which a thread that learns then compiles ahead for new shapes."""
        if self._updater.settings.learning == "background":
            kind = call.func, part.size, pick, part.candidates.arm.shape
            self._updater.publisher.expect(kind, snapshot.bound.task, call)
        return call(snapshot)

    def _turn(self, made: int, count: int) -> int:
        """Return about how many decisions all workers make for each call of this one.

        Each repays only its share of that, or workers with large batches would all repay at once.
        """
        if not self._store.shared:
            return count
        if made != self._last:  # or else the same call is drawing again
            self._gap = 0 if self._last is None else made - self._last
            self._last = made
        return int(np.clip(self._gap, count, _MOST_RIVALS * count))

    def _expected_costs(self, drawn: Drawn, made: int, snapshot: Snapshot) -> Floats:
        """Return the cost of each row `[decisions, pick]`."""
        program = snapshot.bound
        count = len(drawn.rows)
        no_rewards = bytes(WORD * program.layout.reward.width * count * drawn.pick)
        batch = PackedBatch.of_ones(b"".join(drawn.rows), no_rewards, [0] * count * drawn.pick)
        batch = batch._replace(positions=np.tile(np.arange(drawn.pick), count).tobytes())
        if 1 < count < _PARTS[-1]:
            batch = batch.padded(_PARTS[-1], drawn.pick)
        words = as_words(COUNTERS.pack(self._store.settings.seed, made, snapshot.updates), *batch)
        costs = program.run(pricing.expected_costs, snapshot.leaves, words)
        return np.asarray(costs).reshape(-1, drawn.pick)[:count]


def _parts(count: int, seed: int, made: int) -> Iterator[Integers]:
    """Deal requests out at random, in parts that shrink, so that little is left to chance."""
    if count <= _PARTS[-1]:
        yield np.arange(count)
        return
    rest = np.random.default_rng([seed, made]).permutation(count)
    while len(rest):
        size = next((size for size in _PARTS if 1.5 * size <= len(rest)), _PARTS[-1])
        yield rest[:size]
        rest = rest[size:]
