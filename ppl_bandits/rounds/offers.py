"""What a round lets a policy choose from, and what it chose."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top
from ppl_bandits.numerics.batching import size_of, take
from ppl_bandits.rounds.assignments import best_assignment
from ppl_bandits.rounds.rows import Rows, Score
from ppl_bandits.tracing.reads import affects_result
from ppl_bandits.types import Columns, Key


class Choice(NamedTuple):
    """A decision, as `Offer.maximise` returns it.

    Attributes
    ----------
    rows
        The rows played, in the order in which they are shown.
    position
        The place of each of those rows among the candidates. Where a solver picks any number of
        them, -1 marks a row that is only padding.
    blind
        True if a score was NaN, so that the choice was made at random, or from a part of a set.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> pb.extend.Choice(pb.extend.Rows(np.array([7])), position=np.array([0])).blind
    False
    """

    rows: Rows
    position: Array
    blind: Array | bool = False


class Offer(eqx.Module):
    """What a round lets a policy choose from, together with the way to maximise over it.

    `Candidates` is the usual kind. A new kind gives `rows`, `playable`, `maximise` and `worth`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> def choose_lowest_arm(offer: pb.extend.Offer, key):
    ...     return offer.maximise(lambda rows: -1.0 * rows.arm, key)
    """

    @property
    @abc.abstractmethod
    def rows(self) -> Rows:
        """Rows on offer, which the engine checks against the model."""

    @property
    @abc.abstractmethod
    def playable(self) -> Array:
        """Whether a decision is possible at all."""

    @abc.abstractmethod
    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Make the best decision under `score`, or a uniformly random one if `explore`.

        Parameters
        ----------
        score
            A function that gives a number `[rows]` to any `Rows` with the round's context.
        key
            A JAX random key, for breaking ties and for exploring.
        explore
            Whether to ignore the scores and decide at random.

        Returns
        -------
        Choice
            The rows to play.
        """

    @abc.abstractmethod
    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Return the worth of `choice` under the true `value`, and that of the best decision.

        Parameters
        ----------
        value
            A function that gives the true expected reward `[rows]` of any `Rows`.
        choice
            The decision that was made.

        Returns
        -------
        tuple of jax.Array
            Two numbers, whose difference is the regret of the round.
        """


class Candidates(Offer):
    """A list of candidates, padded to the same length in every round.

    Parameters
    ----------
    arm
        Integers `[candidates]`: each candidate's arm. They may be a few of very many arms.
    context
        An array or a dict of arrays for the occasion, with no leading axis of candidates.
    features
        An array or a dict of arrays `[candidates, ...]`.
    eligible
        Booleans `[candidates]`; all true by default. An ineligible entry is never played, but
        it is scored, so it must hold valid inputs.
    pick
        How many candidates a decision plays. Their values add up. With several, each row has a
        `position`, and a score that reads it gets the best assignment of candidates to positions.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> offer = pb.extend.Candidates(np.array([4, 7, 9]), eligible=np.array([True, False, True]))
    >>> offer.arm.tolist()
    [4, 7, 9]
    """

    arm: Array
    context: Columns | None
    features: Columns | None
    eligible: Array
    pick: int = eqx.field(static=True)

    def __init__(
        self,
        arm: npt.ArrayLike,
        context: object = None,
        features: object = None,
        eligible: npt.ArrayLike | None = None,
        pick: int = 1,
    ) -> None:
        self.arm = jnp.asarray(arm)
        self.context = _arrays(context)
        self.features = _arrays(features)
        self.eligible = jnp.asarray(
            jnp.ones(self.arm.shape) if eligible is None else eligible, dtype=bool
        )
        self.pick = pick
        if self.arm.ndim != 1 or not jnp.issubdtype(self.arm.dtype, jnp.integer):
            raise ValueError(
                f"Candidates needs integer arms of shape [candidates], but got {self.arm.dtype} "
                f"of shape {self.arm.shape}. To offer every arm, pass jnp.arange(num_arms)."
            )
        count = self.arm.size
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.features)]
        if self.eligible.shape != (count,) or any(shape[:1] != (count,) for shape in shapes):
            raise ValueError(
                f"Candidates got {count} arms, but eligible has shape {self.eligible.shape} and "
                f"features {shapes}. Give each of them one entry for every candidate."
            )
        if not 1 <= pick <= count:
            raise ValueError(f"pick must be from 1 to the {count} candidates, but got {pick}.")

    @property
    def rows(self) -> Rows:
        """One row for each candidate, in the first position."""
        count = self.arm.size
        context = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), self.context)
        position = None if self.pick == 1 else jnp.zeros(count, int)
        return Rows(self.arm, context, self.features, position)

    @property
    def _scored(self) -> Array:
        """Which of the rows that `maximise` scores together are eligible."""
        return self.eligible

    @property
    def _checked(self) -> Rows:
        """The rows whose indices must be in range for a model."""
        return self.rows

    @property
    def _work(self) -> int:
        """About how many numbers one decision reads."""
        return size_of(self.rows) + (self.pick - 1) * self.arm.size

    def _at(self, position: Array) -> Rows:
        """Return one row for each candidate, in this position."""
        return self.rows._replace(position=jnp.full(self.arm.size, position))

    def _by_position(self, score: Score) -> Array | None:
        """Return the scores `[pick, candidates]`, or None if the position does not matter."""

        def at(position: Array) -> Array:
            return jnp.asarray(score(self._at(position)), float)

        if self.pick == 1 or not affects_result(at, np.int64(0)):
            return None
        return jax.vmap(at)(jnp.arange(self.pick))

    def _choice(self, index: Array, blind: Array | bool) -> Choice:
        """Return the decision that plays these candidates, in this order."""
        rows = take(self.rows, index)
        if self.pick > 1:
            rows = rows._replace(position=jnp.arange(len(index)))
        return Choice(rows, index, blind)

    @property
    def playable(self) -> Array:
        """Whether enough candidates are eligible."""
        return self.eligible.sum() >= self.pick

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Pick the best eligible candidates, breaking ties at random."""
        by_position = self._by_position(score)
        scores = score(self.rows) if by_position is None else by_position
        blind = (jnp.isnan(scores) & self.eligible).any()
        scores = jnp.where(blind | explore, 0.0, scores)
        if by_position is None:
            return self._choice(fair_top(key, scores, self.eligible, self.pick), blind)
        return self._choice(best_assignment(key, scores, self.eligible), blind)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Return the sums of values; an ineligible candidate is worth minus infinity."""
        if (by_position := self._by_position(value)) is not None:
            values = jnp.where(self.eligible, by_position, -jnp.inf)
            is_nan = jnp.isnan(values)
            key = random.key_from_seed(0)
            index = best_assignment(key, jnp.where(is_nan, 0.0, values), self.eligible)
            positions = jnp.arange(self.pick)
            played = values[positions, choice.position].sum()
            most = jnp.maximum(values[positions, index].sum(), played)  # which may tie with it
            return played, jnp.where(is_nan.any(), jnp.nan, most)
        values = jnp.where(self.eligible, value(self.rows), -jnp.inf)
        best = values.max() if self.pick == 1 else jax.lax.top_k(values, self.pick)[0].sum()
        return values[choice.position].sum(), best


def _arrays(tree: object) -> Columns | None:
    arrays: Columns | None = jax.tree.map(
        jnp.asarray, tree, is_leaf=lambda x: isinstance(x, list | tuple)
    )
    return arrays
