"""A world in which a decision plays several of another world's candidates."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.envs.base import Environment, WorldT, check_environment, with_positions
from ppl_bandits.envs.cascade import ScannedList
from ppl_bandits.envs.wrappers import Wrapper
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Candidates, Choice, Offer
from ppl_bandits.sets.slates import Slate, Worth, trace_worth
from ppl_bandits.sets.solved_slates import HostSolver, SolvedSlates, SolvedWholeSlates, is_played
from ppl_bandits.sets.solvers import Solver, check_solver
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.tracing.reads import affects_result
from ppl_bandits.types import Key

NEEDS_SIZE = (
    "This world values whole slates, which all hold the same number of arms. Give Slates that size "
    "beside solve."
)


class Slates(Wrapper[WorldT]):
    """Each decision plays several of the candidates of `env`, and sees a reward for each.

    If the world's values depend on `position`, regret is against the best assignment of arms to
    positions. If they depend on `slate`, there is one reward for the whole slate.

    Parameters
    ----------
    env
        A world that offers a list of candidates.
    size
        How many to play. With `solve` and a reward for each arm, it may be left out.
    worth
        By default the members' values add up. Otherwise a monotone submodular function
        `worth(values, rows)` of a set's values and rows, such as `sets.Coverage`, for up to 64
        members. A policy builds its set greedily under one draw. Regret is against the best
        set, or against the greedy set under the true values where there are over 1,000 sets.
    solve
        Any Python function that picks a slate. It gets a NumPy array with a value for each
        eligible candidate, in their order, as in `Agent.choose_slate`, and returns the indices of
        those to play. Regret is against its answer to the true values. A policy explores by handing
        it shuffled scores, or random numbers within the range of the world's values. It is never
        called by two threads at once.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> coins = pb.envs.Bernoulli([0.1, 0.2, 0.3, 0.4])
    >>> pb.envs.Slates(coins, size=2).num_arms
    4
    >>> def one_of_each_pair(values):
    ...     return [values[:2].argmax(), 2 + values[2:].argmax()]
    >>> env = pb.envs.Slates(coins, solve=one_of_each_pair)
    """

    size: int | None
    worth: Worth | None
    solve: Solver | None = eqx.field(static=True)

    def __init__(
        self,
        env: Environment[WorldT],
        size: int | None = None,
        worth: Worth | None = None,
        *,
        solve: Solver | None = None,
    ) -> None:
        check_environment(env)
        if solve is None and size is None:
            raise ValueError("Slates needs a size, or a function `solve` that picks each slate.")
        if solve is not None:
            check_solver(solve)
            if worth is not None:
                raise ValueError("worth and solve both decide what a slate holds. Choose one.")
        self.size = None if size is None else check_integer("size", size, 1, env.num_arms)
        self.env = env._in_slates(self.size)
        self.worth = worth
        self.solve = solve

    def offer(self, world: WorldT, step: Array, key: Key) -> tuple[WorldT, Offer]:
        """Offer the slates of the inner world's candidates."""
        world, one = super().offer(world, step, key)
        assert isinstance(one, Candidates)
        if isinstance(one, ScannedList | SolvedSlates | WholeSlates):
            raise ValueError(
                "Slates needs a world of single arms, but this one has slates of its own. Play it "
                "as it is."
            )
        several = Candidates(one.arm, one.context, one.features, one.eligible, self.size or 1)
        is_whole = self._reads_slates(world, WholeSlates(several))
        if self.solve is not None:
            if is_whole and self.size is None:
                raise ValueError(NEEDS_SIZE)
            kind = SolvedWholeSlates if is_whole else SolvedSlates
            solver = HostSolver(self.solve, self.size)
            return world, kind(one, solver, lambda rows: self.value(world, with_positions(rows)))
        if self.worth is not None:
            if is_whole:
                raise ValueError("This world values whole slates by itself. Leave worth out.")
            return world, Slate(one, trace_worth(self.worth, one.rows, several.pick, self.num_arms))
        return world, WholeSlates(several) if is_whole else several

    def _reads_slates(self, world: WorldT, offer: WholeSlates) -> bool:
        """Tell whether the inner world values whole slates."""
        if (known := self.env._values_slates()) is not None:
            return known
        rows = with_positions(offer.rows)
        assert rows.slate is not None
        try:
            return affects_result(lambda x: self.value(world, rows._replace(slate=x)), rows.slate)
        except Exception:  # the features of a slate have one more axis than an arm's
            return False

    def respond(
        self, world: WorldT, offer: Offer, choice: Choice, key: Key
    ) -> tuple[WorldT, Batch]:
        """Let the inner world end the round, and hide what it shows of a solver's padding."""
        if self.size is not None:
            return super().respond(world, offer, choice, key)
        # The inner world may show other rows too. Its padding is then told by the position.
        if choice.rows.position is not None:
            numbered = choice.rows._replace(position=jnp.arange(len(choice.position)))
            choice = choice._replace(rows=numbered)
        world, batch = super().respond(world, offer, choice, key)
        batch = jax.tree.map(jnp.asarray, batch)
        count = len(batch.weight)
        if batch.rows.position is None and count != len(choice.position):
            raise ValueError(
                "With solve and no size, a choice ends in padding, which is told by its position. "
                "Have the environment's respond keep the `position` of the rows that it returns."
            )
        position = jnp.arange(count) if batch.rows.position is None else batch.rows.position
        real = position < is_played(choice).sum()
        copied = take(batch, jnp.where(real, jnp.arange(count), 0))
        return world, copied._replace(weight=batch.weight * real)
