"""Posterior means and standard deviations of two hierarchies, from a grid over what is shared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

Moments = dict[str, tuple[NDArray[Any], NDArray[Any]]]


def _moments(log_weight: NDArray[Any], **given_grid: tuple[Any, Any]) -> Moments:
    """Average each latent's conditional mean and variance over the grid, the first axis."""
    weight, found = special.softmax(log_weight), {}
    for name, (mean, variance) in given_grid.items():
        centre = weight @ mean
        found[name] = centre, np.sqrt(weight @ ((mean - centre) ** 2 + variance))
    return found


def pooled_rates(clicks: Any, views: Any, means: Any, concentrations: Any) -> Moments:
    """Take evenly spaced means and geometrically spaced concentrations that cover the mass."""
    mean, concentration = (x.reshape(-1, 1) for x in np.meshgrid(means, concentrations))
    a, b = mean * concentration + clicks, (1 - mean) * concentration + views - clicks
    each = special.betaln(a, b) - special.betaln(mean * concentration, (1 - mean) * concentration)
    rate = a / (a + b)
    return _moments(
        each.sum(1) - (np.log(concentration[:, 0]) - 2) ** 2 / 2,
        mean=(mean, 0),
        concentration=(concentration, 0),
        rate=(rate, rate * (1 - rate) / (a + b + 1)),
    )


def unknown_noise(arm: Any, reward: Any, arms: int) -> Moments:
    """Take the rows."""
    noise = np.geomspace(0.1, 10, 10_000)[:, None]
    count, total, squares = (np.bincount(arm, reward**power, arms) for power in range(3))
    precision = 1 + count / noise**2
    mean = total / noise**2 / precision
    twice = count * np.log(noise**2) + np.log(precision) + squares / noise**2 - precision * mean**2
    log_weight = np.log(noise[:, 0]) - noise[:, 0] ** 2 / 8 - twice.sum(1) / 2
    return _moments(log_weight, noise=(noise, 0), mean=(mean, 1 / precision))


def worst_errors(draws: dict[str, NDArray[Any]], truth: Moments) -> dict[str, float]:
    """Return the largest error of a mean, in true sd, and the worst factor in an sd."""
    errors = [np.abs((draws[n].mean(0) - mean) / sd).max() for n, (mean, sd) in truth.items()]
    factors = [np.abs(np.log(draws[n].std(0) / sd)).max() for n, (_, sd) in truth.items()]
    return {"mean error": float(max(errors)), "sd factor": float(np.exp(max(factors)))}
