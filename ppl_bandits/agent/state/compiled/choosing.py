"""A prepared policy's work for a live agent, compiled one call at a time.

Each call takes the form, the policy and a state, and most take words that start with `COUNTERS`.
One that returns bits also returns the `CheckFlags` that say what they mean.
"""

import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled.tallies import tally
from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.refits import refit_due
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, mapped, size_of, take
from ppl_bandits.policies.base import Feedback, Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import BLIND, Batch, Candidates, CheckFlags, Problem
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region
from ppl_bandits.sets.slates import Slate
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.types import Columns, Key, Numbers

ActionSpace = ConvexSet | tuple[Traced, ...] | None
"""What a decision maximises over, if not a sum of values: a convex set, or a set's worth."""

Leaves = Sequence[Numbers]
"""A policy's state as plain arrays, in the order of `to_leaves`."""
COUNTERS = struct.Struct("3Q")
"""The seed, the decisions made and the updates made, which fix every random number."""
UPDATE = struct.Struct("3Qd")
"""The same, and the share of their weight that the earlier rows keep."""

_DECISIONS, _UPDATES, _QUERIES, _REFITS = range(4)
_INELIGIBLE = "The policy chose an arm that is not eligible. Have it choose by offer.maximise."


Holdout = tuple[Numbers, Numbers] | None
"""The slots of the arms for which traffic is reserved, and their shares."""

_LIKELIHOOD_DRAWS = 32


class Sizes(NamedTuple):
    """What a call of `decide` is compiled for."""

    requests: int
    pick: int
    draws: int
    """The size of each request's tally, or 0 for no propensities."""
    copies: int = 1
    """How many decisions each tally gives."""


def to_leaves(state: object) -> list[Array]:
    """Flatten a state into plain arrays, which cross into compiled code fastest."""
    leaves = jax.tree.leaves(state)
    return [jax.random.key_data(x) if _is_key(x) else _as_array(x) for x in leaves]


def _as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else jnp.asarray(x)


def _is_key(x: object) -> bool:
    return hasattr(x, "dtype") and is_key(x)


def _strong(state: object) -> list[Array]:
    """Return leaves whose types are those of the arrays that they replace, so none recompiles."""
    return [x.astype(x.dtype) for x in to_leaves(state)]


def updates_quickly(policy: Policy, state: object) -> bool:
    """Tell whether an update takes about the same short time however many rows have been learnt."""
    return (isinstance(policy, Learner) and policy.defers) or not histories(state)


def deferred(policy: Policy, state: object) -> Array | bool:
    """Tell whether a policy has left a refit for the agent to run."""
    return isinstance(policy, Learner) and policy.defers and refit_due(state)


@dataclasses.dataclass(frozen=True)
class StateForm:
    """How a policy's state and an agent's rows are made from plain arrays."""

    layout: Layout
    structure: PyTreeDef
    keys: tuple[bool, ...]
    """Whether each leaf of the state is a random key."""

    @classmethod
    def of(cls, example: Batch, state: object) -> "StateForm":
        """Return the form of rows like `example`, and of states like `state`."""
        leaves, structure = jax.tree.flatten(state)
        return cls(Layout(example), structure, tuple(map(_is_key, leaves)))

    def state(self, leaves: Leaves) -> Any:
        """Undo `to_leaves`."""
        wrap: Callable[..., Array] = functools.partial(
            jax.random.wrap_key_data, impl="threefry2x32"
        )
        typed = [wrap(x) if key else x for x, key in zip(leaves, self.keys, strict=True)]
        return jax.tree.unflatten(self.structure, typed)


def check(
    form: StateForm, policy: Policy, no_state: Leaves, words: Array
) -> tuple[Array, CheckFlags]:
    """Return the bits of each row's errors, for the words of a `PackedBatch`."""
    flags = CheckFlags()

    def bits(row: Batch) -> Array:
        return flags.bits(policy.input_errors(take(row, None)))

    return jax.vmap(bits)(form.layout.unpacked(words)[0]), flags


