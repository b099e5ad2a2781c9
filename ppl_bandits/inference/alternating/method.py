"""Gibbs sweeps by block, for a model that is proved to alternate."""

import dataclasses
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.alternating.online import (
    Gaussians,
    is_finite,
)
from ppl_bandits.inference.alternating.passes import Passes
from ppl_bandits.inference.alternating.refitting import (
    PROBLEMS,
    continued,
    first_widths,
    from_prior,
    is_stale,
    refitted,
    starts_over,
)
from ppl_bandits.inference.alternating.related import can_relate, related_values
from ppl_bandits.inference.alternating.sizes import Sizes, check_memory, work_of
from ppl_bandits.inference.alternating.state import Draw, State, with_rows
from ppl_bandits.inference.alternating.sweep import Point
from ppl_bandits.inference.alternating.watching import watcher
from ppl_bandits.inference.base import OVERFLOW, SUMMARY_DRAWS, Checks, Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.merging import merged, no_hashes
from ppl_bandits.inference.refits import LazyInference, Schedule
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.modeling.alternation.proof import Alternation
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import (
    in_batches,
    rarely,
    size_of,
    take,
)
from ppl_bandits.rounds import Batch, Problems, Rows, Score
from ppl_bandits.types import Key

_MOST_GROWTH = 0.25  # of the rows, between two refits
_MOST_WORK = 5 * 10**7  # of a chain that is lengthened a second time


