"""A bounded polytope, maximised by the simplex method inside compiled code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.sets.convex import ConvexSet, finite
from ppl_bandits.types import HostArray, Integers, Key, Numbers

_TOLERANCE = 1e-10
_WALK = 30  # hit-and-run steps for each dimension
_EMPTY = "The polytope is empty: no point meets all of its constraints. Check their signs."


class _Search(NamedTuple):
    corner: Array
    unfinished: Array
    steps: Array


class Polytope(ConvexSet):
    """The vectors x with `a @ x <= b` and, if given, `a_equal @ x == b_equal`.

    No bound is implied, not even x >= 0. A random point, as `Uniform` or a floor plays, comes
    from a hit-and-run walk and is only roughly uniform.

    Parameters
    ----------
    a, b
        The inequalities, as a matrix `[constraints, dim]` and a vector `[constraints]`. Together
        with any equalities, they must bound the set in every direction.
    a_equal, b_equal
        Any equalities, in the same form.

    Examples
    --------
    >>> import numpy as np, ppl_bandits as pb
    >>> shares = pb.sets.Polytope(-np.eye(3), np.zeros(3), [[1, 1, 1]], [1])
    """

    center: Numbers
    axes: Numbers
    """The points are `center + axes @ z` with `normals @ z <= room`."""
    normals: Numbers
    room: Numbers
    corner: Numbers
    """The constraints that meet at one vertex, where each search starts."""

    def __init__(
        self,
        a: npt.ArrayLike,
        b: npt.ArrayLike,
        a_equal: npt.ArrayLike | None = None,
        b_equal: npt.ArrayLike | None = None,
    ) -> None:
        a, b = _constraints("a", a, "b", b)
        origin, axes = _solutions(a_equal, b_equal, a.shape[1])
        normals = a @ axes
        room = b - a @ origin
        lengths = np.linalg.norm(normals, axis=1)
        binding = lengths > _TOLERANCE * np.linalg.norm(a, axis=1)
        # The others are constant where the equalities hold, so they are met everywhere or nowhere.
        rounding = _TOLERANCE * (1 + np.abs(b) + np.abs(a) @ np.abs(origin))
        if (room < -rounding)[~binding].any():
            raise ValueError(_EMPTY)
        self.normals = normals[binding] / lengths[binding, None]
        room = (room / lengths.clip(1e-300))[binding]
        middle = _middle(self.normals, room)
        self.center = origin + axes @ middle
        self.axes = axes
        self.room = room - self.normals @ middle
        self.corner = _corner(self.normals, self.room)

    def furthest(self, direction: Array) -> Array:
        """Walk along edges to the best vertex. A search that does not end gives NaN."""
        normals = self.normals
        room = self.room
        goal = direction @ self.axes
        count, dim = normals.shape

        def pivot(search: _Search) -> _Search:
            corner = search.corner
            inverse = jnp.linalg.inv(normals[corner])
            prices = goal @ inverse
            loose = prices < -_TOLERANCE
            # The lowest price is usually quickest, but only the lowest number never cycles.
            leaving = jnp.where(
                search.steps < 4 * dim, prices, jnp.where(loose, corner, count)
            ).argmin()
            edge = -inverse[:, leaving]
            speed = normals @ (edge / jnp.linalg.norm(edge))
            slack = room - normals @ (inverse @ room[corner])
            slack = jnp.where(slack < 1e-2 * _TOLERANCE * room, 0.0, slack)
            entering = jnp.where(speed > _TOLERANCE, slack / speed, jnp.inf).argmin()
            return _Search(
                corner=jnp.where(loose.any(), corner.at[leaving].set(entering), corner),
                unfinished=loose.any(),
                steps=search.steps + 1,
            )

        def goes_on(search: _Search) -> Array:
            return search.unfinished & (search.steps < 100 * count)

        start = _Search(jnp.asarray(self.corner), unfinished=jnp.array(True), steps=jnp.array(0))
        end = jax.lax.while_loop(goes_on, pivot, start)
        vertex = self.center + self.axes @ jnp.linalg.solve(normals[end.corner], room[end.corner])
        return jnp.where(end.unfinished, jnp.nan, vertex)

    def sample(self, key: Key) -> Array:
        """Move from the centre, again and again, to a random point on a random chord."""
        dim = self.normals.shape[1]

        def move(number: Array, z: Array) -> Array:
            key_chord, key_place = random.split(random.fold_in(key, number))
            chord = random.normal(key_chord, (dim,))
            rates = (self.normals @ chord) / (self.room - self.normals @ z)
            back = 1 / rates.min()
            forth = 1 / rates.max()
            moved: Array = z + chord * (back + (forth - back) * random.uniform(key_place))
            return moved

        z = jax.lax.fori_loop(0, _WALK * dim, move, jnp.zeros(dim))
        point: Array = self.center + self.axes @ z
        return point


def _constraints(left: str, a: object, right: str, b: object) -> tuple[HostArray, HostArray]:
    a = finite(left, a, 2)
    b = finite(right, b, 1)
    if len(a) != len(b):
        raise ValueError(
            f"{right} needs an entry for each of the {len(a)} rows of {left}, but has {len(b)}."
        )
    return a, b


def _solutions(a: object, b: object, dim: int) -> tuple[HostArray, HostArray]:
    """Return one solution of the equalities, and the directions that keep them."""
    from scipy.linalg import null_space

    if a is None and b is None:
        return np.zeros(dim), np.eye(dim)
    a, b = _constraints("a_equal", a, "b_equal", b)
    if a.shape[1] != dim:
        raise ValueError(f"a_equal needs {dim} columns, as a has, but has {a.shape[1]}.")
    origin = np.linalg.lstsq(a, b)[0]
    axes = null_space(a)
    if not (np.abs(a @ origin - b) <= 1e-9 * np.abs(a).sum(1) * np.abs(origin).max()).all():
        raise ValueError(_EMPTY)
    if not axes.size:
        raise ValueError("The equalities leave a single point, so there is no choice. Drop one.")
    return origin, axes


def _middle(normals: HostArray, room: HostArray) -> HostArray:
    """Return the centre of the largest ball inside; refuse an empty, flat or unbounded set."""
    from scipy.optimize import linprog

    count, dim = normals.shape
    unit = np.abs(room).max(initial=0) or 1.0
    widest = linprog(  # over the centre and then the radius
        c=np.append(np.zeros(dim), -1),
        A_ub=np.column_stack([normals, np.ones(count)]),
        b_ub=room / unit,
        bounds=(None, None),
    )
    if widest.x is not None and widest.x[-1] < -1e-12:
        raise ValueError(_EMPTY)
    # The set is bounded if the normals span the space and a positive mix of them cancels.
    bounded = count > dim and np.linalg.matrix_rank(normals) == dim
    if bounded:
        mix = linprog(c=np.zeros(count), A_eq=normals.T, b_eq=np.zeros(dim), bounds=(1, None))
        bounded = mix.success
    if not bounded:
        raise ValueError(
            "The polytope is unbounded, so it may have no best point. Add constraints that limit "
            "it in every direction; not even x >= 0 is implied."
        )
    if widest.x is None or (room - normals @ (unit * widest.x[:-1])).min() <= 1e-12 * unit:
        raise ValueError(
            "The polytope has no interior, as when two inequalities force an equality. Pass that "
            "as a_equal and b_equal."
        )
    return np.asarray(unit * widest.x[:-1])


def _corner(normals: HostArray, room: HostArray) -> Integers:
    """Slide from the centre along the constraints met so far, until they fix a vertex."""
    dim = normals.shape[1]
    z = np.zeros(dim)
    free = np.eye(dim)
    met = []
    for _ in range(dim):
        way = free[np.diag(free).argmax()]
        speed = normals @ way
        time = np.where(speed > _TOLERANCE, (room - normals @ z) / speed.clip(_TOLERANCE), np.inf)
        met.append(time.argmin())
        z = z + time.min() * way
        blocked = free @ normals[met[-1]]
        free = free - np.outer(blocked, blocked) / (blocked @ blocked)
    return np.array(met, np.int64)
