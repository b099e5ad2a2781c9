"""The search of a reduced part: when it is made, and what the chains are given of it."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.lazy.collapsed import Collapsed, size_of_a_draw
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.frame import Frame
from ppl_bandits.inference.nuts.chain import Jump
from ppl_bandits.inference.nuts.gibbs import Lattice
from ppl_bandits.inference.search.jumps import jumped
from ppl_bandits.inference.search.reference import Reference
from ppl_bandits.inference.search.scouts import ANCHORS, Scouts
from ppl_bandits.inference.search.tempering import Found, Space, nudged, settled, trusted
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.ownership import owners_along
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches
from ppl_bandits.rounds import Batch, Problem
from ppl_bandits.types import HostArray, Key

UNREACHED = Problem(
    "A search found a mode of the posterior that NUTS could not jump to, so the modes have the "
    "wrong weights. Constrain the latents so that one mode is left, or narrow their priors.",
    code="search.unreached",
)

KNOWN = 16  # draws of the last pool that join each swarm
_MANY_DRAWS = 250  # between updates, as an agent asks for
_GROWTH = 0.5  # of the rows, between two searches from the start
_ROWS_IN_A_STAGE = 2**25  # for all particles and moves, past which there are fewer moves
_RARELY = 8  # transitions for each turn of jumps, where the swarm is round
_STRAY = 0.1  # the share of a swarm that may lie beyond all the draws
_JUDGED_FROM = 256  # draws


class Swarm(NamedTuple):
    """What a part keeps of its search."""

    points: Array
    """Particles `[count, dim]` from the posterior of the last refit."""
    scouts: Scouts | None
    """Only in a bandit."""
    patience: Array
    """The weight of rows that may still change before the next search. Below 0, that is due."""


class Search(eqx.Module):
    """The settings of a search."""

    particles: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)

    @classmethod
    def of(cls, plan: Plan) -> "Search":
        """Choose the number of particles: most for a fit, and fewest for a simulation."""
        particles = 2048
        if plan.sequential:
            particles = 1024 if plan.draws >= _MANY_DRAWS else 256
        return cls(particles, plan.sequential)

    def first(self, sampled: Model) -> Swarm:
        """Return the state before any search."""
        dim = sampled.dim
        scouts = None
        if self.sequential:
            scouts = Scouts.none(ANCHORS + 2 * (self.particles // 8), dim)
        return Swarm(jnp.zeros((self.particles, dim)), scouts, patience=jnp.full((), -1.0))


def watched(
    model: Model, evidence: Evidence, swarm: Swarm, batch: Batch, fade: Array | None, changed: Array
) -> Swarm:
    """Weigh the scouts by the evidence that now holds `batch`, and see if a search is due."""
    scouts = swarm.scouts
    if scouts is None:
        return swarm
    if evidence.history is not None:
        sampled = reduction_of(model).sampled
        new = in_batches(
            lambda z: sampled.log_likelihood(z, batch), scouts.points, len(batch.weight)
        )
        scouts = scouts._replace(rows=(scouts.rows if fade is None else fade * scouts.rows) + new)
    weigh = Collapsed(model, evidence).summarised
    alarmed = scouts.alarmed(in_batches(weigh, scouts.points, size_of_a_draw(model)))
    return Swarm(swarm.points, scouts, jnp.where(alarmed, -1.0, swarm.patience - changed))


class Searcher:
    """Searches a part's posterior, in the coordinates of a frame."""

    def __init__(self, model: Model, evidence: Evidence, frame: Frame) -> None:
        self._model = model
        self._evidence = evidence
        self._frame = frame
        self._collapsed = Collapsed(model, evidence)
        sampled = reduction_of(model).sampled
        self._lattice = Lattice.of(sampled)
        size = size_of_a_draw(model) + 16 * sampled.dim**2
        if evidence.history is not None:
            size += evidence.history.chunks.weight.shape[1] * sampled.dim
        self._space = Space(
            log_density=self._bounded(frame.density(self._collapsed.height)),
            differentiable=self._bounded(frame.density(self._collapsed.log_posterior)),
            reference=Reference.around(*frame.typical(), self._lattice),
            groups=jnp.asarray(_groups(model)),
            size=size,
        )

    def _bounded(self, log_density: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """Take a discrete latent to be any number that rounds to one of its values."""
        low, high = self._lattice
        if np.isnan(low).all():
            return log_density
        return lambda u: jnp.where(
            ((u < low - 0.5) | (u > high + 0.5)).any(), -jnp.inf, log_density(u)
        )

    def _spread(self, u: Array, key: Key) -> Array:
        """Spread each discrete latent evenly over the numbers that round to it."""
        discrete = ~np.isnan(self._lattice.low)
        return u + discrete * (random.uniform(key, u.shape) - 0.5) if discrete.any() else u

    def rounded(self, u: Array) -> Array:
        """Return a search's points as a chain holds them."""
        discrete = ~np.isnan(self._lattice.low)
        return jnp.where(discrete, jnp.rint(u), u) if discrete.any() else u

    def found(self, points: Array, known: Array, anew: Array, key: Key) -> Found:
        """Bring the latents `points` to the posterior with the `known` ones, or search `anew`."""
        key_spread, key_search = random.split(key)
        moves = jnp.array(max(16, 4 * len(self._space.groups)))
        if (history := self._evidence.history) is not None:
            affordable = _ROWS_IN_A_STAGE // (len(points) * jnp.maximum(history.used, 1))
            moves = jnp.minimum(affordable, moves)
        known = self._spread(self._frame.of(known), key_spread)
        return settled(self._space, self._frame.of(points), known, anew, moves, key_search)

    def jump(self, found: Found) -> Jump:
        """Return what a chain does after each transition."""
        # The far tails of the reference may hold rounding errors, which only a swarm weeds out.
        guide = found.guide._replace(exploring=0.0)
        groups = len(guide.groups)
        # About one independent jump should succeed. Where those fail, each group gets its turn.
        count = 4 * jnp.ceil(1 / found.coverage).clip(1, max(4, -(-groups // 2))).astype(int)

        def jump(position: Array, height: Array, key: Key) -> Array:
            key_turn, key_spread, key_jumps, key_skip = random.split(key, 4)
            skips = found.round & (random.integer(key_skip, _RARELY) > 0)
            first = 4 * random.integer(key_turn, groups)

            def once(number: Array, here: tuple[Array, Array]) -> tuple[Array, Array]:
                key_own = random.fold_in(key_jumps, number)
                return jumped(guide, self._space.log_density, *here, first + number, key_own)[:2]

            start = self._spread(position, key_spread), height
            return self.rounded(jax.lax.fori_loop(0, count * ~skips, once, start)[0])

        return jump

    def kept(self, swarm: Swarm, found: Found, anew: Array, held: Array, key: Key) -> Swarm:
        """Return the state after a refit to rows of the weight `held`."""
        points = self._frame.latents(found.points)
        patience = jnp.where(anew, _GROWTH * held, swarm.patience)
        if swarm.scouts is None:
            return Swarm(points, None, patience)
        key_group, key_draw = random.split(key)
        # Half of the scouts differ from a particle in one group alone, as one arm's other mode may.
        reference = self._space.reference
        groups = self._space.groups
        near = found.points[::8][: len(found.passed)]
        redrawn = groups[
            (random.integer(key_group, len(groups)) + jnp.arange(len(near))) % len(groups)
        ]
        near = jnp.where(redrawn, reference.drawn(random.uniform(key_draw, near.shape)), near)
        new = self._frame.latents(jnp.concatenate([found.passed, near]))
        sent = jnp.where(anew, new, swarm.scouts.points[ANCHORS:])
        sent = jnp.concatenate([points[:: len(points) // ANCHORS][:ANCHORS], sent])
        both = jnp.concatenate([sent, nudged(sent, reference)])
        terms = jnp.stack(in_batches(self._collapsed.terms, both, self._space.size))
        own, beside = jnp.split(terms, 2, axis=1)
        prior, rows, summarised = own
        scouts = Scouts(sent, prior, rows, swarm.scouts.alarm)
        away = ~jax.vmap(found.guide.mixture.holds)(self._frame.of(sent))
        scouts = scouts.armed(summarised, trusted(own.sum(0), beside.sum(0)), away, anew)
        return Swarm(points, scouts, patience)


def unreached(swarm: Swarm, pool: Array, count: Array | int) -> Array:
    """Tell whether much of a swarm lies far beyond the first `count` draws of every chain."""
    made = (jnp.arange(pool.shape[1]) < count)[:, None]
    low = pool.min((0, 1), where=made, initial=jnp.inf)
    high = pool.max((0, 1), where=made, initial=-jnp.inf)
    margin = jnp.maximum((high - low) / 2, 0.5 * (low == jnp.rint(low)))  # half a discrete step
    stray = ((swarm.points < low - margin) | (swarm.points > high + margin)).any(-1)
    return (stray.mean() > _STRAY) & (count >= _JUDGED_FROM)


def _groups(model: Model) -> HostArray:
    """Mark each coordinate alone, and then each arm's coordinates together if it has several."""
    sampled = reduction_of(model).sampled
    owners = []
    for name, shape in sampled.free_shapes.items():
        axis = reduction_of(model).owned.get(name)
        owners.append(np.full(shape, -1) if axis is None else owners_along(shape, axis))
    owner = np.concatenate([x.ravel() for x in owners])
    arms = [owner == arm for arm in np.unique(owner[owner >= 0])]
    return np.array([*np.eye(sampled.dim, dtype=bool), *(x for x in arms if x.sum() > 1)])
