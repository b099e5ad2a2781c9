"""Gaussian guides, fitted on a fixed set of draws."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ppl_bandits.inference.gaussian import BlockGaussian, FactorGaussian, GaussianInference
from ppl_bandits.inference.history import History
from ppl_bandits.inference.svi import problems
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import select
from ppl_bandits.numerics.lbfgs import descend
from ppl_bandits.numerics.newton import transform
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.types import Key

_ROUND = 50  # ELBO gradients between two re-whitenings
_MAX_PAIRS = 256
Guide = BlockGaussian | FactorGaussian


class State(NamedTuple):
    """The guide, the standard normal draws behind its ELBO, and the rows."""

    gaussian: Guide
    noise: Array
    history: History


class GaussianSVI(GaussianInference[State]):
    """L-BFGS on the ELBO, in coordinates whitened by the guide itself."""

    rank: int | None = eqx.field(static=True)
    """None for a full covariance in each block."""
    num_steps: int = eqx.field(static=True)
    num_particles: int = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    _name: ClassVar[str] = "SVI"

    @property
    def _diagonal(self) -> bool:
        return self.rank is not None

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return a narrow guide, which the first update widens to the prior."""
        key_factor, key_noise = random.split(key)
        guide = first_guide(model, self.rank, key_factor)
        if self.rank is None:
            size = pairs = structure(model).blocks.size
        else:
            size = model.dim + self.rank
            pairs = min(size, _MAX_PAIRS)
        noise = matched_noise(key_noise, max(pairs, -(-self.num_particles // 2)), size)
        return State(guide, noise, History.empty(plan))

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Maximise the ELBO on all the rows, from the previous guide."""
        history = state.history.extend(batch, fade)
        flat, unravel = ravel_pytree(no_change(state.gaussian))

        def round_(carry: tuple[Guide, Array, Array]) -> tuple[Guide, Array, Array]:
            guide, steps, _ = carry

            def loss(change: Array) -> Array:
                draws, entropy = draws_and_entropy(changed(guide, unravel(change)), state.noise)
                return -entropy - jax.vmap(lambda z: history.log_posterior(model, z))(draws).mean()

            found = descend(
                loss, flat.size, jnp.minimum(_ROUND, self.num_steps - steps), self.tolerance
            )
            finite = jnp.isfinite(found.value)
            # After a long move the gradient is in stale units, so another round confirms it.
            converged = (jnp.abs(found.gradient).max() <= self.tolerance) & (
                jnp.abs(found.point).max() < 1
            )
            moved = select(finite, changed(guide, unravel(found.point)), _narrowed(guide))
            return (
                moved,
                steps + jnp.where(finite, found.steps, self.num_steps // 8 + 1),
                finite & converged,
            )

        guide, _, converged = jax.lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] < self.num_steps),
            round_,
            (state.gaussian, jnp.array(0), jnp.array(False)),
        )
        return State(guide, state.noise, history), {problems.UNCONVERGED: ~converged}


def first_guide(model: Model, rank: int | None, key: Key) -> Guide:
    """Return a narrow guide at the centre of the prior; with no `rank`, full in each block."""
    centre, spread = model.typical()
    sd = 0.1 * jnp.minimum(spread, 1.0)
    if rank is None:
        blocks = structure(model).blocks
        return BlockGaussian(blocks.split(centre), jax.vmap(jnp.diag)(blocks.split(sd)), blocks)
    return FactorGaussian(centre, sd, 0.3 * sd[:, None] * random.normal(key, (model.dim, rank)))


def matched_noise(key: Key, pairs: int, size: int) -> Array:
    """Draw antithetic normals with exactly unit variances, and no correlation if there is room.

    The ELBO of a Gaussian target is then exact.
    """
    noise = random.normal(key, (pairs, size))
    if pairs >= size:
        noise = jnp.linalg.qr(noise)[0]
    noise /= jnp.sqrt((noise**2).mean(0))
    return jnp.concatenate([noise, -noise])


def no_change(guide: Guide) -> list[Array]:
    """Return the change that leaves a guide as it is."""
    return [jnp.zeros_like(leaf) for leaf in jax.tree.leaves(guide)]


def changed(guide: Guide, change: Sequence[Array]) -> Guide:
    """Move a guide by `change`, which is measured in its own standard deviations."""
    if isinstance(guide, BlockGaussian):
        shift, shape = change
        stretch = jnp.tril(shape, -1) + jax.vmap(jnp.diag)(jnp.exp(jnp.diagonal(shape, 0, 1, 2)))
        mean = guide.mean + transform(guide.root, shift)
        return BlockGaussian(mean, guide.root @ stretch, guide.blocks)
    shift, stretch, bend = change

    def along(x: Array) -> Array:
        """Multiply by the covariance's root that is symmetric in units of `sd`."""
        if not guide.factor.shape[1]:
            return guide.sd[:, None] * x
        left, singular, _ = jnp.linalg.svd(guide.factor / guide.sd[:, None], full_matrices=False)
        return guide.sd[:, None] * (x + (left * (jnp.sqrt(1 + singular**2) - 1)) @ (left.T @ x))

    mean = guide.mean + along(shift[:, None])[:, 0]
    return FactorGaussian(mean, guide.sd * jnp.exp(stretch), guide.factor + along(bend))


def _narrowed(guide: Guide) -> Guide:
    """Shrink a guide whose draws reach where the density is not finite."""
    mean, *spreads = jax.tree.leaves(guide)
    narrow: Guide = jax.tree.unflatten(jax.tree.structure(guide), [mean, *(x / 4 for x in spreads)])
    return narrow


def draws_and_entropy(guide: Guide, noise: Array) -> tuple[Array, Array]:
    """Turn standard normals into the guide's draws, and return its entropy up to a constant."""
    if isinstance(guide, BlockGaussian):
        draws = guide.mean + jnp.einsum("bij,mj->mbi", guide.root, noise)
        return jax.vmap(guide.blocks.join)(draws), jnp.log(jnp.diagonal(guide.root, 0, 1, 2)).sum()
    size, rank = guide.factor.shape
    draws = guide.mean + guide.sd * noise[:, :size]
    entropy = jnp.log(guide.sd).sum()
    if rank:
        scaled = guide.factor / guide.sd[:, None]
        draws += noise[:, size:] @ guide.factor.T
        entropy += jnp.log(jnp.diag(jnp.linalg.cholesky(jnp.eye(rank) + scaled.T @ scaled))).sum()
    return draws, entropy
