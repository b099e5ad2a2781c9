"""Fits pooled rates of 20,000 arms from clicks and views, and compares them with quadrature."""

import time

import numpy as np
import quadrature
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

    grid = np.linspace(0.029, 0.031, 50), np.geomspace(90, 112, 40)
    truth = quadrature.pooled_rates(clicks, views, *grid)
    print(quadrature.worst_errors(posterior.sample(2000), truth))


if __name__ == "__main__":
    main()
