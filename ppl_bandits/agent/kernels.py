"""A prepared policy's work for a live agent, compiled one call at a time."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.roster import Menu
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.lazy.base import refit_due
from ppl_bandits.modeling.graph import Traced
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, take
from ppl_bandits.numerics.lapack import never_blocking
from ppl_bandits.numerics.sharing import shared
from ppl_bandits.policies.base import Feedback, Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import BLIND, Batch, Candidates, Findings
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region
from ppl_bandits.sets.slates import Slate

Way = ConvexSet | tuple[Traced, ...] | None
"""What a decision maximises over, if not a sum of values: a convex set, or a set's worth."""

_DONATED_ABOVE = 2**18  # numbers in a state; a larger one is updated in place
_DECISIONS, _UPDATES, _QUERIES, _REFITS = range(4)


def to_leaves(state: Any) -> list[Array]:
    """Flatten a state into plain arrays, which cross into compiled code fastest."""
    arrays = map(jnp.asarray, jax.tree.leaves(state))
    return [jax.random.key_data(x) if random.is_key(x) else x.astype(x.dtype) for x in arrays]


def updates_quickly(policy: Policy, state: Any) -> bool:
    """Tell whether an update takes about the same short time however many rows have been learnt."""
    return (isinstance(policy, Learner) and policy.defers) or not histories(state)


def deferred(policy: Policy, state: Any) -> Array | bool:
    """Tell whether a policy has left a refit for the agent to run."""
    return isinstance(policy, Learner) and policy.defers and refit_due(state)


def kernels_for(policy: Policy, state: Any) -> tuple["Kernels", list[Any]]:
    """Return the kernels that all equal policies share, and this one's arrays to pass to them."""
    arrays, static = eqx.partition(policy, eqx.is_array)
    numbers, layout = jax.tree.flatten(arrays)
    leaves = jax.tree.leaves(state)
    large = sum(leaf.size for leaf in leaves) > _DONATED_ABOVE and updates_quickly(policy, state)
    form = jax.tree.structure(state), tuple(map(random.is_key, leaves)), large

    def whole(numbers: list[Any]) -> Policy:
        combined: Policy = eqx.combine(jax.tree.unflatten(layout, numbers), static)
        return combined

    kernels = copy.copy(shared(lambda: Kernels(whole, *form), Kernels, policy, form))
    kernels.deciders = {}
    return kernels, jax.device_put(numbers)


