"""Every row seen so far, for the methods that refit on all of them."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import max_over_runs, parts_of_type, take, unchunked
from ppl_bandits.rounds import Batch
from ppl_bandits.rounds.padding import blank, padded, without_arms
from ppl_bandits.types import Integers

_T = TypeVar("_T")


class History(NamedTuple):
    """Rows in a buffer `[chunks, chunk_size]` of fixed capacity.

    Sums visit only the chunks in use, so their cost follows the rows seen and one compilation
    serves the whole run. Keep one in a method's state: an agent then enlarges it as it fills,
    saves it, and relearns it when an arm is added.

    Attributes
    ----------
    chunks
        The buffer, as a `Batch` whose arrays start `[chunks, chunk_size]`.
    used
        The number of rows in use. The rest are padding.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> class Refits(pb.Inference):  # it still needs `sample`
    ...     def init(self, model, plan, key):
    ...         return pb.extend.History.empty(plan)
    ...     def update(self, model, state, batch, fade, key):
    ...         return state.extend(batch, fade), {}
    """

    chunks: Batch
    used: Array

    @classmethod
    def empty(cls, plan: Plan) -> "History":
        """Return a buffer of padding with room for `plan.capacity` rows.

        Parameters
        ----------
        plan
            The plan that `Inference.init` was given.

        Returns
        -------
        History
            A history with no rows in use.
        """
        size = 1024
        if plan.sequential:
            size = 32 if plan.capacity <= 1024 else 128
        return cls._in_chunks_of(size, plan)

    @classmethod
    def _for_merging(cls, plan: Plan) -> "History":
        """Do as `empty`, for rows that merge if equal. A sum costs a whole chunk, however empty."""
        return cls._in_chunks_of(32, plan) if plan._repetitive else cls.empty(plan)

    @classmethod
    def _in_chunks_of(cls, size: int, plan: Plan) -> "History":
        size = min(size, plan.capacity)
        return cls(blank(plan.example, (-(-plan.capacity // size), size)), jnp.zeros((), int))

    @classmethod
    def _holding(cls, batch: Batch, places: Integers, shape: tuple[int, int]) -> "History":
        """Return a buffer in NumPy with the rows at these places of a batch."""
        # Padding copies the first of the rows, and with none of them the batch's own padding.
        rows = padded(take(batch, places if len(places) else slice(1)), math.prod(shape))
        chunks = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), rows)
        return cls(chunks, cast(Array, np.array(len(places))))

    def extend(self, batch: Batch, fade: Array | None) -> "History":
        """Fade the old rows and append the real ones of `batch`.

        Parameters
        ----------
        batch
            The new rows, with their rewards and weights. Those of weight 0 are padding.
        fade
            The factor by which all earlier rows lose weight, or None if nothing is forgotten.

        Returns
        -------
        History
            A new history. This one is left as it is.
        """
        real = batch.weight > 0
        return self.placed(batch, fade, self.used + jnp.cumsum(real) - 1, self.used + real.sum())

    def placed(self, batch: Batch, fade: Array | None, position: Array, used: Array) -> "History":
        """Fade the old rows, and put the real ones of `batch` at free places or on equal rows."""
        *columns, weight = self.chunks
        place = jnp.divmod(jnp.where(batch.weight > 0, position, weight.size), weight.shape[1])
        rows, reward = jax.tree.map(
            lambda old, new: old.at[place].set(new, mode="drop"), columns, list(batch[:2])
        )
        weight = (
            jnp.asarray(weight if fade is None else fade * weight)
            .at[place]
            .add(batch.weight, mode="drop")
        )
        return History(Batch(rows, reward, weight), used)

    def with_room(self, capacity: int) -> "History":
        """Return the history in a buffer of at least this capacity; not under a trace."""
        wanted, size = self.chunks.weight.shape
        if wanted * size >= capacity:
            return self
        while wanted * size < capacity:
            wanted *= 4
        rows = jax.device_get(self.rows())
        roomy = History._holding(rows, np.arange(int(self.used)), (wanted, size))
        return History(jax.device_put(roomy.chunks), self.used)

    def without(self, arms: Array) -> "History":
        """Turn the rows of the arms marked `[num_arms]` into padding."""
        return self._replace(chunks=without_arms(self.chunks, arms))

    def rows(self) -> Batch:
        """Return the whole buffer as one batch.

        Returns
        -------
        Batch
            Every row under its present weight, and padding of weight 0.
        """
        return unchunked(self.chunks)

    def log_likelihood(self, model: Model, z: Array) -> Array:
        """Return the log likelihood of all the rows, with no gradient."""
        return self.total(lambda chunk: model.log_likelihood(z, chunk), jnp.zeros(()))

    def total(self, function: Callable[[Batch], _T], start: _T) -> _T:
        """Add `function(chunk)` to `start` for each chunk in use."""

        def add(number: Array, total: _T) -> _T:
            chunk = jax.tree.map(
                lambda x: jax.lax.dynamic_index_in_dim(x, number, keepdims=False), self.chunks
            )
            result: _T = jax.tree.map(jnp.add, total, function(chunk))
            return result

        in_use = -(-max_over_runs(self.used) // self.chunks.weight.shape[1])
        total: _T = jax.lax.fori_loop(0, in_use, add, start)
        return total

    def differentiable_total(self, function: Callable[[_T, Batch], Array], point: _T) -> Array:
        """Add up `function(point, chunk)`, so that the sum can be differentiated once."""
        # Reverse mode cannot cross a loop of unknown length, so the loop sums the gradient
        # itself and a linear term hands it on.
        fixed = jax.lax.stop_gradient(point)
        value, gradient = self.total(
            lambda chunk: jax.value_and_grad(function)(fixed, chunk),
            (jnp.zeros(()), jax.tree.map(jnp.zeros_like, point)),
        )
        terms = jax.tree.map(lambda slope, x, at: (slope * (x - at)).sum(), gradient, point, fixed)
        total: Array = sum(jax.tree.leaves(terms), value)
        return total

    def log_posterior(self, model: Model, z: Array) -> Array:
        """Return the unnormalised log posterior density. It can be differentiated once.

        Parameters
        ----------
        model
            The reward model.
        z
            The latents as one unconstrained vector `[dim]`.

        Returns
        -------
        jax.Array
            The log prior plus the weighted log likelihood of the rows in use.
        """
        return model.log_prior(z) + self.differentiable_total(model.log_likelihood, z)


def histories(state: object) -> list[History]:
    """Return the histories that a state holds."""
    return parts_of_type(state, History)
