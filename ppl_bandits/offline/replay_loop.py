"""One pass of a policy over a log, as pure functions."""

import functools
from typing import Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Feedback, Policy, Task
from ppl_bandits.policies.budgets.account import Account
from ppl_bandits.rounds import BLIND, Batch, Candidates, CheckFlags, Choice
from ppl_bandits.rounds.rows import arms_of
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.types import Columns, Key, Numbers, StateT

POINTS = 100


class ReplaySlates(eqx.Module):
    """Which rows each decision has, where they are the positions of slates."""

    starts: Numbers
    """Each decision's first row, and last the number of rows."""
    kind: Numbers
    """The place of each decision's size among the `sizes`."""
    sizes: tuple[int, ...] = eqx.field(static=True)
    usual: int = eqx.field(static=True)
    """So many matched rows make one step of the policy's clock, as one slate does when live."""


class ReplayData(eqx.Module):
    """A log in time order, cut into the stretches between two updates."""

    rows: Batch
    score: Numbers
    """The number that each row earns."""
    pool: Numbers
    pools: tuple[Numbers, Columns | None, Numbers]
    """The arms, features and eligibility of each pool's candidates."""
    keep: Numbers
    """The chance of keeping each row, which evens out the logging policy."""
    edges: Numbers
    longest: int = eqx.field(static=True)
    """The most rows in a stretch."""
    at_once: int = eqx.field(static=True)
    """The most matches that one update takes; any more get further updates."""
    slates: ReplaySlates | None = None

    def steps(self, events: Array) -> Array:
        """Return how many decisions so many matched rows have begun."""
        return events if self.slates is None else -(-events // self.slates.usual)


class ReplayState(NamedTuple, Generic[StateT]):
    """The state of a pass between two stretches."""

    state: StateT
    events: Array
    sums: Array
    """Of the `powers` of the matched rewards."""
    updates: Array
    unhealthy_updates: Array
    flags: Array
    curve: Array
    """The events and their sums so far, at the end of each of `POINTS` parts of the log."""
    account: Account | None


_Carry = tuple[ReplayState, Array]  # and the rows that have matched since the last update


def _update(
    flags: CheckFlags,
    policy: Policy,
    data: ReplayData,
    now: ReplayState,
    matches: Array,
    count: Array,
    decided: Array,
    key: Key,
) -> ReplayState:
    real = jnp.arange(data.at_once) < count
    batch = take(data.rows, jnp.where(real, matches, 0))._replace(weight=real.astype(float))
    feedback = Feedback(
        batch, data.steps(decided + jnp.arange(data.at_once)), data.steps(now.events)
    )
    key_update = random.fold_in(key, -1 - now.updates)
    state, problems = policy.update(now.state, feedback, key_update)
    if now.account is not None:
        account, exceeded = now.account.with_rewards(policy, state, feedback, key_update)
        now = now._replace(account=account)
        problems = problems | exceeded
    bits = flags.bits(problems)
    return now._replace(
        state=state,
        updates=now.updates + 1,
        unhealthy_updates=now.unhealthy_updates + (bits != 0),
        flags=now.flags | bits,
    )


def powers(score: Array, hit: Array, in_slates: bool) -> Array:
    """Return the first three powers of a decision's matched reward.

    The matches of one slate vary together, so there the products with their number follow.
    """
    total = jnp.where(hit, score, 0.0).sum()
    own = [total, total**2, total**3]
    count = hit.sum().astype(float)
    more = [jnp.sign(count), count**2, total * count, count**3, total * count**2, total**2 * count]
    return jnp.stack(own + more if in_slates else own)


def _matched(data: ReplayData, decision: Array, choice: Choice, key: Key) -> tuple[Array, Array]:
    """Return the rows of a decision, and which of them count: those kept that the choice has."""
    logged = data.rows.rows
    if data.slates is None:
        same = jnp.all(arms_of(choice.rows)[0] == arms_of(logged)[decision])
        return decision[None], jnp.asarray(same & (random.uniform(key) < data.keep[decision]))[None]
    rows = data.slates.starts[decision] + jnp.arange(len(choice.position))
    real = rows < data.slates.starts[decision + 1]
    rows = jnp.where(real, rows, 0)
    same = choice.rows.arm[take(logged.position, rows)] == logged.arm[rows]
    return rows, real & same & (random.uniform(key, rows.shape) < data.keep[rows])


def start(policy: Policy, task: Task, in_slates: bool, key: Key) -> ReplayState:
    """Return a pass before its first update."""
    zero = jnp.zeros((), int)
    sums = powers(jnp.zeros(1), jnp.zeros(1, bool), in_slates)
    return ReplayState(
        state=jax.tree.map(jnp.asarray, policy.init(task, random.fold_in(key, 0))),
        events=zero,
        sums=sums,
        updates=zero,
        unhealthy_updates=zero,
        flags=zero,
        curve=jnp.zeros((POINTS, 1 + len(sums))),
        # A slate matches only in part, so its rewards never show what all of it came to.
        account=Account.of(policy, 0 if in_slates else task.capacity, 1),
    )


def advance(
    flags: CheckFlags,
    policy: Policy,
    data: ReplayData,
    now: ReplayState,
    key: Key,
    first: Array,
    last: Array,
) -> ReplayState:
    """Play the stretches from `first` up to `last`. Stretch 0 is empty, for the first update."""
    key = random.fold_in(key, 1)
    sizes = arms_of(data.rows.rows).shape[1:] if data.slates is None else data.slates.sizes

    def stretch(number: Array, before: ReplayState) -> ReplayState:
        def event(pick: int, decision: Array, carry: _Carry) -> _Carry:
            now, matches = carry
            row = decision if data.slates is None else jnp.asarray(data.slates.starts[decision])
            key_choice, key_keep = random.split(random.fold_in(key, row))
            arm, features, eligible = take(data.pools, data.pool[row])
            logged = take(data.rows, row)
            offer = Candidates(arm, logged.rows.context, features, eligible, pick)
            if logged.rows.slate is not None:
                offer = WholeSlates(offer)
            step = data.steps(now.events + 1)
            state = before.state
            if (account := now.account) is not None:
                account, state = account.priced(policy, state, offer, step, key_choice)
            choice = policy.choose(state, offer, step, key_choice)
            rows, hit = _matched(data, decision, choice, key_keep)
            if account is not None:
                played = choice, take(logged, None)
                account = account.with_decision(policy, state, played, step, key_choice)
                if data.slates is None:  # only the rounds that match take place
                    account = account.unless_undone(hit[0], now.account)
                now = now._replace(account=account)
            bits = flags.bits({BLIND: choice.blind}) | flags.bits(policy.input_errors(offer))
            # The rows that missed come last, where the next matches overwrite them.
            rows_hit = rows if len(rows) == 1 else rows[jnp.argsort(~hit, stable=True)]
            matches = jax.lax.dynamic_update_slice_in_dim(
                matches, rows_hit, now.events - before.events, 0
            )
            events = now.events + hit.sum()
            sums = now.sums + powers(data.score[rows], hit, data.slates is not None)
            point = row * POINTS // len(data.score)
            curve = jax.lax.dynamic_update_index_in_dim(
                now.curve, jnp.append(events, sums), point, 0
            )
            return now._replace(
                events=events, sums=sums, flags=now.flags | bits, curve=curve
            ), matches

        def decide(decision: Array, carry: _Carry) -> _Carry:
            if len(sizes) == 1:
                return event(sizes[0], decision, carry)
            assert data.slates is not None
            events = [functools.partial(event, size) for size in sizes]
            after: _Carry = jax.lax.switch(data.slates.kind[decision], events, decision, carry)
            return after

        empty = jnp.zeros(data.longest + data.at_once + sizes[-1], int)
        after, matches = policy._decision_loop(
            data.edges[number], data.edges[number + 1], decide, (before._replace(state=None), empty)
        )
        count = after.events - before.events

        def learn(part: Array, now: ReplayState) -> ReplayState:
            done = part * data.at_once
            own = jax.lax.dynamic_slice_in_dim(matches, done, data.at_once)
            return _update(
                flags, policy, data, now, own, count - done, before.events + 1 + done, key
            )

        parts = jnp.maximum(-(-count // data.at_once), number == 0)
        learnt: ReplayState = jax.lax.fori_loop(0, parts, learn, after._replace(state=before.state))
        return learnt

    played: ReplayState = jax.lax.fori_loop(first, last, stretch, now)
    return played
