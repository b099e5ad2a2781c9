"""A rhythm of unknown frequency, whose posterior has several modes: `Auto` weighs them all."""

import warnings

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy import special, stats

import ppl_bandits as pb
from examples import running

NOISE = 0.3


def rhythm(context: Array, reward: Array | None = None) -> None:
    """Rewards that rise and fall with the time, which is the context."""
    frequency = numpyro.sample("frequency", dist.Uniform(1, 20))
    numpyro.sample("reward", dist.Normal(jnp.sin(frequency * context), NOISE), obs=reward)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    """Fit a few readings, and return each method's largest error in a cumulative chance."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    # Readings at nearly whole hours can hardly tell frequencies that are 2 pi apart.
    hours = np.arange(1, 9) + rng.uniform(-0.02, 0.02, 8)
    reward = rng.normal(np.sin(9 * hours), NOISE)
    print(pb.explain(rhythm, context=1.0))

    grid = np.linspace(1, 20, 20_000)
    log_likelihood = stats.norm.logpdf(reward, np.sin(grid[:, None] * hours), NOISE).sum(1)
    exact = special.softmax(log_likelihood).cumsum()
    figure, axes = plt.subplots(layout="constrained")
    axes.plot(grid, exact, color="0.8", linewidth=7, label="quadrature")
    errors = {}
    for name, method in {"Auto": pb.Auto(), "NUTS": pb.NUTS()}.items():
        with warnings.catch_warnings(action="ignore", category=pb.InferenceWarning):
            posterior = pb.fit(rhythm, method, context=hours, reward=reward, seed=0)
        draws = np.sort(posterior.sample(4000)["frequency"])
        below = np.searchsorted(draws, grid) / len(draws)
        errors[name] = float(np.abs(below - exact).max())
        print(f"{name}: off by at most {errors[name]:.2f}. Healthy: {posterior.health.ok}")
        axes.plot(grid, below, label=name)
    axes.set(xlabel="frequency", ylabel="posterior chance of a lower frequency")
    axes.legend()
    running.save(figure, options, "several_modes")
    return errors


if __name__ == "__main__":
    main()
