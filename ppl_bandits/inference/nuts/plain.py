"""NUTS as it is named: every update continues the chains on all the rows."""

import functools
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Checks, Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.nuts.chain import Chain, Sampler, Stats
from ppl_bandits.inference.nuts.engine import Engine, Order, Record, run_on
from ppl_bandits.inference.pool import PoolInference
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.types import Key


class State(NamedTuple):
    """The chains, their latest draws `[chains, samples, ...]`, and the rows."""

    chains: Chain
    pool: Array
    stats: Stats
    history: History
    until_tuning: Array
    """The weight of new rows that will call for the next tuning."""
    recent: Array
    stickiness: Array
    """Both as in a `Record`."""


class WarmNUTS(PoolInference[State]):
    """The engine, run on a history."""

    engine: Engine
    _name: ClassVar[str] = "NUTS"
    _checks: ClassVar[Checks] = Checks.CHAINS

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return untuned chains."""
        pool, stats = self.engine.no_draws(model.dim)
        return State(
            chains=self.engine.first_chains(model, key),
            pool=pool,
            stats=stats,
            history=History.empty(plan),
            until_tuning=jnp.zeros(()),
            recent=jnp.zeros(3),
            stickiness=jnp.zeros(model.dim),
        )

    def _sampler(self, model: Model, history: History) -> Sampler:
        return self.engine.sampler(model, functools.partial(history.log_posterior, model))

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return a fit's chains. A bandit's pool is small, so its chains run on, as tuned."""
        if not self.engine.sequential:
            return Draws(state.pool, stats=state.stats._asdict())
        z, stats = run_on(self._sampler(model, state.history), state.chains, key, count)
        return Draws(z, stats=stats._asdict())

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Continue the chains on all the rows, tuning them first if that is due."""
        history = state.history.extend(batch, fade)
        until_tuning = state.until_tuning - batch.weight.sum()
        sampler = self._sampler(model, history)
        order = Order(until_tuning <= 0, self.engine.num_samples, self.engine.effort)
        record = Record(state.recent, state.stickiness)
        run = self.engine.run(sampler, state.chains, record, order, key)
        seen = history.total(lambda chunk: chunk.weight.sum(), jnp.zeros(()))
        until_tuning = jnp.where(run.tuned, jnp.maximum(seen, 4.0), until_tuning)
        new = State(run.chains, run.pool, run.stats, history, until_tuning, *run.record)
        return new, run.report
