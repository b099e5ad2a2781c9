"""The compiled calls that make decisions, and that give their chances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled.form import DECISIONS, QUERIES, Leaves, StateForm, stream_key
from ppl_bandits.agent.state.compiled.holdout import Holdout, Reserved, chances_of
from ppl_bandits.agent.state.compiled.tallies import numbers_drawn, tally
from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.evidence.plays import MOST_LISTED
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, mapped, take, unchunked
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import BLIND, Candidates, CheckFlags, Problem
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region
from ppl_bandits.sets.slates import Slate
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.tracing.reads import reads_argument
from ppl_bandits.types import Columns, Key

ActionSpace = ConvexSet | tuple[Traced, ...] | None
"""What a decision maximises over, if not a sum of values: a convex set, or a set's worth."""


_INELIGIBLE = "The policy chose an arm that is not eligible. Have it choose by offer.maximise."

_SETS_OF_DRAWS = 4096
_MOST_TOGETHER = 32  # requests that share one


class Sizes(NamedTuple):
    """What a call of `decide` is compiled for."""

    requests: int
    pick: int
    draws: int
    """The size of each request's tally, or 0 for no propensities."""
    copies: int = 1
    """How many decisions each tally gives."""


def offer_of(
    layout: Layout, words: Array, candidates: CandidateBatch, request: Array, pick: int
) -> Candidates:
    """Return one request's offer. The contexts follow the counters in `words`."""
    width = layout.context.width
    contexts = words[3:].reshape(-1, width) if width else None
    (arm, eligible, features), context = jax.tree.map(
        lambda x: x[0 if len(x) == 1 else request], (candidates, contexts)
    )
    context = layout.context.unpack(context)
    return Candidates(arm, context, layout.features.unpack(features), eligible, pick)


def to_maximise(layout: Layout, listed: Candidates, space: ActionSpace) -> Candidates:
    """Return the kind of offer that these candidates make."""
    if isinstance(space, ConvexSet):
        return Region(space, listed.arm, listed.context, listed.eligible)
    if space is not None:
        return Slate(listed, space)
    return WholeSlates(listed) if layout.slate_size else listed


def size_of_request(
    layout: Layout, words: Array, candidates: CandidateBatch, pick: int, state: object
) -> int:
    """Return about how many numbers it takes to score one request once."""
    size = int(candidates.arm.shape[1] * layout.row.width)
    if pick > 1:
        first = offer_of(layout, words, candidates, jnp.zeros((), int), pick)
        size = max(size, to_maximise(layout, first, None)._work)
    return max(size, numbers_drawn(state))


def _chances(
    tallied: Array, share: Array | float, offer: Candidates, reserved: Reserved | None
) -> Array:
    count = chances_of if reserved is None else reserved.chances
    return count(tallied, share, offer.eligible)


def _held_out(position: Array, reserved: Reserved | None, key: Key) -> tuple[Array, Array]:
    if reserved is None:
        return position, jnp.array(False)
    return reserved.applied(position, random.uniform(key))


def decide(
    form: StateForm,
    policy: Policy,
    sizes: Sizes,
    leaves: Leaves,
    words: Array,
    candidates: CandidateBatch,
    space: ActionSpace,
    holdout: Holdout,
) -> tuple[Array, CheckFlags]:
    """Return the words of each copy of each request.

    They are its rows, the tally of each row, whether the holdout made it, and its findings' bits.
    With a tally, a decision is one of its draws, or a random one, so that the tally is the
    very probability that was used.
    """
    state = form.state(leaves)
    flags = CheckFlags()
    requests, pick, draws, copies = sizes

    def of_request(request: Array) -> Array:
        listed = offer_of(form.layout, words, candidates, request, pick)
        offer = to_maximise(form.layout, listed, space)
        step = words[1].astype(int) + 1 + request  # the counters hold the decisions made so far
        key = stream_key(words, DECISIONS, step)
        errors = flags.bits(policy.input_errors(offer))

        def recorded(
            features: Columns | None, position: Array, propensity: Array, more: Array, held: Array
        ) -> Array:
            rows = take(listed.rows, position)
            own = form.layout.row.pack((rows.arm, propensity, rows.context, features))
            unfit: dict[str | Problem, Array] = {
                _INELIGIBLE: ~offer.eligible[position].all(),
                BLIND: jnp.asarray(blind),
            }
            last = jnp.array([held, errors | flags.bits(unfit)], jnp.uint64)
            return jnp.concatenate([own.ravel(), more.ravel(), last])

        reserved = Reserved.of(offer, holdout)
        if not draws:
            rows, position, blind = policy.choose(state, offer, step, key)
            position, held = _held_out(position, reserved, random.fold_in(key, -1))
            played = rows if isinstance(offer, Region) else take(listed.rows, position)
            nothing = jnp.zeros(0, jnp.uint64)
            return recorded(played.features, position, jnp.full(pick, jnp.nan), nothing, held)[None]
        key_tally, key_share, key_random = random.split(key, 3)
        positions, blind = tally(policy, state, offer, step, key_tally, draws, copies)
        share = policy.random_share(state)
        places = jnp.arange(pick)
        chance = _chances(positions, share, offer, reserved)

        def mixed(drawn: Array, lot: Array, key: Key) -> tuple[Array, Array]:
            at_random = listed.maximise(lambda rows: jnp.zeros(len(rows.arm)), key, True)
            position = jnp.where(lot < share, at_random.position, drawn)
            return _held_out(position, reserved, random.fold_in(key, -1))

        lots = random.uniform(key_share, (copies,))
        chosen, held = mapped(mixed, positions[:copies], lots, random.key_array(key_random, copies))
        if offer.arm.size <= MOST_LISTED:
            whole = _entries(offer.arm, chance)
            tallies = jnp.broadcast_to(whole, (copies, *whole.shape))
        else:
            alike = _made_alike(chosen, positions, offer, share, reserved, random.fold_in(key, -2))
            tallies = _entries(offer.arm[alike], jnp.ones(()))

        def one(position: Array, tallies: Array, held: Array) -> Array:
            features = take(offer.features, position)
            return recorded(features, position, chance[places, position], tallies, held)

        return mapped(one, chosen, tallies, held)

    size = max(draws, 1) * size_of_request(form.layout, words, candidates, pick, state)
    found = in_batches(of_request, jnp.arange(requests), size)
    return found.reshape(requests * copies, -1), flags


