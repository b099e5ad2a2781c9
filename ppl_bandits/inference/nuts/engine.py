"""NUTS that is carried from one update to the next."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.nuts.chain import Chain, Sampler, Stats
from ppl_bandits.inference.nuts.chains import (
    first_chains,
    judged,
    no_draws,
    run_chains,
    run_on,
    sampler_for,
)
from ppl_bandits.inference.plan import Plan
from ppl_bandits.inference.pool import PoolInference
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
    """Fading counts of transitions: all, divergent, and at the depth limit."""
    stickiness: Array
    """Each coordinate's lag-one correlation, summed over the same fading transitions."""


class WarmNUTS(PoolInference[State]):
    """NUTS with every setting resolved."""

    num_warmup: int = eqx.field(static=True)
    num_samples: int = eqx.field(static=True)
    num_chains: int = eqx.field(static=True)
    target_accept: float = eqx.field(static=True)
    max_tree_depth: int = eqx.field(static=True)
    dense: bool = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    needed_size: float = eqx.field(static=True)

    @property
    def name(self) -> str:
        """What results call this method."""
        return "NUTS"

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return untuned chains."""
        return State(
            first_chains(model, self.num_chains, self.dense, key),
            *no_draws(self.num_chains, self.num_samples, model.dim),
            History.empty(plan),
            jnp.zeros(()),
            jnp.zeros(3),
            jnp.zeros(model.dim),
        )

    def _sampler(self, model: Model, history: History) -> Sampler:
        density = functools.partial(history.log_posterior, model)
        return sampler_for(model, density, self.target_accept, self.max_tree_depth)

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return a fit's chains. A bandit's pool is small, so its chains run on, as tuned."""
        draws = state.pool, state.stats
        if self.sequential:
            draws = run_on(self._sampler(model, state.history), state.chains, key, count)
        return Draws(draws[0], None, draws[1]._asdict())

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Continue the chains on all the rows, tuning them first if that is due."""
        history = state.history.extend(batch, fade)
        sampler = self._sampler(model, history)
        until_tuning = state.until_tuning - batch.weight.sum()
        run = run_chains(
            sampler, state.chains, state.pool.shape, self.num_warmup, until_tuning <= 0, key
        )
        seen = history.total(lambda chunk: chunk.weight.sum(), jnp.zeros(()))
        until_tuning = jnp.where(run.tuned, jnp.maximum(seen, 4.0), until_tuning)
        recent, stickiness, report = judged(
            run, self.num_samples, state.recent, state.stickiness, self
        )
        return State(*run[:3], history, until_tuning, recent, stickiness), report
