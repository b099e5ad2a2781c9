"""Langevin's two steps: a few more draws for each batch, and a rare refit on all the rows."""

import dataclasses
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Checks
from ppl_bandits.inference.history import History
from ppl_bandits.inference.langevin.anchor import (
    Anchor,
    anchored,
    correction,
    leverage,
    located,
    shares,
    unread,
)
from ppl_bandits.inference.langevin.chain import PATH, Chain, Run, Sampler, no_run, run_chain
from ppl_bandits.inference.langevin.checks import PROBLEMS, STUCK, judged, mixing
from ppl_bandits.inference.langevin.rows import Store
from ppl_bandits.inference.pool import PoolInference, effective_size, running_weight
from ppl_bandits.inference.refits import LazyInference, Schedule
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, in_batches, rarely, select, take
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.types import Key

_GROWTH = 0.5  # the change in the rows that calls for a refit
_PATIENCE = 0.25  # the growth in rows before a doubtful fit is tried again early
_TUNING_DRAWS = 96
_TUNING_BURN_IN = 32
_MAX_TUNINGS = 3
_SETTLED = 0.4  # the log of a stretch of the preconditioner that needs no further tuning
_AMPLE = 1.5  # the multiple of the needed effective size at which draws are kept
_FEWEST_DRAWS = 2
_DOUBTFUL_DRAWS = 8
_DRAWS_AT_ONCE = 32


class Strain(NamedTuple):
    """What shows that the posterior has outgrown the last refit."""

    rows: Array
    """How many there were at the refit."""
    step_size: Array
    """The one that the refit ended with."""
    leverage: Array
    """That of all the rows since."""


class State(NamedTuple):
    """A ring of weighted draws `[draws, dim]`, the chain that feeds it, and the rows."""

    pool: Array
    log_weight: Array
    oldest: Array
    chain: Chain
    anchor: Anchor
    store: Store
    strain: Strain
    schedule: Schedule


class _Stage(NamedTuple):
    number: Array
    settled: Array
    done: Array
    point: Array
    root: Array
    path: Array
    result: tuple[Anchor, Store, Run, Array]


