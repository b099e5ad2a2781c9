"""Revenue per visitor: most buy nothing, and the rest spend a log-normal amount.

The checkout that converts best is not the one that earns most.
"""

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running

TRUTH = {"buy_logit": [-0.6, -1.0, -1.0, -1.8], "log_basket": [2.6, 3.0, 3.6, 3.4], "spread": 0.5}


def revenue(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Each checkout has a chance of a sale and a typical basket; baskets share one spread."""
    spread = numpyro.sample("spread", dist.LogNormal(-0.7, 0.3))
    with numpyro.plate("arm", num_arms):
        buy_logit = numpyro.sample("buy_logit", dist.Normal(-1.0, 1.0))
        log_basket = numpyro.sample("log_basket", dist.Normal(3.0, 0.7))
    no_sale = jax.nn.sigmoid(-buy_logit[arm])
    numpyro.sample("reward", dist.HurdleLogNormal(no_sale, log_basket[arm], spread), obs=reward)


def main(arguments: list[str] | None = None) -> pb.Result:
    """Play Thompson sampling against an even split."""
    options = running.parser(__doc__).parse_args(arguments)
    print(pb.explain(revenue, num_arms=4))
    result = pb.simulate(
        pb.envs.FromModel(revenue, num_arms=4, truth=TRUTH),
        {"Thompson": pb.Thompson(revenue), "even split": pb.Uniform()},
        horizon=600 if options.quick else 2000,
        runs=40 if options.quick else 100,
        update_every=20,
    )
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "hurdle_revenue")
    return result


if __name__ == "__main__":
    main()
