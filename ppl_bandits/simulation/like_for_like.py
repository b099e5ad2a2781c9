"""Keeps a run's like-for-like evidence, for a stopping rule with an `error`."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.moments import KINDS, OF_A_SLATE, WEIGHTED
from ppl_bandits.evidence.outcomes import Outcome, Parts
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import Batch, Candidates, Choice, Rows
from ppl_bandits.simulation.pending import Pending, Schedule
from ppl_bandits.types import Key

MOST_ARMS = 256
_ALIKE = 16  # the fewest decisions in a tally that a whole batch shares
_OWN = 8  # the decisions in a tally of one round


class Kept(NamedTuple):
    """A run's sums, and the rows on their way there."""

    sums: Array
    """`[arms, arms, KINDS, terms]`, by the arm played and its rival."""
    origin: Array
    """The first reward, or NaN."""
    pending: Pending
    """In place of its context, each row has a tally `[arms]` of decisions that were made alike."""


class Keeper(eqx.Module):
    """Says how the decisions of a world are tallied."""

    num_arms: int = eqx.field(static=True)
    pick: int = eqx.field(static=True)
    parts: Parts = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    """Whether every round has the same offer, so that the decisions of a batch tally each other."""

    def start(self, schedule: Schedule, example: Batch) -> Kept:
        """Return the evidence of no rows."""
        reward = jnp.asarray(self.parts.flat(example.reward))[:1]
        row = Batch(Rows(jnp.zeros(1, int), jnp.zeros((1, self.num_arms))), reward, jnp.zeros(1))
        shape = self.num_arms, self.num_arms, KINDS, moments.num_terms(reward.shape[1])
        return Kept(jnp.zeros(shape), reward[0] * jnp.nan, schedule.empty(row, self.pick))

    def rows(
        self,
        policy: Policy,
        state: object,
        schedule: Schedule,
        round_: tuple[Candidates, Choice, Batch],
        step: Array,
        key: Key,
    ) -> Batch:
        """Return the rows that a round played, with their rewards and tallies."""
        offer, choice, batch = round_
        arm = jnp.asarray(choice.rows.arm)
        alike = arm[None]
        more = -(-_ALIKE // schedule.update_every) - 1 if self.shared else _OWN - 1
        if more:
            keys = random.key_array(key, more)
            others = jax.vmap(policy.choose, (None, None, None, 0))(state, offer, step, keys)
            alike = jnp.concatenate([alike, others.rows.arm])
        tally = jax.nn.one_hot(alike, self.num_arms).sum(0)
        # A world may reveal the rewards of other arms too, or hide some of those that were played.
        own = (arm[:, None] == batch.rows.arm) * jnp.asarray(batch.weight)
        weight = own.sum(-1)
        reward = moments.divided(
            (own[..., None] * self.parts.flat(batch.reward)).sum(1), weight[:, None]
        )
        return Batch(Rows(arm, tally), reward, jnp.minimum(weight, 1))

    def after_batch(self, kept: Kept, now: Array) -> Kept:
        """Pool the tallies of the decisions since `now`, if they were all made alike."""
        if not self.shared:
            return kept
        pending = kept.pending
        latest = (pending.decided > now)[:, None, None]
        tally = jnp.asarray(pending.batch.rows.context)
        pooled = jnp.where(latest, (tally * latest).sum(0), tally)
        batch = pending.batch._replace(rows=pending.batch.rows._replace(context=pooled))
        return kept._replace(pending=pending._replace(batch=batch))

    def with_arrived(self, kept: Kept, schedule: Schedule, now: Array) -> Kept:
        """Add the rows whose rewards have arrived since the last update."""
        (arm, tally, *_), reward, weight = schedule.arrived(kept.pending, now).batch
        reward = jnp.asarray(reward)
        is_first = jnp.isnan(kept.origin) & weight.any()
        origin = jnp.where(is_first, reward[weight.argmax()], kept.origin)
        terms = moments.terms_of(reward - jnp.nan_to_num(origin)) * weight[:, None]
        own = jnp.take_along_axis(jnp.asarray(tally), arm[:, None], -1).clip(1)
        kinds = moments.kinds_of(own, tally, 1.0, OF_A_SLATE if self.pick > 1 else 1.0)
        sums = kept.sums.at[arm].add(kinds[..., None] * terms[:, None, None])
        return Kept(sums, origin, kept.pending)


def leader_of(sums: Array, outcomes: Outcome, eligible: Array) -> Array:
    """Return the arm that is furthest ahead of the one that was played most, like for like."""
    counts = jnp.diagonal(sums[:, :, WEIGHTED, 0])
    most = jnp.where(eligible, counts, -1).argmax()
    ahead = moments.mean(sums[:, most, WEIGHTED], outcomes.line)
    ahead -= moments.mean(sums[most, :, WEIGHTED], outcomes.line[most])
    return jnp.where(eligible, ahead, -jnp.inf).argmax()
