"""Statistical checks whose tolerances come from the Monte Carlo error."""

import numpy as np
import numpyro.distributions as dist
from scipy import stats

from ppl_bandits.modeling.reading.program import unpack

FALSE_ALARM = 1e-4


def follows(draws, distribution):
    """Kolmogorov-Smirnov test of independent draws."""
    return stats.kstest(draws, distribution.cdf).pvalue > FALSE_ALARM


def is_gaussian(draws, mean, covariance):
    """The whitened draws have mean 0 and covariance I, within 4.5 standard errors."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    error = 4.5 / np.sqrt(len(draws))
    spread = np.atleast_2d(np.cov(white)) - np.eye(len(mean))
    return np.abs(white.mean(1)).max() < error and np.abs(spread).max() < error * np.sqrt(2)


def ridge(x, y, noise, prior_covariance, prior_mean=0.0):
    """The textbook posterior of Bayesian linear regression."""
    prior_precision = np.linalg.inv(prior_covariance)
    covariance = np.linalg.inv(prior_precision + x.T @ x / noise**2)
    pull = prior_precision @ np.broadcast_to(prior_mean, len(covariance))
    return covariance @ (pull + x.T @ y / noise**2), covariance


def final(result, policy):
    return result.regret.sel(policy=policy).values[:, -1]


def matches_reference(regrets, mean, se, sd):
    return abs(regrets.mean() - mean) < 4 * np.sqrt(se**2 + sd**2 / len(regrets)) + 0.05


def paired_z(result, first, second):
    """By how many standard errors `first` has more regret than `second`."""
    difference = final(result, first) - final(result, second)
    return difference.mean() / stats.sem(difference)


def conditional_log_density(reduction, found, latents):
    """Evaluate, with SciPy, what is claimed of the collapsed latents given the others."""
    total = 0.0
    for name in reduction.counted.shapes if reduction.counted else ():
        a, b = (unpack(x, reduction.counted.shapes)[name] for x in found["counts"])
        total += {
            dist.Beta: lambda w, a=a, b=b: stats.beta(a, b).logpdf(w).sum(),
            dist.Gamma: lambda w, a=a, b=b: stats.gamma(a, scale=1 / b).logpdf(w).sum(),
            dist.Dirichlet: lambda w, a=a: sum(map(stats.dirichlet.logpdf, w, a)),
        }[reduction.counted.forms[name].family](latents[name])
    if blocks := reduction.gaussian:
        packed = blocks.split(np.concatenate([latents[name].ravel() for name in blocks.shapes]))
        for w, mean, root in zip(packed, *found["gaussian"], strict=True):
            total += stats.multivariate_normal(mean, root @ root.T).logpdf(w)
    return total
