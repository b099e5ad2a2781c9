"""The exact posterior against Laplace, SVI, NUTS and SMC, on a Bernoulli and a linear bandit."""

import functools

import ppl_bandits as pb
from examples import running
from examples.inference import racing

BANDITS = {
    "bernoulli": (pb.envs.Bernoulli([0.5, 0.4, 0.4, 0.3, 0.1]), pb.models.bernoulli),
    "linear": (
        pb.envs.LinearGaussian(num_arms=20, dim=5, noise=0.5, shared=True),
        functools.partial(pb.models.linear, noise=0.5),
    ),
}


def main(arguments: list[str] | None = None) -> dict[str, pb.Result]:
    """Race the methods on each bandit."""
    parser = running.parser(__doc__)
    parser.add_argument("--bandit", choices=BANDITS, help="play only this one")
    options = parser.parse_args(arguments)
    results = {}
    for name in [options.bandit] if options.bandit else BANDITS:
        print(f"\n{name}")
        results[name] = racing.race(
            name, *BANDITS[name], {"exact": pb.Conjugate()} | racing.APPROXIMATIONS, options
        )
    return results


if __name__ == "__main__":
    main()
