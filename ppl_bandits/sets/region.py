"""An offer whose features may be any point of a convex set."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.modeling.proofs.monotone import uphill
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.types import Key, Numbers

_NO_PROOF = (
    "Over a convex set, {} must be proved to rise with an affine form in `features`, as "
    "features @ w does, alone or under jax.nn.sigmoid, exp, log, tanh or erf. This one is not. "
    "{}, or offer a finite list of candidates."
)
_SCORE = _NO_PROOF.format(
    "the policy's score",
    "A confidence bound, an optimistic draw or the mean of a nonlinear value never is. Use "
    "Thompson with such a model",
)
_VALUE = _NO_PROOF.format("the environment's value", "Write it so")


class Region(Candidates):
    """Arms that can each be played with any point of a convex set as their features.

    `maximise` and `worth` are exact, and refuse a function that is not proved to rise with an
    affine form.

    Parameters
    ----------
    points
        The convex set, such as `pb.sets.Ball(3)`.
    arm
        The arms on offer, as integers. By default there is only arm 0.
    context
        An array or a dict of arrays for the occasion, with no leading axis of arms.
    eligible
        A boolean for each arm on offer. All are true by default.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> def offer(self, world, step, key):  # a method of an environment
    ...     return world, pb.extend.Region(pb.sets.Ball(3))
    """

    points: ConvexSet

    def __init__(
        self,
        points: ConvexSet,
        arm: Sequence[int] | Numbers = (0,),
        context: object = None,
        eligible: npt.ArrayLike | None = None,
    ) -> None:
        check_set(points)
        self.points = jax.tree.map(jnp.asarray, points)
        centers = jnp.tile(self.points.center, (len(arm), 1))
        super().__init__(arm, context, features=centers, eligible=eligible)

    def _best_points(self, score: Score, key: Key, refusal: str) -> Array:
        """Return each arm's best point."""
        slope = uphill(score, self.rows)
        if slope is None:
            raise ValueError(refusal)
        # Where the score is flat, a random direction breaks the tie.
        direction = jnp.where(slope == 0, 1e-100 * random.normal(key, slope.shape), _scaled(slope))
        return jax.vmap(self.points.furthest)(_scaled(direction))

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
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


def as_arrays(points: ConvexSet) -> ConvexSet:
    """Return a checked set whose floats are arrays, so that a program takes them as inputs."""
    check_set(points)
    plain: ConvexSet = jax.tree.map(lambda x: np.array(x) if isinstance(x, float) else x, points)
    return plain


def check_set(points: object) -> None:
    """Raise unless `points` is a convex set."""
    if not isinstance(points, ConvexSet):
        raise ValueError(f"Pass a convex set such as pb.sets.Ball(3), but got {points!r}.")
    for path, leaf in jax.tree.leaves_with_path(points):
        if not (eqx.is_array(leaf) or isinstance(leaf, float)):
            raise ValueError(
                f"{type(points).__name__}{jax.tree_util.keystr(path)} is {leaf!r}, but a set's "
                "fields become arrays. Make it a float or an array, or declare a size as "
                "`dim: int = equinox.field(static=True)`."
            )
