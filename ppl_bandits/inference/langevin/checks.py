"""What can go wrong with Langevin's chains, and how a refit finds out."""

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.langevin.chain import Run
from ppl_bandits.numerics.batching import all_finite
from ppl_bandits.rounds import Problem, Problems

STUCK = Problem(
    "A Langevin chain stopped moving. Check that the model's density and gradient are finite on "
    "this data, and write any hierarchy non-centred.",
    failed=True,
    code="langevin.stuck",
)
UNMIXED = Problem(
    "Langevin's draws have a low effective sample size, or its chains disagree, so they may cover "
    "only part of the posterior. Raise max_steps, batch_size or num_samples, or use Auto() if the "
    "posterior has several modes. A neural network's weights seldom mix under any settings, so "
    "judge its values with compare_posteriors.",
    code="langevin.unmixed",
)
MISSCALED = Problem(
    "The gradients at Langevin's draws show that they are too wide or too narrow in some "
    "direction. Raise batch_size, which lowers the noise of a step, or write any hierarchy "
    "non-centred.",
    code="langevin.misscaled",
)
DIVERGENT = Problem(
    "Some Langevin steps met far sharper curvature than its preconditioner allows for, so it may "
    "miss part of the posterior. Write any hierarchy non-centred, or use NUTS().",
    code="langevin.divergent",
)
PROBLEMS = STUCK, UNMIXED, MISSCALED, DIVERGENT

_NEEDED_SIZE = 100  # for each chain; a mean is then known to a tenth of a standard deviation
_MAX_SCALE = 1.25
_MAX_HEAT = 0.4
_MAX_DIVERGENT = 0.002


def _effective_size(z: Array) -> Array:
    """Return each coordinate's effective size in draws `[chains, draws, dim]`.

    Chains are split in two, and halves that disagree lower it (Vehtari and others, 2021).
    """
    length = z.shape[1] // 4 * 2
    halves = z[:, : 2 * length].reshape(-1, length, z.shape[-1])
    means = halves.mean(1)
    power = jnp.abs(jnp.fft.rfft(halves - means[:, None], 2 * length, axis=1)) ** 2
    covariance = jnp.fft.irfft(power.mean(0), 2 * length, axis=0)[:length] / length
    correlation = 1 - (covariance[0] - covariance) / (covariance[0] + means.var(0, ddof=1))
    pairs = jax.lax.cummin(correlation[::2] + correlation[1::2])
    time = 2 * jnp.maximum(pairs, 0.0).sum(0) - 1
    size: Array = len(halves) * length / jnp.maximum(time, 1.0)
    return size


def mixing(z: Array) -> Array:
    """Return the least effective size of any mean or spread, as a multiple of what is needed."""
    both = jnp.concatenate([z, jnp.abs(z - z.mean((0, 1)))], -1)
    return _effective_size(both).min() / (_NEEDED_SIZE * len(z))


def judged(runs: Run, z: Array) -> Problems:
    """Judge runs, stacked along a first axis of chains, and their draws."""
    totals = runs.totals
    moved = (z != z[:, :1]).any(1).all()
    stuck = ~all_finite((z, runs.gradient)) | ~moved | (totals.accepted < 0.1 * totals.steps).any()
    unmixed = ~(mixing(z) >= 1)
    # By Stein's identity this is 1 under the posterior. For a Gaussian it is a ratio of variances.
    terms = -(runs.u - runs.u.mean(1, keepdims=True)) * runs.gradient
    ratio = terms.mean(1)
    error = terms.std(1) / z.shape[1] ** 0.5
    off = (ratio - 2 * error > _MAX_SCALE**2) | (ratio + 2 * error < _MAX_SCALE**-2)
    hot = (totals.heat.max((1, 2)) > _MAX_HEAT * totals.steps).any()
    return {
        STUCK: stuck,
        UNMIXED: ~stuck & unmixed,
        MISSCALED: ~stuck & (hot | (off.any() & ~unmixed)),
        DIVERGENT: ~stuck & (totals.divergent.sum() > 2 + _MAX_DIVERGENT * totals.steps.sum()),
    }
