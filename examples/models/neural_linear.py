"""A neural-linear bandit on scikit-learn's digits, with no class of its own.

The network's weights are `numpyro.param` sites, fitted by maximising the evidence. Given them, the
last layer is linear and Gaussian, so its posterior is exact.
"""

import functools

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from sklearn.datasets import load_digits

import ppl_bandits as pb
from examples import running

UNITS, NOISE, PRIOR_SD = 32, 0.3, 0.3


def neural_linear(arm: Array, context: Array, num_arms: int, reward: Array | None = None) -> None:
    """Give each arm a linear head on one shared layer of tanh units."""
    pixels = context.shape[-1]
    inner = numpyro.param(
        "inner", lambda key: jax.random.normal(key, (pixels, UNITS)) / pixels**0.5
    )
    hidden = jnp.tanh(context @ inner + numpyro.param("bias", jnp.zeros(UNITS)))
    with numpyro.plate("arm", num_arms):
        head = numpyro.sample("head", dist.Normal(0.0, PRIOR_SD).expand([UNITS]).to_event(1))
    numpyro.sample("reward", dist.Normal((hidden * head[arm]).sum(-1), NOISE), obs=reward)


def main(arguments: list[str] | None = None) -> pb.Result:
    """Race it against a linear model of the pixels, with the same noise and prior."""
    options = running.parser(__doc__).parse_args(arguments)
    pixels, digits = load_digits(return_X_y=True)
    print(pb.explain(neural_linear, context=pixels, num_arms=10))
    linear = functools.partial(pb.models.linear_per_arm, noise=NOISE, prior_sd=PRIOR_SD)
    result = pb.simulate(
        pb.envs.Classification(pixels / 16, digits),
        {"neural-linear": pb.Thompson(neural_linear), "linear": pb.Thompson(linear)},
        horizon=10_000,
        runs=2 if options.quick else 10,
        update_every=10,
    )
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "neural_linear")
    return result


if __name__ == "__main__":
    main()
