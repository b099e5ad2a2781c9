"""Adds rewards to counts with no compiled call, by remembering what each reward adds.

Under `ExactCounts` a row adds the same whatever came before it. So the compiled update is run once
for each arm and reward, on empty counts. That gives what they add, and has checked them too.
"""

from collections.abc import Callable

import jax
import numpy as np

from ppl_bandits.agent.state.compiled.form import Leaves, StateForm
from ppl_bandits.agent.state.host.learners import Bookkeeping, places_in
from ppl_bandits.agent.state.packed_rows import WORD, PackedBatch, as_numbers
from ppl_bandits.inference.conjugate.counts import ExactCounts
from ppl_bandits.policies.learner import Learner

Addition = list[tuple[int, float, float]]
"""The elements that a row observes, each with what it adds to their two parameters."""
Update = Callable[[Leaves, PackedBatch], Leaves | None]
"""The compiled update. It gives None if it finds anything wrong."""

# Beyond these two, few rows would come a second time.
_MOST_LATENTS = 1024
_LARGEST_REWARD = 256
_MOST_REMEMBERED = 2**13


class Additions:
    """What each arm's rewards have been found to add to the counts."""

    def __init__(self, form: StateForm) -> None:
        self._first, self._second = jax.tree.leaves(places_in(form).posterior)
        self._bookkeeping = Bookkeeping(form)
        self._known: dict[bytes, Addition] = {}

    @classmethod
    def of(cls, learner: Learner, form: StateForm) -> "Additions | None":
        """Return them for a learner that only adds counts, and whose rewards tend to repeat."""
        model = learner.model
        if type(learner.inference) is not ExactCounts or learner.forgets or not form.layout.is_bare:
            return None
        discrete = all(model.forms[name].discrete for name in model.observed)
        return cls(form) if discrete and model.dim <= _MOST_LATENTS else None

    def updated(
        self, leaves: Leaves, batch: PackedBatch, now: int, update: Update
    ) -> Leaves | None:
        """Return the state after a batch whose weights are 1, or None to leave that undone."""
        new = self._bookkeeping.after_update(leaves, now)
        first = new[self._first] = np.array(leaves[self._first])
        second = new[self._second] = np.array(leaves[self._second])
        for row in (batch,) if batch.size == 1 else batch.each():
            addition = self._known.get(row.rows[:WORD] + row.rewards)
            if addition is None and (addition := self._found(leaves, row, update)) is None:
                return None
            for element, to_first, to_second in addition:
                first[element] = first.item(element) + to_first
                second[element] = second.item(element) + to_second
        return new

    def _found(self, leaves: Leaves, row: PackedBatch, update: Update) -> Addition | None:
        """Return and remember what a row adds, unless it is rare or something is wrong."""
        if max(as_numbers(row.rewards)) > _LARGEST_REWARD:
            return None
        empty = list(leaves)
        empty[self._first] = empty[self._second] = np.zeros(leaves[self._first].shape)
        after = update(empty, row)
        if after is None:
            return None
        first = np.asarray(after[self._first])
        second = np.asarray(after[self._second])
        (observed,) = np.logical_or(first, second).nonzero()
        addition = [(at, first.item(at), second.item(at)) for at in observed.tolist()]
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[row.rows[:WORD] + row.rewards] = addition
        return addition
