"""A small regression and a hard model, which several tests share."""

import numpy as np
import numpyro
import numpyro.distributions as dist

RNG = np.random.default_rng(1)
X = RNG.normal(size=(60, 3)) @ np.array([[1, 0.6, 0], [0, 1, 0.5], [0, 0, 1]])
Y = X @ [1.0, -1.0, 0.3] + RNG.normal(size=60)
CLICKS = (Y > 0).astype(int)


def centred(arm, num_arms, reward=None):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(0.0, spread))
    numpyro.sample("reward", dist.Normal(mean[arm], 1.0), obs=reward)
