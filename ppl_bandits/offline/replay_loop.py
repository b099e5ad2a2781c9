"""One pass of a policy over a log, as pure functions."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Feedback, Policy, Task
from ppl_bandits.rounds import BLIND, Batch, Candidates, Findings

POINTS = 100


class Tape(eqx.Module):
    """A log in time order, cut into the stretches between two updates."""

    rows: Batch
    score: Any
    """The number that each row earns."""
    pool: Any
    pools: tuple[Any, Any, Any]
    """The arms, features and eligibility of each pool's candidates."""
    keep: Any
    """The chance of keeping each row, which evens out the logging policy."""
    edges: Any
    longest: int = eqx.field(static=True)
    """The most rows in a stretch."""
    at_once: int = eqx.field(static=True)
    """The most matches that one update takes; any more get further updates."""


class Pass(NamedTuple):
    """The state of a pass between two stretches."""

    state: Any
    events: Array
    sums: Array
    """Of the matched rewards, and of their squares."""
    updates: Array
    troubled: Array
    findings: Array
    curve: Array
    """The events and their sums so far, at the end of each of `POINTS` parts of the log."""


def _update(
    findings: Findings,
    policy: Policy,
    tape: Tape,
    now: Pass,
    matches: Array,
    count: Array,
    decided: Array,
    key: Array,
) -> Pass:
    real = jnp.arange(tape.at_once) < count
    batch = take(tape.rows, jnp.where(real, matches, 0))._replace(weight=real.astype(float))
    feedback = Feedback(batch, decided + jnp.arange(tape.at_once), now.events)
    state, problems = policy.update(now.state, feedback, random.fold_in(key, -1 - now.updates))
    bits = findings.bits(problems)
    return now._replace(
        state=state,
        updates=now.updates + 1,
        troubled=now.troubled + (bits != 0),
        findings=now.findings | bits,
    )


def start(policy: Policy, task: Task, key: Array) -> Pass:
    """Return a pass before its first update."""
    zero = jnp.zeros((), int)
    return Pass(
        policy.init(task, random.fold_in(key, 0)),
        zero,
        jnp.zeros(2),
        zero,
        zero,
        zero,
        jnp.zeros((POINTS, 3)),
    )


def advance(
    findings: Findings, policy: Policy, tape: Tape, now: Pass, key: Array, first: Array, last: Array
) -> Pass:
    """Play the stretches from `first` up to `last`. Stretch 0 is empty, for the first update."""
    key = random.fold_in(key, 1)

    def stretch(number: Array, before: Pass) -> Pass:
        def event(row: Array, carry: tuple[Pass, Array]) -> tuple[Pass, Array]:
            now, matches = carry
            key_choice, key_keep = random.split(random.fold_in(key, row))
            arm, features, eligible = take(tape.pools, tape.pool[row])
            logged = take(tape.rows, row)
            offer = Candidates(arm, logged.rows.context, features, eligible)
            choice = policy.choose(before.state, offer, now.events + 1, key_choice)
            hit = (choice.rows.arm[0] == logged.rows.arm) & (
                random.uniform(key_keep) < tape.keep[row]
            )
            bits = findings.bits({BLIND: choice.blind}) | findings.bits(policy.objections(offer))
            matches = matches.at[now.events - before.events].set(row)
            sums = now.sums + hit * jnp.stack([tape.score[row], tape.score[row] ** 2])
            point = row * POINTS // len(tape.score)
            curve = jax.lax.dynamic_update_index_in_dim(
                now.curve, jnp.append(now.events + hit, sums), point, 0
            )
            return now._replace(
                events=now.events + hit, sums=sums, findings=now.findings | bits, curve=curve
            ), matches

        empty = jnp.zeros(tape.longest + tape.at_once, int)
        after, matches = policy._decision_loop(
            tape.edges[number], tape.edges[number + 1], event, (before._replace(state=None), empty)
        )
        count = after.events - before.events

        def learn(part: Array, now: Pass) -> Pass:
            done = part * tape.at_once
            own = jax.lax.dynamic_slice_in_dim(matches, done, tape.at_once)
            return _update(
                findings, policy, tape, now, own, count - done, before.events + 1 + done, key
            )

        parts = jnp.maximum(-(-count // tape.at_once), number == 0)
        learnt: Pass = jax.lax.fori_loop(0, parts, learn, after._replace(state=before.state))
        return learnt

    played: Pass = jax.lax.fori_loop(first, last, stretch, now)
    return played
