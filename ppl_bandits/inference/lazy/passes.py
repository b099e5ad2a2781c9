"""The chains of a refit, in a frame that suits any hierarchy and with jumps from any search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.frame import Frame
from ppl_bandits.inference.lazy.searching import KNOWN, Searcher, Swarm, unreached
from ppl_bandits.inference.nuts.chain import Chain, Kept, Sampler
from ppl_bandits.inference.nuts.engine import EXAMINED_CHAINS, Engine, Order, Record, Run, run_on
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.geometry import Modes
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.types import Key

_PILOT_WARMUP = 60
_PILOT_DRAWS = 4
_WELL_COVERED = 0.2  # the share of independent jumps that succeed
_LEAP = 3.0  # a factor of 20 in a scale. Much further out, many densities are only rounding


class Start(NamedTuple):
    """Where a refit starts from, in unconstrained latents."""

    chains: Chain
    record: Record
    swarm: Swarm | None
    known: Array
    """Some draws of the last pool, or NaN."""


class _Pass:
    """The runs of the chains that a refit may make, in their order."""

    PILOT = 0
    """Before a tuning, a short one finds a point for the frame to be fitted at."""
    MAIN = 1
    AGAIN = 2
    """Where the chains and the swarm have found different modes, the swarm is shown the chains'."""
    NONE = 3


class _Passes(NamedTuple):
    next: Array
    run: Run
    swarm: Swarm | None
    known: Array


class _Ready(NamedTuple):
    frame: Frame
    sampler: Sampler
    chains: Chain
    """In the coordinates of the frame."""
    swarm: Swarm | None


def _ready(
    engine: Engine, model: Model, evidence: Evidence, start: Start, held: Array, key: Key
) -> _Ready:
    """Choose the frame, and bring any swarm to the posterior."""
    reduction = reduction_of(model)
    log_posterior = Collapsed(model, evidence).log_posterior
    position = start.chains.position
    frame = Frame.around(reduction.sampled, reduction.centred, log_posterior, position[0])
    sampler = engine.sampler(reduction.sampled, frame.density(log_posterior), frame.typical())
    if start.swarm is None:
        if reduction.modes is not Modes.ONE and not reduction.sampled.discrete:
            # Rewards far from their prior give a hierarchy a second mode, with a far larger noise.
            sampler = sampler._replace(leap=_LEAP * jnp.minimum(frame.typical()[1], 1.0))
        return _Ready(frame, sampler, start.chains._replace(position=frame.of(position)), None)
    key_search, key_scouts = random.split(random.fold_in(key, -2))
    searcher = Searcher(model, evidence, frame)
    anew = start.swarm.patience < 0
    found = searcher.found(start.swarm.points, start.known, anew, key_search)
    # A chain could not jump out of a mode that the swarm has left, so it starts within the swarm.
    apart = len(found.points) // len(position)
    position = searcher.rounded(found.points[apart // 2 :: apart])
    return _Ready(
        frame,
        sampler._replace(
            jump=searcher.jump(found), brief=~found.smooth & (found.coverage > _WELL_COVERED)
        ),
        start.chains._replace(position=position),
        searcher.kept(start.swarm, found, anew, held, key_scouts),
    )


def refitted(
    engine: Engine,
    model: Model,
    evidence: Evidence,
    start: Start,
    order: Order,
    held: Array,
    key: Key,
) -> tuple[Run, Swarm | None]:
    """Return new draws from the posterior of rows with the weight `held`, and any swarm."""

    def one_pass(start: Start, order: Order, key: Key) -> tuple[Run, Swarm | None]:
        frame, sampler, chains, swarm = _ready(engine, model, evidence, start, held, key)
        run = engine.run(sampler, chains, start.record, order, key)
        chains = run.chains._replace(position=frame.latents(run.chains.position))
        return run._replace(chains=chains, pool=frame.latents(run.pool)), swarm

    piloted = bool(reduction_of(model).centred)
    if not piloted and start.swarm is None:
        return one_pass(start, order, key)
    pilot = order._replace(
        draws=jnp.array(_PILOT_DRAWS),
        effort=order.effort._replace(warmup=_PILOT_WARMUP, thinning=1),
        mends=None if order.mends is None else jnp.array(False),
    )

    def step(last: _Passes) -> _Passes:
        own = select(last.next == _Pass.PILOT, pilot, order) if piloted else order
        own = own._replace(tune=own.tune | (last.next == _Pass.AGAIN))
        there = start._replace(chains=last.run.chains, swarm=last.swarm, known=last.known)
        run, swarm = one_pass(there, own, random.fold_in(key, last.next))
        main = last.next == _Pass.MAIN
        if swarm is None:
            return _Passes(jnp.where(main, _Pass.NONE, _Pass.MAIN), run, None, last.known)
        agree = main & ~unreached(swarm, run.pool, own.draws)
        places = jnp.arange(KNOWN)
        drawn = run.pool[places % len(run.pool), places * own.draws // KNOWN]
        known = jnp.where(main, drawn, last.known)
        return _Passes(jnp.where(agree, _Pass.NONE, last.next + 1), run, swarm, known)

    first = jnp.where(order.tune & piloted, _Pass.PILOT, _Pass.MAIN)
    no_run = engine.no_run(start.chains, order.tune, start.record)
    end: _Passes = jax.lax.while_loop(
        lambda last: last.next != _Pass.NONE, step, _Passes(first, no_run, start.swarm, start.known)
    )
    return end.run, end.swarm


def continued(
    engine: Engine, model: Model, evidence: Evidence, start: Start, count: int, key: Key
) -> Kept:
    """Return `count` more draws over at least four chains, as they are tuned."""
    if start.swarm is not None:
        swarm = Swarm(start.swarm.points, scouts=None, patience=jnp.zeros(()))
        chains = jax.tree.map(lambda x: x.repeat(EXAMINED_CHAINS, 0), start.chains)
        start = start._replace(chains=chains, swarm=swarm)
    frame, sampler, chains, _ = _ready(engine, model, evidence, start, jnp.zeros(()), key)
    u, stats = run_on(sampler, chains, key, count)
    return frame.latents(u), stats
