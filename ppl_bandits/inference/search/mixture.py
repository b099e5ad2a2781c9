"""A mixture of Gaussians that covers a swarm of particles, with its modes, ridges and funnels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite
from ppl_bandits.types import Key

_MOST = 12  # components that are fitted
_PARTICLES_EACH = 8  # for each component and latent
_ITERATIONS = 5
_EVEN = 0.25  # the weight that components share equally, so that a new mode is often tried
_WHOLE = (0.15, 0.05)  # the weights of one Gaussian over all the particles, and of a wider one
_WIDER = 3.0
_EDGE = 4.0  # in sd, beyond a component's usual points
_FEW = 0.01
_ROUND = 1.25  # times the widest spread that chance gives a Gaussian's points


class Mixture(NamedTuple):
    """Components `[count, ...]`. `inverse` undoes `root`, which is a root of the covariance."""

    log_weight: Array
    mean: Array
    root: Array
    inverse: Array
    log_height: Array
    """The log of each weighted component's density at its mean, up to a common constant."""
    share: Array
    """Of the points, or 0 for the components that hold them all."""

    def holds(self, x: Array) -> Array:
        """Tell whether a point lies within a component that has more than a few of the points."""
        near = jnp.linalg.norm(self.whitened(x), axis=-1) < len(x) ** 0.5 + _EDGE
        return jnp.any(near & (self.share > _FEW))

    def whitened(self, x: Array) -> Array:
        """Return a point `[dim]` in the coordinates of each component."""
        return (self.inverse * (x - self.mean)[:, None]).sum(-1)

    def log_densities(self, whitened: Array) -> Array:
        """Return each weighted component's log density."""
        return self.log_height - (whitened**2).sum(-1) / 2


def fitted(points: Array, gradients: Array, highest: Array, key: Key) -> Mixture:
    """Fit a mixture to points `[count, dim]`. The point `highest` gets a component of its own.

    The mean square of the log density's `gradients` is its curvature within the modes. Under that
    metric each mode is about round, and two modes are far apart however the latents are scaled.
    """
    count, dim = points.shape
    centre = points.mean(0)
    sd = jnp.maximum(points.std(0), 1e-12 * (jnp.abs(centre) + 1e-3))
    slopes = jnp.nan_to_num(gradients * sd).clip(-1e7, 1e7)
    metric = jnp.linalg.cholesky(slopes.T @ slopes / count + jnp.eye(dim))
    metric = jnp.where(all_finite(metric), metric, jnp.eye(dim))
    white = (points - centre) / sd @ metric
    components = min(max(count // (_PARTICLES_EACH * (dim + 1)), 2), _MOST)

    def improved(_: Array, carry: tuple[Array, Mixture]) -> tuple[Array, Mixture]:
        mixture = _matched(white, carry[0])
        offsets = white - mixture.mean[:, None]
        heights = mixture.log_densities((offsets @ mixture.inverse.mT).swapaxes(0, 1))
        # The last two components always hold every point.
        shares = jax.nn.softmax(heights[:, :components]).T
        return carry[0].at[:components].set(shares), mixture

    nearest = _nearest_seeds(white, highest, components, key)
    shares = jnp.concatenate([jax.nn.one_hot(nearest, components).T, jnp.ones((2, count))])
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_matched, white, shares))
    mixture: Mixture = jax.lax.fori_loop(0, _ITERATIONS, improved, (shares, blank))[1]
    whitening = metric.T / sd
    colouring = solve_triangular(whitening, jnp.eye(dim), lower=False)
    return mixture._replace(
        mean=centre + mixture.mean @ colouring.T,
        root=colouring @ mixture.root,
        inverse=mixture.inverse @ whitening,
    )


def is_round(points: Array, gradients: Array) -> Array:
    """Tell whether points look like one Gaussian, whose covariance is its inverse curvature.

    Another mode, a bend or a heavy tail makes them far wider than that in some direction.
    """
    count, dim = points.shape
    offsets = points - points.mean(0)
    product = (offsets.T @ offsets / count) @ (gradients.T @ gradients / count)
    # For a Gaussian, the noise of the two covariances adds up.
    widest = _ROUND * (1 + (dim / count) ** 0.5) ** 4
    return jnp.trace(jnp.linalg.matrix_power(product / widest, 8)) < 1


def is_smooth(points: Array, gradients: Array) -> Array:
    """Tell whether gradients explain the points' spread. Steps in the density prevent that."""
    # By Stein's identity, each of these means is 1.
    return (-((points - points.mean(0)) * gradients).mean(0) > 0.5).all()


def _nearest_seeds(points: Array, first: Array, count: int, key: Key) -> Array:
    """Pick seeds as k-means++ does, and return the number of each point's nearest."""

    def add(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        seed, distance, nearest = carry
        to_seed = ((points - points[seed]) ** 2).sum(-1)
        nearest = jnp.where(to_seed < distance, number, nearest)
        distance = jnp.minimum(to_seed, distance)
        waits = -jnp.log(random.uniform(random.fold_in(key, number), distance.shape))
        return (distance / waits).argmax(), distance, nearest

    start = first, jnp.full(len(points), jnp.inf), jnp.zeros(len(points), int)
    nearest: Array = jax.lax.fori_loop(0, count, add, start)[2]
    return nearest


def _matched(points: Array, shares: Array) -> Mixture:
    """Return the components with the moments of their `shares` `[components, count]` of points."""
    count, dim = points.shape
    own = len(shares) - 2
    size = shares.sum(1)
    mean = shares @ points / jnp.maximum(size, 1e-9)[:, None]
    offsets = points - mean[:, None]
    # A few imagined points of unit spread give a lone particle the size of the other modes.
    scatter = (offsets * shares[..., None]).mT @ offsets + (dim + 1) * jnp.eye(dim)
    widths = jnp.ones(len(shares)).at[-1].set(_WIDER)
    root = jnp.linalg.cholesky(scatter * (widths**2 / (size + 1))[:, None, None])
    inverse = solve_triangular(root, jnp.broadcast_to(jnp.eye(dim), root.shape), lower=True)
    weight = (1 - sum(_WHOLE)) * ((1 - _EVEN) * size[:own] / count + _EVEN / own)
    log_weight = jnp.log(jnp.concatenate([weight, jnp.array(_WHOLE)]))
    log_height = log_weight - jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1)
    return Mixture(log_weight, mean, root, inverse, log_height, size.at[own:].set(0) / count)
