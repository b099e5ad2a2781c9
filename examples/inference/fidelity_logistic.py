"""NUTS against the rest on a logistic bandit with fixed arms and correlated features.

Mean-field SVI is too narrow in some directions and too wide in another. Its regret shows only a
little of that.
"""

import functools

import numpy as np
from scipy.special import expit

import ppl_bandits as pb
from examples import running
from examples.inference import racing

model = functools.partial(pb.models.logistic, prior_sd=2.0)


def main(arguments: list[str] | None = None) -> pb.Comparison:
    """Compare the methods on 500 random plays, and then inside the bandit loop."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    features = 0.95**0.5 * rng.normal(size=(20, 1)) + 0.05**0.5 * rng.normal(size=(20, 5))
    weights = np.array([2.0, -2.0, 1.0, -1.0, 0.0])
    played = features[rng.integers(20, size=500)]
    data = {"features": played, "reward": rng.random(500) < expit(played @ weights)}
    methods = {"mean-field": pb.SVI("meanfield")} if options.quick else racing.APPROXIMATIONS
    report = pb.compare_posteriors(model, methods, candidates=features, **data)
    racing.show("logistic", report, options)
    if not options.quick:
        env = pb.envs.Logistic(20, 5, shared=True, features=features, weights=weights)
        racing.race("logistic", env, model, methods, options)
    return report


if __name__ == "__main__":
    main()
