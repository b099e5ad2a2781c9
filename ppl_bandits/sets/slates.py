"""Sets of arms that are worth less together than apart."""

import itertools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.modeling.reading.discovery import shaped
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.sets.convex import finite
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.tracing.primitives.indices import stays_in_bounds
from ppl_bandits.types import Key, Numbers

Worth = Callable[[Array, Rows], ArrayLike]
"""The worth of a set, given its members' values and rows."""

MAX_SIZE = 64
_MAX_ENUMERATED = 1000


class Coverage(eqx.Module):
    """The expected weight of the topics that at least one member of a set covers.

    An arm covers a topic with probability `value * covers[arm, topic]`, independently of the
    others. A value is clipped to [0, 1].

    Parameters
    ----------
    covers
        Probabilities `[num_arms, topics]`.
    weights
        Each topic's weight; 1 by default.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> worth = pb.sets.Coverage([[1, 0], [1, 0], [0, 1]], weights=[2, 1])
    >>> worth.weights
    array([2., 1.])
    """

    covers: Numbers
    weights: Numbers

    def __init__(self, covers: npt.ArrayLike, weights: npt.ArrayLike | None = None) -> None:
        self.covers = finite("covers", covers, 2)
        topics = self.covers.shape[1]
        self.weights = np.ones(topics) if weights is None else finite("weights", weights, 1)
        if ((self.covers < 0) | (self.covers > 1)).any():
            raise ValueError("covers must hold probabilities, from 0 to 1.")
        if len(self.weights) != topics or (self.weights < 0).any():
            raise ValueError(
                f"weights must give each of the {topics} topics a number of at least 0."
            )

    def __call__(self, values: Array, rows: Rows) -> Array:
        """Return the worth of the set of `rows`."""
        chances = jnp.clip(values, 0, 1)[:, None] * jnp.asarray(self.covers)[rows.arm]
        return jnp.sum(self.weights * (1 - (1 - chances).prod(0)))


def trace_worth(worth: Worth, rows: Rows, size: int, num_arms: int) -> tuple[Traced, ...]:
    """Trace `worth` for sets of 1 to `size` rows like these."""
    check_integer("With a worth, size", size, 1, MAX_SIZE)
    rows = Rows(rows.arm, rows.context, rows.features)
    if not callable(worth):
        raise ValueError(f"worth must be a function of (values, rows), but got {worth!r}.")
    if isinstance(worth, Coverage) and len(worth.covers) != num_arms:
        raise ValueError(
            f"covers needs a row for each of the {num_arms} arms, but has {len(worth.covers)}."
        )
    own = jax.tree.map(np.array, worth) if isinstance(worth, Coverage) else isolated(worth)

    def checked(values: Array, rows: Rows) -> Array:
        result = jnp.asarray(own(values, rows), float)
        if result.shape:
            raise ValueError(
                f"worth must return one number for a set, but gave shape {result.shape}."
            )
        return result

    return tuple(
        Traced(checked, jax.ShapeDtypeStruct((count,), float), shaped(rows, count))
        for count in range(1, size + 1)
    )


class Slate(Candidates):
    """Candidates whose set is built greedily, by the worth that each next member adds.

    For a monotone submodular worth, the result is within 1 - 1/e of the best set.
    """

    worths: tuple[Traced, ...]
    """As from `trace_worth`."""

    def __init__(self, offer: Candidates, worths: tuple[Traced, ...]) -> None:
        super().__init__(offer.arm, offer.context, offer.features, offer.eligible, pick=len(worths))
        self.worths = worths

    def _scores(self, score: Score) -> Array:
        if self._by_position(score) is not None:
            raise ValueError(
                "A worth values a set, which has no positions, but the model reads position. Leave "
                "worth out, or write the whole slate's value in a model that names `slate`."
            )
        return score(self.rows).astype(float)

    def _of(self, values: Array, members: Array) -> Array:
        worth = self.worths[len(members) - 1]
        values, rows = take((values, self.rows._replace(position=None)), members)
        return jnp.where(stays_in_bounds(worth, values, rows), worth(values, rows), jnp.nan)

    def _greedy(self, values: Array, key: Key, explore: Array | bool) -> tuple[Array, Array]:
        members = jnp.zeros(0, int)
        free = self.eligible
        blind = jnp.array(False)
        for place in range(self.pick):
            larger = jax.vmap(jnp.append, in_axes=(None, 0))(members, jnp.arange(len(values)))
            worths = jax.vmap(self._of, in_axes=(None, 0))(values, larger)
            blind |= (jnp.isnan(worths) & free).any()
            best = fair_top(
                random.fold_in(key, place), jnp.where(blind | explore, 0.0, worths), free
            )
            members = jnp.append(members, best)
            free = free.at[best].set(False)
        return members, blind

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Score every candidate once, and add the best next member until the set is full."""
        members, blind = self._greedy(self._scores(score), key, explore)
        return self._choice(members, blind)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Compare with the best set, or with the greedy one where there are over 1,000 sets."""
        values = self._scores(value)

        def of(members: Array) -> Array:
            return jnp.where(self.eligible[members].all(), self._of(values, members), -jnp.inf)

        if math.comb(len(values), self.pick) > _MAX_ENUMERATED:
            greedy, _ = self._greedy(values, random.key_from_seed(0), explore=False)
            return of(choice.position), of(greedy)
        sets = jnp.array(list(itertools.combinations(range(len(values)), self.pick)))
        return of(choice.position), jax.vmap(of)(sets).max()
