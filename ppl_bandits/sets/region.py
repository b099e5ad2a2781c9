"""An offer whose features may be any point of a convex set."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.monotone import is_monotone_in_affine
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely, take
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.sets.convex import ConvexSet

_NO_PROOF = (
    "Over a convex set, {} must be proved to rise with an affine form in `features`, as "
    "features @ w or its sigmoid does, and this one is not. {}, or offer a finite list of "
    "candidates."
)
_SCORE = _NO_PROOF.format(
    "the policy's score",
    "A confidence bound, an optimistic draw or the mean of a nonlinear value never is. Use "
    "Thompson with such a model",
)
_VALUE = _NO_PROOF.format("the environment's value", "Write it so")


class Region(Candidates):
    """Arms that can each be played with any point of the convex set `points` as their features.

    The other parameters are as for `Candidates`; by default there is one arm. `maximise` and
    `worth` are exact, and refuse a function that is not proved to rise with an affine form.
    """

    points: ConvexSet

    def __init__(
        self, points: ConvexSet, arm: Any = (0,), context: Any = None, eligible: Any = None
    ) -> None:
        check_set(points)
        self.points = jax.tree.map(jnp.asarray, points)
        super().__init__(arm, context, jnp.tile(self.points.center, (len(arm), 1)), eligible)

    def _best_points(self, score: Score, key: Array, refusal: str) -> Array:
        """Return each arm's best point. The gradient anywhere is along the affine form."""
        rows = self.rows
        first = take(rows, slice(1))
        if not is_monotone_in_affine(lambda x: score(first._replace(features=x)), first.features):
            raise ValueError(refusal)

        def at(points: Array) -> Array:
            return score(rows._replace(features=points)).astype(float)

        slope = jax.grad(lambda points: at(points).sum())(rows.features)
        # Where the score is flat, a random direction breaks the tie.
        direction = jnp.where(slope == 0, 1e-100 * random.normal(key, slope.shape), _scaled(slope))
        points = jax.vmap(self.points.furthest)(_scaled(direction))
        # A saturated link looks flat too, and then the centre is as good as any point.
        return rarely(
            (slope == 0).all(-1).any(),
            lambda: jnp.where((at(points) < at(rows.features))[:, None], rows.features, points),
            points,
        )

    def maximise(self, score: Score, key: Array, explore: Array | bool = False) -> Choice:
        """Find each arm's best point, and pick the best of those."""
        key_ties, key_point, key_arm = random.split(key, 3)
        points = self._best_points(score, key_ties, _SCORE)
        blind = ~jnp.isfinite(points).all()
        points = rarely(
            blind | explore,
            lambda: jnp.broadcast_to(self.points.sample(key_point), points.shape),
            points,
        )
        offer = Candidates(self.arm, self.context, points, self.eligible)
        choice = offer.maximise(score, key_arm, blind | explore)
        return choice._replace(blind=choice.blind | blind)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Return the value of the point played, and of the best point of any eligible arm."""
        points = self._best_points(value, random.key_from_seed(0), _VALUE)
        rows: Rows = self.rows._replace(features=points)
        played = jnp.where(self.eligible[choice.position], value(choice.rows), -jnp.inf)
        return played.sum(), jnp.where(self.eligible, value(rows), -jnp.inf).max()


def _scaled(directions: Array) -> Array:
    return directions / jnp.abs(directions).max(-1, keepdims=True)


def check_set(points: object) -> None:
    """Raise unless `points` is a convex set."""
    if not isinstance(points, ConvexSet):
        raise ValueError(f"Pass a convex set such as pb.sets.Ball(3), but got {points!r}.")
