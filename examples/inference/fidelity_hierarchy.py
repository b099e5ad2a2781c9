"""Arms that share strength through a hierarchy: Laplace fails on it, and says so."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running
from examples.inference import racing


def pooled(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Click rates whose log odds scatter around a common level, written non-centred."""
    level = numpyro.sample("level", dist.Normal(-1.0, 1.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", num_arms):
        offset = numpyro.sample("offset", dist.Normal())
    numpyro.sample("reward", dist.Bernoulli(logits=level + spread * offset[arm]), obs=reward)


def main(arguments: list[str] | None = None) -> pb.Comparison:
    """Compare the methods on 20 impressions of each of 12 arms, and check Laplace's intervals."""
    options = running.parser(__doc__).parse_args(arguments)
    rows = {"arm": np.repeat(np.arange(12), 20), "num_arms": 12}
    reward = np.random.default_rng(0).random(240) < np.linspace(0.2, 0.4, 12)[rows["arm"]]
    methods = {"Laplace": pb.Laplace()} if options.quick else racing.APPROXIMATIONS
    report = pb.compare_posteriors(pooled, methods, reward=reward, **rows)
    racing.show("hierarchy", report, options)
    check = pb.calibrate(pooled, pb.Laplace(), 50 if options.quick else 500, **rows)
    print(check)
    running.save(pb.plots.calibration(check), options, "hierarchy_calibration")
    return report


if __name__ == "__main__":
    main()
