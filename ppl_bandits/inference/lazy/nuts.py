"""NUTS on a reduced part. In a bandit, its draws are reweighted until they need replacing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference import nesting
from ppl_bandits.inference.base import Checks, Draws, Piece
from ppl_bandits.inference.lazy.base import Refitting
from ppl_bandits.inference.lazy.collapsed import Collapsed, size_of_a_draw
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.passes import Start, continued, refitted
from ppl_bandits.inference.lazy.searching import KNOWN, UNREACHED, Search, Swarm, unreached, watched
from ppl_bandits.inference.nuts import MAX_DENSE, NUTS
from ppl_bandits.inference.nuts.chain import Chain, Stats
from ppl_bandits.inference.nuts.engine import (
    BURN_IN,
    DEEP,
    DIVERGENT,
    PROBLEMS,
    SMALL_POOL,
    STUCK,
    Effort,
    Engine,
    Order,
    Record,
)
from ppl_bandits.inference.planning import MAX_SEARCHED
from ppl_bandits.inference.pool import PoolInference, effective_size
from ppl_bandits.inference.refits import Schedule
from ppl_bandits.inference.usage import AGENT_DRAWS, Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.geometry import Modes
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, select
from ppl_bandits.rounds import Batch, Problem, Problems
from ppl_bandits.types import Key

_CHUNK = 16  # draws that are weighed together; the first chunk scouts for the rest
_MAX_POOL = 1024
_POOL_NUMBERS = 2**22
_GROWTH = 0.5
_REFIT_BELOW = 0.6  # the effective share of the draws
_RETUNE_BELOW = 0.15
_DRIFT = 0.1  # an sd of the change in log weight, which bounds the move of any mean, in its own sd
_USES = 4  # rows for each draw, after which a pool that is cheap to replace is replaced
_FEW = 10  # sampled latents, which a short warm-up can tune for
_MANY = 2000  # collapsed latents, which make each step dear and the few others nearly Gaussian


class Weights(NamedTuple):
    """How a bandit's draws have fared since they were made. Arrays are `[chunks, 16]`."""

    chunks: Array
    """The number in use."""
    summarised: Array
    rows: Array
    """Each draw's log likelihood of the summaries, as last weighed, and of the history."""
    start: Array
    """Their sum at the refit."""
    cumulative: Array
    share: Array
    """The effective share of the draws."""
    idle: Array
    """How many draws were used after updates that brought no row."""

    @classmethod
    def starting(cls, chunks: Array, summarised: Array, rows: Array) -> "Weights":
        """Return the weights of new draws with these log likelihoods, yet to be normalised."""
        start = summarised + rows
        return cls(chunks, summarised, rows, start, start.ravel(), jnp.ones(()), jnp.zeros(()))


class State(NamedTuple):
    """The chains, and their draws `[chains, samples, dim]` of the sampled latents."""

    chains: Chain
    pool: Array
    stats: Stats | None
    """Those of a single fit."""
    weights: Weights | None
    evidence: Evidence
    schedule: Schedule
    tuned_at: Array
    """The weight of the rows at the last tuning."""
    recent: Array
    stickiness: Array
    """Both as in a `Record`."""
    swarm: Swarm | None


