"""Prices for several regions, whose demand curves are alike but not the same.

An arm is a price. The model observes units sold, but scores a price by its expected margin.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running

PRICES = np.array([6.0, 7.0, 8.0, 10.0, 12.0, 15.0, 20.0])
UNIT_COST = 5.0
NUM_REGIONS = 4


def demand(context: Array, features: Array, reward: Array | None = None) -> None:
    """Demand has a constant elasticity in each region. `context` is the region."""
    typical = numpyro.sample("typical_elasticity", dist.Normal(2.2, 0.5))
    variation = numpyro.sample("variation", dist.HalfNormal(0.4))
    with numpyro.plate("region", NUM_REGIONS):
        offset = numpyro.sample("offset", dist.Normal())  # non-centred, which suits NUTS
        log_base = numpyro.sample("log_base", dist.Normal(1.5, 0.5))
    elasticity, price = typical + variation * offset, features
    units = jnp.exp(log_base[context] - elasticity[context] * jnp.log(price / 10))
    numpyro.deterministic("value", (price - UNIT_COST) * units)
    numpyro.sample("reward", dist.Poisson(units), obs=reward)


def main(arguments: list[str] | None = None) -> pb.Result:
    """Play Thompson sampling against random prices, in worlds drawn from the model's prior."""
    options = running.parser(__doc__).parse_args(arguments)
    result = pb.simulate(
        pb.envs.FromModel(demand, len(PRICES), context=np.arange(NUM_REGIONS), features=PRICES),
        {"Thompson": pb.Thompson(demand), "random price": pb.Uniform()},
        horizon=400 if options.quick else 1000,
        runs=6 if options.quick else 20,
        update_every=20,
    )
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "hierarchical_pricing")
    return result


if __name__ == "__main__":
    main()
