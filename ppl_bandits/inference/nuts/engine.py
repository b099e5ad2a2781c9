"""NUTS that is carried from one update to the next."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.base import Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.nuts.chain import Chain, Sampler, Stats, run_chain
from ppl_bandits.inference.plan import Plan
from ppl_bandits.inference.pool import PoolInference
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, mapped, take
from ppl_bandits.rounds import Batch, Problem, Problems

STUCK = Problem(
    "A NUTS chain stopped moving. Check that the model's density and gradient are finite on "
    "this data, write any hierarchy non-centred, or raise num_warmup.",
    failed=True,
)
DIVERGENT = Problem(
    "NUTS had divergent transitions, so it may miss part of the posterior. Write any hierarchy "
    "non-centred, or raise target_accept_prob.",
)
DEEP = Problem(
    "Most NUTS transitions hit max_tree_depth, so the chain explores slowly. Centre and scale "
    "the inputs, check that every prior is proper, or raise max_tree_depth.",
)
SMALL_POOL = Problem(
    "The pool of NUTS draws has a small effective sample size for the decisions that share it. "
    "Raise num_samples, or update more often.",
)

_BURN_IN = 4  # transitions dropped while a tuned chain catches up with the new rows
_MEMORY = 500  # transitions over which rare events are counted in a bandit
_RETUNE_BELOW = 0.5  # acceptance, as a share of the target
_STUCK_BELOW = 0.1
_STEP_GAIN = 0.25
_EXAMINED_CHAINS = 4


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


class WarmNUTS(PoolInference):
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

    def init(self, model: Model, plan: Plan, key: Array) -> State:
        """Return untuned chains, spread around the centre of the prior."""
        centre, spread = model.typical()
        spread = jnp.minimum(spread, 1.0)

        def start(key: Array) -> Chain:
            position = centre + spread * random.normal(key, centre.shape)
            return Chain(position, jnp.diag(spread) if self.dense else spread, jnp.array(0.1))

        shape = (self.num_chains, self.num_samples)
        kinds = (bool, float, int, int, float, float, float)
        return State(
            jax.vmap(start)(random.key_array(key, self.num_chains)),
            jnp.zeros((*shape, model.dim)),
            Stats(*(jnp.zeros(shape, kind) for kind in kinds)),
            History.empty(plan),
            jnp.zeros(()),
            jnp.zeros(3),
            jnp.zeros(model.dim),
        )

    def _sampler(self, model: Model, history: History) -> Sampler:
        centre, spread = model.typical()
        return Sampler(
            functools.partial(history.log_posterior, model),
            lambda key: centre + 3 * spread * random.normal(key, centre.shape),
            self.target_accept,
            self.max_tree_depth,
        )

    def examine(self, model: Model, state: State, key: Array, count: int) -> Draws:
        """Return a fit's chains. A bandit's pool is small, so its chains run on, as tuned."""
        draws = state.pool, state.stats
        if self.sequential:
            number = max(self.num_chains, _EXAMINED_CHAINS)
            sampler = self._sampler(model, state.history)
            room = take(draws, (0, jnp.zeros(count // number, int)))
            draws = jax.lax.map(
                lambda x: run_chain(sampler, x[0], jnp.array(0), _BURN_IN, room, x[1])[1],
                (
                    take(state.chains, jnp.arange(number) % self.num_chains),
                    random.key_array(key, number),
                ),
            )
        return Draws(draws[0], None, draws[1]._asdict())

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Array
    ) -> tuple[State, Problems]:
        """Continue the chains on all the rows, tuning them first if that is due."""
        history = state.history.extend(batch, fade)
        sampler = self._sampler(model, history)
        until_tuning = state.until_tuning - batch.weight.sum()
        due = until_tuning <= 0

        def attempt(carry: Any) -> Any:
            chains, draws, tune, _ = carry
            keys = random.key_array(random.fold_in(key, tune), self.num_chains)
            run = functools.partial(run_chain, sampler)
            chains, draws = mapped(
                lambda c, d, k: run(c, tune * self.num_warmup, _BURN_IN, d, k), chains, draws, keys
            )
            collapsed = draws[1].acceptance_rate.mean(1).min() < _RETUNE_BELOW * self.target_accept
            again = collapsed & ~tune
            return chains, draws, tune | again, again

        chains, (pool, stats), tuned, _ = jax.lax.while_loop(
            lambda carry: carry[3],
            attempt,
            (state.chains, (state.pool, state.stats), due, jnp.array(True)),
        )
        # Between tunings, the step size follows the posterior as it slowly narrows.
        acceptance = stats.acceptance_rate.mean(1)
        drift = jnp.exp(_STEP_GAIN * (acceptance - self.target_accept))
        chains = chains._replace(step_size=chains.step_size * drift)
        seen = history.total(lambda chunk: chunk.weight.sum(), jnp.zeros(()))
        until_tuning = jnp.where(tuned, jnp.maximum(seen, 4.0), until_tuning)

        count = stats.diverging.size
        events = (count, stats.diverging.sum(), (stats.tree_depth >= self.max_tree_depth).sum())
        kept = max(0.0, 1 - count / _MEMORY)
        recent = kept * state.recent + jnp.array(events)
        total, divergent, deep = recent
        # One small pool gives too noisy a correlation, so it is averaged over recent ones.
        stickiness = kept * state.stickiness + count * _lag_one_correlation(pool)
        worst = stickiness.max() / jnp.maximum(total, _MEMORY / 5)
        # A long run meets the odd divergence in any model, so a bandit allows more than a fit.
        allowed = 3 + 0.02 * total if self.sequential else 0.001 * total
        report = {
            STUCK: (acceptance.min() < _STUCK_BELOW) | ~all_finite(pool),
            DIVERGENT: divergent > allowed,
            DEEP: deep > total / 2,
            SMALL_POOL: count * (1 - worst) / (1 + worst) < self.needed_size,
        }
        return State(chains, pool, stats, history, until_tuning, recent, stickiness), report


def _lag_one_correlation(pool: Array) -> Array:
    centred = pool - pool.mean((0, 1))
    correlation = (centred[:, 1:] * centred[:, :-1]).sum((0, 1)) / (centred**2).sum((0, 1))
    return jnp.nan_to_num(correlation)