class LazyNUTS(Refitting[State], PoolInference[State]):
    """The engine, run on the latents that are not collapsed."""

    engine: Engine
    fewest: int = eqx.field(static=True)
    """The smallest pool. A refit makes two draws for each row since the last, if that is more."""
    draws: int = eqx.field(static=True)
    forgets: bool = eqx.field(static=True)
    """Both as in the `Plan`."""
    effort: Effort | None = None
    completes: bool = eqx.field(static=True, default=True)
    """Whether `examine` adds the collapsed latents."""
    search: Search | None = None
    _name: ClassVar[str] = "NUTS"
    _checks: ClassVar[Checks] = Checks.CHAINS

    @property
    def problems(self) -> tuple[Problem, ...]:
        """All that a refit can report."""
        return PROBLEMS if self.search is None else (*PROBLEMS, UNREACHED)

    @classmethod
    def of(cls, model: Model, plan: Plan, *, searched: bool = False) -> "LazyNUTS":
        """Choose the settings for a reduced part."""
        sampled = reduction_of(model).sampled
        fewest = 0
        if plan.sequential:
            fewest = min(max(-(-2 * plan.draws // _CHUNK), 2) * _CHUNK, _MAX_POOL)
            if plan.draws >= AGENT_DRAWS and sampled.dim <= MAX_DENSE:
                fewest = _MAX_POOL
            fitting = _POOL_NUMBERS // sampled.dim // _CHUNK * _CHUNK
            settings = NUTS(num_samples=max(fewest, min(_MAX_POOL, fitting)))
        elif sampled.dim > _FEW or sampled.dim == model.dim:
            settings = NUTS()
        elif model.dim <= _MANY:
            settings = NUTS(num_warmup=300)
        else:
            settings = NUTS(num_warmup=200, num_samples=500, target_accept_prob=0.8)
        engine = settings._engine(sampled, plan)
        effort = None
        if not plan.sequential:
            effort = Effort(
                np.array(engine.target_accept), np.array(engine.num_warmup), np.array(1)
            )
        search = Search.of(plan) if searched else None
        return cls(
            engine,
            fewest=fewest,
            draws=plan.draws,
            forgets=plan.forgets,
            effort=effort,
            search=search,
        )

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return untuned chains, and no evidence."""
        engine = self.engine
        sampled = reduction_of(model).sampled
        pool, stats = engine.no_draws(sampled.dim)
        weights = None
        if engine.sequential:
            zeros = jnp.zeros((engine.num_samples // _CHUNK, _CHUNK))
            weights = Weights.starting(jnp.zeros((), int), zeros, zeros)
        return State(
            chains=engine.first_chains(sampled, key),
            pool=pool,
            stats=None if engine.sequential else stats,
            weights=weights,
            evidence=Evidence.empty(model, plan),
            schedule=Schedule.first(self.problems),
            tuned_at=jnp.full((), -jnp.inf),
            recent=jnp.zeros(3),
            stickiness=jnp.zeros(sampled.dim),
            swarm=None if self.search is None else self.search.first(sampled),
        )

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Add to the evidence, and weigh the draws by it."""
        evidence, report = state.evidence.added(model, batch, fade)
        schedule = state.schedule.advanced(batch, fade, _GROWTH, self.problems)
        swarm = state.swarm
        if swarm is not None:
            changed = schedule.changed - state.schedule.changed
            swarm = watched(model, evidence, swarm, batch, fade, changed)
            schedule = schedule._replace(due=schedule.due | (swarm.patience < 0))
        state = state._replace(evidence=evidence, schedule=schedule, swarm=swarm)
        weights = None
        due = jnp.array(True)
        if state.weights is not None:
            weights = self._reweighted(model, state, state.weights, batch, fade)
            size = _CHUNK * weights.chunks
            worn = (evidence.history is None) & (schedule.changed > _USES * size)
            worn |= weights.idle > size + schedule.fitted
            due = schedule.due | worn | (weights.share < _REFIT_BELOW)
        state = state._replace(weights=weights, schedule=schedule._replace(due=due))
        return state, report | state.schedule.report(self.problems)

    def _reweighted(
        self, model: Model, state: State, weights: Weights, batch: Batch, fade: Array | None
    ) -> Weights:
        """Weigh the draws by the evidence that now holds `batch`, unless a refit is due anyway."""
        summarised = weights.summarised
        rows = weights.rows
        count = jnp.where(state.schedule.due, 0, weights.chunks)
        pool = _in_chunks(state.pool)
        if state.evidence.history is not None:
            of_batch = functools.partial(reduction_of(model).sampled.log_likelihood, batch=batch)
            rows = rows if fade is None else fade * rows
            rows += _weighed(of_batch, pool, count, len(batch.weight))
        if state.evidence.tables or state.evidence.counts:
            weigh = Collapsed(model, state.evidence).summarised
            summarised = _scouted(weigh, pool, count, summarised, size_of_a_draw(model))
        idle = weights.idle + jnp.where(batch.weight.any(), 0, self.draws)
        return _normalised(weights._replace(summarised=summarised, rows=rows, idle=idle))

    def _start(self, state: State, key: Key) -> Start:
        """Return where the last refit ended."""
        known = jnp.full((KNOWN, state.pool.shape[-1]), jnp.nan)
        if state.swarm is not None and state.weights is not None:
            known = jnp.where(state.weights.chunks > 0, self._picked(state, key, KNOWN), known)
        return Start(state.chains, Record(state.recent, state.stickiness), state.swarm, known)

    def refit(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Replace the draws. Tune first if the rows have doubled, or the posterior has jumped."""
        engine = self.engine
        schedule = state.schedule
        weights = state.weights
        # Chains that got stuck have a tuning that fits nothing, so they start over.
        stuck = schedule.found[self.problems.index(STUCK)]
        fresh = engine.first_chains(reduction_of(model).sampled, random.fold_in(key, -1))
        count = jnp.array(engine.num_samples)
        burn_in = jnp.array(BURN_IN)
        tune = jnp.array(True)
        mends = None  # a fit is judged more strictly, and tried again by its caller
        if weights is not None:
            wanted = (2 * schedule.changed).clip(self.fewest, engine.num_samples)
            count = _CHUNK * jnp.ceil(wanted / _CHUNK).astype(int)
            burn_in = jnp.maximum(2 * burn_in, count // 16)
            tune = (schedule.held >= 2 * state.tuned_at + 4) | (weights.share < _RETUNE_BELOW)
            tune |= stuck | (schedule.fitted == 0)
            # What could not be mended last time is tried again only at the next tuning.
            lasting = [schedule.found[PROBLEMS.index(x)] for x in (DIVERGENT, SMALL_POOL)]
            mends = tune | ~(lasting[0] | lasting[1])
        start = self._start(state, random.fold_in(key, -3))
        start = start._replace(
            chains=select(stuck, fresh, state.chains),
            record=Record(state.recent * ~stuck, state.stickiness * ~stuck),
        )
        effort = self.effort or engine.effort
        order = Order(tune=tune, draws=count, effort=effort, burn_in=burn_in, mends=mends)
        run, swarm = refitted(engine, model, state.evidence, start, order, schedule.held, key)
        report = run.report
        if swarm is not None:
            # Jumps do the exploring, and the effective size tells whether they manage.
            report |= {UNREACHED: unreached(swarm, run.pool, count), DEEP: jnp.array(False)}
        state = state._replace(
            swarm=swarm,
            chains=run.chains,
            pool=run.pool,
            stats=run.stats if weights is None else None,
            tuned_at=jnp.where(run.tuned, schedule.held, state.tuned_at),
            recent=run.record.recent,
            stickiness=run.record.stickiness,
        )
        if weights is not None:
            state = self._restarted(model, state, count // _CHUNK)
        return state, report

    def _restarted(self, model: Model, state: State, count: Array) -> State:
        """Give `count` chunks of new draws equal weights, and spread each along the chain."""
        place = jnp.arange(self.engine.num_samples)
        pool = state.pool[:, place % _CHUNK * count + jnp.minimum(place // _CHUNK, count - 1)]
        evidence = state.evidence
        sampled = reduction_of(model).sampled
        chunks = _in_chunks(pool)
        summarised = rows = jnp.zeros(chunks.shape[:2])
        if evidence.tables or evidence.counts:
            summarised = _weighed(
                Collapsed(model, evidence).summarised, chunks, count, size_of_a_draw(model)
            )
        if (history := evidence.history) is not None and self.forgets:
            rows = _weighed(lambda z: history.log_likelihood(sampled, z), chunks, count, 1)
        weights = Weights.starting(count, summarised, rows)
        return state._replace(pool=pool, weights=_normalised(weights))

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Start the chains in the mode where they were, which a larger model may not search for."""
        new, report = super().carried(model, plan, old, state, key)
        shapes = reduction_of(model).sampled.free_shapes
        kept = nesting.carried(reduction_of(old).sampled.free_shapes, shapes)
        start = new.chains.position[0].at[kept].set(state.chains.position[0])
        return new._replace(chains=new.chains._replace(position=start[None])), report

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Drop the arms' rows, and call for a refit and any search."""
        if state.swarm is not None:
            state = state._replace(swarm=state.swarm._replace(patience=jnp.full((), -1.0)))
        return super().forget(model, plan, state, arms, key)

    def _cumulative(self, state: State) -> Array:
        if state.weights is None:
            return jnp.arange(1.0, self.engine.num_chains * self.engine.num_samples + 1)
        return state.weights.cumulative

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Pick a draw by its weight, and complete it afresh."""
        key_pick, key_rest = random.split(key)
        return Collapsed(model, state.evidence).completed(
            self._picked(state, key_pick, 1)[0], key_rest
        )

    def sample_many(self, model: Model, state: State, key: Key, count: int) -> Latents:
        """Pick draws so as to repeat as few as can be, and complete each afresh."""
        key_pick, key_rest = random.split(key)
        return _completed(model, state, self._picked(state, key_pick, count), key_rest)

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return a fit's chains. A bandit's chains run on, as tuned."""
        key_chains, key_rest = random.split(key)
        z = state.pool
        stats = state.stats
        if stats is None:
            start = self._start(state, random.fold_in(key, -3))
            z, stats = continued(self.engine, model, state.evidence, start, count, key_chains)
        if self.completes and z.shape[-1] < model.dim:
            latents = _completed(model, state, z.reshape(-1, z.shape[-1]), key_rest)
            # A draw that has rounded onto the edge of its support has no finite logarithm.
            z = jax.vmap(model.unconstrain)(latents).reshape(*z.shape[:2], -1)
            z = jnp.where(jnp.isinf(z), jnp.sign(z) * 745, z)
        return Draws(z, None, stats._asdict())

    def _unchecked(self, model: Model) -> list[str]:
        reduction = reduction_of(model)
        if self.search is not None or reduction.modes is not Modes.UNKNOWN:
            return []
        return [
            f"Other modes were not looked for, since {reduction.sampled.dim:,} latents are sampled "
            f"and a search covers at most {MAX_SEARCHED}. If the model may have several, fit a "
            "smaller version of it."
        ]

    def _pieces(self, model: Model, state: State) -> list[Piece]:
        if reduction_of(model).sampled.dim == model.dim:
            return [Piece(model, self, state)]
        return [Piece(model, dataclasses.replace(self, completes=False), state)]


def _in_chunks(pool: Array) -> Array:
    return pool.reshape(-1, _CHUNK, pool.shape[-1])


def _weighed(weigh: Callable[[Array], Array], pool: Array, count: Array, size: int) -> Array:
    """Weigh the first `count` chunks of draws."""

    def chunk(number: Array, found: Array) -> Array:
        return found.at[number].set(in_batches(weigh, pool[number], size))

    found: Array = jax.lax.fori_loop(0, count, chunk, jnp.zeros(pool.shape[:2]))
    return found


def _scouted(
    weigh: Callable[[Array], Array], pool: Array, count: Array, before: Array, size: int
) -> Array:
    """Weigh the first chunk, and the others if its weights have drifted apart since `before`."""

    def chunk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, _, found = carry
        new = in_batches(weigh, pool[number], size)
        drifted = (number > 0) | ~((new - before[0]).std(ddof=1) < _DRIFT)
        return number + 1, drifted, found.at[number].set(jnp.where(drifted, new, before[0]))

    start = jnp.zeros((), int), jnp.array(True), before
    return jax.lax.while_loop(lambda carry: carry[1] & (carry[0] < count), chunk, start)[2]


def _normalised(weights: Weights) -> Weights:
    used = (jnp.arange(len(weights.start)) < weights.chunks)[:, None]
    log_weight = weights.summarised + weights.rows - weights.start
    log_weight = jnp.where(used & jnp.isfinite(log_weight), log_weight, -jnp.inf).ravel()
    alive = jnp.isfinite(log_weight.max())
    share = jnp.where(alive, effective_size(log_weight) / (_CHUNK * weights.chunks), 0.0)
    weight = jnp.where(alive, jnp.exp(log_weight - log_weight.max()), jnp.repeat(used, _CHUNK))
    return weights._replace(cumulative=_running_sum(weight), share=share)


def _running_sum(x: Array) -> Array:
    """Do as `jnp.cumsum`, which XLA would make into a dozen kernels."""
    return jax.lax.scan(lambda total, one: (total + one, total + one), jnp.zeros(()), x)[1]


def _completed(model: Model, state: State, z: Array, key: Key) -> Latents:
    collapsed = Collapsed(model, state.evidence)
    keys = random.key_array(key, len(z))
    return in_batches(lambda x: collapsed.completed(*x), (z, keys), size_of_a_draw(model))
