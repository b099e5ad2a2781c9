"""An environment after it has been traced and checked."""

import functools
from typing import Any, NewType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.envs.base import Environment, check_environment, with_positions
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take, unchunked
from ppl_bandits.policies.model_free import Uniform
from ppl_bandits.rounds import Batch, Candidates, Choice, Offer, Rows
from ppl_bandits.rounds.rows import arms_of
from ppl_bandits.sets.solved_slates import SolvedSlates
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.tracing.precision import widened
from ppl_bandits.tracing.primitives.indices import stays_in_bounds

_EXAMPLE_ROUNDS = 256
_SOLVED_ROUNDS = 16  # a user's solver may be slow
_EXAMPLE_NUMBERS = 2**22  # fewer rounds are played where a world or an offer is large

_NO_ELIGIBLE = (
    "The environment offered no eligible arm, or fewer than a decision picks. Keep enough "
    "candidates eligible in every round."
)
_OUT_OF_RANGE = (
    "The environment's value indexed an array out of range. Size its arrays by num_arms, and by "
    "the largest index in context or features."
)
_BAD_REWARD = (
    "The environment gave a reward that is NaN or infinite. Make its reward method return finite "
    "numbers."
)
_BAD_REGRET = (
    "A round's regret is not finite. The environment's value must be finite, and a policy must "
    "play eligible candidates only."
)

World = NewType("World", object)
"""An environment's hidden state, which a simulation only hands back to it."""


class TracedEnvironment(eqx.Module):
    """The pure functions of an environment, with its arrays as data."""

    init: Traced
    offer: Traced
    outcome: Traced
    """Gives a round's regret and expected reward."""
    lookups: Traced
    """Values the rows offered and played, so that their indices are checked without a search."""
    values: Traced
    """Gives the true value of one row."""
    renew: Traced
    respond: Traced
    num_arms: int = eqx.field(static=True)

    def __init__(self, env: Environment) -> None:
        self.num_arms = check_integer("The environment's num_arms", check_environment(env).num_arms)
        # As JAX arrays, an environment's fields can be indexed by a traced arm.
        env = jax.tree.map(lambda x: widened(np.array(x)) if isinstance(x, np.ndarray) else x, env)
        key = random.key_from_seed(0)
        step = jax.ShapeDtypeStruct((), int)
        self.init = Traced(lambda key: widened(env.init(key)), key)
        world = self.init.graph.result
        self.offer = Traced(lambda *args: widened(env.offer(*args)), world, step, key)
        offer = _second(self.offer.graph.result, world, "offer", Offer)
        choice = jax.eval_shape(
            lambda offer: Uniform().choose(None, offer, jnp.array(1), key), offer
        )

        def value(world: World, rows: Rows) -> Array:
            values = jnp.asarray(env.value(world, with_positions(rows)), float)
            _check_rows("value", values, len(rows.arm))
            return values

        def outcome(world: World, offer: Offer, choice: Choice) -> Array:
            worth, best = offer.worth(functools.partial(value, world), choice)
            return jnp.stack([best - worth, worth])

        def lookups(world: World, offer: Offer, choice: Choice) -> tuple[Array, Array]:
            return value(world, offer.rows), value(world, choice.rows)

        self.outcome = Traced(outcome, world, offer, choice)
        searches = isinstance(offer, Candidates) and (
            type(offer) is not Candidates or offer.pick > 1
        )
        self.lookups = Traced(lookups, world, offer, choice) if searches else self.outcome
        row = jax.eval_shape(lambda choice: take(choice.rows, slice(1)), choice)
        self.values = Traced(value, world, row)
        self.renew = Traced(lambda *args: widened(env.renew(*args)), world, key)
        replaced = _second(self.renew.graph.result, world, "renew", object)
        if replaced is not None and (replaced.shape, replaced.dtype) != ((self.num_arms,), bool):
            raise ValueError("The environment's renew must return None or booleans [num_arms].")
        self.respond = Traced(lambda *args: widened(env.respond(*args)), world, offer, choice, key)
        batch = _second(self.respond.graph.result, world, "respond", Batch)
        _check_rows("reward", batch.reward, len(batch.weight), flat=False)

    @property
    def offer_shapes(self) -> Offer:
        """A round's offer, with shapes in place of its arrays."""
        offer: Offer = self.offer.graph.result[1]
        return offer

    @property
    def rows_per_decision(self) -> int:
        """How many rows a decision reveals, padding included."""
        return len(self.respond.graph.result[1].weight)

    @property
    def example_rounds(self) -> int:
        """How many rounds the `examples` come from."""
        size = sum(leaf.size for leaf in jax.tree.leaves(self.offer.graph.result))
        most = _SOLVED_ROUNDS if isinstance(self.offer_shapes, SolvedSlates) else _EXAMPLE_ROUNDS
        return int(np.clip(_EXAMPLE_NUMBERS // max(size, 1), 2, most))

    @property
    def replaces_arms(self) -> bool:
        """Whether the world can put new arms in the places of old ones."""
        return self.renew.graph.result[1] is not None

    def value(self, world: World, rows: Rows) -> Array:
        """Return the true value of each row."""
        return jnp.asarray(jax.vmap(lambda row: self.values(world, take(row, None))[0])(rows))

    def input_errors(
        self, world: World, offer: Offer, choice: Choice, batch: Batch, regret: Array
    ) -> dict[str, Array]:
        """Check one round: each error message maps to whether it applies."""
        arms = jnp.concatenate([offer.rows.arm, arms_of(batch.rows).ravel()])
        rewards = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(batch.reward)])
        unknown_arm = (
            f"The environment used an arm out of range. With num_arms={self.num_arms}, number "
            f"them from 0 to {self.num_arms - 1}."
        )
        return {
            _NO_ELIGIBLE: jnp.logical_not(offer.playable),
            unknown_arm: ((arms < 0) | (arms >= self.num_arms)).any(),
            _OUT_OF_RANGE: ~stays_in_bounds(self.lookups, world, offer, choice),
            _BAD_REWARD: ~rewards.all(),
            _BAD_REGRET: ~jnp.isfinite(regret),
        }

    def raise_any_solver_error(self) -> None:
        """Raise what a user's solver has raised in a program that has finished."""
        if isinstance(offer := self.offer_shapes, SolvedSlates):
            offer.solver.raise_any_error()

    def examples(self) -> Batch:
        """Play single random rounds in unrelated worlds, check them, and return their rows."""
        batch, messages, flags = jax.device_get(_play_once(self, self.example_rounds))
        self.raise_any_solver_error()
        for message, applies in zip(messages, flags, strict=True):
            if applies.any():
                raise ValueError(message)
        rows: Batch = unchunked(batch)
        return take(rows, rows.weight > 0) if rows.weight.any() else rows


