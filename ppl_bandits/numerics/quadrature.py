"""Integrates a density of one to three real numbers, on nodes that adapt to its peak."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from ppl_bandits.numerics.batching import all_finite
from ppl_bandits.numerics.square_root import inverse_root
from ppl_bandits.types import Floats

# By dimension: the nodes along each axis, and the last one before it is stretched.
_RULES = {1: (41, 7.0), 2: (25, 6.0), 3: (15, 4.9)}
MAX_DIM = max(_RULES)
_LENGTHS = (4.0, 1.0, 0.25, 0.04, 2e-3, 1e-5)
_MAX_STEPS = 60
_NEGLIGIBLE = -200.0
_PEAKS = 8
_SCAN = (-8.0, 8.0, 256)  # in spreads


def node_count(dim: int) -> int:
    """Return how many nodes the usual rule has."""
    return int(_RULES[dim][0] ** dim)


@functools.cache
def _rule(dim: int, finer: int) -> tuple[Floats, Floats]:
    """Return nodes in standard deviations, and log weights that are exact for a Gaussian.

    It is the trapezoid rule under a sinh stretch. Gauss-Hermite would miss the exponential tails
    that a Gamma or a Beta has in unconstrained space.
    """
    count, end = _RULES[dim]
    end += finer > 1
    t = np.linspace(-end, end, finer * count + (finer > 1))
    points = np.array(list(itertools.product(t, repeat=dim)))
    nodes = 2 * np.sinh(points / 2)
    log_weights = np.log(np.cosh(points / 2)).sum(-1)
    gaussian = logsumexp(log_weights - (nodes**2).sum(-1) / 2) - dim * np.log(2 * np.pi) / 2
    return nodes, log_weights - gaussian


def _peak(
    log_density: Callable[[Array], Array], start: Array, spread: Array
) -> tuple[Array, Array]:
    """Return the mode, and a root of the inverse curvature that is at most three spreads wide."""

    def step(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        point, _, _, number = carry
        (value, slope), linear = jax.linearize(jax.value_and_grad(log_density), point)
        bend = jax.vmap(lambda unit: linear(unit)[1])(jnp.eye(len(point)))
        root = inverse_root(jnp.diag(0.1 / spread**2) - bend)
        root = jnp.where(all_finite(root), root, jnp.diag(spread))
        whitened = (root * slope[:, None]).sum(0)
        tried = point + np.array(_LENGTHS)[:, None] * (root * whitened).sum(-1)
        values = jnp.nan_to_num(jax.vmap(log_density)(tried), nan=-jnp.inf, neginf=-jnp.inf)
        gained = values.max() > value
        point = jnp.where(gained, tried[values.argmax()], point)
        return point, root, gained & ((whitened**2).sum() > 1e-3), number + 1

    first = start, jnp.diag(spread), jnp.array(True), jnp.array(0)
    return jax.lax.while_loop(lambda c: c[2] & (c[3] < _MAX_STEPS), step, first)[:2]


def adapted_nodes(
    log_density: Callable[[Array], Array], start: Array, spread: Array, finer: int = 1
) -> tuple[Array, Array]:
    """Return nodes `[count, dim]` and their log weights. `log_density` must carry no gradient.

    The rule has about `finer` times the usual nodes along each axis.

    A node that holds no mass moves to the mode, with no weight: an overflow there would spoil
    the gradient of the sum.
    """
    return _around(log_density, *_peak(log_density, start, spread), finer)


def nodes_at_peaks(
    log_density: Callable[[Array], Array], start: Array, spread: Array, finer: int = 1
) -> tuple[Array, Array]:
    """Do as `adapted_nodes` for one number, around each of the highest peaks that a scan finds.

    The peaks share each node's weight as the Gaussians that fit them share its density.
    """
    low, high, count = _SCAN
    points = start + spread * np.linspace(low, high, finer * count)[:, None]
    heights = jnp.nan_to_num(jax.vmap(log_density)(points), nan=-jnp.inf, neginf=-jnp.inf)
    beside = jnp.pad(heights, 1, constant_values=-jnp.inf)
    peaks = jnp.where((heights > beside[:-2]) & (heights >= beside[2:]), heights, -jnp.inf)
    highest, places = jax.lax.top_k(peaks, finer * _PEAKS)
    places = jnp.where(highest > -jnp.inf, places, places[0])
    modes, roots = jax.vmap(lambda point: _peak(log_density, point, spread))(points[places])
    around = functools.partial(_around, log_density, finer=finer)
    nodes, log_weights = jax.vmap(around)(modes, roots)
    fitted = jax.vmap(log_density)(modes) - ((nodes - modes.ravel()) / roots.ravel()) ** 2 / 2
    shares = jax.nn.log_softmax(jnp.nan_to_num(fitted, nan=-1e300, neginf=-1e300))
    return nodes.reshape(-1, 1), (log_weights + shares.diagonal(0, 0, 2).T).ravel()


def _around(
    log_density: Callable[[Array], Array], mode: Array, root: Array, finer: int
) -> tuple[Array, Array]:
    standard, log_weights = _rule(len(mode), finer)
    nodes = mode + (root * standard[:, None]).sum(-1)
    mass = jax.vmap(log_density)(nodes)
    live = jnp.isfinite(mass) & (mass > log_density(mode) + _NEGLIGIBLE)
    scaled = jnp.where(live, log_weights + jnp.log(jnp.diag(root)).sum(), -jnp.inf)
    return jnp.where(live[:, None], nodes, mode), scaled
