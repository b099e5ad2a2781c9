"""A Gaussian whose precision is sparse, as a Cholesky factor along a `Tree`.

Each unknown has one equation, which reads only its own path and the border, and equals an
independent standard normal. An affine function of one clique therefore has its distribution, its
draws and its updates on that path alone, at a cost that does not grow with the unknowns.

Every vector here has `tree.width` coefficients: of the constant 1, of the border, and of a path.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.dissection import Tree
from ppl_bandits.types import Numbers

_LEAST_PIVOT = 1e-13  # as a share of the diagonal entry, of which rounding is about 1e-16


class Terms(NamedTuple):
    """Affine functions of the unknowns: `vectors`, each along the path to one of the `leaves`."""

    leaves: Numbers
    vectors: Array


class Precision(NamedTuple):
    """The matrix of a sum of squared terms. Only entries on and left of the diagonal count."""

    top: Array
    """The rows `[start, start]` of the constant and the border."""
    rows: Array
    """The row `[size + 1, width]` of each unknown in the forest."""

    @classmethod
    def zero(cls, tree: Tree) -> "Precision":
        """Return that of no terms."""
        return cls(jnp.zeros((tree.start, tree.start)), jnp.zeros((tree.size + 1, tree.width)))

    def added(self, tree: Tree, terms: Terms, weight: Array) -> "Precision":
        """Add the squares of some terms, each times its weight."""
        vectors = terms.vectors
        weighted = weight[:, None] * vectors
        top = self.top + weighted[:, : tree.start].T @ vectors[:, : tree.start]
        unknowns = jnp.asarray(tree.paths)[terms.leaves]
        own = weighted[:, tree.start :]
        if tree.widest < tree.height:  # only the rows of nonzero coefficients have to be written
            nonzero = own != 0
            rank = jnp.cumsum(nonzero, -1)
            picked = nonzero[:, None] & (rank[:, None] == jnp.arange(1, tree.widest + 1)[:, None])
            unknowns = (picked * unknowns[:, None]).sum(-1)
            own = jnp.where(picked, own[:, None], 0.0).sum(-1)
        return Precision(top, self.rows.at[unknowns].add(own[..., None] * vectors[:, None]))


class Projection(NamedTuple):
    """Terms as a `mean`, plus multiples of the standard normals of the border and their paths."""

    mean: Array
    shared: Array
    own: Array
    paths: Array

    @property
    def variance(self) -> Array:
        """The variance of each term."""
        return (self.shared**2).sum(-1) + (self.own**2).sum(-1)

    def deviation(self, of_border: Array, of_paths: Array) -> Array:
        """Return each term's distance from its mean, given the normals that it reads."""
        own = (self.own * of_paths).sum(-1)
        return own + self.shared @ of_border if len(of_border) else own


class Factor(NamedTuple):
    """The equations of the border `[border, start]`, and of the forest `[size + 1, width]`."""

    top: Array
    rows: Array

    def solve(self, tree: Tree, noise: Array) -> Array:
        """Return the unknowns at which the equations equal `noise`; at zero, that is the mean."""
        inverse = _combinations(self.top[:, 1:], jnp.eye(len(tree.border)))
        border = inverse @ (noise[tree.border] - self.top[:, 0])
        rest = jnp.append(noise, 0.0) - self.rows[:, : tree.start] @ jnp.append(1.0, border)

        def one_round(found: Array, round_: tuple[Array, Array]) -> tuple[Array, None]:
            own, depth = round_
            rows = self.rows[own, tree.start :]
            above = (rows * found[jnp.asarray(tree.paths)[own]]).sum(-1)  # their own are still 0
            return found.at[own].set(_divided(rest[own] - above, rows[:, depth])), None

        found, _ = jax.lax.scan(one_round, jnp.zeros(tree.size + 1), _rounds(tree), reverse=True)
        return found[:-1].at[tree.border].set(border)

    def project(self, tree: Tree, terms: Terms) -> Projection:
        """Write each term as a combination of the equations."""
        paths = jnp.asarray(tree.paths)[terms.leaves]

        def one_level(rest: Array, level: tuple[Array, Array]) -> tuple[Array, Array]:
            depth, rows = level
            multiple = _divided(rest[:, tree.start + depth], rows[:, tree.start + depth])
            return rest - multiple[:, None] * rows, multiple

        # A loop that read the whole factor would keep an update from writing it in place.
        levels = jnp.arange(tree.height), self.rows[paths.T]
        rest, own = jax.lax.scan(one_level, terms.vectors, levels, reverse=True)
        shared = _combinations(self.top[:, 1:], rest[:, 1 : tree.start])
        return Projection(rest[:, 0] - shared @ self.top[:, 0], shared, own.T, paths)

    def observed(self, term: Projection, precision: Array, target: Array) -> "Factor":
        """Return the posterior after one term is seen to be `target`, with that precision.

        This is a rank-one update of the path's equations (Gill, Golub, Murray and Saunders, 1974).
        """
        border, start = self.top.shape
        top = jnp.pad(self.top, ((0, 0), (0, self.rows.shape[1] - start)))
        equations = jnp.concatenate([top, self.rows[term.paths]])
        multiples = jnp.sqrt(precision) * jnp.concatenate([term.shared, term.own])
        from_here = 1 + jax.lax.cumsum(multiples**2, reverse=True)
        below = jnp.append(from_here[1:], 1.0)
        error = (
            jnp.zeros_like(equations[:1]).at[0, 0].set(jnp.sqrt(precision) * (term.mean - target))
        )
        above = jnp.cumsum(jnp.concatenate([error, multiples[:-1, None] * equations[:-1]]), 0)
        new = jnp.sqrt(from_here / below)[:, None] * equations
        new += (multiples * jax.lax.rsqrt(from_here * below))[:, None] * above
        return Factor(new[:border, :start], self.rows.at[term.paths].set(new[border:]))


