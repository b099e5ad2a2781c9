"""The one NUTS engine: chains that are carried from one posterior to the next, and their checks.

Plain NUTS runs it at every update on all the rows, and `Auto` when a refit is due.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.nuts.chain import Chain, Kept, Sampler, Stats, run_chain
from ppl_bandits.inference.nuts.gibbs import Lattice
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, mapped, take
from ppl_bandits.rounds import Problem, Problems
from ppl_bandits.tracing.devices import on_cpu
from ppl_bandits.types import Key, Numbers

STUCK = Problem(
    "A NUTS chain stopped moving. Check that the model's density and gradient are finite on "
    "this data, write any hierarchy non-centred, or raise num_warmup.",
    failed=True,
    code="nuts.stuck",
)
DIVERGENT = Problem(
    "NUTS had divergent transitions, so it may miss part of the posterior. Write any hierarchy "
    "non-centred, or raise target_accept_prob.",
    code="nuts.divergent",
)
DEEP = Problem(
    "Most NUTS transitions hit max_tree_depth, so the chain explores slowly. Centre and scale "
    "the inputs, check that every prior is proper, or raise max_tree_depth.",
    code="nuts.deep",
)
SMALL_POOL = Problem(
    "The pool of NUTS draws has a small effective sample size for the decisions that share it. "
    "Raise num_samples, or update more often.",
    code="nuts.small_pool",
)

PROBLEMS = STUCK, DIVERGENT, DEEP, SMALL_POOL

BURN_IN = 4
"""Transitions dropped while a tuned chain catches up with the new rows."""
_ALLOWED_DIVERGENT = 0.001
_MEMORY = 500  # transitions over which rare events are counted in a bandit
_RETUNE_BELOW = 0.5  # acceptance, as a share of the target
_STUCK_BELOW = 0.1
_STEP_GAIN = 0.25
_MENDINGS = 2
_CAREFUL = 0.2  # shorter steps are rejected this share as often
_THINNER = 4
_STRETCHES = 8
_SHORTEST_STRETCH = 64
_WARNS_ABOVE = 0.2  # a wandering that leaves fewer than 40 effective draws
_THINS_ABOVE = 0.05  # and fewer than 160
EXAMINED_CHAINS = 4


class Effort(NamedTuple):
    """How hard a run tries. Given as arrays, another attempt compiles nothing."""

    target_accept: Numbers | float
    warmup: Numbers | int
    thinning: Numbers | int = 1


class Record(NamedTuple):
    """What recent runs have shown."""

    recent: Array
    """Fading counts of transitions: all, divergent, and at the depth limit."""
    stickiness: Array
    """Each coordinate's lag-one correlation, summed over the same fading transitions."""


class Order(NamedTuple):
    """What is asked of a run."""

    tune: Array
    draws: Array | int
    """How many each chain is to make."""
    effort: Effort
    burn_in: Array | int = BURN_IN
    mends: Array | None = None
    """Whether to try harder, and again, where transitions diverge or mix slowly."""


class Run(NamedTuple):
    """The chains after a run, and their draws `[chains, samples, ...]`."""

    chains: Chain
    pool: Array
    stats: Stats
    tuned: Array
    record: Record
    found: Array
    """Whether each of the `PROBLEMS` occurred."""

    @property
    def report(self) -> Problems:
        """The problems, as an update returns them."""
        return dict(zip(PROBLEMS, self.found, strict=True))


class _Attempt(NamedTuple):
    run: Run
    effort: Effort
    number: Array
    again: Array