def learn(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array
) -> tuple[list[Array], Array, CheckFlags]:
    """Return the next state, the bits of its errors and problems, and if a refit is due."""
    batch, decided = form.layout.unpacked(words[4:])
    feedback = Feedback(batch, decided, words[1].astype(int))
    flags = CheckFlags()
    key = _key(words, _UPDATES, words[2])
    fading = isinstance(policy, Learner) and policy.forgets
    faded = [words[3:4].view(float)[0]] if fading else []
    state, problems = policy.update(form.state(leaves), feedback, key, *faded)
    errors = flags.bits(policy.input_errors(batch))
    found = [errors, flags.bits(problems), deferred(policy, state)]
    return _strong(state), jnp.array(found), flags


def refit(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array
) -> tuple[list[Array], Array, CheckFlags]:
    """Return the state after a deferred refit, and the bits of the problems."""
    flags = CheckFlags()
    assert isinstance(policy, Learner)
    state, problems = policy.refit(form.state(leaves), _key(words, _REFITS, words[2]))
    return _strong(state), flags.bits(problems), flags


def chance_of_rewards(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array
) -> tuple[Array, Array]:
    """Return the posterior mean of each row's likelihood, and whether that is a probability."""
    batch = form.layout.unpacked(words[3:])[0]
    assert isinstance(policy, Learner)
    model = policy.model
    state = form.state(leaves).posterior
    wanted = {name: model.outputs.sites[name].log_prob for name in model.observed}

    def of_draw(key: Key) -> tuple[Array, Array]:
        given = model.given(policy.inference.sample(model, state, key))
        with model.at(policy.inference._params(state)):
            each = jax.vmap(functools.partial(model.on_row, wanted, given))(*batch[:2])
        each = {name: x.reshape(len(x), -1).sum(-1) for name, x in each.items()}
        masses = [(x == 0).all() | model.forms[name].discrete for name, x in each.items()]
        return jnp.exp(sum(each.values())), jnp.stack(masses).all()

    keys = random.key_array(_key(words, _QUERIES, words[2]), _LIKELIHOOD_DRAWS)
    likelihoods, masses = in_batches(of_draw, keys, size_of(batch) + model.dim)
    return likelihoods.mean(0), masses.all()


