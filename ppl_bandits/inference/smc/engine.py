"""Reweighting, tempering and resampling."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.inference.pool import (
    PoolInference,
    effective_size,
    running_weight,
    share_to_take,
    systematic,
)
from ppl_bandits.inference.smc.moves import leapt, move
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, rarely
from ppl_bandits.rounds import Batch, Problem, Problems
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.types import Key

LOST = Problem(
    "SMC could not take in the new rows: no particle explains them, or they lie too far from the "
    "prior. Check that the priors cover the data's scale, or use NUTS().",
    failed=True,
    code="smc.lost",
)
STUCK = Problem(
    "Most SMC particles stopped moving, so they are copies of a few. Check that the model's "
    "gradient is finite, write any hierarchy non-centred, or raise max_moves.",
    failed=True,
    code="smc.stuck",
)
UNMIXED = Problem(
    "SMC's moves barely mixed the particles, so they may miss part of the posterior. Centre the "
    "inputs, write any hierarchy non-centred, or raise num_particles and max_moves.",
    code="smc.unmixed",
)
ROUNDED = Problem(
    "The prior puts mass so near the edge of its support that particles round onto the edge and "
    "are lost. Use Conjugate(), or a less extreme prior than, say, Beta(0.01, 0.01).",
    code="smc.rounded",
)
SMALL_POOL = Problem(
    "The SMC particles have a small effective sample size for the decisions that share them. "
    "Raise num_particles.",
    code="smc.small_pool",
)

_MAX_STAGES = 500


class State(NamedTuple):
    """The particles `[count, dim]` and the rows."""

    pool: Array
    log_weight: Array
    cumulative: Array
    """The running sum of the normalised weights, to draw from."""
    past: Array
    """Each particle's log likelihood of the history."""
    step_size: Array
    history: History
    fresh: Array
    """Whether the particles are the prior's, and have met no row or `factor`."""


class _Stage(NamedTuple):
    pool: Array
    log_weight: Array
    past: Array
    step_size: Array
    unmoved: Array
    memory: Array


class _Tempering(NamedTuple):
    stage: _Stage
    of_batch: Array
    """Each particle's log likelihood of the new rows."""
    taken: Array
    """The share of them that the particles have taken in."""
    number: Array


def _factors(model: Model, z: Array) -> Array:
    """Return the terms of the log prior that belong to no latent's own distribution."""
    own = (*model.shapes, *model.observed)
    return model.log_density([name for name in model.forms if name not in own], model.constrain(z))


class TemperedSMC(PoolInference[State]):
    """SMC with every setting resolved."""

    prior: Traced
    num_particles: int = eqx.field(static=True)
    max_moves: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    needed_size: float = eqx.field(static=True)
    leaps: bool = eqx.field(static=True)
    _name: ClassVar[str] = "SMC"

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return draws from the prior."""
        keys = random.key_array(key, self.num_particles)
        pool = jax.vmap(lambda key: model.unconstrain(self.prior(key, plan.example)))(keys)
        log_weight = jnp.where(jnp.isfinite(pool).all(-1), 0.0, -jnp.inf)
        return State(
            pool=pool,
            log_weight=log_weight,
            cumulative=running_weight(log_weight),
            past=jnp.zeros(len(pool)),
            step_size=jnp.full((), 0.6),
            history=History.empty(plan),
            fresh=jnp.array(True),
        )

    def _cumulative(self, state: State) -> Array:
        return state.cumulative

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Carry the particles from the old weights of the rows to the new ones."""
        old = state.history
        history = state.history.extend(batch, fade)

        kept = jnp.where(state.fresh, 0.0, 1.0)
        faded = 1.0 if fade is None else fade

        def on_history(pool: Array) -> Array:
            return jax.vmap(lambda z: old.log_likelihood(model, z))(pool)

        def rejuvenate(stage: _Stage, taken: Array, key: Key) -> _Stage:
            weight = (1 - taken) * kept * old.chunks.weight + taken * history.chunks.weight
            between = history._replace(chunks=history.chunks._replace(weight=weight))

            def log_density(z: Array) -> Array:
                missing = jnp.where(state.fresh, (1 - taken) * _factors(model, z), 0.0)
                return between.log_posterior(model, z) - missing

            key_resample, key_move = random.split(key)
            survivors = systematic(running_weight(stage.log_weight), key_resample, len(stage.pool))
            moved = move(
                log_density, stage.pool[survivors], stage.step_size, self.max_moves, key_move
            )
            pool = moved.z
            if self.leaps:
                pool = leapt(log_density, moved, model.typical()[1], random.fold_in(key, -1))
            past = on_history(pool)
            return _Stage(
                pool=pool,
                log_weight=jnp.zeros_like(past),
                past=past,
                step_size=moved.step_size,
                unmoved=jnp.maximum(stage.unmoved, moved.unmoved),
                memory=jnp.maximum(stage.memory, moved.memory),
            )

        def advance(tempering: _Tempering) -> _Tempering:
            stage, _, taken, number = tempering
            new, factors = in_batches(
                lambda z: (model.log_likelihood(z, batch), _factors(model, z)),
                stage.pool,
                len(batch.weight),
            )
            gain = new + jnp.where(state.fresh, factors, 0.0)
            gain += (faded - kept) * stage.past
            gain = jnp.where(jnp.isfinite(gain), gain, -jnp.inf)
            share = share_to_take(stage.log_weight, gain, 1 - taken, wanted=len(gain) / 2)
            log_weight = stage.log_weight + share * gain
            alive = jnp.isfinite(log_weight.max())
            stage = stage._replace(
                log_weight=jnp.where(alive, log_weight - log_weight.max(), stage.log_weight)
            )
            taken = jnp.where(share == 1 - taken, 1.0, taken + share)
            # A fit ends with a move too, so that its draws are distinct and weigh the same.
            due = alive & ((taken < 1) | (not self.sequential))
            stage = rarely(
                due, lambda: rejuvenate(stage, taken, random.fold_in(key, number)), stage
            )
            taken = jnp.where(alive, taken, 0.0)
            return _Tempering(stage, new, taken, jnp.where(alive, number + 1, _MAX_STAGES))

        zero = jnp.zeros(())
        past = rarely(state.fresh, lambda: on_history(state.pool), state.past)
        first = _Stage(state.pool, state.log_weight, past, state.step_size, zero, zero)
        last, new, taken, _ = jax.lax.while_loop(
            lambda tempering: (tempering.taken < 1) & (tempering.number < _MAX_STAGES),
            advance,
            _Tempering(first, state.past, zero, jnp.array(0)),
        )
        past = faded * last.past + new

        def rounded() -> Array:
            beyond = state.pool + 2
            back = jax.vmap(lambda z: model.unconstrain(model.constrain(z)))(beyond)
            return (~(jnp.abs(back - beyond) < 0.5).all(-1)).mean() > 0.02

        report = {
            ROUNDED: rarely(state.fresh, rounded, jnp.array(False)),
            LOST: taken < 1,
            STUCK: last.unmoved > 0.5,
            UNMIXED: (last.unmoved <= 0.5) & (last.memory > 0.9),
            SMALL_POOL: effective_size(last.log_weight) < self.needed_size,
        }
        updated = State(
            pool=last.pool,
            log_weight=last.log_weight,
            cumulative=running_weight(last.log_weight),
            past=past,
            step_size=last.step_size,
            history=history,
            fresh=jnp.array(False),
        )
        return updated, report