class Alternating(LazyInference[State]):
    """Several chains of sweeps. In a bandit, a row redraws only the blocks that it reads."""

    proved: Alternation = eqx.field(static=True)
    sizes: Sizes = eqx.field(static=True)
    effort: np.ndarray
    """The factor by which a fit's chains are longer than usual."""
    _name: ClassVar[str] = "Gibbs"
    _checks: ClassVar[Checks] = Checks.VALUES

    @classmethod
    def of(cls, model: Model, plan: Plan, proved: Alternation) -> "Alternating":
        """Choose the settings for a model, or refuse one that cannot fit in memory."""
        sizes = Sizes.of(proved, plan)
        check_memory(model, proved, sizes)
        return cls(proved, sizes, np.array(1))

    def longer(self, plan: Plan) -> "Alternating":
        """Return the method with longer chains, which compiles nothing, if that is affordable."""
        effort = 3 * int(self.effort)
        work = effort * self.sizes.draws * self.sizes.thinning * work_of(self.proved, plan)
        if self.effort > 1 and work > _MOST_WORK:
            return self
        return dataclasses.replace(self, effort=np.array(effort))

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return chains that are spread over the prior of the effects, and no rows."""
        effects = Effects(model, self.proved)
        sizes = self.sizes
        members = sizes.members or sizes.slots * sizes.chains
        chains = from_prior(effects, sizes.chains, key)
        pool = take(chains, jnp.arange(members) % sizes.chains)
        history = History.empty(plan)
        conditionals = None
        trace = None
        if sizes.members:
            conditionals = tuple(
                Gaussians(x, jnp.zeros((*x.shape, x.shape[-1]), jnp.float32)) for x in pool.tables
            )
        else:
            watched = jax.eval_shape(watcher(Passes.over(effects, history)), take(chains, 0))
            trace = jnp.zeros((sizes.draws, sizes.chains, watched.size))
        return State(
            pool=pool,
            conditionals=conditionals,
            trace=trace,
            seen=tuple(jnp.zeros(group.count, bool) for group in effects.groups),
            widths=first_widths(effects),
            history=history,
            hashes=no_hashes(),
            schedule=Schedule.first(PROBLEMS),
        )

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and redraw the blocks that they read."""
        effects = Effects(model, self.proved)
        hypers = effects.hypers(effects.typical()[0])
        finite = jax.vmap(lambda row: is_finite(effects, hypers, row))(batch)
        lost = jnp.any((batch.weight > 0) & ~finite)
        batch = batch._replace(weight=jnp.where(finite, batch.weight, 0.0))
        schedule = state.schedule.advanced(batch, fade, _MOST_GROWTH, PROBLEMS)
        history, hashes = merged(state.history, state.hashes, batch, fade)
        state = state._replace(history=history, hashes=hashes, schedule=schedule)
        due = jnp.array(True)
        if self.sizes.members:
            due = schedule.due | is_stale(effects, self.sizes, state)
            state = with_rows(effects, state, batch, key, skip=starts_over(state))
        state = state._replace(schedule=schedule._replace(due=due))
        return state, {OVERFLOW: lost} | state.schedule.report(PROBLEMS)

    def refit_if_due(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Sweep all the rows, or skip the work."""

        def refit() -> State:
            effort = jnp.asarray(self.effort)
            return _without_rows(
                refitted(Effects(model, self.proved), self.sizes, effort, state, key)
            )

        # The rows stay out of the branches, which would copy them.
        new = rarely(state.schedule.due, refit, _without_rows(state))
        return new._replace(history=state.history), new.schedule.report(PROBLEMS)

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and let the chains go on from where they were if the blocks allow it."""
        fresh = self.init(model, plan, key)
        held = state.history.chunks.weight.sum()
        schedule = fresh.schedule._replace(held=held, changed=held)
        fresh = fresh._replace(history=state.history, hashes=state.hashes, schedule=schedule)
        before = state.pool
        if not _nests(self.proved, before, fresh.pool) or state.widths.shape != fresh.widths.shape:
            return fresh, {}
        chains = take(before, jnp.arange(-len(fresh.pool.free), 0) % len(before.free))
        tables = tuple(
            new.at[:, : own.shape[1]].set(own)
            for new, own in zip(fresh.pool.tables, chains.tables, strict=True)
        )
        schedule = schedule._replace(fitted=held, changed=state.schedule.changed)
        pool = Point(tables, chains.free)
        return fresh._replace(pool=pool, widths=state.widths, schedule=schedule), {}

    def keeps_arms_apart(self, model: Model, narrow: Model) -> bool:
        """Tell whether all that `model` has beyond one with fewer arms is blocks of single arms."""
        effects = Effects(model, self.proved)
        grown = {name for name, shape in model.shapes.items() if shape != narrow.shapes[name]}
        own = [x.sites for number, x in enumerate(effects.groups) if effects.is_by_arm(number)]
        return effects.give_value and grown <= set().union(*own)

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Drop the arms' rows, and call for a refit."""
        history = state.history.without(arms)
        lost = state.history.chunks.weight.sum() - history.chunks.weight.sum()
        old = state.schedule
        schedule = old._replace(
            due=jnp.array(True), held=old.held - lost, changed=old.changed + lost
        )
        return state._replace(history=history, schedule=schedule)

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one posterior draw."""
        return self._draw(model, state, key).latents()

    def _draw(self, model: Model, state: State, key: Key) -> Draw:
        key_member, key_rest = random.split(key)
        member = random.integer(key_member, len(state.pool.free))
        return Draw(Effects(model, self.proved), state, member, key_rest)

    def sample_many(self, model: Model, state: State, key: Key, count: int) -> Latents:
        """Return `count` draws, which repeat as few members as can be."""
        key_members, key_rest = random.split(key)
        size = len(state.pool.free)
        places = (random.integer(key_members, size) + jnp.arange(count) * size // count) % size
        chain, slot = jnp.divmod(places, size // self.sizes.chains)
        return _latents(
            Effects(model, self.proved), state, slot * self.sizes.chains + chain, key_rest
        )

    def scorer(self, model: Model, state: State, key: Key, scale: Array | None) -> Score:
        """Draw once. In a bandit, only the blocks that the rows read are drawn."""
        draw = self._draw(model, state, key)
        if state.conditionals is None or not draw.effects.give_value:
            return super().scorer(model, state, key, scale)

        def score(rows: Rows) -> Array:
            value = draw.values(rows)
            if scale is None:
                return value
            # With one key for all, the draws of a tally share the work of the mean.
            mean = self.mean_value(model, state, rows, random.key_from_seed(0))
            return mean + scale * (value - mean)

        return score

    def _values(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        effects = Effects(model, self.proved)
        if state.conditionals is None or not effects.give_value:
            return super()._values(model, state, rows, key)
        members = jnp.arange(SUMMARY_DRAWS) % self.sizes.members
        return in_batches(
            lambda own: Draw(effects, state, *own).values(rows),
            (members, random.key_array(key, SUMMARY_DRAWS)),
            size_of(rows) * sum(group.size for group in effects.groups),
        )

    def _related_values(
        self, model: Model, state: State, rows: Rows, key: Key, count: int
    ) -> list[Array] | None:
        effects = Effects(model, self.proved)
        if not can_relate(effects, state):
            return None
        return related_values(effects, state, rows, key, count)

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return a fit's chains. A bandit's chains run on."""
        effects = Effects(model, self.proved)
        key_run, key_rest = random.split(key)
        if self.sizes.members:
            found = continued(effects, self.sizes, state, self.sizes.slots, key_run)
            state = state._replace(pool=found.members, conditionals=None, seen=found.seen)
        members = jnp.arange(len(state.pool.free)).reshape(-1, self.sizes.chains).T
        latents = _latents(effects, state, members.ravel(), key_rest)
        return Draws(jax.vmap(model.unconstrain)(latents).reshape(*members.shape, -1), None, {})

    def _watched(self, model: Model, state: State, key: Key) -> Array:
        trace = state.trace
        if trace is None:
            trace = continued(Effects(model, self.proved), self.sizes, state, 1, key).trace
        return trace.swapaxes(0, 1)


def _without_rows(state: State) -> State:
    return state._replace(history=cast(History, None))


def _latents(effects: Effects, state: State, members: Array, key: Key) -> Latents:
    """Return a draw from each of some members."""
    size = sum(group.count * group.size**2 for group in effects.groups)
    items = members, random.key_array(key, len(members))
    return in_batches(lambda own: Draw(effects, state, *own).latents(), items, size)


def _nests(proved: Alternation, old: Point, new: Point) -> bool:
    """Tell whether the old blocks can be taken for the first of the new. They only start chains."""
    return len(old.tables) == len(new.tables) and all(
        a.shape[2] == b.shape[2]
        and a.shape[1] <= b.shape[1]
        and (len(group.keys.variables) < 2 or a.shape[1] == b.shape[1])
        for group, a, b in zip(proved.groups, old.tables, new.tables, strict=True)
    )