def _offer(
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


def _size(layout: Layout, candidates: CandidateBatch) -> int:
    """Return about how many numbers it takes to score one request once."""
    return int(candidates.arm.shape[1] * layout.row.width)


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
    """Return, for each copy of each request, the words of its rows and its findings' bits.

    With a tally, a decision is one of its draws, or a random one, so that the tally is the
    very probability that was used.
    """
    state = form.state(leaves)
    flags = CheckFlags()
    requests, pick, draws, copies = sizes

    def of_request(request: Array) -> Array:
        offer = _offer(form.layout, words, candidates, request, pick)
        step = words[1].astype(int) + 1
        step += request
        key = _key(words, _DECISIONS, step)
        if isinstance(space, ConvexSet):
            offer = Region(space, offer.arm, offer.context, offer.eligible)
        elif space is not None:
            offer = Slate(offer, space)
        errors = flags.bits(policy.input_errors(offer))

        def recorded(features: Columns | None, position: Array, propensity: Array) -> Array:
            rows = take(offer.rows, position)
            own = form.layout.row.pack((rows.arm, propensity, rows.context, features))
            unfit: dict[str | Problem, Array] = {
                _INELIGIBLE: ~offer.eligible[position].all(),
                BLIND: jnp.asarray(blind),
            }
            bits = errors | flags.bits(unfit)
            return jnp.append(own.ravel(), bits.astype(jnp.uint64))

        reserved = _reserved(offer, holdout)
        key_holdout = random.fold_in(key, -1)
        if not draws:
            rows, position, blind = policy.choose(state, offer, step, key)
            position = _held_out(position, reserved, key_holdout)
            played = rows if isinstance(offer, Region) else take(offer.rows, position)
            return recorded(played.features, position, jnp.full(pick, jnp.nan))[None]
        key_tally, key_share, key_random = random.split(key, 3)
        positions, blind = tally(policy, state, offer, step, key_tally, draws, copies)
        share = policy.random_share(state)
        places = jnp.arange(pick)
        wins = jnp.zeros((pick, offer.arm.size)).at[places, positions].add(1.0)

        def one(drawn: Array, chance: Array, key: Key) -> Array:
            at_random = offer.maximise(lambda rows: jnp.zeros(len(rows.arm)), key, True)
            position = jnp.where(chance < share, at_random.position, drawn)
            position = _held_out(position, reserved, random.fold_in(key, -1))
            tallied = wins[places, position] / draws
            propensity = (1 - share) * tallied + share / offer.eligible.sum()
            if reserved is not None:
                propensity = reserved[position] + (1 - reserved.sum()) * propensity
            return recorded(take(offer.features, position), position, propensity)

        lots = random.uniform(key_share, (copies,))
        return mapped(one, positions[:copies], lots, random.key_array(key_random, copies))

    found = in_batches(
        of_request, jnp.arange(requests), max(draws, 1) * _size(form.layout, candidates)
    )
    return found.reshape(requests * copies, -1), flags


def chances(
    form: StateForm,
    policy: Policy,
    draws: int,
    requests: int,
    common: bool,
    leaves: Leaves,
    words: Array,
    candidates: CandidateBatch,
    holdout: Holdout,
) -> tuple[Array, Array, CheckFlags]:
    """Return each candidate's chance of being chosen, and the bits of each request's errors.

    `common` draws serve all the requests, which is quicker, but their noise does not cancel.
    """
    state = form.state(leaves)
    flags = CheckFlags()

    def of_request(request: Array) -> tuple[Array, Array]:
        offer = _offer(form.layout, words, candidates, request, 1)
        key = _key(words, _QUERIES, jnp.zeros((), int) if common else request)
        positions, _ = tally(policy, state, offer, words[1].astype(int) + 1, key, draws, 0)
        tallied = jnp.bincount(positions[:, 0], length=offer.arm.size) / draws
        share = policy.random_share(state)
        even = offer.eligible / offer.eligible.sum()
        errors = flags.bits(policy.input_errors(offer))
        chance = (1 - share) * tallied + share * even
        reserved = _reserved(offer, holdout)
        return chance if reserved is None else reserved + (1 - reserved.sum()) * chance, errors

    size = draws * _size(form.layout, candidates)
    found, errors = in_batches(of_request, jnp.arange(requests), size)
    return found, errors, flags


def reads_step(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array, candidates: CandidateBatch
) -> bool:
    """Tell whether a decision depends on its step, so that equal requests differ."""

    def exploit(step: Array) -> Array:
        offer = _offer(form.layout, words, candidates, jnp.zeros((), int), 1)
        key = _key(words, _DECISIONS, words[1])
        return policy.exploit(form.state(leaves), offer, step, key).position

    traced = jax.make_jaxpr(exploit)(np.int64(1)).jaxpr
    read = [*traced.outvars, *(v for eqn in traced.eqns for v in eqn.invars)]
    return any(v is traced.invars[0] for v in read)


def _reserved(offer: Candidates, holdout: Holdout) -> Array | None:
    """Return the share that is reserved for each candidate that is on offer."""
    if holdout is None:
        return None
    return ((offer.arm[:, None] == holdout[0]) * holdout[1]).sum(-1) * offer.eligible


def _held_out(position: Array, reserved: Array | None, key: Key) -> Array:
    """Replace a policy's choice, in the reserved shares of decisions."""
    if reserved is None:
        return position
    drawn = (reserved.cumsum() <= random.uniform(key)).sum()
    return jnp.where(drawn < len(reserved), drawn, position)


def _key(counters: Array, stream: int, number: Array) -> Key:
    of_seed = random.fold_in(random.key_from_seed(0), counters[0])
    return random.fold_in(random.fold_in(of_seed, stream), number)