class Engine(eqx.Module):
    """The settings of NUTS, all resolved, for any log density over a model's latents."""

    num_warmup: int = eqx.field(static=True)
    num_samples: int = eqx.field(static=True)
    num_chains: int = eqx.field(static=True)
    target_accept: float = eqx.field(static=True)
    max_tree_depth: int = eqx.field(static=True)
    dense: bool = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    needed_size: float = eqx.field(static=True)
    """The effective number of draws that the decisions between two updates need."""

    def first_chains(self, model: Model, key: Key) -> Chain:
        """Return untuned chains, spread around the centre of the prior."""
        centre, spread = model.typical()
        lattice = Lattice.of(model)
        spread = jnp.where(jnp.isnan(lattice.low), jnp.minimum(spread, 1.0), spread)
        root = spread[lattice.continuous]
        if self.dense and root.size:
            root = jnp.diag(root)

        def start(key: Key) -> Chain:
            return Chain(centre + spread * random.normal(key, centre.shape), root, jnp.array(0.1))

        return jax.vmap(start)(random.key_array(key, self.num_chains))

    def no_draws(self, dim: int) -> tuple[Array, Stats]:
        """Return room for a pool of draws and their statistics."""
        return _room((self.num_chains, self.num_samples), dim)

    def no_run(self, chains: Chain, tuned: Array, record: Record) -> Run:
        """Return a run with room for its draws."""
        pool, stats = self.no_draws(chains.position.shape[-1])
        return Run(chains, pool, stats, tuned, record, found=jnp.zeros(len(PROBLEMS), bool))

    @property
    def effort(self) -> Effort:
        """The effort that its settings ask for."""
        return Effort(self.target_accept, self.num_warmup)

    def sampler(
        self,
        model: Model,
        log_density: Callable[[Array], Array],
        typical: tuple[Array, Array] | None = None,
    ) -> Sampler:
        """Return a sampler whose lost chains restart around what is `typical` of the prior."""
        centre, spread = typical or model.typical()
        return Sampler(
            log_density=log_density,
            restart=lambda noise: centre + 3 * spread * noise,
            target_accept=self.target_accept,
            max_tree_depth=self.max_tree_depth,
            lattice=Lattice.of(model),
        )

    def run(self, sampler: Sampler, chains: Chain, record: Record, order: Order, key: Key) -> Run:
        """Make the pool's first draws, and judge them. Tune first if asked to, or if need be."""

        def attempt(last: _Attempt) -> _Attempt:
            run = last.run
            effort = order.effort if order.mends is None else last.effort
            aimed = sampler._replace(target_accept=effort.target_accept)

            def one(own: tuple[Chain, Kept, Key]) -> tuple[Chain, Kept]:
                chain, draws, key_chain = own
                warmup = run.tuned * effort.warmup
                return run_chain(
                    aimed,
                    chain,
                    warmup,
                    order.burn_in,
                    draws,
                    key_chain,
                    order.draws,
                    effort.thinning,
                )

            keys = random.key_array(
                random.fold_in(key, run.tuned + 2 * last.number), self.num_chains
            )
            # On a CPU, chains side by side only wait for each other's trees, and compile slowly.
            each = run.chains, (run.pool, run.stats), keys
            chains, (pool, stats) = jax.lax.map(one, each) if on_cpu() else mapped(one, each)
            acceptance = stats.acceptance_rate.sum(1) / order.draws
            # Between tunings, the step size follows the posterior as it slowly narrows.
            drift = jnp.exp(_STEP_GAIN * (acceptance - effort.target_accept))
            chains = chains._replace(step_size=chains.step_size * drift)
            new, found = self._judged(pool, stats, acceptance, order.draws, record)
            wandering: Array | float = 0.0
            if sampler.jump is not None and self.sequential:
                wandering = _wandering(pool, order.draws)
                small_pool = np.array([problem is SMALL_POOL for problem in PROBLEMS])
                found |= (wandering > _WARNS_ABOVE) & small_pool
            again = (acceptance.min() < _RETUNE_BELOW * effort.target_accept) & ~run.tuned
            number = last.number
            if order.mends is not None:
                mends = order.mends & ~again & (number < _MENDINGS)
                divergent = mends & found[PROBLEMS.index(DIVERGENT)]
                thin = (wandering > _THINS_ABOVE) & (number == 0)
                slow = mends & (found[PROBLEMS.index(SMALL_POOL)] | thin)
                effort = Effort(
                    jnp.where(divergent, more_careful(effort.target_accept), effort.target_accept),
                    effort.warmup,
                    jnp.where(slow, _THINNER * effort.thinning, effort.thinning),
                )
                number += divergent | slow
                again |= divergent | slow
            run = Run(chains, pool, stats, run.tuned | again, new, found)
            return _Attempt(run, effort, number, again)

        first = _Attempt(
            self.no_run(chains, order.tune, record), order.effort, jnp.array(0), jnp.array(True)
        )
        run: Run = jax.lax.while_loop(lambda last: last.again, attempt, first).run
        return run

    def _judged(
        self, pool: Array, stats: Stats, acceptance: Array, count: Array | int, record: Record
    ) -> tuple[Record, Array]:
        """Add a run of `count` draws a chain to the fading counts, and flag the `PROBLEMS`."""
        recent, stickiness = record
        made = count * self.num_chains
        too_deep = stats.tree_depth >= self.max_tree_depth
        kept = jnp.maximum(0.0, 1 - made / _MEMORY)
        recent = kept * recent + jnp.array([made, stats.diverging.sum(), too_deep.sum()])
        total, divergent, deep = recent
        # One small pool gives too noisy a correlation, so it is averaged over recent ones.
        stickiness = kept * stickiness + made * _lag_one_correlation(pool, count)
        worst = stickiness.max() / jnp.maximum(total, _MEMORY / 5)
        # A long run meets the odd divergence in any model, so a bandit allows more than a fit.
        allowed = 3 + 0.02 * total if self.sequential else _ALLOWED_DIVERGENT * total
        report = {
            STUCK: (acceptance.min() < _STUCK_BELOW) | ~all_finite(pool),
            DIVERGENT: divergent > allowed,
            DEEP: deep > total / 2,
            SMALL_POOL: made * (1 - worst) / (1 + worst) < self.needed_size,
        }
        return Record(recent, stickiness), jnp.array([report[problem] for problem in PROBLEMS])


