"""What Gibbs sweeps keep, and the draws that are taken from it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.online import Gaussians, after_row
from ppl_bandits.inference.alternating.passes import Tables
from ppl_bandits.inference.alternating.sweep import Point
from ppl_bandits.inference.history import History
from ppl_bandits.inference.refits import Schedule
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.modeling.model import Latents
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import max_over_runs, rarely, take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.types import Key

_REDRAWN = 0.2  # the share of its variance that is new in a block which is not exactly Gaussian


class State(NamedTuple):
    """A pool of draws `[members, ...]`, and the rows. The chains stand at the last members."""

    pool: Point
    conditionals: tuple[Gaussians, ...] | None
    """In a bandit, each block's Gaussian given the rest of its member."""
    trace: Array | None
    """In a single fit, the watched quantities."""
    seen: Tables
    """Whether each block has a row."""
    widths: Array
    history: History
    hashes: Array
    """Those of the first rows, with which equal ones are merged."""
    schedule: Schedule


def redrawn_groups(effects: Effects) -> list[int]:
    """Return the groups of which a draw redraws one: those that can change a decision."""
    every = list(range(len(effects.groups)))
    return [number for number in every if effects.groups[number].ranks] or every


class Draw(NamedTuple):
    """A member of the pool, in which one group and all the blocks without rows are drawn anew.

    That is one more Gibbs step, so it leaves the posterior as it is, and no two draws are the same.
    Redrawing two groups at once would lose what the rows say of them together.
    """

    effects: Effects
    state: State
    member: Array
    key: Key

    def _redrawn(self, number: int) -> Array:
        """Tell whether a group is the one."""
        choices = redrawn_groups(self.effects)
        return jnp.array(choices)[random.integer(self.key, len(choices))] == number

    def _noise(self, number: int, blocks: Array) -> Array:
        size = self.effects.groups[number].size
        places = blocks[..., None] * size + jnp.arange(size)
        return random.normal_at(random.fold_in(self.key, number), places)

    def gaussians(self, number: int, blocks: Array) -> Gaussians:
        """Return what some blocks of a bandit's member are redrawn from.

        Where a block is only about Gaussian, it keeps most of its draw, and so of its true shape.
        """
        state = self.state
        assert state.conditionals is not None
        found = take(state.conditionals[number], (self.member, blocks))
        if self.effects.proved.gaussian:
            return found
        share = jnp.where(state.seen[number][blocks], _REDRAWN, 1.0)[..., None]
        gap = state.pool.tables[number][self.member, blocks] - found.mean
        root = jnp.sqrt(share[..., None]).astype(found.root.dtype) * found.root
        return Gaussians(found.mean + jnp.sqrt(1 - share) * gap, root)

    def fresh(self, number: int, blocks: Array) -> Array:
        """Draw some blocks of one group given the rest of a bandit's member."""
        return self.gaussians(number, blocks).at(self._noise(number, blocks))

    def blocks(self, number: int, blocks: Array) -> Array:
        """Return some blocks of one group of a bandit's draw, at no cost for the others."""
        anew = self._redrawn(number) | ~self.state.seen[number][blocks]
        kept = self.state.pool.tables[number][self.member, blocks]
        return jnp.where(anew[..., None], self.fresh(number, blocks), kept)

    def values(self, rows: Rows) -> Array:
        """Return the rows' values under a bandit's draw."""
        effects = self.effects
        hypers = effects.hypers(self.state.pool.free[self.member])
        numbers = jax.vmap(effects.blocks_of)(rows)

        def valued(once: list[bool]) -> Array:
            blocks = [self.blocks(n, x[0] if once[n] else x) for n, x in enumerate(numbers)]
            axes = [None if shared else 0 for shared in once]
            return jax.vmap(
                lambda own, row: effects.model.row_value(effects.given(own, hypers), row), (axes, 0)
            )(blocks, rows)

        # The rows of a decision have one context, so they mostly read the same block of a user.
        single = [group.count == 1 for group in effects.groups]
        common = [not effects.follows_candidate(n) for n in range(len(numbers))]
        if common == single:
            return valued(single)
        differ = [(x != x[0]).any() for x, own in zip(numbers, common, strict=True) if own]
        found: Array = jax.lax.cond(
            max_over_runs(jnp.array(differ)), lambda: valued(single), lambda: valued(common)
        )
        return found

    def latents(self) -> Latents:
        """Return the whole draw."""
        state = self.state
        free = state.pool.free[self.member]
        hypers = self.effects.hypers(free)
        standardised = []
        for number, group in enumerate(self.effects.groups):
            every = jnp.arange(group.count)
            prior = self.effects.placement(number, hypers)
            table = state.pool.tables[number][self.member]
            if state.conditionals is not None:
                table = self.blocks(number, every)
            informed = state.seen[number][:, None] & (prior.scale != 0)
            z = jnp.where(informed, prior.standardised(table), self._noise(number, every))
            standardised.append(z)
        return self.effects.latents(standardised, free)


class _Changing(NamedTuple):
    """The parts of a state that a row changes."""

    tables: Tables
    conditionals: tuple[Gaussians, ...]
    seen: Tables


def with_rows(effects: Effects, state: State, batch: Batch, key: Key, skip: Array) -> State:
    """Take a batch into every member, one row after another."""
    assert state.conditionals is not None
    hypers = jax.vmap(effects.hypers)(state.pool.free)
    members = len(state.pool.free)

    def add(place: Array | int, old: _Changing) -> _Changing:
        row: Batch = take(batch, place)
        numbers = effects.blocks_of(row.rows)
        groups = list(zip(old.tables, old.conditionals, numbers, strict=True))
        read = (
            [table[:, number] for table, _, number in groups],
            [take(own, (slice(None), number)) for _, own, number in groups],
        )
        keys = random.key_array(random.fold_in(key, place), members)
        of_members = jax.vmap(functools.partial(after_row, effects), (0, 0, 0, None, 0))
        # The branch also finishes the reading before any writing, so that no table is copied.
        blocks, gaussians = rarely(
            row.weight > 0, lambda: of_members(*read, hypers, row, keys), read
        )

        def put(whole: Array, part: Array, number: Array) -> Array:
            return jnp.asarray(jax.lax.dynamic_update_index_in_dim(whole, part, number, 1))

        return _Changing(
            tuple(map(put, old.tables, blocks, numbers)),
            tuple(
                Gaussians(put(own.mean, new.mean, number), put(own.root, new.root, number))
                for (_, own, number), new in zip(groups, gaussians, strict=True)
            ),
            tuple(x.at[n].max(row.weight > 0) for x, n in zip(old.seen, numbers, strict=True)),
        )

    batch = jax.tree.map(jnp.asarray, batch)
    start = _Changing(state.pool.tables, state.conditionals, state.seen)
    if len(batch.weight) == 1:
        end = add(0, start)
    else:
        real = (batch.weight > 0) & ~skip
        count = max_over_runs(real * jnp.arange(1, len(real) + 1))
        end = jax.lax.fori_loop(0, count, add, start)
    pool = state.pool._replace(tables=end.tables)
    return state._replace(pool=pool, conditionals=end.conditionals, seen=end.seen)