class WarmLangevin(LazyInference[State], PoolInference[State]):
    """Langevin with every setting resolved."""

    batch_size: int = eqx.field(static=True)
    num_samples: int = eqx.field(static=True)
    num_chains: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    forgets: bool = eqx.field(static=True)
    _name: ClassVar[str] = "Langevin"
    _checks: ClassVar[Checks] = Checks.REFITS

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return a state that waits for its first refit."""
        anchor = unread(model)
        draws = self.num_chains * self.num_samples
        return State(
            pool=jnp.broadcast_to(anchor.point, (draws, model.dim)),
            log_weight=jnp.zeros(draws),
            oldest=jnp.zeros((), int),
            chain=Chain.at_anchor(anchor.root.shape[:2], key),
            anchor=anchor,
            store=Store.of(History.empty(plan)),
            strain=Strain(jnp.zeros((), int), jnp.zeros(()), jnp.zeros(())),
            schedule=Schedule.first(PROBLEMS),
        )

    def _cumulative(self, state: State) -> Array:
        return running_weight(state.log_weight)

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and follow them with the pool unless they call for a refit."""
        schedule = state.schedule.advanced(batch, fade, _GROWTH, PROBLEMS)
        if not self.sequential:
            store = state.store.extend(batch, batch.weight, fade)
            return state._replace(store=store, schedule=schedule._replace(due=jnp.array(True))), {}
        anchor = state.anchor
        strain = state.strain
        count = state.store.history.used + (batch.weight > 0).sum()

        def measured() -> tuple[Array, Array, Array]:
            gain = in_batches(
                lambda z: model.log_likelihood(z, batch), state.pool, len(batch.weight)
            )
            gradient = jax.grad(model.log_likelihood)(anchor.point, batch)
            return gain, gradient, leverage(model, anchor, batch)

        nothing = jax.tree.map(jnp.zeros_like, (state.log_weight, anchor.point, batch.weight))
        gain, gradient, bend = rarely(~schedule.due, measured, nothing)
        gain = jnp.where(jnp.isfinite(gain), gain, -jnp.inf)
        lost = 1 - jnp.nan_to_num(effective_size(gain)) / len(gain)
        faded = 1.0 if fade is None else fade
        share = shares(model, bend, batch.weight, schedule.held, count)
        strain = strain._replace(leverage=strain.leverage + bend.sum())
        strained = (
            (bend.max() > 2)
            | (lost > 0.95)
            | (strain.leverage > 1 + model.dim)
            | (state.chain.step_size < strain.step_size / 2)
        )
        # A model that is always strained would else read all its rows at every update.
        doubtful = schedule.found.any()
        early = strained & (~doubtful | (count > (1 + _PATIENCE) * strain.rows))
        broken = ~all_finite(gradient) & ~schedule.found[PROBLEMS.index(STUCK)]
        schedule = schedule._replace(due=schedule.due | early | broken)
        state = state._replace(
            log_weight=state.log_weight + gain,
            anchor=anchor._replace(gradient=faded * anchor.gradient + gradient),
            store=state.store.extend(batch, share, fade),
            strain=strain,
            schedule=schedule,
        )
        # Weights cannot follow fading, so a draw is replaced before a tenth has faded.
        wanted = jnp.ceil(len(gain) * (2 * lost + 10 * (1 - faded)))
        wanted = wanted.clip(_FEWEST_DRAWS, jnp.where(doubtful, _DOUBTFUL_DRAWS, len(gain)))
        wanted = jnp.where(schedule.due, 0, wanted).astype(int)
        burn_in = jnp.where(schedule.due, 0, 1 + 4 * lost).astype(int)
        return self._renewed(model, state, wanted, burn_in, key), schedule.report(PROBLEMS)

    def _renewed(self, model: Model, state: State, count: Array, burn_in: Array, key: Key) -> State:
        """Continue the chain, and put `count` draws in the place of the oldest."""
        sampler = Sampler(model, state.store, state.anchor, self.batch_size, self.max_steps)
        size = len(state.pool)

        def renew(number: Array, carry: tuple[Chain, Array]) -> tuple[Chain, Array]:
            done = number * _DRAWS_AT_ONCE
            own = random.fold_in(key, number)
            made = jnp.minimum(count - done, _DRAWS_AT_ONCE)
            dropped = burn_in * (number == 0)
            run = run_chain(sampler, carry[0], _DRAWS_AT_ONCE, made, dropped, 0, own)
            order = jnp.arange(_DRAWS_AT_ONCE)
            place = jnp.where(order < made, (state.oldest + done + order) % size, size)
            return run.chain, carry[1].at[place].set(jax.vmap(sampler.position)(run.u), mode="drop")

        runs = -(-count // _DRAWS_AT_ONCE)
        chain, pool = jax.lax.fori_loop(0, runs, renew, (state.chain, state.pool))
        new = (jnp.arange(size) - state.oldest) % size < count
        old = jnp.where(new, -jnp.inf, state.log_weight)
        # Together, the old draws count for as many new ones as they are worth.
        old = jax.nn.log_softmax(old) + jnp.log(effective_size(old))
        log_weight = jnp.where(new, 0.0, jnp.where(jnp.isnan(old), -jnp.inf, old))
        oldest = (state.oldest + count) % size
        return state._replace(pool=pool, log_weight=log_weight, oldest=oldest, chain=chain)

    def refit_if_due(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Fit all the rows, or skip the work."""
        # A loop that runs at most once leaves the rows in place, where a branch would copy them.
        state = jax.lax.while_loop(
            lambda state: state.schedule.due, lambda state: self._refit(model, state, key), state
        )
        return state, state.schedule.report(PROBLEMS)

    def _refit(self, model: Model, state: State, key: Key) -> State:
        history = state.store.settled(self.forgets)
        held = history.chunks.weight.sum()
        warm = (state.strain.step_size > 0) & ~state.schedule.found[PROBLEMS.index(STUCK)]

        def one_chain(key: Key) -> tuple[Anchor, Store, Run, Array]:
            key_start, key_run = random.split(key)
            centre, spread = model.typical()
            start = centre + jnp.minimum(spread, 1.0) * random.normal(key_start, centre.shape)
            last = state.anchor.point, state.anchor.root
            point, root = select(warm, last, (start, unread(model).root))
            point, root = located(model, history, point, root)
            return self._sampled(model, history, held, point, root, key_run)

        anchors, stores, runs, z = jax.lax.map(one_chain, random.key_array(key, self.num_chains))
        anchor, store, chain = take((anchors, stores, runs.chain), 0)
        return State(
            pool=z.reshape(state.pool.shape),
            log_weight=jnp.zeros_like(state.log_weight),
            oldest=jnp.zeros_like(state.oldest),
            chain=chain,
            anchor=anchor,
            store=store._replace(history=history),
            strain=Strain(history.used, chain.step_size, jnp.zeros(())),
            schedule=state.schedule._replace(held=held).refitted(judged(runs, z), PROBLEMS),
        )

    def _sampled(
        self, model: Model, history: History, held: Array, point: Array, root: Array, key: Key
    ) -> tuple[Anchor, Store, Run, Array]:
        """Move the anchor and the root to fit short runs until they settle, then make the draws.

        Draws that barely mix are made again with more steps between them, up to `max_steps`.
        """
        room = max(self.num_samples, _TUNING_DRAWS)
        kept = slice(self.num_samples)

        def advance(stage: _Stage) -> _Stage:
            key_probes, key_chain, key_run = random.split(random.fold_in(key, stage.number), 3)
            anchor, store = anchored(model, history, held, stage.point, stage.root, key_probes)
            sampler = Sampler(model, store, anchor, self.batch_size, self.max_steps)
            chain = Chain.at_anchor(root.shape[:2], key_chain, stage.path)
            count = jnp.where(stage.settled, room, _TUNING_DRAWS) * all_finite(anchor)
            run = run_chain(sampler, chain, room, count, _TUNING_BURN_IN, _TUNING_BURN_IN, key_run)
            z = jax.vmap(sampler.position)(run.u[kept])
            again = (
                stage.settled
                & (stage.path < self.max_steps * run.chain.step_size)
                & (mixing(z[None]) < _AMPLE)
            )
            u = run.u[:_TUNING_DRAWS]
            factor, stretch = correction(u, run.gradient[:_TUNING_DRAWS])
            return _Stage(
                number=stage.number + 1,
                settled=stage.settled | (stretch < _SETTLED) | (stage.number + 1 == _MAX_TUNINGS),
                done=stage.settled & ~again,
                point=sampler.position(u.mean(0)),
                root=stage.root @ factor,
                path=jnp.where(again, 3 * stage.path, stage.path),
                result=(
                    anchor,
                    store.without_rows(),
                    run._replace(u=run.u[kept], gradient=run.gradient[kept]),
                    z,
                ),
            )

        no = jnp.array(False)
        run = no_run(Chain.at_anchor(root.shape[:2], key), self.num_samples)
        blank = (
            unread(model),
            Store.of(history).without_rows(),
            run,
            jnp.zeros((len(run.u), model.dim)),
        )
        first = _Stage(jnp.array(0), no, no, point, root, jnp.array(PATH), blank)
        return jax.lax.while_loop(lambda stage: ~stage.done, advance, first).result

    def _rows(self, state: State) -> Batch:
        rows = state.store.history.rows()
        return rows._replace(weight=state.store.unit * rows.weight)

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Start afresh from the old rows."""
        rows = self._rows(state)
        fresh = self.init(model, dataclasses.replace(plan, capacity=len(rows.weight)), key)
        return fresh._replace(store=fresh.store.extend(rows, rows.weight, None)), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Drop the arms' rows, and call for a refit."""
        return state._replace(
            store=state.store._replace(history=state.store.history.without(arms)),
            schedule=state.schedule._replace(due=jnp.array(True)),
        )
