"""The rows, kept so that adding some, fading all and drawing a minibatch each touch only a few."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key, Numbers

_FADED = 1e-15  # the weight below which a discounted row is dropped
_LEAST_UNIT = 1e-100


def _column(numbers: Array, used: Array) -> History:
    """Keep a number for each row as a history's weights, so that an agent grows both alike."""
    nothing: Any = None
    return History(Batch(nothing, nothing, numbers), used)


class Store(NamedTuple):
    """Every row, and its share of the minibatches."""

    history: History
    shares: History
    """The running sum of the rows' shares, as far as the rows go."""
    total: Array
    """The last of those sums. To read it from them while adding a row would copy them all."""
    unit: Array
    """What the history's weights must be multiplied by: the fading since it was `settled`."""

    @classmethod
    def of(cls, history: History) -> "Store":
        """Return a store whose rows have no shares yet."""
        shares = _column(jnp.zeros(history.chunks.weight.shape), history.used)
        return cls(history, shares, jnp.zeros(()), jnp.ones(()))

    def _summed(self, count: Array) -> Array:
        """Return the total share of the first `count` rows."""
        return jnp.where(count > 0, self.shares.chunks.weight.ravel()[count - 1], 0.0)

    def extend(self, batch: Batch, share: Numbers, fade: Array | None) -> "Store":
        """Fade the old rows, and append the real ones of `batch` with their shares."""
        unit = self.unit if fade is None else jnp.maximum(self.unit * fade, _LEAST_UNIT)
        real = batch.weight > 0
        history = self.history.extend(batch._replace(weight=batch.weight / unit), None)
        sums = jnp.asarray(self.shares.chunks.weight)
        used = self.history.used
        running = self.total + jnp.cumsum(jnp.where(real, share, 0.0))
        place = jnp.where(real, used + jnp.cumsum(real) - 1, sums.size)
        sums = sums.at[jnp.divmod(place, sums.shape[1])].set(running, mode="drop")
        return Store(history, _column(sums, history.used), running[-1], unit)

    def with_shares(self, share: Numbers) -> "Store":
        """Give the rows new shares, in an array shaped like their weights."""
        sums = jnp.cumsum(share.ravel()).reshape(share.shape)
        return self._replace(shares=_column(sums, self.history.used), total=sums[-1, -1])

    def without_rows(self) -> "Store":
        """Return the rest of the store, for a loop to carry."""
        nothing: Any = None
        return self._replace(history=nothing)

    def settled(self, forgets: bool) -> History:
        """Return the rows under their true weights, without any that have faded away."""
        if not forgets:
            return self.history
        rows = self.history.rows()
        weight = self.unit * rows.weight
        kept = weight > _FADED
        index = jnp.flatnonzero(kept, size=len(kept)).reshape(self.history.chunks.weight.shape)
        real = jnp.arange(len(kept)).reshape(index.shape) < kept.sum()
        return History(take(rows, index)._replace(weight=weight[index] * real), kept.sum())

    def minibatch(self, size: int, key: Key) -> Batch:
        """Return rows whose weighted sums are unbiased for all the rows, or all if they fit.

        One row comes from each of `size` equal parts of the total share, so a row whose share
        exceeds two of them is in every minibatch.
        """
        rows = self.history.rows()
        used = self.history.used
        size = min(size, len(rows.weight))
        place = jnp.arange(size)
        part = self.total / size
        point = (place + random.uniform(key, (size,))) * part
        depth = len(rows.weight).bit_length()

        def bisect(level: Array, count: Array) -> Array:
            more = count + (1 << (depth - 1 - level))
            return jnp.where((more < used) & (self._summed(more) <= point), more, count)

        whole = used <= size
        index = jax.lax.fori_loop(jnp.where(whole, depth, 0), depth, bisect, jnp.zeros_like(place))
        share = self._summed(index + 1) - self._summed(index)
        times = jnp.where(whole, 1.0, jnp.where(share > 0, part / share, 0.0))
        drawn: Batch = take(rows, jnp.where(whole, place, index))
        return drawn._replace(weight=self.unit * times * drawn.weight)
