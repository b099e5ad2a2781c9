"""Fits pooled rates of 20,000 arms from clicks and views, and compares them with quadrature."""

import time

import numpy as np
from scipy import special
from structured_models import pooled_rates

import ppl_bandits as pb

ARMS = 20_000


def main() -> None:
    """Print the time of the fit, compiling included, and its worst errors."""
    rng = np.random.default_rng(0)
    views = rng.integers(0, 2000, ARMS)
    clicks = rng.binomial(views, rng.beta(3, 97, ARMS))
    began = time.perf_counter()
    posterior = pb.fit(pooled_rates, arm=range(ARMS), reward=clicks, trials=views, num_arms=ARMS)
    print(f"{time.perf_counter() - began:.0f} s, {posterior.health}")

    grid = np.meshgrid(np.linspace(0.029, 0.031, 50), np.geomspace(90, 112, 40))
    mean, concentration = (x.reshape(-1, 1) for x in grid)
    a, b = mean * concentration + clicks, (1 - mean) * concentration + views - clicks
    each = special.betaln(a, b) - special.betaln(mean * concentration, (1 - mean) * concentration)
    weight = special.softmax(each.sum(1) - (np.log(concentration[:, 0]) - 2) ** 2 / 2)
    rate = a / (a + b)
    draws = posterior.sample(2000)
    for name, x, variance in (
        ("mean", mean, 0),
        ("concentration", concentration, 0),
        ("rate", rate, rate * (1 - rate) / (a + b + 1)),
    ):
        centre = weight @ x
        sd = np.sqrt(weight @ ((x - centre) ** 2 + variance))
        error = np.abs((draws[name].mean(0) - centre) / sd).max()
        factor = np.exp(np.abs(np.log(draws[name].std(0) / sd)).max())
        print(f"{name}: mean off by {error:.2f} sd, sd by a factor of {factor:.2f}")


if __name__ == "__main__":
    main()
