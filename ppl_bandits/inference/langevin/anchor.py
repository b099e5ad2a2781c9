"""What is learnt from all the rows: an anchor, a preconditioner, and each row's leverage."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.history import History
from ppl_bandits.inference.langevin.rows import Store
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import lbfgs, newton, random
from ppl_bandits.numerics.batching import all_finite, rarely, select, take
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Key, Numbers

_PROBES = 16
_MAX_LEVERAGE = 4.0
_EVEN_SHARE = 0.1  # of a minibatch is drawn by weight, and as much again uniformly
_MAX_HESSIANS = 6
_MAX_DESCENT = 60


class Anchor(NamedTuple):
    """A point amid the posterior, and the coordinates around it in which that is near white."""

    point: Array
    root: Array
    """A root of the covariance for each independent block of latents `[blocks, size, size]`."""
    gradient: Array
    """That of the log likelihood of all the rows."""
    probes: Array
    """Offsets `[probes, dim]` of one standard deviation along every axis."""

    def position(self, model: Model, u: Array) -> Array:
        """Return the `z` of a whitened point."""
        return self.point + coloured(model, self.root, u)


def unread(model: Model) -> Anchor:
    """Return an anchor at the centre of the prior, which has read no row."""
    centre, spread = model.typical()
    root = jax.vmap(jnp.diag)(structure(model).blocks.split(spread))
    return Anchor(centre, root, jnp.zeros(model.dim), jnp.zeros((_PROBES, model.dim)))


def coloured(model: Model, root: Array, u: Array) -> Array:
    """Turn a whitened move `[blocks, size]` into one of `z`."""
    return structure(model).blocks.join(newton.transform(root, u))


def whitened(model: Model, root: Array, gradient: Array) -> Array:
    """Turn a gradient in `z` into a whitened one `[blocks, size]`."""
    return (structure(model).blocks.split(gradient)[:, None, :] @ root)[:, 0]


def leverage(model: Model, anchor: Anchor, batch: Batch) -> Array:
    """Return how much each row bends the log posterior across one standard deviation.

    Over all the rows of a regression, these add up to about the number of weights.
    """

    def each(z: Array) -> Array:
        known = model.given(model.constrain(z))
        return jax.vmap(model.row_log_likelihood, (None, 0, 0))(known, batch.rows, batch.reward)

    offsets = jnp.concatenate([anchor.probes, -anchor.probes, 0 * anchor.probes[:1]])
    values = jax.vmap(each)(anchor.point + offsets)
    bend = jnp.abs(values[:_PROBES] + values[_PROBES:-1] - 2 * values[-1]).mean(0)
    return jnp.where(batch.weight > 0, jnp.fmin(batch.weight * bend, _MAX_LEVERAGE), 0.0)


def shares(model: Model, bend: Array, weight: Numbers, held: Array, count: Array) -> Array:
    """Return rows' shares of the minibatches, among `count` rows of total weight `held`.

    A row that bends nothing at the probes may do so elsewhere, so none has a share of 0.
    """
    even = _EVEN_SHARE * jnp.minimum(model.dim, count) * (weight / held + 1 / count)
    return jnp.where(weight > 0, bend + even, 0.0)


def anchored(
    model: Model, history: History, held: Array, point: Array, root: Array, key: Key
) -> tuple[Anchor, Store]:
    """Read all the rows at a new anchor."""
    signs = jnp.sign(random.normal(key, (_PROBES, *root.shape[:2])))
    probes = jax.vmap(functools.partial(coloured, model, root))(signs)
    anchor = Anchor(point, root, jnp.zeros_like(point), probes)

    def read(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk = take(history.chunks, number)
        share = shares(model, leverage(model, anchor, chunk), chunk.weight, held, history.used)
        gradient = jax.grad(model.log_likelihood)(point, chunk)
        return carry[0] + gradient, carry[1].at[number].set(share)

    shape = history.chunks.weight.shape
    first = anchor.gradient, jnp.zeros(shape)
    gradient, share = jax.lax.fori_loop(0, -(-history.used // shape[1]), read, first)
    return anchor._replace(gradient=gradient), Store.of(history).with_shares(share)


def _inverse_root(hessian: Array) -> Array:
    """Return a root of the inverse of each block's absolute curvature.

    Where some direction curves the wrong way, a flat one may be so only at this point, and is
    not widened.
    """
    diagonal = jnp.abs(jnp.diagonal(hessian, 0, -2, -1))
    scale = jax.lax.rsqrt(jnp.maximum(diagonal, 1.0))
    values, vectors = jnp.linalg.eigh(hessian * scale[..., None] * scale[..., None, :])
    turn = scale[..., None] * vectors
    floor = jnp.where(values[:, :1] < -1e-9, (turn**2).sum(-2), 1e-10)
    factor: Array = turn * jax.lax.rsqrt(jnp.maximum(jnp.abs(values), floor))[..., None, :]
    return factor


def located(model: Model, history: History, point: Array, root: Array) -> tuple[Array, Array]:
    """Climb until the posterior's bulk is reached; return that point, and a root from there.

    The mode itself is not sought, since a hierarchy's lies far from its mass.
    """
    shape = root.shape[:2]

    def climb(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        number, point, root, _ = carry

        def expansion(log_density: Callable[[Array], Array]) -> newton.Expansion:
            blocks = structure(model).blocks
            numbers = Work.of_density(model).on(history.chunks.weight.shape[1])
            return newton.expand(
                lambda x: -log_density(blocks.join(x)), blocks.split(point), root, numbers
            )

        _, gradient, hessian = history.total(
            lambda chunk: expansion(lambda z: model.log_likelihood(z, chunk)),
            expansion(model.log_prior),
        )
        factor = _inverse_root(hessian)
        factor = select(all_finite(factor), factor, jnp.broadcast_to(jnp.eye(shape[1]), root.shape))
        root = root @ factor
        near = (newton.transform(factor.mT, gradient) ** 2).sum() < 1 + model.dim
        # A Hessian far from the identity lost digits, so it is taken again along its own root.
        precise = jnp.abs(factor).max() * jnp.sqrt(jnp.abs(hessian).max()) < 1e4
        done = (near & precise) | (number + 1 == _MAX_HESSIANS)

        def at(u: Array) -> Array:
            moved: Array = point + coloured(model, root, u.reshape(shape))
            return moved

        def descended() -> Array:
            steps = jnp.array(_MAX_DESCENT)
            end = lbfgs.descend(
                lambda u: -history.log_posterior(model, at(u)), model.dim, steps, 0.3
            )
            return at(end.point)

        return number + 1, rarely(~done, descended, point), root, done

    first = jnp.array(0), point, root, jnp.array(False)
    _, point, root, _ = jax.lax.while_loop(lambda carry: ~carry[3], climb, first)
    return point, root


def correction(u: Array, gradient: Array) -> tuple[Array, Array]:
    """Return the factor that gives whitened draws and gradients equal covariances, and its size.

    Both are `[draws, blocks, size]`. The factor of a Gaussian is its true root. Directions that
    so few draws have not seen are left as they are. The size is the largest log of a stretch.
    """
    count, _, size = u.shape
    scale = (u.var(0) / gradient.var(0)) ** 0.25
    scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1.0)

    def covariance(x: Array) -> Array:
        x = x - x.mean(0)
        return jnp.einsum("nbi,nbj->bij", x, x) / count

    spread = covariance(u / scale)
    steepness = covariance(gradient * scale)
    ridge = (spread + 1e-12) * jnp.eye(size) * (4 * size / count) ** 2
    lower = jnp.linalg.cholesky(spread + ridge)
    values, vectors = jnp.linalg.eigh(lower.mT @ (steepness + ridge) @ lower)
    factor = scale[..., None] * (lower @ (vectors * values[..., None, :] ** -0.25))
    factor = jnp.where(all_finite(factor), factor, jnp.eye(size))
    return factor, jnp.abs(jnp.log(jnp.linalg.norm(factor, axis=-1))).max()
