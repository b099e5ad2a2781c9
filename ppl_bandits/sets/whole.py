"""An offer of slates that are valued as a whole, by a model that names `slate`."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.argmax import fair_top
from ppl_bandits.numerics.batching import size_of, take
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.rounds.slates import filled
from ppl_bandits.types import Key, Numbers

MOST_LISTED = 2000
"""Up to so many slates, counting each order, all are valued. Past that, they are searched."""
_MOST_SWEEPS = 8
_TIE = 1e-12  # as a share of a score: a sum's rounding must not favour one order of its terms


def most_listed(size: int) -> int:
    """Return the most candidates among which all the slates of this size are valued."""
    return next(n for n in itertools.count() if math.perm(n + 1, size) > MOST_LISTED)


class WholeSlates(Candidates):
    """Every ordered choice of `pick` different candidates. A decision plays one, as one row."""

    def __init__(self, offer: Candidates) -> None:
        super().__init__(offer.arm, offer.context, offer.features, offer.eligible, offer.pick)

    def rows_of(self, members: Numbers) -> Rows:
        """Return the row of each slate, given its places `[slates, pick]` among the candidates."""
        slate, features = take((self.arm, self.features), members)
        context = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(slate), *x.shape)), self.context)
        return Rows(slate[:, 0], context, features, slate=slate)

    @property
    def rows(self) -> Rows:
        """For each candidate, the slate that has it in every place."""
        return filled(super().rows, self.pick)

    @property
    def _is_listed(self) -> bool:
        return self.arm.size <= most_listed(self.pick)

    @property
    def _scored(self) -> Array:
        if not self._is_listed:
            return self.eligible
        return self.eligible[self._listed()].all(-1)

    @property
    def _work(self) -> int:
        return size_of(self.rows) // self.arm.size * self._scored.size

    def _listed(self) -> Array:
        return jnp.asarray(list(itertools.permutations(range(self.arm.size), self.pick)))

    @property
    def _checked(self) -> Rows:
        """Slates that could be played: all, or some with each candidate in each place.

        A model need have no value for an arm that meets itself, as in `rows`.
        """
        real = jnp.argsort(~self.eligible, stable=True)
        in_turn = jnp.arange(self.arm.size)[:, None] + jnp.arange(self.pick)
        slates = real[in_turn % self.eligible.sum().clip(1)]
        if self._is_listed:
            slates = jnp.where(self._scored[:, None], self._listed(), slates[0])
        return self.rows_of(slates)

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Value every slate if they are few, and else search greedily with swaps."""
        key_random, key_ties = random.split(key)
        at_random = fair_top(key_random, jnp.zeros(self.arm.size), self.eligible, self.pick)
        if self._is_listed:
            best, _, blind = self._best_of(self._listed(), score, key_ties)
        else:
            best, blind = self._searched(at_random, score, key_ties)
        members = jnp.where(blind | explore, at_random, best)
        return Choice(self.rows_of(members[None]), members, blind)

    def _best_of(self, slates: Array, score: Score, key: Key) -> tuple[Array, Array, Array]:
        """Return the best eligible slate, its score, and whether any score was NaN."""
        eligible = self.eligible[slates].all(-1)
        scores = score(self.rows_of(slates)).astype(float)
        known = jnp.where(eligible & ~jnp.isnan(scores), scores, -jnp.inf)
        tied = ~_is_higher(known.max(), known)
        best = fair_top(key, tied.astype(float), eligible)[0]
        return slates[best], known[best], (jnp.isnan(scores) & eligible).any()

    def _searched(self, start: Array, score: Score, key: Key) -> tuple[Array, Array]:
        """Give each place in turn its best candidate, until no place can gain.

        A model values only full slates, so the first sweep fills the places of a random one.
        """
        everyone = jnp.arange(self.arm.size)[:, None]

        def improved(state: tuple[Array, ...]) -> tuple[Array, ...]:
            members, held, blind, turn, idle = state
            place = turn % self.pick
            # A candidate that is already a member trades places with the one that it replaces.
            traded = jnp.where(members == everyone, members[place], members)
            slates = traded.at[:, place].set(everyone[:, 0])
            best, highest, any_nan = self._best_of(slates, score, random.fold_in(key, turn))
            gains = _is_higher(highest, held)
            return (
                jnp.where(gains, best, members),
                jnp.where(gains, highest, held),
                blind | any_nan,
                turn + 1,
                jnp.where(gains, 1, idle + 1),
            )

        def may_gain(state: tuple[Array, ...]) -> Array:
            *_, turn, idle = state
            return (idle < self.pick) & (turn < _MOST_SWEEPS * self.pick)

        zero = jnp.zeros((), int)
        first: tuple[Array, ...] = start, jnp.array(-jnp.inf), jnp.array(False), zero, zero
        members, _, blind, _, _ = jax.lax.while_loop(may_gain, improved, first)
        return members, blind

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Compare with the best slate, or where they are searched, with the best one found."""
        best = self.maximise(value, random.key_from_seed(0))
        played, found = value(self.rows_of(jnp.stack([choice.position, best.position])))
        played = jnp.where(self.eligible[choice.position].all(), played, -jnp.inf)
        return played, jnp.where(best.blind, jnp.nan, jnp.maximum(played, found))


def _is_higher(score: Array, other: Array) -> Array:
    margin = jnp.where(jnp.isfinite(score), _TIE * jnp.abs(score), 0.0)
    return score - margin > other
