"""Worlds that wrap another, and the one that reveals more than was played."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.envs.base import Environment, WorldT, check_environment, with_positions
from ppl_bandits.envs.cascade import ScannedList
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.labels import check_unlabelled
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Candidates, Choice, LevelCounts, Offer, Rows
from ppl_bandits.sets.region import Region
from ppl_bandits.sets.solved_slates import is_played
from ppl_bandits.types import Columns, Key, Numbers


class Wrapper(Environment[WorldT]):
    """A world that passes every call on to an inner one."""

    env: Environment[WorldT]

    @property  # type: ignore[misc]
    def num_arms(self) -> int:  # type: ignore[override]
        """The inner world's arms."""
        return self.env.num_arms

    def _level_counts(self) -> LevelCounts:
        return self.env._level_counts()

    def _in_slates(self, size: int | None) -> Environment[WorldT]:
        sized = copy.copy(self)
        vars(sized).update(env=self.env._in_slates(size))
        return sized

    def _values_slates(self) -> bool | None:
        return self.env._values_slates()

    def init(self, key: Key) -> WorldT:
        """Draw the inner world."""
        return self.env.init(key)

    def offer(self, world: WorldT, step: Array, key: Key) -> tuple[WorldT, Offer]:
        """Pass on the inner world's offer, which must be a list of candidates."""
        world, offer = self.env.offer(world, step, key)
        if not isinstance(offer, Candidates) or isinstance(offer, Region):
            raise ValueError(
                f"{type(self).__name__} needs a world that offers a list of candidates."
            )
        return world, offer

    def value(self, world: WorldT, rows: Rows) -> Array:
        """Return the inner world's values."""
        return self.env.value(world, rows)

    def reward(self, world: WorldT, rows: Rows, key: Key) -> Columns:
        """Draw the inner world's rewards."""
        return self.env.reward(world, rows, key)

    def renew(self, world: WorldT, key: Key) -> tuple[WorldT, Array | None]:
        """Let the inner world replace its arms."""
        return self.env.renew(world, key)

    def respond(
        self, world: WorldT, offer: Offer, choice: Choice, key: Key
    ) -> tuple[WorldT, Batch]:
        """Let the inner world end the round."""
        return self.env.respond(world, offer, choice, key)


class SideObservations(Wrapper[WorldT]):
    """Playing an arm of `env` also reveals a reward of each eligible neighbour.

    Only the arms played count for regret. In a `Cascade`, an arm that was not seen reveals nothing.

    Parameters
    ----------
    env
        A world that offers a list of candidates.
    graph
        Booleans `[num_arms, num_arms]`. `graph[i, j]` is true if playing arm i reveals arm j.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> chain = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    >>> pb.envs.SideObservations(pb.envs.Bernoulli([0.1, 0.2, 0.3]), chain).num_arms
    3
    """

    graph: Numbers
    most_neighbours: int

    def __init__(self, env: Environment[WorldT], graph: npt.ArrayLike) -> None:
        check_unlabelled("graph", graph)
        self.env = check_environment(env)
        edges = as_array("graph", graph)
        count = env.num_arms
        if edges.shape != (count, count):
            raise ValueError(
                f"graph needs a row and a column for each of the {count} arms, but has shape "
                f"{edges.shape}. Pass an adjacency matrix."
            )
        if not np.isin(edges, (0, 1)).all():
            raise ValueError("graph must hold only 0 and 1, or booleans: an edge has no weight.")
        self.graph = edges.astype(bool) & ~np.eye(count, dtype=bool)
        self.most_neighbours = int(self.graph.sum(1).max())

    def respond(
        self, world: WorldT, offer: Offer, choice: Choice, key: Key
    ) -> tuple[WorldT, Batch]:
        """Add a row for each neighbour to what the inner world shows."""
        assert isinstance(offer, Candidates)
        if choice.rows.slate is not None:
            raise ValueError(
                "SideObservations reveals the rewards of single arms, but this world has one "
                "reward for a whole slate. Leave it out."
            )
        after, shown = self.env.respond(world, offer, choice, key)
        width = min(len(offer.arm), self.most_neighbours * len(choice.position))
        if not width:
            return after, shown
        played = is_played(choice)
        if isinstance(offer, ScannedList):
            played = jnp.asarray(shown.weight)[: offer.pick] > 0
        revealed = self.graph[choice.rows.arm[:, None], offer.arm] & played[:, None]
        seen = (revealed.any(0) & offer.eligible).at[choice.position].min(~played)
        # Padding repeats a row that was played, with weight 0.
        first = jnp.where(played[0], choice.position[0], offer.eligible.argmax())
        (neighbours,) = jnp.nonzero(seen, size=width, fill_value=first)
        rows = take(offer.rows, neighbours)
        rewards = self.env.reward(world, with_positions(rows), random.fold_in(key, -1))
        side = Batch(rows, rewards, (jnp.arange(width) < seen.sum()).astype(float))
        return after, jax.tree.map(lambda *parts: jnp.concatenate(parts), shown, side)
