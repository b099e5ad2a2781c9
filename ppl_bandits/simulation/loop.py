"""One run of one policy, as pure functions that the runner maps over runs."""

from typing import Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.budgets.account import Account
from ppl_bandits.rounds import BLIND, CheckFlags
from ppl_bandits.simulation.like_for_like import Kept
from ppl_bandits.simulation.pending import Pending, Schedule
from ppl_bandits.simulation.stopping import StopEvaluator, StopState
from ppl_bandits.simulation.traced_env import TracedEnvironment, World
from ppl_bandits.types import Key, Numbers, StateT

RECORDS = 256
"""Regret is recorded at fewer steps than this, so memory does not grow with the horizon."""


class SimulationSpec(eqx.Module):
    """Everything that is the same in all runs of one policy."""

    traced_env: TracedEnvironment
    policy: Policy
    schedule: Schedule
    horizon: Numbers
    recorded: Numbers
    """The steps at which to record regret, padded with larger numbers to `RECORDS`."""
    stop_evaluator: StopEvaluator | None


class Run(NamedTuple, Generic[StateT]):
    """The state of one run between updates."""

    world: World
    state: StateT
    pending: Pending
    totals: Array
    """Cumulative regret and expected reward."""
    record: Array
    flags: Array
    """One bit for each error or problem that has occurred; see `CheckFlags`."""
    unhealthy_updates: Array
    """How many updates had a finding."""
    stop_state: StopState | None
    evidence: Kept | None
    account: Account | None


def start(spec: SimulationSpec, task: Task, run_key: Key) -> Run:
    """Return a run before its first update."""
    key_world, key_policy = random.split(run_key)
    rows = spec.traced_env.rows_per_decision
    world = spec.traced_env.init(key_world)
    stop_state = evidence = None
    if spec.stop_evaluator is not None:
        if (keeper := spec.stop_evaluator.keeper) is not None:
            evidence = keeper.start(spec.schedule, task.examples)
        stop_state = spec.stop_evaluator.start(task, _stop_key(run_key))
    return Run(
        world=world,
        state=spec.policy.init(task, key_policy),
        pending=spec.schedule.empty(task.examples, rows),
        totals=jnp.zeros(2),
        record=jnp.zeros((RECORDS, 2)),
        flags=jnp.zeros((), int),
        unhealthy_updates=jnp.zeros((), int),
        stop_state=stop_state,
        evidence=evidence,
        account=Account.of(spec.policy, spec.schedule.slots, rows),
    )


def _stop_key(run_key: Key) -> Key:
    key: Key = random.fold_in(run_key, -2)
    return key


def advance(
    flags: CheckFlags, spec: SimulationSpec, run: Run, run_key: Key, first: Array, last: Array
) -> Run:
    """Play the batches from `first` up to `last`. A batch is an update and then its decisions."""
    traced_env = spec.traced_env
    policy = spec.policy
    schedule = spec.schedule
    keeper = None if spec.stop_evaluator is None else spec.stop_evaluator.keeper
    key_decisions, key_updates, key_renewals = random.split(run_key, 5)[2:]

    def decide(state: object, step: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, place = carry
        key_offer, key_choice, key_reward = random.split(random.fold_in(key_decisions, step), 3)
        world, offer = traced_env.offer(run.world, step, key_offer)
        account = run.account
        if account is not None:
            account, state = account.priced(policy, state, offer, step, key_choice)
        choice = policy.choose(state, offer, step, key_choice)
        outcome = traced_env.outcome(world, offer, choice)
        totals = run.totals + outcome
        after, batch = traced_env.respond(world, offer, choice, key_reward)
        bits = flags.bits({BLIND: choice.blind})
        bits |= flags.bits(traced_env.input_errors(world, offer, choice, batch, regret=outcome[0]))
        bits |= flags.bits(policy.input_errors(offer))
        bits |= flags.bits(policy.input_errors(batch))
        if account is not None:
            account = account.with_decision(policy, state, (choice, batch), step, key_choice)
        evidence = run.evidence
        if keeper is not None and evidence is not None:
            key_tally = random.fold_in(key_choice, -3)
            rows = keeper.rows(policy, state, schedule, (offer, choice, batch), step, key_tally)
            evidence = evidence._replace(
                pending=schedule.put(evidence.pending, rows, step, run_key)
            )
        run = run._replace(
            account=account,
            evidence=evidence,
            world=after,
            pending=schedule.put(run.pending, batch, step, run_key),
            totals=totals,
            record=jax.lax.dynamic_update_index_in_dim(run.record, totals, place, 0),
            flags=run.flags | bits,
        )
        return run, place + (step == spec.recorded[place])

    def play(number: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        before, place = carry
        now = number * schedule.update_every
        world, replaced = traced_env.renew(before.world, random.fold_in(key_renewals, number))
        before = before._replace(world=world, pending=before.pending.without(replaced))
        feedback = schedule.arrived(before.pending, now)._replace(replaced=replaced)
        key_update = random.fold_in(key_updates, number)
        state, problems = policy.update(before.state, feedback, key_update)
        if before.account is not None:
            account, exceeded = before.account.with_rewards(policy, state, feedback, key_update)
            before = before._replace(account=account)
            problems = problems | exceeded
        bits = flags.bits(problems)
        stop_state = before.stop_state
        if keeper is not None and before.evidence is not None:
            before = before._replace(evidence=keeper.with_arrived(before.evidence, schedule, now))
        if spec.stop_evaluator is not None and stop_state is not None:
            stop_state, problems = spec.stop_evaluator.look(
                stop_state, before.evidence, state, feedback, traced_env, world, _stop_key(run_key)
            )
            bits |= flags.bits(problems)
        carry = before._replace(state=None, flags=bits, stop_state=None), place
        if schedule.update_every == 1 and stop_state is None:  # a last look has no decision
            run, place = decide(state, now + 1, carry)
        else:
            end = jnp.minimum(now + schedule.update_every, spec.horizon)
            run, place = policy._decision_loop(
                now + 1, end + 1, lambda t, c: decide(state, t, c), carry
            )
        if keeper is not None and run.evidence is not None:
            run = run._replace(evidence=keeper.after_batch(run.evidence, now))
        unhealthy_updates = before.unhealthy_updates + (run.flags != 0)
        return run._replace(
            state=state,
            flags=before.flags | run.flags,
            unhealthy_updates=unhealthy_updates,
            stop_state=stop_state,
        ), place

    place = (spec.recorded <= first * schedule.update_every).sum()
    played: Run = jax.lax.fori_loop(first, last, play, (run, place))[0]
    return played
