"""One run of one policy, as pure functions that the runner maps over runs."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.rounds import BLIND, Findings
from ppl_bandits.simulation.arena import Arena
from ppl_bandits.simulation.pending import Pending, Schedule
from ppl_bandits.simulation.stopping import Judge, Watch

RECORDS = 256
"""Regret is recorded at fewer steps than this, so memory does not grow with the horizon."""


class Game(eqx.Module):
    """Everything that is the same in all runs of one policy."""

    arena: Arena
    policy: Policy
    schedule: Schedule
    horizon: Any
    recorded: Any
    """The steps at which to record regret, padded with larger numbers to `RECORDS`."""
    judge: Judge | None


class Run(NamedTuple):
    """The state of one run between updates."""

    world: Any
    state: Any
    pending: Pending
    totals: Array
    """Cumulative regret and expected reward."""
    record: Array
    findings: Array
    """One bit for each error or problem that has occurred; see `Findings`."""
    troubled: Array
    """How many updates had a finding."""
    watch: Watch | None


def start(game: Game, task: Task, run_key: Array) -> Run:
    """Return a run before its first update."""
    key_world, key_policy = random.split(run_key)
    rows = len(game.arena.respond.graph.result[1].weight)
    world, judge = game.arena.init(key_world), game.judge
    return Run(
        world,
        game.policy.init(task, key_policy),
        game.schedule.empty(task.examples, rows),
        jnp.zeros(2),
        jnp.zeros((RECORDS, 2)),
        jnp.zeros((), int),
        jnp.zeros((), int),
        None if judge is None else judge.start(game.arena, task, world, _judge_key(run_key)),
    )


def _judge_key(run_key: Array) -> Array:
    key: Array = random.fold_in(run_key, -2)
    return key


def advance(
    findings: Findings, game: Game, run: Run, run_key: Array, first: Array, last: Array
) -> Run:
    """Play the batches from `first` up to `last`. A batch is an update and then its decisions."""
    arena, policy, schedule = game.arena, game.policy, game.schedule
    key_decisions, key_updates, key_renewals = random.split(run_key, 5)[2:]

    def decide(state: Any, step: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, place = carry
        key_offer, key_choice, key_reward = random.split(random.fold_in(key_decisions, step), 3)
        world, offer = arena.offer(run.world, step, key_offer)
        choice = policy.choose(state, offer, step, key_choice)
        totals = run.totals + arena.outcome(world, offer, choice)
        after, batch = arena.respond(world, offer, choice, key_reward)
        bits = findings.bits({BLIND: choice.blind})
        for errors in (
            arena.objections(world, offer, choice, batch),
            *map(policy.objections, (offer, batch)),
        ):
            bits |= findings.bits(errors)
        run = run._replace(
            world=after,
            pending=schedule.put(run.pending, batch, step, run_key),
            totals=totals,
            record=jax.lax.dynamic_update_index_in_dim(run.record, totals, place, 0),
            findings=run.findings | bits,
        )
        return run, place + (step == game.recorded[place])

    def play(number: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        before, place = carry
        now = number * schedule.update_every
        world, replaced = arena.renew(before.world, random.fold_in(key_renewals, number))
        before = before._replace(world=world, pending=before.pending.without(replaced))
        feedback = schedule.arrived(before.pending, now)._replace(replaced=replaced)
        state, problems = policy.update(before.state, feedback, random.fold_in(key_updates, number))
        bits, watch = findings.bits(problems), before.watch
        if game.judge is not None and watch is not None:
            watch, problems = game.judge.look(
                watch, state, feedback, arena, world, _judge_key(run_key)
            )
            bits |= findings.bits(problems)
        carry = before._replace(state=None, findings=bits, watch=None), place
        if schedule.update_every == 1 and watch is None:  # a last look has no decision
            run, place = decide(state, now + 1, carry)
        else:
            end = jnp.minimum(now + schedule.update_every, game.horizon)
            run, place = policy._decision_loop(
                now + 1, end + 1, lambda t, c: decide(state, t, c), carry
            )
        troubled = before.troubled + (run.findings != 0)
        return run._replace(
            state=state, findings=before.findings | run.findings, troubled=troubled, watch=watch
        ), place

    place = (game.recorded <= first * schedule.update_every).sum()
    played: Run = jax.lax.fori_loop(first, last, play, (run, place))[0]
    return played