def chances(
    form: StateForm,
    policy: Policy,
    draws: int,
    requests: int,
    pick: int,
    common: bool,
    leaves: Leaves,
    words: Array,
    candidates: CandidateBatch,
    holdout: Holdout,
) -> tuple[Array, Array, CheckFlags]:
    """Return the chances `[requests, pick, candidates]`, and the bits of each request's errors.

    `common` draws serve all the requests, which is quicker, but their noise does not cancel.
    """
    state = form.state(leaves)
    flags = CheckFlags()

    def of_request(request: Array, first: Array) -> tuple[Array, Array]:
        listed = offer_of(form.layout, words, candidates, request, pick)
        offer = to_maximise(form.layout, listed, None)
        key = stream_key(words, QUERIES, jnp.zeros((), int) if common else first)
        positions, _ = tally(policy, state, offer, words[1].astype(int) + 1, key, draws, 0)
        share = policy.random_share(state)
        errors = flags.bits(policy.input_errors(offer))
        return _chances(positions, share, offer, Reserved.of(offer, holdout)), errors

    def of_group(group: Array) -> tuple[Array, Array]:
        return mapped(lambda request: of_request(request, group[0]), group)

    # A draw can cost far more than a score, and a few thousand sets of them are as good as more.
    together = _MOST_TOGETHER
    while together > 1 and (requests % together or requests < together * _SETS_OF_DRAWS):
        together //= 2
    groups = jnp.arange(requests).reshape(-1, together)
    size = together * draws * size_of_request(form.layout, words, candidates, pick, state)
    found, errors = unchunked(in_batches(of_group, groups, size))
    return found, errors, flags


def reads_step(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array, candidates: CandidateBatch
) -> bool:
    """Tell whether a decision depends on its step, so that equal requests differ."""

    def exploit(step: Array) -> Array:
        pick = form.layout.slate_size or 1
        listed = offer_of(form.layout, words, candidates, jnp.zeros((), int), pick)
        offer = to_maximise(form.layout, listed, None)
        key = stream_key(words, DECISIONS, words[1])
        return policy.exploit(form.state(leaves), offer, step, key).position

    return reads_argument(exploit, np.int64(1))


def _entries(arm: Array, chance: Array) -> Array:
    """Return the entries of a tally as words."""
    bits = jax.lax.bitcast_convert_type(chance.astype(jnp.float32), jnp.uint32)
    return bits.astype(jnp.uint64) << 32 | arm.astype(jnp.uint64)


def number_alike(draws: int) -> int:
    """Return the length of a short tally. It is a power of two, which divides more copies."""
    return min(MOST_LISTED, 1 << (draws.bit_length() - 1))


def _made_alike(
    chosen: Array,
    drawn: Array,
    offer: Candidates,
    share: Array | float,
    reserved: Reserved | None,
    key: Key,
) -> Array:
    """Return for each decision the positions `[pick, alike]` of a few made alike, itself included.

    Any of them could have been the one that was played, so they serve as a short tally.
    """
    copies, pick = chosen.shape
    count = number_alike(len(drawn))
    if copies < count:
        of_share, of_arm, of_holdout = random.uniform(key, (3, count - copies, pick))
        eligible = offer.eligible.cumsum()
        at_random = jnp.searchsorted(eligible, of_arm * eligible[-1], "right")
        others = jnp.where(of_share < share, at_random, drawn[copies:count])
        if reserved is not None:
            others, _ = jax.vmap(reserved.applied)(others, of_holdout[:, 0])
        chosen = jnp.concatenate([chosen, others])
    blocks = chosen.reshape(-1, count, pick).swapaxes(1, 2)
    return blocks[jnp.arange(copies) // count]
