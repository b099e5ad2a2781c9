"""Reserves shares of the decisions for some arms. In a slate, such an arm comes first."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.rounds import Candidates
from ppl_bandits.types import Numbers

Holdout = tuple[Numbers, Numbers] | None
"""The slots of the arms for which traffic is reserved, and their shares."""


class Reserved(NamedTuple):
    """A holdout in one offer."""

    shares: Array
    """For each candidate. An arm that is not on offer has none."""
    most: int
    """How many candidates can have one."""

    @classmethod
    def of(cls, offer: Candidates, holdout: Holdout) -> "Reserved | None":
        """Find the holdout's arms among the candidates."""
        if holdout is None:
            return None
        slots, shares = holdout
        own = ((offer.arm[:, None] == slots) * shares).sum(-1) * offer.eligible
        return cls(own, min(len(slots), len(own)))

    def applied(self, chosen: Array, lot: Array) -> tuple[Array, Array]:
        """Return what a decision plays, and whether its uniform `lot` fell to the holdout."""
        drawn = (self.shares.cumsum() <= lot).sum()
        held = drawn < len(self.shares)
        return jnp.where(held, _led_by(drawn, chosen), chosen), held

    def mean(self, of_played: Callable[[Array], Array], chosen: Array) -> Array:
        """Return the mean of a function of what a decision plays, over its lot."""
        shares, arms = jax.lax.top_k(self.shares, self.most)
        held = jax.vmap(lambda first: of_played(_led_by(first, chosen)))(arms)
        unheld = (1 - shares.sum()) * of_played(chosen)
        return unheld + jnp.where(shares > 0, shares * held, 0.0).sum()

    def chances(self, tallied: Array, share: Array | float, eligible: Array) -> Array:
        """Do as `chances_of`, for decisions that have then met the holdout."""
        pick = tallied.shape[1]
        unheld = (1 - self.shares.sum()) * chances_of(tallied, share, eligible)
        if pick == 1:
            return self.shares + unheld

        def behind(first: Array) -> Array:
            rest = jax.vmap(_led_by, (None, 0))(first, tallied)[:, 1:]
            return chances_of(rest, share, eligible.at[first].set(False))

        shares, arms = jax.lax.top_k(self.shares, self.most)
        later = jnp.tensordot(shares, jax.vmap(behind)(arms), 1)
        return unheld + jnp.concatenate([self.shares[None], later])


def chances_of(tallied: Array, share: Array | float, eligible: Array) -> Array:
    """Return each candidate's chance `[pick, candidates]` of being in each position.

    `tallied` holds decisions `[draws, pick]`. The `share` that is made at random counts exactly.
    """
    draws, pick = tallied.shape
    wins = jnp.zeros((pick, eligible.size)).at[jnp.arange(pick), tallied].add(1.0)
    return (1 - share) * (wins / draws) + share * eligible / eligible.sum()


def _led_by(first: Array, chosen: Array) -> Array:
    """Put a candidate first. The others keep their order, and the last may drop out."""
    if len(chosen) == 1:
        return first[None]
    places = jnp.arange(len(chosen))
    own = jnp.where(chosen == first, places, len(chosen)).min()
    return jnp.where(places <= own, jnp.roll(chosen, 1), chosen).at[0].set(first)
