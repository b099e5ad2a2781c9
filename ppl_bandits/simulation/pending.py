"""Rewards on their way from a decision to the policy."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take, unchunked
from ppl_bandits.policies.base import Feedback
from ppl_bandits.rounds import Batch
from ppl_bandits.rounds.padding import blank, padded_size, without_arms
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.types import Key, Numbers

Delay = int | dist.Distribution
"""How many further decisions are made before a reward arrives."""


class Pending(NamedTuple):
    """A ring with one slot for each recent decision: its rows, its step and when they arrive.

    Unlike a `History`, it is written in place of its oldest rows, and read in the order of arrival.
    """

    batch: Batch
    decided: Array
    due: Array

    def without(self, arms: Array | None) -> "Pending":
        """Drop the rows of the arms marked `[num_arms]`."""
        if arms is None:
            return self
        return self._replace(batch=without_arms(self.batch, arms))


class Schedule(eqx.Module):
    """When rewards arrive, and when the policy sees them."""

    update_every: int = eqx.field(static=True)
    longest: int = eqx.field(static=True)
    """The fixed delay, or a bound on the random ones that end within the horizon."""
    draw: Traced | None

    @property
    def slots(self) -> int:
        """The length of the ring."""
        return self.update_every + self.longest

    def empty(self, example: Batch, rows: int) -> Pending:
        """Return a ring of padding, for `rows` rows a decision."""
        never = jnp.full(self.slots, -self.slots)
        return Pending(blank(example, (self.slots, rows)), never, never)

    def put(self, pending: Pending, batch: Batch, step: Array, run_key: Key) -> Pending:
        """Store the rows of decision number `step`."""
        delay = self.longest if self.draw is None else _delay(self.draw, run_key, step)
        entry = Pending(batch, step, step + jnp.clip(delay, 0, 2**53).astype(int))
        slot = (step - 1) % self.slots
        stored: Pending = jax.tree.map(
            lambda ring, new: jax.lax.dynamic_update_index_in_dim(ring, new, slot, 0),
            pending,
            entry,
        )
        return stored

    def arrived(self, pending: Pending, now: Array) -> Feedback:
        """Return the rows that arrived since the last update, oldest first, then padding."""
        if self.draw is not None:
            pending = take(pending, (now + jnp.arange(self.slots)) % self.slots)
            ready = (pending.due <= now) & (pending.due > now - self.update_every)
            pending = take(pending, jnp.nonzero(ready, size=self.slots)[0])
            weight = pending.batch.weight * (jnp.arange(self.slots) < ready.sum())[:, None]
            pending = pending._replace(batch=pending.batch._replace(weight=weight))
        elif self.longest:
            pending = take(pending, (now + jnp.arange(self.update_every)) % self.slots)
        batch = unchunked(pending.batch)
        return Feedback(batch, jnp.repeat(pending.decided, pending.batch.weight.shape[1]), now)


def _delay(draw: Traced, run_key: Key, step: Array) -> Array:
    return jnp.ceil(draw(random.fold_in(random.fold_in(run_key, -1), step)))


def random_schedule(delay: object, update_every: int, horizon: int, run_keys: Key) -> Schedule:
    """Size the ring by the very delays that the runs will draw, so that none is cut short."""
    if not isinstance(delay, dist.Distribution) or delay.shape():
        raise ValueError(
            "delay must be a whole number of steps, or a scalar NumPyro distribution such as "
            f"dist.Poisson(20), but got {delay!r}."
        )
    draw = Traced(lambda key: jnp.asarray(delay.sample(key), float), run_keys[0])
    shortest, longest = _extremes(draw, run_keys, np.array(horizon))
    if not shortest >= 0:
        raise ValueError(
            f"delay drew {float(shortest):g}, but a reward cannot arrive before its decision. "
            "Use a distribution on non-negative numbers."
        )
    return Schedule(
        update_every, min(padded_size(int(longest) + 1, least=1, growth=2), horizon), draw
    )


@compiled
def _extremes(draw: Traced, run_keys: Key, horizon: Numbers) -> tuple[Array, Array]:
    def look(step: Array, extremes: tuple[Array, Array]) -> tuple[Array, Array]:
        delays = jax.vmap(lambda key: _delay(draw, key, step))(run_keys)
        in_time = jnp.where(step + delays < horizon, delays, 0)
        return jnp.minimum(extremes[0], delays.min()), jnp.maximum(extremes[1], in_time.max())

    extremes: tuple[Array, Array] = jax.lax.fori_loop(
        1, horizon + 1, look, (jnp.zeros(()), jnp.zeros(()))
    )
    return extremes
