"""The values of a decision's candidates under many draws at once, for its propensity.

Each is a draw as a decision makes it, but they share their work. The predictor is affine in the
group that is redrawn, so a member is linearised once, and each further draw only adds noise.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.online import Gaussians
from ppl_bandits.inference.alternating.state import Draw, State, redrawn_groups
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Key

_MOST_MEMBERS = 64
_MIXED = 32  # normals for each candidate, of which all its noise is made


def can_relate(effects: Effects, state: State) -> bool:
    """Tell whether a state is a bandit's, and a row's value follows from one predictor."""
    return state.conditionals is not None and effects.value_follows_predictor


def related_values(effects: Effects, state: State, rows: Rows, key: Key, count: int) -> list[Array]:
    """Return values `[members, draws, rows]` for each group that may be redrawn.

    The rows are distinct arms with one context. There are at least `count` draws in all.
    """
    key_first, key_members, key_shared = random.split(key, 3)
    size = len(state.pool.free)
    members = min(size, _MOST_MEMBERS)
    chosen = jnp.arange(members)
    if members < size:
        chosen = (random.integer(key_first, size) + chosen * size // members) % size
    numbers = [
        blocks if effects.follows_candidate(number) else blocks[0]
        for number, blocks in enumerate(jax.vmap(effects.blocks_of)(rows))
    ]
    draws = -(-count // (members * len(redrawn_groups(effects))))
    offer = _Offer(effects, state, rows, numbers, draws, key_shared)
    return jax.vmap(offer.values)(chosen, random.key_array(key_members, members))


class _Offer(NamedTuple):
    """A decision's rows, with the blocks that they read: one for all, or one for each."""

    effects: Effects
    state: State
    rows: Rows
    numbers: list[Array]
    draws: int
    """For each member and group."""
    key: Key
    """That of the normals which the members share, since each candidate needs its own."""

    def values(self, member: Array, key: Key) -> list[Array]:
        """Return one member's values `[draws, rows]` for each group that may be redrawn."""
        effects = self.effects
        hypers = effects.hypers(self.state.pool.free[member])
        axes = [0 if blocks.ndim else None for blocks in self.numbers]
        blocks = [self._kept(number, member, key) for number in range(len(axes))]
        of_rows = jax.vmap(effects.value_at, (0, None, 0))
        found = []
        for number in redrawn_groups(effects):
            own = Draw(effects, self.state, member, key).gaussians(number, self.numbers[number])
            linearised = functools.partial(_linearised, effects, number, hypers)
            centre, load = jax.vmap(linearised, (axes, axes[number], 0))(blocks, own, self.rows)
            predictors = centre + self._noise(number, load, random.fold_in(key, -1 - number))
            found.append(jax.vmap(of_rows, (0, None, None))(predictors, hypers, self.rows))
        return found

    def _kept(self, number: int, member: Array, key: Key) -> Array:
        """Return a member's blocks of one group, with new draws for those that have no rows."""
        state = self.state
        assert state.conditionals is not None
        blocks = self.numbers[number]
        size = self.effects.groups[number].size
        empty = ~state.seen[number][blocks]
        stored = state.pool.tables[number][member, blocks]
        sites = self.effects.groups[number].sites
        correlated = any(self.effects.model.forms[site].event_dim for site in sites)
        if correlated or not self.effects.is_by_arm(number):
            fresh = Draw(self.effects, state, member, key).fresh(number, blocks)
            return jnp.where(empty[..., None], fresh, stored)

        # Each member takes its own window on one list. XLA would draw the list again for each
        # member, were it made inside the branch.
        length = len(blocks) + len(state.pool.free)
        normals = random.normal(random.fold_in(self.key, number), (length, size))
        conditionals = state.conditionals[number]

        def with_fresh() -> Array:
            noise = jax.lax.dynamic_slice_in_dim(normals, member, len(blocks))
            diagonals = conditionals.root.reshape(*conditionals.mean.shape[:2], -1)[
                ..., :: size + 1
            ]
            fresh = conditionals.mean[member, blocks] + diagonals[member, blocks] * noise
            return jnp.where(empty[:, None], fresh, stored)  # their root is diagonal

        found: Array = jax.lax.cond(empty.any(), with_fresh, lambda: stored)
        return found

    def _noise(self, number: int, load: Array, key: Key) -> Array:
        """Return what redrawing a group adds to the predictors `[draws, rows]`."""
        blocks = self.numbers[number]
        size = load.shape[1]
        if not blocks.ndim:
            return random.normal(key, (self.draws, size)).astype(load.dtype) @ load.T
        # A unit vector turns standard normals into another, far more cheaply than a hash can.
        mixing = random.normal(key, (self.draws, _MIXED))
        mixing = (mixing / jnp.linalg.norm(mixing, axis=1, keepdims=True)).astype(load.dtype)
        places = blocks * _MIXED + jnp.arange(_MIXED)[:, None]

        def normals(effect: int) -> Array:
            found = random.normal_at(random.fold_in(self.key, -1 - number), places * size + effect)
            return jnp.matmul(mixing, found.astype(load.dtype))

        if self.effects.is_by_arm(number):  # no candidates share a block, so one normal will do
            return jnp.sqrt((load**2).sum(1)) * normals(0)
        return sum((load[:, j] * normals(j) for j in range(1, size)), load[:, 0] * normals(0))


def _linearised(
    effects: Effects, number: int, hypers: Known, blocks: list[Array], own: Gaussians, row: Rows
) -> tuple[Array, Array]:
    """Return a row's predictor at one block's mean, and its slopes in that block's white noise."""
    at_mean = [*blocks[:number], own.mean, *blocks[number + 1 :]]
    unanswered = Batch(row, None, None)  # type: ignore[arg-type]
    slope = effects.slopes(number, at_mean, hypers, unanswered)[0].astype(own.root.dtype)
    terms = [slope[j] * own.root[j] for j in range(len(slope))]
    return effects.predictors(at_mean, hypers, unanswered)[0], sum(terms[1:], terms[0])