def more_careful(target_accept: Any) -> Any:
    """Return the acceptance to aim for after divergences."""
    return 1 - (1 - target_accept) * _CAREFUL


def run_on(sampler: Sampler, chains: Chain, key: Key, count: int) -> Kept:
    """Return `count` more draws over at least four chains, as they are tuned."""
    number = max(len(chains.position), EXAMINED_CHAINS)
    room = _room((count // number,), chains.position.shape[-1])

    def one(own: tuple[Chain, Key]) -> Kept:
        chain, key_chain = own
        return run_chain(sampler, chain, jnp.array(0), BURN_IN, room, key_chain, count // number)[1]

    starts = take(chains, jnp.arange(number) % len(chains.position))
    draws: Kept = jax.lax.map(one, (starts, random.key_array(key, number)))
    return draws


def _room(shape: tuple[int, ...], dim: int) -> Kept:
    kinds = (bool, float, int, int, float, float, float)
    return jnp.zeros((*shape, dim)), Stats(*(jnp.zeros(shape, kind) for kind in kinds))


def _wandering(pool: Array, count: Array | int) -> Array:
    """Return the largest share of a variance that lies between a chain's long stretches.

    A lag of one hides such slow movement under the quick changes.
    """
    place = jnp.arange(pool.shape[1])
    stretches = jax.nn.one_hot(place * _STRETCHES // count, _STRETCHES).T
    means = stretches @ pool / stretches.sum(1, keepdims=True)
    variance = pool.var(1, where=(place < count)[:, None])
    largest = jnp.nanmax(means.var(1) / variance)
    return jnp.where(count >= _STRETCHES * _SHORTEST_STRETCH, largest, 0.0)


def _lag_one_correlation(pool: Array, count: Array | int) -> Array:
    made = (jnp.arange(pool.shape[1]) < count)[:, None]
    centred = jnp.where(made, pool - pool.mean((0, 1), where=made), 0.0)
    correlation = (centred[:, 1:] * centred[:, :-1]).sum((0, 1)) / (centred**2).sum((0, 1))
    return jnp.nan_to_num(correlation)
