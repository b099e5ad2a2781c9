"""The chains of a refit, in a frame that suits any hierarchy and with jumps from any search."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.frame import Frame
from ppl_bandits.inference.lazy.searching import Searcher, Swarm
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
_LEAP = 3.0  # a factor of 20 in a scale. Much further out, many densities are only rounding


class Start(NamedTuple):
    """Where a refit starts from, in unconstrained latents."""

    chains: Chain
    record: Record
    swarm: Swarm | None
    known: Array
    """Some draws of the last pool, or NaN."""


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
        sampler._replace(jump=searcher.jump(found)),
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

    if not reduction_of(model).centred:
        return one_pass(start, order, key)
    return _piloted(engine, one_pass, start, order, key)


def _piloted(
    engine: Engine,
    one_pass: Callable[[Start, Order, Key], tuple[Run, Swarm | None]],
    start: Start,
    order: Order,
    key: Key,
) -> tuple[Run, Swarm | None]:
    """Before a tuning, make a short run that finds a point for the frame to be fitted at."""
    brief = order.effort._replace(warmup=_PILOT_WARMUP, thinning=1)
    pilot = order._replace(draws=jnp.array(_PILOT_DRAWS), effort=brief)
    if order.mends is not None:
        pilot = pilot._replace(mends=jnp.array(False))

    def step(number: Array, last: tuple[Run, Swarm | None]) -> tuple[Run, Swarm | None]:
        run, swarm = last
        own = select(number == 0, pilot, order)
        return one_pass(
            start._replace(chains=run.chains, swarm=swarm), own, random.fold_in(key, number)
        )

    first = engine.no_run(start.chains, order.tune, start.record), start.swarm
    found: tuple[Run, Swarm | None] = jax.lax.fori_loop(jnp.where(order.tune, 0, 1), 2, step, first)
    return found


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
