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
from ppl_bandits.numerics.batching import rarely, take
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.sets.ascent import highest
from ppl_bandits.sets.convex import ConvexSet, scaled
from ppl_bandits.tracing.rewrites.loops import hoisted
from ppl_bandits.types import Key, Numbers


class Region(Candidates):
    """Arms that can each be played with any point of a convex set as their features.

    `maximise` and `worth` are exact for a function that is proved to rise with an affine form of
    the features. Any other is climbed from several starts, each point being scored by itself.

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

    def _best_points(self, score: Score, key: Key) -> tuple[Array, Array | bool]:
        """Return each arm's best point, and whether the search met a part that scores NaN."""
        slope = uphill(score, self.rows)
        if slope is None:
            return self._climbed(score, key)
        # Where the score is flat, a random direction breaks the tie.
        direction = jnp.where(slope == 0, 1e-100 * random.normal(key, slope.shape), scaled(slope))
        return jax.vmap(self.points.furthest)(scaled(direction)), False

    def _climbed(self, score: Score, key: Key) -> tuple[Array, Array]:
        rows = self.rows._replace(features=jnp.asarray(self.features, float))
        # A score may make its draw anew at each call. That work is done once, here.
        of_row = hoisted(lambda row: score(take(row, None))[0].astype(float), take(rows, 0))

        def of_arm(row: Rows) -> tuple[Array, Array]:
            return highest(lambda point: of_row(row._replace(features=point)), self.points, key)

        points, has_holes = jax.lax.map(of_arm, rows)
        return points, (has_holes & self.eligible).any()

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Find each arm's best point, and pick the best of those."""
        key_search, key_point, key_arm = random.split(key, 3)
        points, has_holes = self._best_points(score, key_search)
        blind = ~jnp.isfinite(points).all()
        points = rarely(
            blind | explore,
            lambda: jnp.broadcast_to(self.points.sample(key_point), points.shape),
            points,
        )
        offer = Candidates(self.arm, self.context, points, self.eligible)
        choice = offer.maximise(score, key_arm, blind | explore)
        return choice._replace(blind=choice.blind | blind | has_holes)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Return the value of the point played, and of the best point of any eligible arm."""
        points, _ = self._best_points(value, random.key_from_seed(0))
        rows: Rows = self.rows._replace(features=points)
        played = jnp.where(self.eligible[choice.position], value(choice.rows), -jnp.inf).sum()
        best = jnp.where(self.eligible, value(rows), -jnp.inf).max()
        return played, jnp.maximum(best, played)  # a climb may have missed what the policy found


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
