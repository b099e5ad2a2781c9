"""The priors to whose two parameters, `a` and `b`, rows only add counts."""

import abc
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from ppl_bandits.numerics import random
from ppl_bandits.numerics.gamma import beta_at, dirichlet_at, gamma_at
from ppl_bandits.numerics.roots import beta_quantile, gamma_quantile
from ppl_bandits.tracing.rewrites.special import log_beta, log_rising
from ppl_bandits.types import Floats, Key


class LogGammas(NamedTuple):
    """Unconstrained coordinates, as `offset + log Gamma(above) - is_ratio * log Gamma(below)`."""

    above: ArrayLike
    below: ArrayLike
    offset: ArrayLike
    is_ratio: ArrayLike


class CountPrior(abc.ABC):
    """The formulas of one such prior. They hold for its posterior too."""

    family: type
    arguments: tuple[str, str]
    """NumPyro's names for `a` and `b`."""
    takes_exposure = False
    """Whether a likelihood may take the latent times a known number."""

    @abc.abstractmethod
    def mean(self, a: Array, b: Array) -> Array:
        """Return the mean of each element."""

    @abc.abstractmethod
    def draw_at(self, key: Key, index: Array, a: Array, b: Array) -> Array:
        """Draw at the positions `index`. Each prior has its own stream of the key."""

    @abc.abstractmethod
    def log_kernel(self, latent: Array, to_a: Array, to_b: Array) -> Array:
        """Return the log likelihood of what rows have added, up to a constant."""

    @abc.abstractmethod
    def log_marginal(self, a: Array, b: Array, to_a: Array, to_b: Array) -> Array:
        """Return the same with the latent integrated out."""

    @abc.abstractmethod
    def unconstrained(self, a: Array, b: Array) -> LogGammas:
        """Return the distribution of the unconstrained coordinates."""


class ScalarPrior(CountPrior):
    """A prior whose elements are independent, so that a likelihood may take any one of them."""

    @abc.abstractmethod
    def quantile(self, a: Array, b: Array, level: Array) -> Array:
        """Return a quantile of each element."""

    @abc.abstractmethod
    def log_integral(self, slope: Array, bend: Array) -> Array:
        """Integrate a density of this shape, relative to its height at one unconstrained point.

        `slope` and `bend` are its logarithm's derivatives there. The point must be 0, unless the
        prior takes an exposure, and so keeps its shape when it is rescaled.
        """


class _Beta(ScalarPrior):
    family = dist.Beta
    arguments = ("concentration1", "concentration0")

    def mean(self, a: Array, b: Array) -> Array:
        return a / (a + b)

    def draw_at(self, key: Key, index: Array, a: Array, b: Array) -> Array:
        return beta_at(random.fold_in(key, 0), index, a, b)

    def log_kernel(self, latent: Array, to_a: Array, to_b: Array) -> Array:
        return (to_a * jnp.log(latent) + to_b * jnp.log1p(-latent)).sum()

    def log_marginal(self, a: Array, b: Array, to_a: Array, to_b: Array) -> Array:
        # In one call, so that it is traced and compiled once.
        terms = log_rising(jnp.stack([a, b, a + b]), jnp.stack([to_a, to_b, to_a + to_b]))
        return (terms[0] + terms[1] - terms[2]).sum()

    def unconstrained(self, a: Array, b: Array) -> LogGammas:
        return LogGammas(a, b, offset=0.0, is_ratio=1.0)

    def quantile(self, a: Array, b: Array, level: Array) -> Array:
        return beta_quantile(a, b, level)

    def log_integral(self, slope: Array, bend: Array) -> Array:
        a = slope - 2 * bend
        b = -slope - 2 * bend
        return (log_beta(a, b) + (a + b) * math.log(2)).sum()


class _Gamma(ScalarPrior):
    family = dist.Gamma
    arguments = ("concentration", "rate")
    takes_exposure = True

    def mean(self, a: Array, b: Array) -> Array:
        return a / b

    def draw_at(self, key: Key, index: Array, a: Array, b: Array) -> Array:
        return gamma_at(random.fold_in(key, 1), index, a) / b

    def log_kernel(self, latent: Array, to_a: Array, to_b: Array) -> Array:
        return (to_a * jnp.log(latent) - to_b * latent).sum()

    def log_marginal(self, a: Array, b: Array, to_a: Array, to_b: Array) -> Array:
        return (log_rising(a, to_a) - a * jnp.log1p(to_b / b) - to_a * jnp.log(b + to_b)).sum()

    def unconstrained(self, a: Array, b: Array) -> LogGammas:
        return LogGammas(a, 1.0, offset=-jnp.log(b), is_ratio=0.0)

    def quantile(self, a: Array, b: Array, level: Array) -> Array:
        return gamma_quantile(a, level) / b

    def log_integral(self, slope: Array, bend: Array) -> Array:
        shape = slope - bend
        return (gammaln(shape) - shape * jnp.log(-bend) - bend).sum()


class _Dirichlet(CountPrior):
    family = dist.Dirichlet
    arguments = ("concentration", "concentration")  # `b` is never read

    def mean(self, a: Array, b: Array) -> Array:
        return a / a.sum(-1, keepdims=True)

    def draw_at(self, key: Key, index: Array, a: Array, b: Array) -> Array:
        return dirichlet_at(random.fold_in(key, 2), index, a)

    def log_kernel(self, latent: Array, to_a: Array, to_b: Array) -> Array:
        return (to_a * jnp.log(latent)).sum()

    def log_marginal(self, a: Array, b: Array, to_a: Array, to_b: Array) -> Array:
        return log_rising(a, to_a).sum() - log_rising(a.sum(-1), to_a.sum(-1)).sum()

    def unconstrained(self, a: Array, b: Array) -> LogGammas:
        # NumPyro's stick-breaking sets each share against all the later ones.
        later = jnp.cumsum(a[..., :0:-1], -1)[..., ::-1]
        offset = jnp.log(jnp.arange(a.shape[-1] - 1, 0, -1))
        return LogGammas(a[..., :-1], later, offset, is_ratio=1.0)


BETA = _Beta()
GAMMA = _Gamma()
DIRICHLET = _Dirichlet()


def matched_beta(draws: Floats) -> list[Floats]:
    """Return the arguments of the Beta with the moments of some draws."""
    mean = draws.mean(0)
    total = mean * (1 - mean) / draws.var(0) - 1
    return [mean * total, (1 - mean) * total]


def matched_gamma(draws: Floats) -> list[Floats]:
    """Return the arguments of the Gamma with the moments of some draws."""
    mean = draws.mean(0)
    variance = draws.var(0)
    return [mean**2 / variance, mean / variance]


def matched_dirichlet(draws: Floats) -> list[Floats]:
    """Return the argument of the Dirichlet with the means and total variance of some draws."""
    mean = draws.mean(0)
    total = (mean * (1 - mean)).sum(-1) / draws.var(0).sum(-1) - 1
    return [mean * total[..., None]]
