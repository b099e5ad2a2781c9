"""Gaussian processes: exact over a finite set of arms, or as a basis expansion."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.contrib.hsgp.laplacian import eigenfunctions
from numpyro.contrib.hsgp.spectral_densities import diag_spectral_density_squared_exponential

from ppl_bandits.inputs.labels import check_unlabelled
from ppl_bandits.models.design import Block, Categories, blocks, one_hot
from ppl_bandits.system.arguments import check_integer, check_number

_JITTER = 1e-10  # of the largest variance; a smooth kernel is singular to within rounding
_MAX_BASIS = 4096

Hyperparameter = float | dist.Distribution


def gaussian_process(
    arm: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    kernel: npt.ArrayLike,
    noise: ArrayLike = 1.0,
    prior_mean: ArrayLike = 0.0,
) -> None:
    """Rewards `Normal(mean[arm], noise)`, where `mean` has the prior covariance `kernel`.

    Parameters
    ----------
    arm, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    kernel
        A matrix `[num_arms, num_arms]`, in the order of the arms, such as scikit-learn's
        `RBF()(positions)`.
    noise
        The known standard deviation of a reward.
    prior_mean
        The prior mean of the arms' means: one number, or one for each arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.gaussian_process, kernel=[[1.0, 0.8], [0.8, 1.0]])
    """
    check_unlabelled("kernel", kernel)
    if isinstance(noise, dist.Distribution):
        raise ValueError("noise must be a number here. To learn it, write the model with a prior.")
    matrix = np.asarray(kernel, float)
    if matrix.shape != (num_arms, num_arms):
        raise ValueError(
            f"kernel needs a row and a column for each of the {num_arms} arms, but has shape "
            f"{matrix.shape}."
        )
    try:
        if not np.allclose(matrix, matrix.T, atol=_JITTER * np.abs(matrix).max()):
            raise np.linalg.LinAlgError
        root = np.linalg.cholesky(matrix + _JITTER * matrix.diagonal().max() * np.eye(num_arms))
    except np.linalg.LinAlgError:
        raise ValueError(
            "kernel is not symmetric and positive definite, so it is no covariance. Compute it in "
            "float64 from a valid kernel function, or add a little to its diagonal."
        ) from None
    prior = dist.MultivariateNormal(jnp.zeros(num_arms) + prior_mean, scale_tril=jnp.asarray(root))
    mean = jnp.asarray(numpyro.sample("mean", prior))
    numpyro.sample("reward", dist.Normal(mean[arm], noise), obs=reward)


def hilbert_gp(
    features: Array,
    reward: Array | None = None,
    *,
    noise: Hyperparameter = 1.0,
    amplitude: Hyperparameter = 1.0,
    length: Hyperparameter = 0.5,
    boundary: float = 2.0,
    basis: int = 12,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(f(features), noise)`, where f is a squared-exponential Gaussian process.

    The process is approximated by sine waves along each column. The posterior is exact if `noise`,
    `amplitude` and `length` are all numbers. Each level of an unordered text column with three or
    more levels has a function of its own.

    Parameters
    ----------
    features, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The standard deviation of a reward, as a number or a NumPyro prior.
    amplitude
        The prior standard deviation of f, as a number or a NumPyro prior.
    length
        The distance over which f changes, as a number or a NumPyro prior.
    boundary
        The waves vanish at plus and minus this number, so keep the inputs about two lengths inside
        it. Past it, the value is NaN.
    basis
        The number of sine waves along each column, which should be at least
        `2 * boundary / length`. There may be up to 4,096 products of waves in all.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.hilbert_gp, length=0.3, basis=16)
    """
    # A function has a value at 0 as anywhere else, so it needs no column for a first level.
    inputs = blocks("features", features, categories, intercept=True)
    waves = _waves(inputs, amplitude, length, boundary, basis)
    weights = numpyro.sample("weights", dist.Normal().expand(waves.shape[1:]).to_event(1))
    numpyro.sample("reward", dist.Normal(waves @ weights, _given("noise", noise)), obs=reward)


def hilbert_gp_per_arm(
    arm: Array,
    context: Array,
    num_arms: int,
    reward: Array | None = None,
    *,
    noise: Hyperparameter = 1.0,
    amplitude: Hyperparameter = 1.0,
    length: Hyperparameter = 0.5,
    boundary: float = 2.0,
    basis: int = 12,
    categories: Categories = None,
) -> None:
    """Rewards `Normal(f[arm](context), noise)`, with an f as in `hilbert_gp` for each arm.

    Parameters
    ----------
    arm, context, num_arms, reward
        The inputs that the library passes in, as described in `pb.models`.
    noise
        The standard deviation of a reward, as a number or a NumPyro prior.
    amplitude
        The prior standard deviation of f, as a number or a NumPyro prior.
    length
        The distance over which f changes, as a number or a NumPyro prior.
    boundary
        The waves vanish at plus and minus this number, so keep the inputs about two lengths inside
        it. Past it, the value is NaN.
    basis
        The number of sine waves along each column, which should be at least
        `2 * boundary / length`. There may be up to 4,096 products of waves in all.
    categories
        The number of levels of each unordered text column. The library passes it in.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> from functools import partial
    >>> model = partial(pb.models.hilbert_gp_per_arm, length=0.3, basis=16)
    """
    inputs = blocks("context", context, categories, intercept=True)
    waves = _waves(inputs, amplitude, length, boundary, basis)
    with numpyro.plate("arm", num_arms):
        prior = dist.Normal().expand(waves.shape[1:]).to_event(1)
        weights = jnp.asarray(numpyro.sample("weights", prior))
    mean = (waves * weights[arm]).sum(-1)
    numpyro.sample("reward", dist.Normal(mean, _given("noise", noise)), obs=reward)


def _given(name: str, value: Hyperparameter) -> Any:
    if isinstance(value, dist.Distribution):
        return numpyro.sample(name, value)
    if not np.all(np.asarray(value) > 0):
        raise ValueError(f"{name} must be positive, or a prior, but got {value!r}.")
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _waves(
    inputs: list[Block],
    amplitude: Hyperparameter,
    length: Hyperparameter,
    boundary: float,
    basis: int,
) -> Array:
    """Return the basis `[rows, waves]`, scaled so that its weights are standard normals."""
    numeric = [column for x, levels, _ in inputs if not levels for column in x.T]
    coded = [(column, levels) for x, levels, _ in inputs if levels for column in x.T]
    basis = check_integer("basis", basis)
    boundary = check_number("boundary", boundary, above=True)
    groups = math.prod(levels for _, levels in coded)
    if basis ** len(numeric) * groups > _MAX_BASIS:
        raise ValueError(
            f"{basis} waves along each of {len(numeric)} columns, for {groups} combination(s) of "
            f"levels, make more than {_MAX_BASIS:,} products. Lower basis, or use fewer columns."
        )
    sd = _given("amplitude", amplitude)
    lengths = _given("length", length)
    waves = sd * jnp.ones((len(inputs[0].x), 1))
    if numeric:
        x = jnp.column_stack(numeric).astype(float)
        variances = diag_spectral_density_squared_exponential(
            sd**2, lengths, boundary, basis, x.shape[1]
        )
        inside = jnp.where(jnp.abs(x) <= boundary, x, jnp.nan)
        # The floor keeps the root's gradient finite where a short wave's variance underflows.
        waves = eigenfunctions(inside, boundary, basis) * jnp.sqrt(variances + 1e-30)
    for codes, levels in coded:
        waves = (one_hot(codes, levels)[:, :, None] * waves[:, None]).reshape(len(waves), -1)
    return jnp.asarray(waves)
