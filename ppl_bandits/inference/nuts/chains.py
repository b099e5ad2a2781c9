"""Several chains that are carried from one posterior to the next, and what can go wrong."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.nuts.chain import Chain, Sampler, Stats, run_chain
from ppl_bandits.inference.nuts.gibbs import Lattice
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, take
from ppl_bandits.rounds import Problem, Problems
from ppl_bandits.types import Key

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

BURN_IN = 4
"""Transitions dropped while a tuned chain catches up with the new rows."""
_ALLOWED_DIVERGENT = 0.001
_MEMORY = 500  # transitions over which rare events are counted in a bandit
_RETUNE_BELOW = 0.5  # acceptance, as a share of the target
_STUCK_BELOW = 0.1
_STEP_GAIN = 0.25
_EXAMINED_CHAINS = 4


class Run(NamedTuple):
    """The chains after a run, and their draws `[chains, samples, ...]`."""

    chains: Chain
    pool: Array
    stats: Stats
    tuned: Array
    acceptance: Array


def sampler_for(
    model: Model, log_density: Callable[[Array], Array], target_accept: float, max_tree_depth: int
) -> Sampler:
    """Return a sampler whose lost chains restart around the centre of the model's prior."""
    centre, spread = model.typical()

    def restart(noise: Array) -> Array:
        return centre + 3 * spread * noise

    return Sampler(log_density, restart, target_accept, max_tree_depth, Lattice.of(model))


def first_chains(model: Model, count: int, dense: bool, key: Key) -> Chain:
    """Return untuned chains, spread around the centre of the prior."""
    centre, spread = model.typical()
    lattice = Lattice.of(model)
    spread = jnp.where(jnp.isnan(lattice.low), jnp.minimum(spread, 1.0), spread)
    root = spread[lattice.continuous]

    def start(key: Key) -> Chain:
        position = centre + spread * random.normal(key, centre.shape)
        return Chain(position, jnp.diag(root) if dense and root.size else root, jnp.array(0.1))

    return jax.vmap(start)(random.key_array(key, count))


def no_draws(chains: int, samples: int, dim: int) -> tuple[Array, Stats]:
    """Return room for draws and their statistics."""
    kinds = (bool, float, int, int, float, float, float)
    stats = Stats(*(jnp.zeros((chains, samples), kind) for kind in kinds))
    return jnp.zeros((chains, samples, dim)), stats


def run_chains(
    sampler: Sampler,
    chains: Chain,
    shape: tuple[int, ...],
    warmup: Array | int,
    tune: Array,
    key: Key,
    count: Array | None = None,
    burn_in: Array | int = BURN_IN,
) -> Run:
    """Fill a pool of `shape`, or its first `count` draws. Tune first if asked to, or if need be."""

    def attempt(carry: tuple[Run, Array]) -> tuple[Run, Array]:
        chains, pool, stats, tune, _ = carry[0]
        keys = random.key_array(random.fold_in(key, tune), shape[0])
        # On a CPU, chains side by side only wait for each other's trees, and compile more slowly.
        chains, (pool, stats) = jax.lax.map(
            lambda x: run_chain(sampler, x[0], tune * warmup, burn_in, x[1], x[2], count),
            (chains, (pool, stats), keys),
            batch_size=None if jax.default_backend() == "cpu" else shape[0],
        )
        kept = shape[1] if count is None else jnp.minimum(count, shape[1])
        acceptance = stats.acceptance_rate.sum(1) / kept
        again = (acceptance.min() < _RETUNE_BELOW * sampler.target_accept) & ~tune
        return Run(chains, pool, stats, tune | again, acceptance), again

    first = Run(chains, *no_draws(*shape), tune, jnp.zeros(shape[0]))
    run: Run = jax.lax.while_loop(lambda carry: carry[1], attempt, (first, jnp.array(True)))[0]
    # Between tunings, the step size follows the posterior as it slowly narrows.
    drift = jnp.exp(_STEP_GAIN * (run.acceptance - sampler.target_accept))
    return run._replace(chains=run.chains._replace(step_size=run.chains.step_size * drift))


def run_on(sampler: Sampler, chains: Chain, key: Key, count: int) -> tuple[Array, Stats]:
    """Return `count` more draws over at least four chains, as they are tuned."""
    number = max(len(chains.position), _EXAMINED_CHAINS)
    room = take(no_draws(1, count // number, chains.position.shape[-1]), 0)
    draws: tuple[Array, Stats] = jax.lax.map(
        lambda x: run_chain(sampler, x[0], jnp.array(0), BURN_IN, room, x[1])[1],
        (take(chains, jnp.arange(number) % len(chains.position)), random.key_array(key, number)),
    )
    return draws


class Settings(Protocol):
    """What a run is judged against."""

    @property
    def max_tree_depth(self) -> int:
        """The depth at which a transition is cut short."""

    @property
    def sequential(self) -> bool:
        """Whether the chains serve a bandit."""

    @property
    def needed_size(self) -> float:
        """The effective number of draws that is needed."""


def judged(
    run: Run, count: Array | int, recent: Array, stickiness: Array, method: Settings
) -> tuple[Array, Array, Problems]:
    """Add a run of `count` draws a chain to the fading counts of `State`, and list the problems."""
    stats = run.stats
    made = count * len(run.pool)
    events = (made, stats.diverging.sum(), (stats.tree_depth >= method.max_tree_depth).sum())
    kept = jnp.maximum(0.0, 1 - made / _MEMORY)
    total, divergent, deep = recent = kept * recent + jnp.array(events)
    # One small pool gives too noisy a correlation, so it is averaged over recent ones.
    stickiness = kept * stickiness + made * _lag_one_correlation(run.pool, count)
    worst = stickiness.max() / jnp.maximum(total, _MEMORY / 5)
    # A long run meets the odd divergence in any model, so a bandit allows more than a fit.
    allowed = 3 + 0.02 * total if method.sequential else _ALLOWED_DIVERGENT * total
    report = {
        STUCK: (run.acceptance.min() < _STUCK_BELOW) | ~all_finite(run.pool),
        DIVERGENT: divergent > allowed,
        DEEP: deep > total / 2,
        SMALL_POOL: made * (1 - worst) / (1 + worst) < method.needed_size,
    }
    return recent, stickiness, report


def _lag_one_correlation(pool: Array, count: Array | int) -> Array:
    made = (jnp.arange(pool.shape[1]) < count)[:, None]
    centred = jnp.where(made, pool - pool.mean((0, 1), where=made), 0.0)
    correlation = (centred[:, 1:] * centred[:, :-1]).sum((0, 1)) / (centred**2).sum((0, 1))
    return jnp.nan_to_num(correlation)
