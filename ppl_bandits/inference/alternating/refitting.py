"""When all the rows are swept again, from where the chains start, and for how long."""

import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.chains import Order, Run, each, run
from ppl_bandits.inference.alternating.online import with_conditionals
from ppl_bandits.inference.alternating.passes import Passes
from ppl_bandits.inference.alternating.sizes import Sizes
from ppl_bandits.inference.alternating.state import State
from ppl_bandits.inference.alternating.sweep import Point, num_slicings
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, select, take
from ppl_bandits.rounds import Problem
from ppl_bandits.types import Key

APART = Problem(
    "The Gibbs chains have not settled: they barely move, or fit the rows very differently. Raise "
    "a very small noise or learn it, bring the priors to the scale of the rewards, or lower the "
    "rank.",
    code="gibbs.apart",
)
NOT_FINITE = Problem(
    "The Gibbs sweeps met a number that is not finite. Narrow a very wide prior, and centre and "
    "scale the inputs and the rewards.",
    failed=True,
    code="gibbs.not_finite",
)
PROBLEMS = (APART, NOT_FINITE)

_SHORTEST_BURN_IN = 4
_FIRST_BURN_IN = 20
_RENEWAL = 100  # sweeps of burn-in, were all the rows new
_MANY_AT_ONCE = 32  # rows, from which a batch that outweighs half of the rest starts a search


def from_prior(effects: Effects, chains: int, key: Key) -> Point:
    """Return a start for each chain: typical hypers, and effects that are drawn given those."""
    free = effects.typical()[0]
    tables = []
    for number, group in enumerate(effects.groups):
        z = random.normal(random.fold_in(key, number), (chains, group.count, group.size))
        tables.append(effects.placement(number, effects.hypers(free)).at(z))
    return Point(tuple(tables), jnp.broadcast_to(free, (chains, len(free))))


def first_widths(effects: Effects) -> Array:
    """Return slices that span most of the hypers' priors."""
    return jnp.tile(4 * effects.typical()[1], (num_slicings(effects), 1))


def _share_changed(effects: Effects, state: State) -> Array:
    """Return the change since the last refit, as a share of what a sweep costs."""
    blocks = sum(group.count for group in effects.groups)
    rows = jnp.maximum(state.schedule.held, state.history.used)
    return state.schedule.changed / (rows + blocks)


def is_stale(effects: Effects, sizes: Sizes, state: State) -> Array:
    """Tell whether a bandit has had enough rows to pay for a refit.

    That costs a sweep or two for each member, so a large pool waits longer.
    """
    return _share_changed(effects, state) > 0.015 + sizes.members / 5000


def starts_over(state: State) -> Array:
    """Tell whether a bandit's chains had better search anew, as after many rows at once."""
    schedule = state.schedule
    many = schedule.changed > jnp.maximum(schedule.held / 2, _MANY_AT_ONCE)
    return many | schedule.found[PROBLEMS.index(NOT_FINITE)]


def _order(effects: Effects, sizes: Sizes, effort: Array, state: State) -> Order:
    if not sizes.members:
        thinning = sizes.thinning * effort
        return Order(sizes.warm_up * effort, jnp.array(True), thinning, sizes.draws, sizes.slots)
    search = starts_over(state)
    least = jnp.where(state.schedule.fitted > 0, _SHORTEST_BURN_IN, _FIRST_BURN_IN)
    share = jnp.where(state.schedule.found.any(), 1.0, _share_changed(effects, state))
    burn_in = jnp.maximum(_RENEWAL * jnp.minimum(share, 1.0), least).astype(int)
    draws = sizes.members // sizes.chains
    return Order(jnp.where(search, sizes.warm_up, burn_in), search, 1, draws, slots=draws)


def refitted(effects: Effects, sizes: Sizes, effort: Array, state: State, key: Key) -> State:
    """Return the state with a new pool."""
    key_start, key_run, key_members = random.split(key, 3)
    order = _order(effects, sizes, effort, state)
    chains = take(state.pool, slice(-sizes.chains, None))
    chains = select(order.search, from_prior(effects, sizes.chains, key_start), chains)
    widths = jnp.where(order.search, first_widths(effects), state.widths)
    found = run(Passes.over(effects, state.history), chains, widths, order, key_run)
    state = state._replace(pool=found.members, seen=found.seen, widths=found.widths)
    if sizes.members:
        pool, conditionals = each(
            found.passes,
            lambda member: with_conditionals(found.passes, found.seen, *member),
            (state.pool, random.key_array(key_members, sizes.members)),
        )
        state = state._replace(pool=pool, conditionals=conditionals)
    else:
        state = state._replace(trace=found.trace)
    finite = all_finite((take(found.pool, -1), found.trace))
    report = {APART: found.apart & finite, NOT_FINITE: ~finite}
    return state._replace(schedule=state.schedule.refitted(report, PROBLEMS))


def continued(effects: Effects, sizes: Sizes, state: State, slots: int, key: Key) -> Run:
    """Run a bandit's chains on, for as long as it takes to judge them."""
    order = Order(jnp.array(_FIRST_BURN_IN), jnp.array(False), 1, sizes.draws, slots)
    chains = take(state.pool, slice(-sizes.chains, None))
    return run(Passes.over(effects, state.history), chains, state.widths, order, key)