class Factorised(NamedTuple):
    """A factor, with what finding it showed."""

    factor: Factor
    log_integral: Array
    """That of exp(-sum of squares / 2) over the unknowns, up to a constant."""
    imprecise: Array
    """Whether a pivot was nearly all rounding."""


def factorise(tree: Tree, precision: Precision) -> Factorised:
    """Eliminate the unknowns from the leaves up."""
    start = tree.start

    def one_round(rows: Array, round_: tuple[Array, Array]) -> tuple[Array, Array]:
        own, depth = round_
        column = jnp.arange(tree.width) - start
        entries = jnp.where((own < tree.size)[:, None] & (column <= depth), rows[own], 0.0)
        equations = _divided(entries, jnp.sqrt(entries[:, start + depth, None]))
        if tree.height > 1:
            above = jnp.where(column < depth, equations, 0.0)
            paths = jnp.asarray(tree.paths)[own]
            rows = rows.at[paths].add(-above[:, start:, None] * above[:, None])
        return rows, equations

    _, equations = jax.lax.scan(one_round, precision.rows, _rounds(tree))
    rows = jnp.zeros_like(precision.rows).at[tree.rounds].set(equations)
    left = precision.top - rows[:, :start].T @ rows[:, :start]
    # Reversed, since here the last unknown is eliminated first.
    lower = jnp.linalg.cholesky(left[:0:-1, :0:-1])[::-1, ::-1].T
    constants = _combinations(lower, left[None, 1:, 0])[0]
    factor = Factor(jnp.column_stack([constants, lower]), rows)
    pivots = _diagonal(tree, factor)
    least_squares = left[0, 0] - (constants**2).sum()
    entries = _diagonal(tree, Factor(precision.top[1:], precision.rows))
    imprecise = (pivots**2 < _LEAST_PIVOT * entries).any()
    return Factorised(factor, -least_squares / 2 - jnp.log(pivots).sum(), imprecise)


def _diagonal(tree: Tree, matrix: Factor) -> Array:
    (forest,) = (tree.depth >= 0).nonzero()
    own = matrix.rows[forest, tree.start + tree.depth[forest]]
    return jnp.concatenate([jnp.diagonal(matrix.top, 1), own])


def _rounds(tree: Tree) -> tuple[Array, Array]:
    """Return the unknowns of each round, and their depth."""
    return jnp.asarray(tree.rounds), jnp.asarray(tree.depth[tree.rounds[:, 0]])


def _divided(numerator: Array, pivot: Array) -> Array:
    """Divide, but give 0 for the padding, whose equation is empty."""
    return jnp.where(pivot == 0, 0.0, numerator / pivot)


def _combinations(lower: Array, vectors: Array) -> Array:
    """Return the multiples of a lower-triangular matrix's rows that add up to each vector.

    LAPACK hands even a small system to its threads, which can take milliseconds on a busy machine.
    """
    size = len(lower)
    if not size:
        return vectors
    if len(vectors) > size:
        return vectors @ _combinations(lower, jnp.eye(size))

    def one_row(rest: Array, place: Array) -> tuple[Array, Array]:
        multiple = rest[:, place] / lower[place, place]
        return rest - multiple[:, None] * lower[place], multiple

    return jax.lax.scan(one_row, vectors, jnp.arange(size), reverse=True)[1].T
