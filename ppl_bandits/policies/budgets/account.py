"""Keeps a budget inside a compiled loop, such as a simulation's or a replay's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.policies.base import Feedback, Policy
from ppl_bandits.policies.budgets.pacing import EXCEEDED, LUMP, Demand, Noise, survey
from ppl_bandits.policies.budgets.policy import BudgetedLearner
from ppl_bandits.policies.learner import LearnerState
from ppl_bandits.rounds import Batch, Choice, Offer, Problems
from ppl_bandits.types import Key, StateT

_DRAWS = 8  # in the survey of a decision
# Keys that the loop and the policy derive from a decision's key have other numbers.
_SURVEY, _MEAN, _HINDSIGHT = -11, -12, -13


class Account(NamedTuple):
    """What a run of a `BudgetedLearner` has spent, and what its decisions have asked for."""

    demand: Demand
    noise: Noise
    overspent: Array
    """The sum over all decisions of their cost less the limit."""
    repaid_by: Array
    """The step by which the surprises in the latest batch of rewards are to be made up for."""
    charged: Array
    """A ring `[decisions, rows]` of what each revealed row was charged; NaN if not played.

    It is empty if rewards correct nothing.
    """

    @classmethod
    def of(cls, policy: Policy, waiting: int, rows: int) -> "Account | None":
        """Open one if the policy has a budget. At most `waiting` rewards are on their way."""
        if not isinstance(policy, BudgetedLearner):
            return None
        ring = jnp.full((0 if policy.knows_cost else waiting, rows), jnp.nan)
        zero = jnp.zeros(())
        return cls(jax.tree.map(jnp.asarray, Demand.empty()), Noise(zero, zero), zero, zero, ring)

    def priced(
        self, policy: Policy, state: StateT, offer: Offer, step: Array, key: Key
    ) -> tuple["Account", LearnerState]:
        """Survey an offer, and return the state that has its price."""
        assert isinstance(policy, BudgetedLearner)
        assert isinstance(state, LearnerState)
        mean_cost = policy.mean_cost(state, random.fold_in(key, _MEAN))
        found = survey(policy, state, offer, mean_cost, random.fold_in(key, _SURVEY), _DRAWS)
        demand = self.demand.joined(found, 1)
        spread_over = self.repaid_by - step
        allowed = demand.allowance(
            policy.limit, self.overspent, step, spread_over, self.noise.mean_square
        )
        return self._replace(demand=demand), state._replace(price=demand.price(allowed))

    def with_decision(
        self, policy: Policy, state: StateT, played: tuple[Choice, Batch], step: Array, key: Key
    ) -> "Account":
        """Charge a choice its expected cost. The batch is what it will reveal."""
        assert isinstance(policy, BudgetedLearner)
        assert isinstance(state, LearnerState)
        choice, batch = played
        mean_cost = policy.mean_cost(state, random.fold_in(key, _MEAN))
        new = self._replace(overspent=self.overspent + mean_cost(choice.rows).sum() - policy.limit)
        if not len(self.charged):
            return new
        was_played = (batch.rows.arm[:, None] == choice.rows.arm).any(-1)
        each = jnp.where(was_played, mean_cost(batch.rows), jnp.nan)
        slot = (step - 1) % len(self.charged)
        return new._replace(
            charged=jax.lax.dynamic_update_index_in_dim(self.charged, each, slot, 0)
        )

    def unless_undone(self, stands: Array, before: "Account | None") -> "Account":
        """Return the account from `before` the latest decision, unless that `stands`."""
        assert before is not None
        # The next decision takes the same slot of the ring, which is too long to copy.
        demand, overspent = select(
            stands, (self.demand, self.overspent), (before.demand, before.overspent)
        )
        return self._replace(demand=demand, overspent=overspent)

    def with_rewards(
        self, policy: Policy, state: StateT, feedback: Feedback, key: Key
    ) -> tuple["Account", Problems]:
        """Charge rows what they came to, given the state that has learnt them."""
        assert isinstance(policy, BudgetedLearner)
        assert isinstance(state, LearnerState)
        new = self
        if len(self.charged):
            batch = feedback.batch
            slots, rows = self.charged.shape
            before = self.charged[
                (feedback.decided - 1) % slots, jnp.arange(len(batch.weight)) % rows
            ]
            came_to = policy.in_hindsight(
                policy.cost, state, batch, random.fold_in(key, _HINDSIGHT)
            )
            counts = (batch.weight > 0) & jnp.isfinite(came_to - before)
            decisions = counts.reshape(-1, rows).any(-1).sum()
            new = self._replace(
                noise=self.noise.joined(jnp.where(counts, came_to**2, 0.0).sum(), decisions),
                overspent=self.overspent + jnp.where(counts, came_to - before, 0.0).sum(),
                repaid_by=jnp.maximum(self.repaid_by, feedback.now + LUMP * decisions),
            )
        return new, {EXCEEDED: new.demand.is_out_of_reach(policy.limit) & (new.overspent > 0)}
