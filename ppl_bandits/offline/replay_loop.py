"""One pass of a policy over a log, as pure functions."""

from typing import Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Feedback, Policy, Task
from ppl_bandits.rounds import BLIND, Batch, Candidates, CheckFlags
from ppl_bandits.types import Columns, Key, Numbers, StateT

POINTS = 100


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


class ReplayState(NamedTuple, Generic[StateT]):
    """The state of a pass between two stretches."""

    state: StateT
    events: Array
    sums: Array
    """Of the matched rewards, and of their squares and cubes."""
    updates: Array
    unhealthy_updates: Array
    flags: Array
    curve: Array
    """The events and their sums so far, at the end of each of `POINTS` parts of the log."""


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
    feedback = Feedback(batch, decided + jnp.arange(data.at_once), now.events)
    state, problems = policy.update(now.state, feedback, random.fold_in(key, -1 - now.updates))
    bits = flags.bits(problems)
    return now._replace(
        state=state,
        updates=now.updates + 1,
        unhealthy_updates=now.unhealthy_updates + (bits != 0),
        flags=now.flags | bits,
    )


def start(policy: Policy, task: Task, key: Key) -> ReplayState:
    """Return a pass before its first update."""
    zero = jnp.zeros((), int)
    return ReplayState(
        state=jax.tree.map(jnp.asarray, policy.init(task, random.fold_in(key, 0))),
        events=zero,
        sums=jnp.zeros(3),
        updates=zero,
        unhealthy_updates=zero,
        flags=zero,
        curve=jnp.zeros((POINTS, 4)),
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

    def stretch(number: Array, before: ReplayState) -> ReplayState:
        def event(row: Array, carry: tuple[ReplayState, Array]) -> tuple[ReplayState, Array]:
            now, matches = carry
            key_choice, key_keep = random.split(random.fold_in(key, row))
            arm, features, eligible = take(data.pools, data.pool[row])
            logged = take(data.rows, row)
            offer = Candidates(arm, logged.rows.context, features, eligible)
            choice = policy.choose(before.state, offer, now.events + 1, key_choice)
            hit = (choice.rows.arm[0] == logged.rows.arm) & (
                random.uniform(key_keep) < data.keep[row]
            )
            bits = flags.bits({BLIND: choice.blind}) | flags.bits(policy.input_errors(offer))
            matches = matches.at[now.events - before.events].set(row)
            score = data.score[row]
            sums = now.sums + hit * jnp.stack([score, score**2, score**3])
            point = row * POINTS // len(data.score)
            curve = jax.lax.dynamic_update_index_in_dim(
                now.curve, jnp.append(now.events + hit, sums), point, 0
            )
            return now._replace(
                events=now.events + hit, sums=sums, flags=now.flags | bits, curve=curve
            ), matches

        empty = jnp.zeros(data.longest + data.at_once, int)
        after, matches = policy._decision_loop(
            data.edges[number], data.edges[number + 1], event, (before._replace(state=None), empty)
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