class Kernels:
    """Each kernel takes the policy's arrays, and most its state and `clock`.

    `clock` holds the seed, the decisions made and the updates made, which fix every random number.
    """

    def __init__(
        self,
        policy: Callable[[list[Any]], Policy],
        structure: Any,
        keys: tuple[bool, ...],
        in_place: bool,
    ) -> None:
        self._policy, self._structure, self._keys = policy, structure, keys
        self.in_place, self.findings = in_place, Findings()
        self._identity = object()
        self.deciders: dict[Any, Callable[..., Array]] = {}
        """One agent's compiled decisions, for each kind of `Way` that it has met."""
        self.chances = jax.jit(self._chances, static_argnums=(0, 1))
        self.check = jax.jit(self._check)
        self.learn = jax.jit(never_blocking(self._learn), donate_argnums=(1,) if in_place else ())
        self.refit = jax.jit(never_blocking(self._refit))

    def decide(self, *arguments: Any) -> Array:
        """Run `_decide`, whose last argument may be a set of the user's own."""
        way = arguments[-1]
        kind = jax.tree.structure(way)
        if kind not in self.deciders:
            self.deciders[kind] = shared(
                lambda: jax.jit(functools.partial(self._decide), static_argnums=(0, 1, 2)),
                self._identity,
                way,
            )
        return self.deciders[kind](*arguments)

    def state(self, leaves: list[Any]) -> Any:
        """Undo `to_leaves`."""
        wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
        typed = [wrap(x) if key else x for x, key in zip(leaves, self._keys, strict=True)]
        return jax.tree.unflatten(self._structure, typed)

    def _check(self, numbers: list[Any], batch: Batch) -> Array:
        """Return the bits of each row's errors."""
        policy = self._policy(numbers)

        def bits(row: Batch) -> Array:
            return self.findings.bits(policy.objections(take(row, None)))

        return jax.vmap(bits)(batch)

    def _learn(
        self, numbers: list[Any], leaves: list[Any], clock: Array, batch: Batch, decided: Array
    ) -> tuple[list[Array], Array]:
        """Return the next state, the bits of its errors and problems, and if a refit is due."""
        feedback = Feedback(batch, decided, clock[1].astype(int))
        key = _key(clock, _UPDATES, clock[2])
        policy = self._policy(numbers)
        state, problems = policy.update(self.state(leaves), feedback, key)
        errors = self.findings.bits(policy.objections(batch))
        return to_leaves(state), jnp.stack(
            [errors, self.findings.bits(problems), deferred(policy, state)]
        )

    def _refit(
        self, numbers: list[Any], leaves: list[Any], clock: Array
    ) -> tuple[list[Array], Array]:
        """Return the state after a deferred refit, and the bits of the problems."""
        policy = self._policy(numbers)
        assert isinstance(policy, Learner)
        state, problems = policy.refit(self.state(leaves), _key(clock, _REFITS, clock[2]))
        return to_leaves(state), self.findings.bits(problems)

    def _decide(
        self,
        pick: int,
        draws: int,
        requests: int,
        numbers: list[Any],
        leaves: list[Any],
        clock: Array,
        menu: Menu,
        context: Any,
        way: Way,
    ) -> Array:
        """Return each request's positions, their propensities, any point, and its findings' bits.

        With `draws`, the decision is one of so many, or a random one, so that its tally is the
        very probability that was used.
        """
        policy, state = self._policy(numbers), self.state(leaves)

        def decide(request: Array) -> Array:
            offer, step = _offer(menu, context, request, pick), clock[1].astype(int) + 1 + request
            key, point = _key(clock, _DECISIONS, step), jnp.zeros(0)
            if isinstance(way, ConvexSet):
                offer = Region(way, offer.arm, offer.context, offer.eligible)
            elif way is not None:
                offer = Slate(offer, way)
            if draws:
                key_tally, key_share, key_random = random.split(key, 3)
                positions, blind = _tally(policy, state, offer, step, key_tally, draws)
                share = policy.random_share(state)
                at_random = offer.maximise(lambda rows: jnp.zeros(len(rows.arm)), key_random, True)
                position = jnp.where(
                    random.uniform(key_share) < share, at_random.position, positions[0]
                )
                propensity = (1 - share) * (positions == position).mean(
                    0, float
                ) + share / offer.eligible.sum()
            else:
                rows, position, blind = policy.choose(state, offer, step, key)
                point = rows.features[0] if isinstance(offer, Region) else point
                propensity = jnp.full(pick, jnp.nan)
            unfit = {_INELIGIBLE: ~offer.eligible[position].all(), BLIND: blind}
            bits = self.findings.bits(policy.objections(offer)) | self.findings.bits(unfit)
            return jnp.concatenate([position, propensity, point, bits[None]])

        return in_batches(decide, jnp.arange(requests), max(draws, 1) * _size(menu, context))

    def _chances(
        self,
        draws: int,
        requests: int,
        numbers: list[Any],
        leaves: list[Any],
        clock: Array,
        menu: Menu,
        context: Any,
    ) -> tuple[Array, Array]:
        """Return each candidate's chance of being chosen, and the bits of each request's errors."""
        policy, state = self._policy(numbers), self.state(leaves)

        def chances(request: Array) -> tuple[Array, Array]:
            offer, key = _offer(menu, context, request, 1), _key(clock, _QUERIES, request)
            positions, _ = _tally(policy, state, offer, clock[1].astype(int) + 1, key, draws)
            tally, share = (
                jnp.bincount(positions[:, 0], length=offer.arm.size) / draws,
                policy.random_share(state),
            )
            even = offer.eligible / offer.eligible.sum()
            return (1 - share) * tally + share * even, self.findings.bits(policy.objections(offer))

        return in_batches(chances, jnp.arange(requests), draws * _size(menu, context))


_INELIGIBLE = "The policy chose an arm that is not eligible. Have it choose by offer.maximise."


def _key(clock: Array, stream: int, number: Array) -> Array:
    key: Array = functools.reduce(
        random.fold_in, (clock[0], stream, number), random.key_from_seed(0)
    )
    return key


def _offer(menu: Menu, context: Any, request: Array, pick: int) -> Candidates:
    own = jax.tree.map(lambda x: x[0 if len(x) == 1 else request], (menu, context))
    return Candidates(own[0].arm, own[1], own[0].features, own[0].eligible, pick)


def _size(menu: Menu, context: Any) -> int:
    """Return about how many numbers it takes to score one request once."""
    per_row = sum(x[0].size for x in jax.tree.leaves(context))
    return int(sum(x[0].size for x in jax.tree.leaves(menu)) + menu.arm.shape[1] * per_row)


def _tally(
    policy: Policy, state: Any, offer: Candidates, step: Array, key: Array, draws: int
) -> tuple[Array, Array]:
    size = sum(np.size(x) for x in jax.tree.leaves(offer.rows))
    choices = in_batches(
        lambda key: policy.exploit(state, offer, step, key)[1:], random.key_array(key, draws), size
    )
    return choices[0], choices[1].any()