@compiled
def _play_once(traced_env: TracedEnvironment, count: int) -> tuple[Batch, list[str], list[Array]]:
    messages: list[str] = []

    def play(number: Array) -> tuple[Batch, list[Array]]:
        key = random.fold_in(random.key_from_seed(0), -number)
        key_world, key_offer, key_choice, key_reward = random.split(key, 4)
        world, offer = traced_env.offer(traced_env.init(key_world), jnp.array(1), key_offer)
        choice = Uniform().choose(None, offer, jnp.array(1), key_choice)
        batch = traced_env.respond(world, offer, choice, key_reward)[1]
        regret, _ = traced_env.outcome(world, offer, choice)
        found = traced_env.input_errors(world, offer, choice, batch, regret)
        messages.extend(found)
        return batch, list(found.values())

    batch, flags = jax.vmap(play)(jnp.arange(1, count + 1))
    return batch, messages, flags


def _second(result: object, world: object, method: str, kind: type) -> Any:
    """Check that a method returned the world unchanged in form, and return what came with it."""
    if not (type(result) is tuple and len(result) == 2 and isinstance(result[1], kind)):
        raise ValueError(f"The environment's {method} must return (world, {kind.__name__}).")
    before, after = (
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", w) for w in (world, result[0])
    )
    if before != after:
        raise ValueError(
            f"The environment's {method} changed the world from {before} to {after}. Have init "
            "return a world of the final structure, shapes and types."
        )
    return result[1]


def _check_rows(method: str, result: object, count: int, *, flat: bool = True) -> None:
    shapes = [leaf.shape for leaf in jax.tree.leaves(result)]
    if not shapes or any(s[:1] != (count,) or s[1:] == (1,) or (flat and s[1:]) for s in shapes):
        raise ValueError(
            f"For {count} row(s), the environment's {method} returned shape {shapes}. Return "
            f"one entry for each row, shape ({count},), and not a scalar or a column."
        )
