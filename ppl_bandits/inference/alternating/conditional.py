"""The Gaussian of a group's blocks and of its companion, given everything else.

It is worked out for the standardised effects z, so that a scale near 0 costs no precision. *White*
coordinates are those in which it is a standard normal.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.inference.alternating.passes import Sums
from ppl_bandits.modeling.alternation.effects import Placement

_MAX_UNROLLED = 12  # larger matrices are quicker through LAPACK


class Pair(NamedTuple):
    """Something of each block `[count, k]`, and of the companion `[p]`."""

    blocks: Array
    shared: Array


def times(matrices: Array, vectors: Array) -> Array:
    """Multiply small matrices by vectors, in a form that XLA fuses."""
    return (matrices * vectors[..., None, :]).sum(-1)


def _solved(matrices: Array, columns: Array) -> tuple[Array, Array]:
    """Return `L⁻¹ columns` and the sum of `log det L`, for Cholesky factors L of `[count, k, k]`.

    Each matrix is the identity plus a positive part, so a pivot is below 1 only by rounding.
    """
    size = matrices.shape[-1]
    if not size:
        return columns, jnp.zeros(())
    if size > _MAX_UNROLLED:
        ridge = 1e-14 * size * matrices * jnp.eye(size)
        lower = jnp.linalg.cholesky(matrices + ridge)
        log_det = jnp.log(jnp.diagonal(lower, axis1=-2, axis2=-1)).sum()
        return solve_triangular(lower, columns, lower=True), log_det
    # The blocks lie along the last axis, which is the one that XLA vectorises.
    rest = jnp.moveaxis(jnp.concatenate([matrices, columns], -1), 0, -1)
    rows = []
    pivots = []
    for left in range(size, 0, -1):
        pivots.append(jnp.sqrt(jnp.maximum(rest[0, 0], 1.0)))
        row = rest[0, 1:] / pivots[-1]
        rows.append(row[left - 1 :])
        rest = rest[1:, 1:] - row[: left - 1, None] * row
    return jnp.moveaxis(jnp.stack(rows), -1, 0), jnp.log(jnp.stack(pivots)).sum()


class Conditional(NamedTuple):
    """With L the Cholesky factor of the precision, the white coordinates are `Lᵀ z - centre`.

    The blocks come first in L, and the companion last.
    """

    log_evidence: Array
    """The log of the rows' quadratic with these effects integrated out."""
    log_det: Array
    centre: Pair
    coupling: Array
    """The corner of Lᵀ, as `[count, k, p]`."""
    inverse: Pair
    """The inverses of the diagonal parts of L."""
    precision: Pair
    """The products of those parts with their transposes."""

    @classmethod
    def of(
        cls, sums: Sums, around: Pair, own: Placement, shared: Placement, *, inverted: bool = True
    ) -> "Conditional":
        """Join sums that were taken `around` some effects with the priors of those.

        Only the `log_evidence` can be used of one that is not `inverted`.
        """
        count, k, p = sums.coupling.shape
        gap = Pair(own.loc - around.blocks, shared.loc - around.shared)
        gradient = (
            sums.gradient - times(sums.precision, gap.blocks) - times(sums.coupling, gap.shared)
        )
        shared_gradient = (
            sums.shared_gradient
            - (sums.coupling * gap.blocks[..., None]).sum((0, 1))
            - times(sums.shared_precision, gap.shared)
        )
        at_loc = ((sums.gradient + gradient) * gap.blocks).sum() / 2
        at_loc += ((sums.shared_gradient + shared_gradient) * gap.shared).sum() / 2

        precision = own.pulled(own.pulled(sums.precision).mT) + jnp.eye(k)
        columns = [own.pulled(gradient[..., None]), own.pulled(shared.pulled(sums.coupling.mT).mT)]
        if inverted:
            columns.append(jnp.broadcast_to(jnp.eye(k), (count, k, k)))
        found, log_det = _solved(precision, jnp.concatenate(columns, -1))
        centre = found[..., 0]
        coupling = found[..., 1 : p + 1]

        explained = jnp.einsum("bki,bkj->ij", coupling, found[..., : p + 1])
        left = shared.pulled(shared.pulled(sums.shared_precision).T) - explained[:, 1:]
        left += jnp.eye(p)
        pull = shared.pulled(shared_gradient[:, None])[:, 0] - explained[:, 0]
        of_shared, more = _solved(left[None], jnp.hstack([pull[:, None], jnp.eye(p)])[None])
        centres = Pair(centre, of_shared[0, :, 0])
        log_det += more
        return cls(
            log_evidence=at_loc + sum((x**2).sum() for x in centres) / 2 - log_det,
            log_det=log_det,
            centre=centres,
            coupling=coupling,
            inverse=Pair(found[..., p + 1 :], of_shared[0, :, 1:]),
            precision=Pair(precision, left),
        )

    def at(self, white: Pair) -> Pair:
        """Return the z of some white coordinates."""
        shared = times(self.inverse.shared.mT, self.centre.shared + white.shared)
        own = self.centre.blocks + white.blocks - times(self.coupling, shared)
        return Pair(times(self.inverse.blocks.mT, own), shared)

    def whitened(self, z: Pair) -> Pair:
        """Undo `at`."""
        own, shared = (
            times(inverse, times(precision, x)) - centre
            for inverse, precision, x, centre in zip(
                self.inverse, self.precision, z, self.centre, strict=True
            )
        )
        return Pair(own + times(self.coupling, z.shared), shared)

    def pulled_back(self, gradient: Pair) -> Pair:
        """Turn a gradient in z into one in the white coordinates."""
        own = times(self.inverse.blocks, gradient.blocks)
        shared = gradient.shared - (self.coupling * own[..., None]).sum((0, 1))
        return Pair(own, times(self.inverse.shared, shared))
