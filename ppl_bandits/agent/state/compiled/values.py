"""The compiled call that draws the values which a user's solver is to get."""

import jax.numpy as jnp
from jax import Array

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled.choosing import offer_of
from ppl_bandits.agent.state.compiled.form import DECISIONS, Leaves, StateForm, stream_key
from ppl_bandits.agent.state.compiled.tallies import numbers_drawn
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import BLIND, Candidates, CheckFlags, Choice, Rows, Score
from ppl_bandits.rounds.slates import filled
from ppl_bandits.sets.solvers import values_to_solve
from ppl_bandits.types import Key


class _Unsolved(Candidates):
    """An offer whose choice lists every candidate, with its value in place of its features.

    The solver then runs outside compiled code, where it may raise, or itself use JAX.
    """

    size: int | None

    def __init__(self, offer: Candidates, size: int | None) -> None:
        super().__init__(offer.arm, offer.context, offer.features, offer.eligible)
        self.size = size

    @property
    def rows(self) -> Rows:
        """A row for each candidate. Under a slate model, it is the slate that it fills alone."""
        return super().rows if self.size is None else filled(super().rows, self.size)

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Return the values."""
        scores = score(self.rows) / (self.size or 1)
        values, blind = values_to_solve(key, scores, self.eligible, explore)
        return Choice(Rows(self.arm, features=values), jnp.arange(self.arm.size), blind)


def draw_values(
    form: StateForm,
    policy: Policy,
    draws: int,
    leaves: Leaves,
    words: Array,
    candidates: CandidateBatch,
) -> tuple[Array, Array, CheckFlags]:
    """Return the values `[draws, candidates]` for one request, and the bits of its findings."""
    state = form.state(leaves)
    flags = CheckFlags()
    listed = offer_of(form.layout, words, candidates, jnp.zeros((), int), 1)
    offer = _Unsolved(listed, form.layout.slate_size)
    step = words[1].astype(int) + 1
    keys = random.key_array(stream_key(words, DECISIONS, step), draws)

    def of_draw(key: Key) -> tuple[Array, Array]:
        choice = policy.choose(state, offer, step, key)
        return jnp.asarray(choice.rows.features), jnp.asarray(choice.blind)

    values, blind = in_batches(of_draw, keys, max(offer._work, numbers_drawn(state)))
    return values, flags.bits(policy.input_errors(offer)) | flags.bits({BLIND: blind[0]}), flags
