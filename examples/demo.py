"""One custom model, four kinds of inference: exact, Laplace, SVI and NUTS Thompson sampling.

Each arm is a newsletter layout, and the reward is how many links a reader opens.
"""

if __name__ == "__main__":  # before the imports, which take some seconds
    print("Racing four kinds of inference on one model. The first run compiles them.", flush=True)

import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running


def links_opened(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Each layout has its own mean number of links opened."""
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.sample("reward", dist.Poisson(rate[arm]), obs=reward)


def main(arguments: list[str] | None = None) -> None:
    """Race the methods, print the table and save the plot."""
    options = running.parser(__doc__).parse_args(arguments)
    print(pb.explain(links_opened, num_arms=4), "\n\nPlaying...", flush=True)
    methods = {"exact": pb.Conjugate(), "Laplace": pb.Laplace(), "SVI": pb.SVI(), "NUTS": pb.NUTS()}
    result = pb.simulate(
        pb.envs.FromModel(links_opened, num_arms=4, truth={"rate": [1.0, 1.4, 1.8, 2.6]}),
        {name: pb.Thompson(links_opened, method) for name, method in methods.items()},
        horizon=100 if options.quick else 300,
        runs=4 if options.quick else 20,
        update_every=10,
    )
    columns = ["mean", "low", "high", "q95", "unhealthy", "seconds", "compile_seconds"]
    print("\nRegret at the last step:", result.summary()[columns].round(2).to_string(), sep="\n")
    running.save(pb.plots.regret(result), options, "demo")


if __name__ == "__main__":
    main()
