"""A list that is read from the top, up to the first click."""

import jax
import jax.numpy as jnp
import numpy.typing as npt
from jax import Array

from ppl_bandits.envs.base import Environment
from ppl_bandits.envs.bernoulli import Bernoulli
from ppl_bandits.rounds import Batch, Candidates, Choice, Offer, Rows, Score
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import Key


class ScannedList(Candidates):
    """Candidates for a list that is worth its chance of a click, in whatever order."""

    def __init__(self, num_arms: int, size: int) -> None:
        super().__init__(jnp.arange(num_arms), pick=size)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Compare with the list of the most attractive candidates."""
        log_no_click = jnp.log1p(-value(self.rows))
        best = -jax.lax.top_k(-log_no_click, self.pick)[0].sum()
        played = log_no_click[choice.position].sum()
        # The same members in another order may round to a higher sum.
        return -jnp.expm1(played), -jnp.expm1(jnp.minimum(best, played))


class Cascade(Environment[None]):
    """A user scans a list of `size` arms from the top, and stops at the first click.

    The arms before the click pay 0, and the clicked one pays 1. Those after it were not seen, and
    teach nothing. A list is worth its chance of a click, `1 - prod(1 - rates[arms])`.

    Parameters
    ----------
    rates
        Each arm's chance of a click if it is seen, from 0 to 1.
    size
        How many arms a list holds.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Cascade([0.1, 0.2, 0.3, 0.4], size=2).num_arms
    4
    """

    coins: Bernoulli
    size: int
    num_arms: int

    def __init__(self, rates: npt.ArrayLike, size: int) -> None:
        self.coins = Bernoulli(rates)
        self.num_arms = self.coins.num_arms
        self.size = check_integer("size", size, 1, self.num_arms)

    def offer(self, world: None, step: Array, key: Key) -> tuple[None, Offer]:
        """Offer the lists of all the arms."""
        return world, ScannedList(self.num_arms, self.size)

    def value(self, world: None, rows: Rows) -> Array:
        """Return each row's chance of a click if it is seen."""
        return self.coins.value(world, rows)

    def reward(self, world: None, rows: Rows, key: Key) -> Array:
        """Draw whether each row would be clicked if it were seen."""
        return self.coins.reward(world, rows, key)

    def respond(self, world: None, offer: Offer, choice: Choice, key: Key) -> tuple[None, Batch]:
        """Show the rewards down to the first click."""
        clicks = self.reward(world, choice.rows, key)
        seen = clicks.cumsum() == clicks
        return world, Batch(choice.rows, clicks * seen, seen.astype(float))
